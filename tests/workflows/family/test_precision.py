"""How the precision of a sweep's tables affects its threshold."""

import json

import numpy as np
import pytest

import tfnetlocal as nl

BELL = nl.builtin_network("bell")
A, B, X, Y = np.indices(BELL.shape)
SIGNS = (-1) ** (A + B + X * Y)
PAULI_Z = np.diag([1, -1])
PAULI_X = np.array([[0, 1], [1, 0]])


def measure_state(state_angle, alice_angles, bob_angles, **noise):
    """cos|00⟩ + sin|11⟩, measured at these angles from Z."""
    measurements = {
        party: nl.observable([np.cos(t) * PAULI_Z + np.sin(t) * PAULI_X for t in angles])
        for party, angles in (("A", alice_angles), ("B", bob_angles))
    }
    state = [np.cos(state_angle), 0, 0, np.sin(state_angle)]
    return nl.born(BELL, states={"shared": state}, measurements=measurements, **noise)


def sample_counts(table, trial_count, seed):
    counts = np.random.default_rng(seed).multinomial(trial_count, np.reshape(table, (4, 4)).T)
    return nl.Behavior.from_counts(counts.T.reshape(BELL.shape), BELL)


def sweep_visibility(table, start=0.0):
    return nl.sweep(table, visibility=np.linspace(start, 1, 4), effort="quick", tolerance=0.02)


@pytest.mark.parametrize("round_table", [lambda p: p.round(4), np.float32, lambda p: p.round(3)])
def test_rounded_table_has_threshold_within_its_error(round_table):
    exact_table = measure_state(0.6, (0.1, 1.5), (0.75, -0.7)).probabilities
    table = nl.Behavior(round_table(exact_table), BELL)
    assert np.abs(table.nearest_valid - table.probabilities).max() > 1e-9
    result = sweep_visibility(table)
    assert (
        abs(result.threshold - 2 / np.sum(SIGNS * exact_table))
        < result.lift_off.threshold_error
        < 5e-3
    )
    assert "uniform" in str(result)


@pytest.mark.parametrize(
    ("visibility", "expected_shapes"),
    [(0.5, {"never-lifts-off"}), (0.5**0.5, {"never-lifts-off", "within-error"})],
)
def test_local_counts_have_no_threshold(visibility, expected_shapes):
    table = nl.catalog.chsh(visibility).probabilities
    shapes = {
        sweep_visibility(sample_counts(table, 10_000, seed)).lift_off.shape for seed in range(3)
    }
    assert shapes == expected_shapes


def test_sweep_stored_without_precision_is_refitted(tmp_path):
    exact_table = measure_state(0.6, (0.1, 1.5), (0.75, -0.7)).probabilities
    table = nl.Behavior(exact_table.round(4), BELL)
    options = {"visibility": [0, 1 / 3, 2 / 3, 1], "tolerance": 1, "out": tmp_path}
    threshold = nl.sweep(table, **options).threshold
    for file in tmp_path.rglob("result.json"):
        record = json.loads(file.read_text()) | {"format": 1}
        if record["kind"] == "fit":
            record["target"] |= {"precision": None, "measured": False}
        file.write_text(json.dumps(record))
    assert not nl.load(tmp_path).complete
    assert nl.sweep(table, **options).threshold == pytest.approx(threshold)
    assert [point.matches for point in nl.load(tmp_path).points] == [True, True, True, False]


def test_table_rounded_across_facet_has_no_threshold():
    table = nl.Behavior(np.where(SIGNS > 0, 0.3751, 0.1249).round(4), BELL)
    assert sweep_visibility(table).threshold == pytest.approx(0.5 / 0.5004)
    table = nl.Behavior(np.where(X + Y == 0, table.probabilities, 0.25 + SIGNS / 8).round(4), BELL)
    assert sweep_visibility(table).lift_off.shape == "within-error"


def test_quantum_counts_have_threshold_with_sampling_error():
    target = sample_counts(nl.catalog.chsh().probabilities, 1000, 0)
    result = sweep_visibility(target, 0.5)
    chsh_value = np.sum(SIGNS * target.probabilities)
    assert result.threshold == pytest.approx(2 / chsh_value)
    # Each of the four correlators has a variance of (1 - 1/2) / 1000.
    expected_error = 2 / chsh_value**2 * np.sqrt(4 * 0.5 / 1000)
    assert result.lift_off.threshold_error == pytest.approx(expected_error, rel=0.12)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_signaling_is_reported_and_gives_no_threshold(is_sampled):
    table = 0.9 * nl.catalog.chsh().probabilities + 0.1 * (A == Y) / 2
    lift_off = sweep_visibility(
        sample_counts(table, 10_000, 0) if is_sampled else nl.Behavior(table, BELL)
    ).lift_off
    assert (lift_off.shape, lift_off.threshold) == ("breaks-wiring", None)
    assert "signal" in lift_off.message


def test_eberhard_threshold_equals_chsh_crossing():
    def build_eberhard_table(detection):
        return measure_state(
            0.01, (-0.00132, 0.199), (0.00132, -0.199), detection=detection, lost=0
        )

    def compute_chsh(detection):
        return np.sum(SIGNS * build_eberhard_table(detection).probabilities)

    # CHSH - 2 is a·η + b·η².
    a, b = np.linalg.solve([[0.5, 0.25], [1, 1]], [compute_chsh(0.5) - 2, compute_chsh(1) - 2])
    assert -a / b == pytest.approx(0.66816, abs=1e-5)
    result = nl.sweep(build_eberhard_table, detection=[0.6, 0.8, 0.9, 1], effort="quick")
    assert result.threshold == pytest.approx(-a / b, abs=1e-6)
