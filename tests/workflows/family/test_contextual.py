import json
import shutil

import numpy as np
import pytest

import tfnetlocal as nl
from tests.paths import STORED
from tfnetlocal.contextuality.catalog import kcbs, peres_mermin, pr_box

KCBS_VISIBILITY = 3 / (4 * 5**0.5 - 5)


def test_kcbs_sweep_finds_threshold_and_is_repeatable(cli, tmp_path):
    command = ("sweep", "kcbs", "--vary", "visibility=0.5:1:6", "--out", tmp_path / "run")
    report = cli.run_json(*command)
    assert report["threshold"] == pytest.approx(KCBS_VISIBILITY, abs=1e-6)
    assert report["points"][-1]["fraction"] == pytest.approx(2 * 5**0.5 - 4)
    assert cli.run_json(*command) == report
    assert "another sweep" in cli.get_refusal(*command, "-p", "efficiency=0.9")
    loaded = nl.load(tmp_path / "run")
    assert loaded.threshold == report["threshold"]
    assert loaded.plot().axes[0].get_xlabel() == "visibility"


def test_bracket_encloses_peres_mermin_efficiency_threshold():
    result = nl.bracket(peres_mermin, efficiency=(1, 0), tolerance=1e-4)
    assert (
        result.proved_local
        < (2 / 3) ** (1 / 3)
        < result.proved_nonlocal
        < result.proved_local + 1e-4
    )


def test_rounding_separates_first_contextual_from_threshold():
    rounded_scenario = nl.Scenario(
        (context.observables, context.probabilities.round(3)) for context in kcbs().contexts
    )
    result = nl.sweep(rounded_scenario, visibility=[0, 1])
    assert result.threshold + 1e-3 < result.first_contextual
    assert KCBS_VISIBILITY < result.first_contextual < KCBS_VISIBILITY + 0.005


def test_constant_range_and_map_have_no_threshold():
    assert nl.sweep(kcbs, visibility=[0.8, 1]).threshold is None
    result = nl.sweep(kcbs, visibility=[0.7, 1], efficiency=[0.5, 1])
    assert [point["verdict"] == "contextual" for point in result.points] == [False] * 3 + [True]
    assert result.figures()


def test_interrupt_saves_checked_points(tmp_path):
    def interrupt(fraction, status):
        if fraction >= 0.5:
            raise KeyboardInterrupt

    options = {"visibility": [0, 0.5, 0.8, 1], "out": tmp_path / "run"}
    with pytest.raises(nl.Interrupted):
        nl.sweep(kcbs, progress=interrupt, **options)
    assert len(nl.load(tmp_path / "run").points) == 2
    nl.sweep(kcbs, **options)
    assert nl.load(tmp_path / "run").complete


def test_locked_directory_is_rejected(tmp_path):
    def start_second_sweep(fraction, status):
        nl.sweep(kcbs, visibility=[0.8, 1], out=tmp_path)

    with pytest.raises(nl.InputError, match="Another process"):
        nl.sweep(kcbs, visibility=[0.8, 1], out=tmp_path, progress=start_second_sweep)
    assert nl.sweep(kcbs, visibility=[0.8, 1], out=tmp_path).complete
    with pytest.raises(nl.InputError, match="different points"):
        nl.sweep(kcbs, visibility=[0.9, 1], out=tmp_path)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (nl.sweep, {"method": "mlp"}),
        (nl.sweep, {"loss": "kl"}),
        (nl.sweep, {"seed": 1}),
        (nl.sweep, {"symbols": 4}),
        (nl.sweep, {"dimensions": 2}),
        (nl.sweep, {"client": object()}),
        (nl.sweep, {"worker_wait": 5}),
        (nl.sweep, {"tolerance": 0.1, "efficiency": [0.9, 1]}),
        (nl.bracket, {"copies": 2}),
        (nl.bracket, {"seed": 1}),
    ],
)
def test_search_options_are_rejected_for_scenarios(function, options):
    with pytest.raises(nl.InputError, match=f"cannot use {next(iter(options))}"):
        function(kcbs, visibility=[0.5, 1], **options)


@pytest.mark.parametrize("function", [nl.sweep, nl.bracket])
@pytest.mark.parametrize(("effort", "tolerance"), [("quick", 1e-6), ("deep", 1e-8)])
def test_effort_sets_default_tolerance(function, effort, tolerance):
    result = function(kcbs, visibility=(0, 1), effort=effort)
    assert tolerance / 2 <= result.proved_nonlocal - result.proved_local <= tolerance


def test_saved_certificates_verify_only_at_their_values(cli, tmp_path):
    run_directory = tmp_path / "run"
    report = cli.run_json("bracket", "kcbs", "--vary", "visibility=0.5:1", "--out", run_directory)
    assert report["proved_local"] < KCBS_VISIBILITY < report["proved_nonlocal"]
    assert report["proved_nonlocal"] - report["proved_local"] < 1e-7
    assert nl.load(run_directory).to_json()["robustness_radius"] == report["robustness_radius"] > 0
    for verdict, key in (("noncontextual", "proved_local"), ("contextual", "proved_nonlocal")):
        command = ("verify", run_directory / f"{verdict}.json", "--target", "kcbs")
        assert cli.run_json(*command, "-p", f"visibility={report[key]}")["verdict"] == verdict
        assert cli.run(*command, "-p", "visibility=0.7").exit_code == 1


def edit_record(run_directory, **changes):
    record = json.loads((run_directory / "result.json").read_text())
    (run_directory / "result.json").write_text(json.dumps(record | changes))


RECORD_EDITS = [
    {"target": "pr-box"},
    {"names": ["efficiency"]},
    {"threshold": 0.7},
    {"first_contextual": 0.7},
    {"last_noncontextual": 0.9},
]


@pytest.mark.parametrize(
    "changes", [*RECORD_EDITS, {"proved_local": 0.9}, "delete", "swap"], ids=str
)
def test_load_rejects_edited_run(changes, tmp_path):
    run_directory = nl.bracket(kcbs, visibility=(0.5, 1), tolerance=0.01).save(tmp_path / "run")
    if changes == "delete":
        (run_directory / "contextual.json").unlink()
    elif changes == "swap":
        shutil.copy(run_directory / "contextual.json", run_directory / "noncontextual.json")
    else:
        edit_record(run_directory, **changes)
    with pytest.raises(nl.InputError):
        nl.load(run_directory)


@pytest.mark.parametrize("changes", [*RECORD_EDITS, {"target": "data.csv"}], ids=str)
def test_run_without_certificates_is_recertified_or_unchecked(changes, tmp_path):
    run_directory = shutil.copytree(STORED / "0.2.0/contextuality-bracket", tmp_path / "run")
    loaded = nl.load(run_directory)
    assert not loaded.unchecked
    assert nl.verify(loaded.certificates["contextual"], target=kcbs(loaded.proved_nonlocal))
    edit_record(run_directory, **changes)
    loaded = nl.load(nl.load(run_directory).save(tmp_path / "copy"))
    assert (loaded.proved_local, loaded.proved_nonlocal) == (None, None)
    assert "threshold" in loaded.to_json()["unchecked"]
    assert "unchecked" in str(loaded)


@pytest.mark.parametrize("function", [nl.sweep, nl.bracket])
@pytest.mark.parametrize("is_normalized", [False, True], ids=["counts", "frequencies"])
def test_sampled_tables_are_never_noncontextual(function, is_normalized):
    def sample_box(visibility):
        rng = np.random.default_rng(0)
        counts = [
            (context.observables, rng.multinomial(9973, context.probabilities.ravel()))
            for context in pr_box(visibility).contexts
        ]
        return nl.Scenario(
            (names, table / 9973 if is_normalized else table) for names, table in counts
        )

    result = function(sample_box, visibility=(0.1, 0.9), tolerance=0.05)
    assert "noncontextual" not in [point["verdict"] for point in result.points]
    assert result.last_noncontextual is result.last_match is result.proved_local is None
    assert result.first_contextual > 0.5
    assert (result.proved_nonlocal is not None) == is_normalized


def test_violation_within_precision_gives_no_threshold():
    result = nl.bracket(pr_box(0.52).with_precision(0.01), visibility=(0.5, 1))
    assert result.changes == 1
    assert result.threshold is result.proved_nonlocal is None
    assert "no threshold" in str(result)


def test_bounds_belong_to_first_crossing():
    def build_wave(t):
        """It violates within its precision for 1 < t < 3, and beyond it above 7."""
        visibility = np.interp(t, [0, 2, 4, 6, 10], [0.48, 0.52, 0.48, 0.48, 1])
        return pr_box(float(visibility)).with_precision(0.01)

    result = nl.bracket(build_wave, t=(0, 10), tolerance=0.01)
    assert result.proved_local == pytest.approx(1, abs=0.01)
    assert result.first_contextual is None
    assert "not monotonic" in str(result)
