"""The quantum bound of a noncontextuality inequality, against closed forms and explicit models."""

import json
import math
from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.contextuality import catalog
from tfnetlocal.core.errors import InputError, RunError


def build_cycle(length, correlator=1.0, **options):
    """Equal correlators, of which the last has the opposite sign."""
    moments = [0] * length + [correlator] * (length - 1) + [-correlator]
    return nl.Scenario.from_moments(moments, **options)


def compute_cycle_maximum(length):
    """Araújo et al., Phys. Rev. A 88, 022118 (2013)."""
    cosine = math.cos(math.pi / length)
    return length * ((3 * cosine - 1) / (1 + cosine) if length % 2 else cosine)


@pytest.fixture(scope="module")
def box_result():
    return nl.check_contextuality(catalog.pr_box(), quantum_bound=True)


@pytest.mark.parametrize(
    ("scenario", "maximum", "is_exceeded"),
    [
        (catalog.kcbs(), 4 * math.sqrt(5) - 5, False),
        (catalog.peres_mermin(), 6, False),
        *((build_cycle(length), compute_cycle_maximum(length), True) for length in (3, 6, 7, 12)),
    ],
)
def test_the_bound_is_just_above_the_maximum(scenario, maximum, is_exceeded):
    result = nl.check_contextuality(scenario, quantum_bound=True)
    bound = result.quantum_bound
    assert maximum - 1e-14 <= bound.value <= maximum + 1e-6
    assert result.exceeds_quantum_bound is is_exceeded
    witness = json.loads(json.dumps(bound.certificate))
    assert nl.verify(witness).bound == bound.value
    assert nl.verify(witness, target=scenario).valid is is_exceeded


def test_a_model_with_three_outcomes_respects_the_bound():
    result = nl.check_contextuality(nl.catalog.cglmp(d=3), quantum_bound=True)
    assert result.inequality.bound < result.inequality.value <= result.quantum_bound.value
    assert result.exceeds_quantum_bound is False


def test_an_acyclic_scenario_has_the_bound_zero():
    scenario = nl.Scenario([("AB", [0.5, 0, 0, 0.5]), ("BC", [0.5, 0, 0, 0.5])])
    bound = nl.check_contextuality(scenario, quantum_bound=True).quantum_bound
    assert bound.value == nl.verify(bound.certificate).bound == 0


def test_only_an_excess_beyond_precision_and_disturbance_is_reported(box_result):
    # The left side is 2.84, and the allowance for the shifted marginal is 0.1.
    tables = [(c.observables, c.probabilities) for c in build_cycle(4, 0.71).contexts]
    shifted_table = tables[0][1] + [[0.025, 0.025], [-0.025, -0.025]]
    runs = {
        "above": build_cycle(4, 0.7072, precision=1e-6),
        "below": build_cycle(4, 0.7071, precision=1e-6),
        "imprecise": build_cycle(4, 0.7072, precision=1e-4),
        "disturbed": nl.Scenario([(tables[0][0], shifted_table), *tables[1:]], precision=1e-6),
        "counts": nl.Scenario([(names, (400 * table).round()) for names, table in tables]),
    }
    results = nl.check_contextuality(runs, quantum_bound=True).runs
    expected = [True, False, False, False, None]
    assert [result.exceeds_quantum_bound for result in results.values()] == expected
    assert "could explain" in str(results["imprecise"])
    assert "no p-value" in str(results["counts"])
    witness = box_result.quantum_bound.certificate
    assert nl.verify(witness, target=runs["above"]).verdict == "incompatible"
    for target in (runs["below"], runs["imprecise"], runs["counts"], catalog.kcbs()):
        assert not nl.verify(witness, target=target)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("bound", lambda bound: str(Fraction(bound) - Fraction(1, 10**6))),
        ("scale", lambda scale: f"-{scale}"),
        ("vectors", lambda vectors: vectors[1:]),
        ("rows", lambda rows: rows[::-1]),
        ("coefficients", lambda tables: [[["2", "-1"], ["-1", "1"]], *tables[1:]]),
        ("contexts", lambda contexts: [*contexts[:-1], ["3", "other"]]),
        ("events", lambda _: [{"variables": [0, 2], "weights": ["0"] * 4}]),
        ("format", lambda _: 2),
        ("verdict", lambda _: "contextual"),
    ],
)
def test_a_changed_witness_is_rejected(box_result, key, change):
    witness = box_result.quantum_bound.certificate
    outcomes = witness["outcomes"] | {"other": 2}
    assert nl.verify(witness | {"outcomes": outcomes})
    assert not nl.verify(witness | {"outcomes": outcomes, key: change(witness.get(key))})


def test_unsupported_requests_raise_errors():
    with pytest.raises(InputError, match="2 rows"):
        nl.check_contextuality(np.zeros((2, 8)), quantum_bound=True)
    with pytest.raises(InputError, match="201 rows"):
        nl.check_contextuality(build_cycle(200), quantum_bound=True)
    with pytest.raises(RunError):
        nl.check_contextuality(catalog.kcbs(), quantum_bound=True, time_limit=1e-9)


def test_the_command_saves_a_witness_that_verifies(cli, tmp_path):
    path = tmp_path / "witness.json"
    assert "quantum_bound" not in cli.run_json("context", "check", "pr-box")
    assert "--quantum-bound" in cli.get_refusal("context", "check", "pr-box", "--out", path)
    data = cli.run_json("context", "check", "pr-box", "--quantum-bound", "--out", path)
    assert data["quantum_bound"] == pytest.approx(math.sqrt(8), abs=1e-6)
    assert data["exceeds_quantum_bound"]
    assert cli.run_json("verify", path, "--target", "pr-box")["verdict"] == "incompatible"
    assert cli.run("verify", path, "--target", "pr-box", "-p", "visibility=0.7").exit_code == 1
