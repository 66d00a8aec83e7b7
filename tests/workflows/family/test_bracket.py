import json
import shutil
from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tests.paths import STORED
from tfnetlocal.certificates.verification import verify
from tfnetlocal.workflows.family.bracket import bracket

BELL = nl.builtin_network("bell")


@pytest.fixture(scope="module")
def chsh_bracket():
    return bracket(nl.catalog.chsh, visibility=(1, 0.5), effort="quick")


def test_chsh_threshold_lies_between_verified_certificates(chsh_bracket):
    assert (
        chsh_bracket.proved_local
        <= chsh_bracket.last_match
        < 2**-0.5
        < chsh_bracket.proved_nonlocal
    )
    assert chsh_bracket.proved_nonlocal - chsh_bracket.proved_local <= 0.001
    for verdict, value in (
        ("local", chsh_bracket.proved_local),
        ("nonlocal", chsh_bracket.proved_nonlocal),
    ):
        assert (
            verify(chsh_bracket.certificates[verdict], target=nl.catalog.chsh(value)).verdict
            == verdict
        )
    assert "added locally" in str(chsh_bracket)


def test_saved_bracket_loads_only_with_valid_certificates(chsh_bracket, tmp_path):
    run_directory = chsh_bracket.save(tmp_path / "run")
    loaded = nl.load(run_directory)
    assert loaded.to_json() == chsh_bracket.to_json()
    labels = loaded.plot().axes[0].get_legend_handles_labels()[1]
    assert f"proved nonlocal: {chsh_bracket.proved_nonlocal}" in labels
    (run_directory / "local.json").write_text(json.dumps(chsh_bracket.certificates["nonlocal"]))
    with pytest.raises(nl.InputError, match="does not prove"):
        nl.load(run_directory)


def test_bracket_with_local_upper_end():
    result = bracket(build_noisy_box, noise=(0, 1), effort="quick", tolerance=0.02)
    assert 0.48 <= result.proved_nonlocal < 0.5 <= result.proved_local <= 0.52


def test_ghz_bracket_agrees_with_published_bounds():
    result = bracket(nl.catalog.ghz, visibility=(0, 0.38), effort="quick", tolerance=0.02)
    assert 0.34 < result.proved_local <= result.last_match < 0.36629
    assert 0.36214 < result.proved_nonlocal < result.proved_local + 0.02


def test_one_sided_range_has_one_certificate():
    local_result = bracket(nl.catalog.chsh, visibility=(0.1, 0.6), effort="quick")
    assert (local_result.proved_local, local_result.proved_nonlocal) == (0.6, None)
    nonlocal_result = bracket(nl.catalog.chsh, visibility=(0.8, 1), effort="quick")
    assert (
        nonlocal_result.proved_local,
        nonlocal_result.last_match,
        nonlocal_result.proved_nonlocal,
    ) == (None, None, 0.8)


def test_counts_and_invalid_parameters_are_rejected():
    counts = nl.Behavior.from_counts(np.ones((2, 2, 2)), nl.catalog.ghz().network)
    with pytest.raises(nl.InputError, match="finite sample"):
        bracket(counts, visibility=(0, 1))
    with pytest.raises(nl.InputError, match="does not take"):
        bracket(lambda **_: nl.catalog.w(), visibility=(0, 1), dimensions={"alpha": 2})
    with pytest.raises(nl.InputError, match="two ends"):
        bracket(nl.catalog.ghz, visibility=(0, 0.5, 1))


def build_noisy_box(noise):
    a, b, x, y = np.indices(BELL.shape)
    correlators = (1 - Fraction(str(noise))) * (-1) ** (a + b + x * y).astype(object)
    return nl.Behavior((1 + correlators) / 4, BELL)


@pytest.mark.parametrize("source", ["catalog", "function", "format 1"])
def test_load_rejects_replaced_value_or_certificate(chsh_bracket, source, tmp_path):
    run_directory = tmp_path / "run"
    if source == "format 1":
        shutil.copytree(STORED / "0.1.0/bracket", run_directory)
    elif source == "catalog":
        chsh_bracket.save(run_directory)
    else:
        bracket(build_noisy_box, noise=(0, 1), effort="quick", tolerance=0.1).save(run_directory)
    other_target = build_noisy_box(1) if source == "function" else nl.catalog.chsh(0.1)
    record = json.loads((run_directory / "result.json").read_text())
    assert nl.load(run_directory).proved_local == record["proved_local"]
    replacements = {
        "result.json": record | {"proved_local": 0.9},
        "local.json": nl.prove(other_target).certificate,
    }
    for file, content in replacements.items():
        original = (run_directory / file).read_text()
        (run_directory / file).write_text(json.dumps(content))
        with pytest.raises(nl.InputError, match="does not prove"):
            nl.load(run_directory)
        (run_directory / file).write_text(original)


def test_bracket_of_table_rounded_to_four_decimals():
    noise = nl.LocalModel.random(nl.builtin_network("bell"), 3, seed=0)
    table = 0.95 * nl.catalog.chsh().probabilities + 0.05 * noise.probabilities()
    a, b, x, y = np.indices(table.shape)
    threshold = 2 / np.sum((-1) ** (a + b + x * y) * table)
    result = bracket(
        nl.Behavior(table.round(4), noise.network), visibility=(0.5, 1), effort="quick"
    )
    assert threshold - 0.001 < result.proved_local < threshold + 1e-4
    assert threshold < result.proved_nonlocal < threshold + 0.001


def test_timeout_returns_partial_bracket(tmp_path):
    result = bracket(nl.catalog.chsh, visibility=(0.5, 1), time_limit=1e-9)
    assert (result.proved_local, result.proved_nonlocal) == (None, None)
    assert "time limit" in str(nl.load(result.save(tmp_path / "run")))


def test_interrupt_holds_partial_bracket(tmp_path):
    def interrupt(fraction, status):
        if status.endswith("nonlocal"):
            raise KeyboardInterrupt

    with pytest.raises(nl.Interrupted) as exception_info:
        bracket(build_noisy_box, noise=(0, 1), effort="quick", progress=interrupt)
    loaded = nl.load(exception_info.value.result.save(tmp_path / "run"))
    assert (loaded.proved_local, loaded.proved_nonlocal) == (0.5, None)
    assert "Interrupted" in str(loaded)


def test_nonlocal_end_reports_robustness_radius(chsh_bracket):
    expected = (chsh_bracket.proved_nonlocal * 8**0.5 - 2) / 16
    assert 0.9 * expected < chsh_bracket.to_json()["robustness_radius"] < expected
    assert f"even with an error of {chsh_bracket.robustness_radius} in each entry" in str(
        chsh_bracket
    )
    assert chsh_bracket.to_json()["changes"] == 1
    assert "monotonic" not in str(chsh_bracket)


def test_first_of_several_crossings_is_bracketed():
    def build_wave(t):
        """Nonlocal for 1 < t < 3, and much more so above 6."""
        return build_noisy_box(
            round(float(np.interp(t, [0, 2, 4, 6, 10], [0.6, 0.4, 0.6, 0.5, 0])), 9)
        )

    result = bracket(build_wave, t=(0, 10), effort="quick", tolerance=0.1)
    assert 0.9 <= result.proved_local <= 1 < result.proved_nonlocal <= 1.1
    assert result.to_json()["changes"] == 3
    assert "is not monotonic" in str(result)


def test_bracket_with_local_interior():
    def build_valley(t):
        return build_noisy_box(round(1 - abs(t), 9))

    result = bracket(build_valley, t=(-0.9, 1), effort="quick", tolerance=0.02)
    assert -0.52 <= result.proved_nonlocal < -0.5 <= result.proved_local <= -0.48
    assert "may not be monotonic" in str(result)


def edit_json(file, edit):
    data = json.loads(file.read_text())
    edit(data)
    file.write_text(json.dumps(data))


def rename_target(run_directory, name):
    edit_json(run_directory / "result.json", lambda record: record.update(target=name))
    edit_json(
        run_directory / "sweep/result.json", lambda record: record["definition"].update(name=name)
    )


@pytest.fixture(scope="module")
def box_run(tmp_path_factory):
    result = bracket(build_noisy_box, noise=(0, 1), effort="quick", tolerance=0.1)
    return result.save(tmp_path_factory.mktemp("box") / "run")


@pytest.mark.parametrize("source", ["0.1.0/bracket", "0.2.0/bracket", "function"])
@pytest.mark.parametrize(
    "change",
    [{"target": "w"}, {"parameter": "x"}, {"last_match": 0.99}, "rename", "delete"],
    ids=str,
)
def test_load_rejects_edited_run(box_run, source, change, tmp_path):
    run_directory = shutil.copytree(
        box_run if source == "function" else STORED / source, tmp_path / "run"
    )
    assert not nl.load(run_directory).unchecked
    if change == "rename":
        rename_target(run_directory, "w")
    elif change == "delete":
        (run_directory / "nonlocal.json").unlink()
    else:
        edit_json(run_directory / "result.json", lambda record: record.update(change))
    with pytest.raises(nl.InputError):
        nl.load(run_directory)


def test_keys_without_certificate_are_marked_unchecked(box_run, tmp_path):
    run_directory = shutil.copytree(STORED / "0.2.0/float64-bracket", tmp_path / "renamed")
    assert not nl.load(run_directory).unchecked
    rename_target(run_directory, "other.npy")
    assert "target" in nl.load(run_directory).to_json()["unchecked"]

    run_directory = shutil.copytree(box_run, tmp_path / "format-1")
    edit_json(run_directory / "result.json", lambda record: record.update(format=1))
    edit_json(run_directory / "local.json", lambda certificate: certificate.pop("family"))
    loaded = nl.load(nl.load(run_directory).save(tmp_path / "copy"))
    assert "proved_local" in loaded.unchecked
    assert "unchecked" in str(loaded)


def test_quantum_bracket_encloses_tsirelson_and_loads_only_with_its_kinds(tmp_path):
    result = bracket(
        build_noisy_box, noise=(0, 1), source_kinds="quantum", effort="quick", tolerance=0.02
    )
    assert 0.287 < result.proved_incompatible < 1 - 2**-0.5
    assert 0.5 <= result.proved_compatible < 0.51
    assert result.proved_local is result.proved_nonlocal is None
    run_directory = result.save(tmp_path / "run")
    file_names = {file.name for file in run_directory.glob("*.json")}
    assert file_names == {"compatible.json", "incompatible.json", "result.json"}
    assert "nonlocal" not in json.dumps([result.to_json(), str(result)])
    assert nl.load(run_directory).to_json() == result.to_json()
    edit_json(
        run_directory / "result.json",
        lambda record: record.update(source_kinds={"shared": "no-signalling"}),
    )
    with pytest.raises(nl.InputError, match="does not prove"):
        nl.load(run_directory)


def test_no_signaling_bracket_is_compatible_beyond_the_last_local_model(cli):
    options = ["--source-kind", "no-signalling", "--effort", "quick", "--tolerance", 0.1]
    report = cli.run_json("bracket", "chsh", "--vary", "visibility=0.5:1", *options)
    assert (report["proved_compatible"], report["proved_incompatible"]) == (1, None)


def test_full_network_threshold_is_found_before_any_fit(tmp_path):
    def interrupt(fraction, status):
        if not status.startswith("proving"):
            raise KeyboardInterrupt

    with pytest.raises(nl.Interrupted) as exception_info:
        bracket(
            nl.catalog.elegant_swapping,
            visibility=(0.894, 0.895),
            full_network=True,
            copies=1,
            tolerance=0.002,
            progress=interrupt,
        )
    loaded = nl.load(exception_info.value.result.save(tmp_path / "run"))
    assert 2 / 5**0.5 < loaded.to_json()["proved_full_network_nonlocal"] <= 0.895
