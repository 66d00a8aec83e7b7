"""P-values and standard errors for the counts of a contextuality scenario."""

import numpy as np

from tfnetlocal.contextuality.fraction import (
    AssignmentOracle,
    count_assignments,
    find_strongest_inequality,
)
from tfnetlocal.contextuality.inequality import (
    ContextGradients,
    NoncontextualityInequality,
    build_overlaps,
)
from tfnetlocal.contextuality.scenario import Scenario
from tfnetlocal.core.context import Deadline, RunContext
from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.bell_statistics import can_run_bell_test, run_bell_test
from tfnetlocal.stats.calibration import average_log_wealth, convert_to_p_value, split_counts
from tfnetlocal.stats.independence import DETECTION_LEVEL, compute_independence_p_value
from tfnetlocal.stats.polytope import run_polytope_test
from tfnetlocal.stats.sample import PSEUDOCOUNT, IndependenceConstraint, Sample

# The likelihood-ratio test scores every assignment thousands of times.
_MAX_LIKELIHOOD_TEST_ASSIGNMENTS = 1 << 14
# Each fold chooses one inequality. A cycle's has only signs to choose, and needs fewer trials.
_FOLD_COUNT = 4
_CYCLE_FOLD_COUNT = 10
# The maximum fraction of the wealth that one trial may lose.
_MAX_LOSS = 0.9


def compute_contextuality_p_value(scenario: Scenario, deadline: Deadline | None = None) -> float:
    """Test noncontextuality with any disturbance. The result is valid for any number of trials.

    The trials are split into folds. Each fold chooses an inequality, and the other folds bet on
    its violation; see Waudby-Smith and Ramdas, J. R. Stat. Soc. B 86, 1 (2024).
    """
    hypergraph = scenario.hypergraph
    counts = scenario.counts
    fold_count = _CYCLE_FOLD_COUNT if hypergraph.is_cycle else _FOLD_COUNT
    # Splitting in order of count makes the result nearly independent of the order of contexts.
    order = counts.argsort(kind="stable")
    folds = split_counts(counts[order], [1 / fold_count] * fold_count, np.random.default_rng(0))
    log_wealths = []
    for fold in folds[:, order.argsort()]:
        forecast = hypergraph.normalize(fold + PSEUDOCOUNT)
        inequality = find_strongest_inequality(hypergraph, forecast, deadline)
        log_wealths.append(_bound_log_wealth(inequality, forecast, (counts - fold).astype(float)))
    return convert_to_p_value(float(average_log_wealth(log_wealths)))


def _bound_log_wealth(
    inequality: NoncontextualityInequality, forecast: FloatArray, counts: FloatArray
) -> float:
    """Return a lower bound on the log wealth from betting on `counts` against `inequality`.

    The violation is the minimum of several linear functions of the table, and for a noncontextual
    source one of them is at most 0. Each trial multiplies the wealth by 1 + y, where y is the stake
    times that function's gradient, minus its mean under `forecast`, over the context's trials.
    The function is unknown, so the maximum of Σ y − log(1 + y) over all of them is subtracted.
    The wealth is averaged over stakes that decrease by factors of 2.
    """
    hypergraph = inequality.hypergraph
    context_counts = [table.ravel() for table in hypergraph.split_tables(counts)]
    if not (inequality.flat.any() and all(table.any() for table in context_counts)):
        return 0.0
    gradient_cases = list(inequality.enumerate_gradients())
    # For each context, the minimum and maximum of y at a stake of 1: [2, cases, events].
    unit_returns = []
    variance_bound = 0.0
    for (_, gradients, slack), expected, observed in zip(
        gradient_cases, hypergraph.split_tables(forecast), context_counts, strict=True
    ):
        centered = gradients - gradients @ expected.reshape(-1, 1)
        returns = (centered + np.array([[-slack], [slack]])) / observed.sum()
        unit_returns.append(returns)
        variance_bound += observed.sum() * np.ptp(returns) ** 2 / 4
    max_stake = _MAX_LOSS / max(np.abs(returns).max() for returns in unit_returns)
    # A smaller stake is optimal only for a violation within about two standard errors.
    stake_count = max(np.log2(max_stake * variance_bound**0.5 / 2), 1)
    violation = inequality.compute_violation(hypergraph.normalize(counts))
    log_wealths = []
    for stake in max_stake / 2 ** np.arange(stake_count):
        losses = [
            (stake * returns - np.log1p(stake * returns)).max(0) @ observed
            for returns, observed in zip(unit_returns, context_counts, strict=True)
        ]
        log_wealths.append(stake * violation - _bound_total_loss(gradient_cases, losses))
    return float(average_log_wealth(log_wealths))


def _bound_total_loss(gradient_cases: list[ContextGradients], losses: list[FloatArray]) -> float:
    """Return an upper bound on the contexts' total loss, given the loss in each of their cases.

    Each outcome has its minimum probability in only one context. Any non-negative Lagrange
    multipliers for that constraint give a bound; here, the loss that a minimum adds to case 0.
    """
    multipliers: dict[tuple[str, int], float] = {}
    for (outcomes, _, _), loss in zip(gradient_cases, losses, strict=True):
        for bit, outcome in enumerate(outcomes):
            multipliers[outcome] = max(multipliers.get(outcome, 0), loss[1 << bit] - loss[0])
    dual_bound = sum(multipliers.values())
    for (outcomes, _, _), loss in zip(gradient_cases, losses, strict=True):
        bits = (np.arange(len(loss))[:, None] >> np.arange(len(outcomes))) & 1
        dual_bound += (loss - bits @ [multipliers[outcome] for outcome in outcomes]).max()
    unconstrained_bound = sum(loss.max() for loss in losses)
    return float(min(dual_bound, unconstrained_bound))


def compute_violation_error(scenario: Scenario, inequality: NoncontextualityInequality) -> float:
    """Return the standard error of the violation of a fixed `inequality`, by the delta method."""
    gradient = inequality.compute_violation_gradient(scenario.flat)
    return _create_sample(scenario).compute_standard_error(gradient)


def compute_disturbance_p_value(scenario: Scenario) -> float:
    """Test that every overlap has the same distribution in all of its contexts."""
    sample = _create_sample(scenario)
    constraints = _build_no_disturbance_constraints(scenario, sample)
    table = scenario.hypergraph.project_on_constraints(scenario.flat)
    return compute_independence_p_value(sample, constraints, table, np.random.default_rng(0))


def compute_undisturbed_p_value(scenario: Scenario, deadline: Deadline) -> float | None:
    """Test noncontextuality with no disturbance, by the test that `fit` applies to a Bell table.

    It needs fewer trials than `p_value`. Returns None if the scenario is acyclic or too large, or
    if disturbance is detected.
    """
    hypergraph = scenario.hypergraph
    if hypergraph.is_acyclic:
        return None
    context = RunContext(deadline=deadline)
    behavior = scenario.bell_behavior
    if behavior is not None and can_run_bell_test(behavior.network):
        return None if behavior.violates_constraints else run_bell_test(behavior, context).p_value
    if count_assignments(hypergraph) > _MAX_LIKELIHOOD_TEST_ASSIGNMENTS:
        return None
    signaling_p_value = compute_disturbance_p_value(scenario)
    if signaling_p_value < DETECTION_LEVEL:
        return None
    sample = _create_sample(scenario)
    constraints = _build_no_disturbance_constraints(scenario, sample)
    oracle = AssignmentOracle(hypergraph)
    return run_polytope_test(sample, oracle, constraints, signaling_p_value, context).p_value


def _create_sample(scenario: Scenario) -> Sample:
    event_counts = np.diff(scenario.hypergraph.starts)
    return Sample(scenario.counts, np.repeat(np.arange(len(event_counts)), event_counts))


def _build_no_disturbance_constraints(
    scenario: Scenario, sample: Sample
) -> list[IndependenceConstraint]:
    constraints = []
    for overlap in build_overlaps(scenario.hypergraph, scenario.flat):
        events = np.concatenate([copy.events for copy in overlap.copies])
        outcomes = np.concatenate([copy.outcomes for copy in overlap.copies])
        constraints.append(IndependenceConstraint(events, sample.contexts[events], outcomes))
    return constraints
