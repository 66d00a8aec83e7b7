"""A file's precision covers the table before rounding, and is preserved by `write_behavior`."""

import json
from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.core.precision import EXACT, FLOAT64
from tfnetlocal.io.behaviors import read_behavior, write_behavior
from tfnetlocal.io.context_data import read_contexts
from tfnetlocal.io.targets import resolve_family

from .encoders import encode_npy, encode_variables, encode_xlsx, format_column, format_table

BELL = nl.builtin_network("bell")
NUMBER_FORMATS = {
    "decimals": ("{:.4f}".format, 1e-4),
    "trimmed": (lambda p: str(round(p, 3)), 1e-3),
    "zero-padded": (lambda p: f"{round(p, 3):.18e}", 1e-3),
    "significant": ("{:.3g}".format, 1e-3),
    "scientific": ("{:.2e}".format, 1e-3),
    "percent": (lambda p: f"{100 * p:.1f}%", 1e-3),
    "percent without sign": (lambda p: f"{100 * p:.1f}", 1e-3),
    "float32": (lambda p: str(np.float32(p)), 1e-6),
    "widened float32": (lambda p: str(float(np.float32(p))), 1e-6),
    "float32 percent": (lambda p: str(np.float32(100 * p)), 1e-6),
    "mixed": (lambda p: str(Fraction(p)) if p < 0.1 else f"{p:.3f}", 1e-3),
    "float64": (str, 1e-6),
}


@pytest.mark.parametrize("is_joint", [False, True])
@pytest.mark.parametrize("name", NUMBER_FORMATS)
def test_the_true_table_lies_within_the_precision(write_file, name, is_joint):
    format_value, resolution = NUMBER_FORMATS[name]
    for seed in range(8):
        table = nl.LocalModel.random(BELL, 4, seed=seed, concentration=0.5).probabilities()
        stored_table = table * np.array([[0.4, 0.3], [0.2, 0.1]]) if is_joint else table
        content = (
            format_table("a,b,x,y,p", stored_table, format_value=format_value)
            if seed % 2
            else format_column(stored_table, format_value)
        )
        behavior = read_behavior(write_file(content), "bell")
        assert np.abs(behavior.probabilities - table).max() <= behavior.precision.radius
        assert behavior.precision.radius <= resolution * (35 if is_joint else 3)
        assert behavior.breach is None


def test_integer_percentages_are_rounded_probabilities_and_not_counts(write_file):
    path = write_file(
        format_table("a,b,c,p (%)", np.array([10, 5, 5, 30, 0, 20, 25, 5]).reshape(2, 2, 2))
    )
    behavior = read_behavior(path)
    assert behavior.counts is None and behavior.precision.radius == Fraction(1, 200)
    assert read_behavior(path, exact=True).precision == EXACT


@pytest.mark.parametrize("format_value", [str, "{:.18e}".format, lambda p: f"{100 * p:g}%"])
def test_exact_parses_decimals_as_exact_rationals(write_file, format_value):
    numerators = np.array([5, 0, 3, 8, 1, 2, 9, 12])
    behavior = read_behavior(write_file(format_column(numerators / 40, format_value)), exact=True)
    assert (
        behavior.precision == EXACT
        and (40 * behavior.exact).ravel().tolist() == numerators.tolist()
    )


def test_exact_keeps_all_digits_and_rejects_a_rounded_sum(write_file):
    long_decimals = ["0.49999999999999999999", "0.00000000000000000001", "0.5", *["0"] * 5]
    assert read_behavior(write_file(format_column(long_decimals)), exact=True).exact[
        0, 0, 1
    ] == Fraction(1, 10**20)
    with pytest.raises(nl.InputError, match=r"sum to 0\.999.*--exact"):
        read_behavior(write_file(format_column([0.333] * 3 + [0] * 5)), exact=True)


RANDOM_TABLE = nl.LocalModel.random(BELL, 4, seed=0).probabilities()
SIGNALING = np.einsum("a,bx,y->abxy", [0.5, 0.5], np.eye(2), np.ones(2))
BEHAVIORS = {
    "exact": lambda: nl.catalog.ghz(visibility=0.4),
    "thirds": lambda: nl.catalog.w(),
    "float64": lambda: nl.Behavior(RANDOM_TABLE, BELL),
    "short float64": lambda: nl.Behavior(np.full(16, 0.25), BELL, precision=FLOAT64),
    "float32": lambda: nl.Behavior(RANDOM_TABLE.astype(np.float32), BELL),
    "rounded": lambda: nl.Behavior(RANDOM_TABLE.round(3), BELL),
    "noisy": lambda: nl.Behavior(RANDOM_TABLE.round(4), BELL).with_noise(visibility=0.7),
    "signaling": lambda: nl.Behavior(SIGNALING, BELL),
    "counts": lambda: nl.Behavior.from_counts(100 * SIGNALING, BELL),
}


@pytest.mark.parametrize("suffix", [".csv", ".json", ".npy"])
@pytest.mark.parametrize("name", BEHAVIORS)
def test_a_written_table_keeps_its_precision(tmp_path, name, suffix):
    behavior = BEHAVIORS[name]()
    path = write_behavior(behavior, tmp_path / f"table{suffix}")
    restored = read_behavior(path, behavior.network)
    # .npy holds no fractions, and plain floats are known to 1e-6.
    is_plain_float = (name, suffix) == ("thirds", ".npy")
    expected = nl.Precision("float64", Fraction(1, 10**6)) if is_plain_float else behavior.precision
    assert restored.precision == expected
    np.testing.assert_allclose(restored.probabilities, behavior.probabilities, atol=1e-16)
    if suffix == ".npy":
        assert np.load(path).shape == behavior.network.shape


def test_float64_tables_are_written_without_a_stated_precision(tmp_path):
    behavior = BEHAVIORS["float64"]()
    files = {
        suffix: write_behavior(behavior, tmp_path / f"t.{suffix}").read_bytes()
        for suffix in ("csv", "json", "npy")
    }
    assert files["csv"].startswith(b"a,b,x,y,p")
    assert json.loads(files["json"]) == behavior.probabilities.tolist()
    assert files["npy"] == encode_npy(behavior.probabilities)


ROUNDED = nl.catalog.chsh().probabilities.round(4)
ROUNDED /= ROUNDED.sum((0, 1))
ROUNDED_ROWS = [[*index, value] for index, value in np.ndenumerate(ROUNDED)]
CONTEXT_ROWS = [
    f"A{x},B{y},{','.join(map(str, ROUNDED[..., x, y].flat))}" for x, y in np.ndindex(2, 2)
]
PROBABILITY_FILES = {
    "labeled.csv": format_table("a,b,x,y,p", ROUNDED),
    "stated.csv": "# precision: decimals 1/10\n" + format_table("a,b,x,y,p", ROUNDED),
    "percent.csv": format_table("a,b,x,y,percent", (100 * ROUNDED).round(2)),
    "flat.txt": format_column(ROUNDED),
    "nested.json": json.dumps(ROUNDED.tolist()),
    "records.json": json.dumps([dict(zip("abxyp", row, strict=True)) for row in ROUNDED_ROWS]),
    "float32.npy": encode_npy(ROUNDED.astype(np.float32)),
    "table.npz": encode_variables(".npz", p=ROUNDED),
    "table.mat": encode_variables(".mat", p=ROUNDED),
    "table.xlsx": encode_xlsx([list("abxyp"), *ROUNDED_ROWS]),
    "contexts.csv": "\n".join(["first,second,p_pp,p_pm,p_mp,p_mm", *CONTEXT_ROWS]),
    "contexts.json": json.dumps(
        {
            "contexts": [[f"A{x}", f"B{y}"] for x, y in np.ndindex(2, 2)],
            "tables": ROUNDED.transpose(2, 3, 0, 1).reshape(4, 4).tolist(),
        }
    ),
}


@pytest.mark.parametrize("radius", ["1/50", "1/100000"])
@pytest.mark.parametrize("name", PROBABILITY_FILES)
def test_a_declared_precision_applies_to_every_file_format(write_file, name, radius):
    path = str(write_file(PROBABILITY_FILES[name], name))
    for table in (
        read_contexts(path, precision=radius),
        resolve_family(path, [], "bell", precision=radius),
    ):
        assert table.precision.kind == "declared"
        assert float(table.precision.radius) == pytest.approx(float(Fraction(radius)), rel=0.02)


@pytest.mark.parametrize("header", ["a,b,x,y,count", "a,b,x,y,value"])
def test_counts_reject_a_declared_precision(write_file, header):
    with pytest.raises(nl.InputError, match="the data are counts"):
        read_behavior(
            write_file(format_table(header, np.full(BELL.shape, 9))), "bell", precision=0.01
        )
