import itertools

import numpy as np
import pytest

from tfnetlocal.bayes.outputs import convert_scenario_to_row
from tfnetlocal.contextuality import cycle
from tfnetlocal.contextuality.catalog import kcbs, mermin_star, peres_mermin, pr_box, yu_oh
from tfnetlocal.contextuality.check import check_scenario
from tfnetlocal.contextuality.fraction import (
    compute_assignment_events,
    compute_assignment_totals,
    solve_inequality_program,
)
from tfnetlocal.contextuality.scenario import Scenario
from tfnetlocal.contextuality.tasks.base import CycleTask
from tfnetlocal.contextuality.tasks.datasets import cycle_data
from tfnetlocal.core.errors import InputError, RunError
from tfnetlocal.networks import catalog
from tfnetlocal.workflows.contextuality import check_contextuality


def sample_counts(scenario, trials, rng):
    return Scenario(
        (context.observables, rng.multinomial(trials, context.probabilities.ravel()))
        for context in scenario.contexts
    )


@pytest.mark.parametrize(
    ("scenario", "fraction"),
    [
        (pr_box(), 1),
        (pr_box(0.5**0.5), 2**0.5 - 1),
        (peres_mermin(), 1),
        (peres_mermin(0.9), 0.7),
        (peres_mermin(2 / 3), 0),
        (mermin_star(0.9), 0.75),
        (kcbs(), 2 * 5**0.5 - 4),
    ],
)
def test_known_contextual_fractions(scenario, fraction):
    inequality = solve_inequality_program(scenario.hypergraph, scenario.flat)
    assert (inequality.value - inequality.bound) / 2 == pytest.approx(fraction, abs=1e-8)
    assert check_scenario(scenario).fraction == pytest.approx(fraction, abs=1e-8)
    assert check_scenario(scenario).contextual == (fraction > 0)


def test_kcbs_threshold():
    assert not check_scenario(kcbs(0.760596)).contextual
    assert check_scenario(kcbs(0.760598)).contextual


@pytest.mark.parametrize("n", [3, 4, 5, 7, 12])
def test_linear_program_and_inequalities_agree_on_random_behaviors(n):
    for row in cycle_data(n, 10, seed=n).rows:
        scenario = Scenario.from_moments(row)
        inequality = solve_inequality_program(scenario.hypergraph, scenario.flat)
        assert inequality.value - inequality.bound == pytest.approx(
            max(cycle.compute_violation(row), 0), abs=1e-7
        )


def test_inequality_for_three_outcomes_holds_for_every_assignment_and_is_tight():
    shifts = {("A0", "B0"): 0, ("A0", "B1"): 0, ("A1", "B0"): 0, ("A1", "B1"): 1}
    tables = {pair: 0.3 * np.roll(np.eye(3), k, 1) + 0.1 / 9 for pair, k in shifts.items()}
    result = check_scenario(Scenario(tables.items()))
    values = []
    for outcomes in itertools.product(range(3), repeat=4):
        assignment = dict(zip(("A0", "A1", "B0", "B1"), outcomes, strict=True))
        terms = zip(shifts, result.inequality.coefficients, strict=True)
        values.append(sum(table[assignment[a], assignment[b]] for (a, b), table in terms))
    assert max(values) == pytest.approx(result.inequality.bound)
    assert result.fraction == pytest.approx(0.8)


def test_the_order_of_contexts_and_of_their_observables_does_not_matter():
    scenario = sample_counts(kcbs(0.9), 500, np.random.default_rng(0))
    tables = [
        (context.observables, (context.probabilities * 500).round())
        for context in scenario.contexts
    ]
    transposed = [(names[::-1], table.T) for names, table in tables]
    shuffled = Scenario([transposed[3], tables[0], transposed[1], tables[4], tables[2]])
    for key in ("violation", "disturbance", "standard_error"):
        assert getattr(check_scenario(shuffled), key) == pytest.approx(
            getattr(check_scenario(scenario), key)
        )


@pytest.mark.parametrize("template", [pr_box(), kcbs(), peres_mermin()])
def test_disturbance_is_never_reported_as_contextuality(template):
    """Fixed outcomes that depend on the context can reach any inequality's maximum."""
    rng = np.random.default_rng(0)
    inequality = check_scenario(template).inequality
    for _ in range(20):
        best = [table + 0.1 * rng.random(table.shape) for table in inequality.coefficients]
        tables = [1 * (table == table.max()) for table in best]
        result = check_scenario(Scenario(zip(template.hypergraph.contexts, tables, strict=True)))
        assert inequality.flat @ result.scenario.flat > inequality.bound
        assert not result.contextual
        assert result.fraction == 0


def test_a_disturbed_correlation_is_disturbance_though_every_mean_agrees():
    equal, opposite = (np.repeat(t[..., None], 2, 2) / 4 for t in (np.eye(2), 1 - np.eye(2)))
    result = check_scenario(Scenario([("ABC", equal), ("ABD", opposite)]))
    assert (result.disturbance, result.contextual) == (2, False)


def test_standard_error_matches_the_deviation_of_repeated_experiments():
    rng = np.random.default_rng(0)
    tables = cycle.to_tables(np.repeat([0.05, -0.7], 5)) + np.array([0, 0.03, -0.03, 0])
    true_scenario = Scenario(((i, (i + 1) % 5), table) for i, table in enumerate(tables))
    results = [check_scenario(sample_counts(true_scenario, 5000, rng)) for _ in range(300)]
    standard_deviation = np.std([result.violation for result in results])
    assert np.mean([result.standard_error for result in results]) == pytest.approx(
        standard_deviation, rel=0.15
    )


def test_six_trials_are_inconclusive():
    same = [1, 0, 0, 1]
    opposite = [0, 1, 1, 0]
    result = check_scenario(Scenario([("AB", same), ("BC", same), ("CA", opposite)]))
    assert result.to_json()["contextual"] is result.significant is False
    assert str(result).startswith("inconclusive")


def test_classifier_input_has_the_corrected_violation_and_flags_disturbance():
    clean = convert_scenario_to_row(
        sample_counts(kcbs(0.9), 10_000, np.random.default_rng(0)), CycleTask(5)
    )
    assert not clean.outside_domain
    assert cycle.compute_violation(clean.row) == pytest.approx(clean.exact.violation)
    disturbed = convert_scenario_to_row(
        Scenario(((i, (i + 1) % 5), [2, 70, 26, 2]) for i in range(5)), CycleTask(5)
    )
    assert disturbed.exact.inequality.value > 3
    assert disturbed.outside_domain
    assert not disturbed.exact.contextual
    assert not cycle.is_contextual(disturbed.row)


@pytest.mark.parametrize(
    ("contexts", "message"),
    [
        ([("AB", [0.3, 0.2, 0.2, 0.2])], "sum to 0.9"),
        ([("AB", [5, -1, 2, 2])], "negative"),
        ([("AB", [5, 1, 2, 2]), ("BC", [0, 0, 0, 0])], "no trials in context"),
        ([("AB", [5, 1, 2, 2]), ("BA", [5, 1, 2, 2])], "given twice"),
        ([("AB", [5, 1, 2, 2]), ("B", [5, 1, 2])], "same outcomes"),
        ([("AB", [5, 1, 2])], "one axis per observable"),
        ([((i, j), [1] * 4) for i in range(40) for j in "AB"], "too large"),
    ],
)
def test_invalid_scenarios_raise_input_error(contexts, message):
    with pytest.raises(InputError, match=message):
        check_scenario(Scenario(contexts))


def test_a_rounded_cycle_on_its_bound_is_undecided_unless_its_digits_are_exact():
    same = [0.417, 0.083, 0.083, 0.417]
    opposite = [0.083, 0.417, 0.417, 0.083]
    contexts = [((i, (i + 1) % 6), same if i else opposite) for i in range(6)]
    result = check_scenario(Scenario(contexts))
    assert (result.verdict, result.contextual) == ("undecided", False)
    assert result.margin == pytest.approx(6 * 4 * 0.0005)
    assert "--exact" in str(result)
    assert check_scenario(Scenario(contexts, exact=True)).verdict == "contextual"
    row = [0] * 6 + [0.667] * 5 + [-0.667]
    for rows in ([row], [row, row]):
        assert not np.any(check_contextuality(rows).contextual)
        assert np.all(check_contextuality(rows, exact=True).contextual)


def test_one_observable_with_opposite_values_in_four_contexts_is_only_disturbance():
    tables = [[500, 500, 0, 0]] * 2 + [[0, 0, 500, 500]] * 2
    result = check_scenario(Scenario((("X", f"Y{i}"), table) for i, table in enumerate(tables)))
    assert (result.verdict, result.fraction, result.p_value) == ("undecided", 0, 1)


def build_boundary_contexts(template, rng, disturbance):
    """A mixture of assignments that reach the bound.

    Each context then maps a random fraction, at most `disturbance`, of every outcome to the first.
    All contexts share the randomness that selects those trials.
    """
    hypergraph = template.hypergraph
    inequality = check_scenario(template).inequality
    tight_indices = np.flatnonzero(
        compute_assignment_totals(hypergraph, inequality.flat) > inequality.bound - 1e-9
    )
    selected_indices = rng.choice(tight_indices, rng.integers(2, 200))
    weights = np.repeat(rng.dirichlet(np.ones(len(selected_indices))), len(hypergraph.contexts))
    flat = np.bincount(
        compute_assignment_events(hypergraph, selected_indices).ravel(),
        weights,
        hypergraph.event_count,
    )
    tables = []
    for table in hypergraph.split_tables(flat):
        for axis, size in enumerate(table.shape):
            fraction = disturbance * rng.random()
            transition_matrix = (1 - fraction) * np.eye(size) + fraction * (np.arange(size) == 0)
            table = np.moveaxis(np.tensordot(table, transition_matrix, (axis, 0)), -1, axis)
        tables.append(table)
    return list(zip(hypergraph.contexts, tables, strict=True))


QUTRIT_SCENARIO = Scenario.from_bell(catalog.cglmp(3))


@pytest.mark.parametrize("template", [kcbs(), peres_mermin(), QUTRIT_SCENARIO, yu_oh()])
@pytest.mark.parametrize("disturbance", [0, 0.2])
def test_rounded_noncontextual_tables_on_the_boundary_are_never_contextual(template, disturbance):
    rng = np.random.default_rng(0)
    violation_count = 0
    stride = 3 if len(template.contexts) > 6 else 1
    for digits in [*range(2, 13), None][::stride]:
        contexts = build_boundary_contexts(template, rng, disturbance)
        assert not check_scenario(Scenario(contexts)).contextual
        rounded = [
            (names, table.round(digits) if digits else np.float32(table))
            for names, table in contexts
        ]
        result = check_scenario(Scenario(rounded))
        assert not result.contextual
        violation_count += result.violation > 0
    if template.hypergraph.is_cycle and not disturbance:
        assert violation_count


@pytest.mark.parametrize("template", [kcbs(), peres_mermin(0.9), QUTRIT_SCENARIO, yu_oh()])
def test_four_decimals_of_a_contextual_table_are_enough(template):
    rounded = Scenario(
        (context.observables, context.probabilities.round(4)) for context in template.contexts
    )
    assert check_scenario(rounded).contextual


def test_with_disturbance_the_program_agrees_with_the_criterion_for_cycles():
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(30):
        noisy = Scenario(
            (
                context.observables,
                0.88 * context.probabilities.ravel() + 0.12 * rng.dirichlet([0.3] * 4),
            )
            for context in pr_box(0.65).contexts
        )
        program_violation = solve_inequality_program(
            noisy.hypergraph, noisy.flat
        ).compute_violation(noisy.flat)
        verdicts.append(check_scenario(noisy).contextual)
        assert (program_violation > 1e-9) == verdicts[-1]
    assert 0 < sum(verdicts) < 30


@pytest.mark.parametrize(("template", "repeat_count"), [(pr_box(), 100), (peres_mermin(), 15)])
def test_undetectable_disturbance_gives_no_false_positives(template, repeat_count):
    """Each observable's means differ by 0.03, and the left side exceeds its bound by their sum."""
    visited_names = set()
    contexts = []
    inequality = check_scenario(template).inequality
    visibility = (inequality.bound + 0.03 * len(template.outcomes)) / inequality.value
    for context in template.with_noise(visibility).contexts:
        signs = 1 - 2 * np.indices(context.probabilities.shape)
        bias = sum(
            sign * (1 if name in visited_names else -1)
            for name, sign in zip(context.observables, signs, strict=True)
        )
        contexts.append((context.observables, context.probabilities + 0.015 * bias / bias.size))
        visited_names |= set(context.observables)
    true_scenario = Scenario(contexts)
    rng = np.random.default_rng(0)
    assert inequality.compute_violation(true_scenario.flat) == pytest.approx(0, abs=1e-9)
    assert not any(
        check_scenario(sample_counts(true_scenario, 3000, rng)).contextual
        for _ in range(repeat_count)
    )


def test_ideal_yu_oh_counts_are_significant():
    result = check_scenario(sample_counts(yu_oh(), 10_000, np.random.default_rng(0)))
    assert result.scenario.trials == 240_000
    assert result.p_value < 1e-9


def test_a_solver_timeout_raises_run_error():
    with pytest.raises(RunError, match="time"):
        check_contextuality(yu_oh(), time_limit=1e-9)


def test_few_trials_are_significant_only_under_the_no_disturbance_assumption():
    result = check_contextuality(sample_counts(kcbs(), 150, np.random.default_rng(0)))
    assert result.undisturbed_p_value < 1e-3 < 0.05 < result.p_value
    assert (result.verdict, result.contextual) == ("undecided", False)
    assert "too weak to detect" in str(result)
