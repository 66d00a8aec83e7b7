import itertools
import re

import numpy as np
import pytest
from scipy.io import savemat

import tfnetlocal as nl
from tfnetlocal.io.coefficients import read_coefficients
from tfnetlocal.io.tables.axes import list_axes

BELL = nl.builtin_network("bell")
BELL_OPTIONS = ("--network", "bell")
OUTPUT_SIGNS = np.array([1, -1])
# Classical bound 0.
I3322 = np.array([[0, -2, -1, 0], [-1, 1, 1, 1], [0, 1, 1, -1], [0, 1, -1, 0]])


def build_chained_correlators(setting_count):
    """The chained inequality's correlators, with classical bound 2 setting_count - 2."""
    matrix = np.eye(setting_count) + np.eye(setting_count, k=1)
    matrix[-1, 0] = -1
    return matrix


def write_matrix(directory, matrix, header=""):
    path = directory / "matrix.txt"
    np.savetxt(path, matrix, "%g", header=header)
    return path


def iterate_strategy_vectors(network, party, form):
    """For each deterministic response, the values of the party's terms, after a leading 1."""
    output_count = network.outputs[party]
    for outputs in itertools.product(range(output_count), repeat=network.settings.get(party, 1)):
        if form == "correlators":
            yield [1, *OUTPUT_SIGNS[list(outputs)]]
        else:
            yield [1, *(int(output == a) for output in outputs for a in range(output_count - 1))]


@pytest.mark.parametrize(
    ("form", "network"),
    [
        ("collins-gisin", BELL.resized({"A": 3, "B": 2}, {"A": 2, "B": 3})),
        ("collins-gisin", BELL.resized(3)),
        ("collins-gisin", nl.builtin_network("bell-3")),
        ("correlators", BELL.resized(2, {"A": 3, "B": 4})),
        ("correlators", nl.builtin_network("star-2")),
    ],
)
def test_a_table_has_the_maximum_of_its_terms(form, network):
    vectors = [
        np.array(list(iterate_strategy_vectors(network, party, form))) for party in network.parties
    ]
    table = np.random.default_rng(0).integers(-9, 10, [vector.shape[1] for vector in vectors])
    values = table
    for vector in vectors:
        values = np.tensordot(values, vector, (0, 1))
    maximum = nl.maximize(table, network, coefficient_form=form)
    assert maximum.value == maximum.upper_bound == values.max() and maximum.network == network


def test_rows_are_the_first_party_and_settings_vary_slowest(tmp_path):
    network = BELL.resized(3)
    table = np.zeros((5, 5))
    table[0, 0] = 7
    table[3, 0] = 2
    table[2, 3] = 1
    coefficients, _ = read_coefficients(
        write_matrix(tmp_path, table), network, form="collins-gisin", fixed_axes=list_axes(network)
    )
    probabilities = nl.LocalModel.random(network, 3, seed=0).probabilities()
    assert (coefficients * probabilities).sum() == pytest.approx(
        7 + 2 * probabilities[0, :, 1, 0].sum() + probabilities[1, 0, 0, 1]
    )


def test_a_transposed_table_is_read_where_the_sizes_require_it():
    table = np.arange(6).reshape(2, 3)
    network = BELL.resized(2, {"A": 3, "B": 2})
    maximum = nl.maximize(table, network, coefficient_form="correlators")
    assert maximum.value == 15 and maximum.network == network


def test_the_command_and_the_function_read_both_forms(cli, tmp_path):
    path = write_matrix(tmp_path, I3322, header="I3322")
    for sizes in ((), ("--settings", 3)):
        result = cli.run_json(
            "maximize", path, *BELL_OPTIONS, *sizes, "--coefficient-form", "collins-gisin"
        )
        assert result["value"] == result["upper_bound"] == 0
    assert nl.maximize(path, BELL, coefficient_form="collins-gisin").value == 0
    path = write_matrix(tmp_path, build_chained_correlators(4))
    options = (*BELL_OPTIONS, "--coefficient-form", "correlators")
    assert "with marginals" in cli.get_refusal("maximize", path, *options)
    assert cli.run_json("maximize", path, *options, "--settings", 4)["upper_bound"] == 6
    assert "does not fit" in cli.get_refusal("maximize", path, *options, "--settings", 5)
    assert nl.maximize(str(path), BELL.resized(2, 4), coefficient_form="correlators").value == 6


def test_an_unlabeled_matrix_is_read_only_if_its_sizes_exclude_other_forms(cli, tmp_path):
    path = write_matrix(tmp_path, np.kron([[1, 1], [1, -1]], np.outer(OUTPUT_SIGNS, OUTPUT_SIGNS)))
    for sizes in ((), ("--settings", 3), ("--settings", 4)):
        assert "--coefficient-form correlators" in cli.get_refusal(
            "maximize", path, *BELL_OPTIONS, *sizes
        )
    for option in (("--settings", 2), ("--coefficient-form", "probabilities")):
        assert cli.run_json("maximize", path, *BELL_OPTIONS, *option)["value"] == 2
    with pytest.raises(nl.InputError, match="coefficient_form"):
        nl.maximize(I3322, BELL)


def test_declared_sizes_are_never_overridden(cli, tmp_path):
    path = tmp_path / "settings-first.npy"
    np.save(
        path, np.einsum("xy,a,b->xyab", build_chained_correlators(3), OUTPUT_SIGNS, OUTPUT_SIGNS)
    )
    for sizes in (("--settings", 3), ("--outputs", 2), ("--settings", 3, "--outputs", 2)):
        suggested_option = re.search(
            r"--axes [\w,]+", cli.get_refusal("maximize", path, *BELL_OPTIONS, *sizes)
        )[0]
        assert (
            cli.run_json("maximize", path, *BELL_OPTIONS, *sizes, *suggested_option.split())[
                "value"
            ]
            == 4
        )
    path = tmp_path / "rows.csv"
    path.write_text("a,b,x,y,coefficient\n0,0,0,0,1\n0,0,1,1,1\n0,0,2,0,1\n")
    with pytest.raises(nl.InputError, match="given 2 settings, but has 3"):
        nl.maximize(path, BELL.resized(2, 2))


def test_size_variables_in_a_matlab_file_are_used(cli, tmp_path):
    path = tmp_path / "chained.mat"
    sizes = {"settings": [3, 3], "outputs": [2, 2]}
    savemat(
        path,
        {
            "chained": np.einsum(
                "xy,a,b->abxy", build_chained_correlators(3), OUTPUT_SIGNS, OUTPUT_SIGNS
            ),
            **sizes,
        },
    )
    assert cli.run_json("maximize", f"{path}:chained", *BELL_OPTIONS)["value"] == 4
    assert nl.maximize(path, BELL).value == 4
    savemat(path, {"chained": build_chained_correlators(3), **sizes})
    assert nl.maximize(path, BELL, coefficient_form="correlators").value == 4


@pytest.mark.parametrize(
    ("expression", "network", "form", "message"),
    [
        (np.ones((5, 5)), BELL, "collins-gisin", "several sizes"),
        (np.ones((2, 2)), BELL.resized(3), "correlators", "2 outputs"),
        (np.ones((3, 2)), nl.builtin_network("instrumental"), "collins-gisin", "another's output"),
        (np.full((2, 2), np.nan), BELL, "correlators", "finite"),
        (np.ones((2, 2)), BELL, "correlator", "Did you mean"),
        ("E00", BELL, "correlators", "applies to"),
    ],
)
def test_an_inapplicable_form_is_rejected(expression, network, form, message):
    with pytest.raises(nl.InputError, match=message):
        nl.maximize(expression, network, coefficient_form=form)


@pytest.mark.parametrize("first_row", ["-2 -1 0", ", -2, -1, 0", "B0 B1 B2"])
def test_a_first_row_without_its_corner_entry_is_rejected(tmp_path, first_row):
    path = tmp_path / "matrix.txt"
    separator = ", " if "," in first_row else " "
    path.write_text("\n".join([first_row, *(separator.join(map(str, row)) for row in I3322[1:])]))
    with pytest.raises(nl.InputError):
        nl.maximize(path, BELL, coefficient_form="collins-gisin")
