import numpy as np
import pytest

from tfnetlocal.bayes.evaluation import compute_auroc
from tfnetlocal.contextuality.catalog import mermin_star, peres_mermin, pr_box, yu_oh
from tfnetlocal.contextuality.check import check_scenario
from tfnetlocal.contextuality.fraction import compute_assignment_totals
from tfnetlocal.contextuality.scenario import Scenario
from tfnetlocal.contextuality.symmetry import (
    compute_inequality_orbit,
    find_isomorphism,
    find_symmetry_generators,
)
from tfnetlocal.contextuality.tasks.boundary import Boundary
from tfnetlocal.contextuality.tasks.datasets import Dataset, draw_data, resolve_task
from tfnetlocal.contextuality.tasks.scenario_task import ScenarioTask, run_scaling
from tfnetlocal.core.context import RunContext
from tfnetlocal.core.errors import InputError, Interrupted
from tfnetlocal.core.precision import FLOAT64
from tfnetlocal.networks import catalog

QUTRITS = Scenario.from_bell(catalog.cglmp(3))


@pytest.mark.parametrize(
    ("scenario", "visibility"),
    [(peres_mermin(), 2 / 3), (mermin_star(), 3 / 5), (QUTRITS, 0.696152)],
)
def test_the_junction_tree_finds_known_thresholds(scenario, visibility):
    segment = Boundary(scenario.hypergraph).find_crossing(
        scenario.hypergraph.uniform, scenario.flat
    )
    assert segment.crossing == pytest.approx(visibility, abs=1e-6)


@pytest.mark.parametrize("scenario", [peres_mermin(), QUTRITS, yu_oh()])
def test_segments_cross_where_the_contextual_fraction_becomes_positive(scenario):
    hypergraph = scenario.hypergraph
    boundary = Boundary(hypergraph, scenario.flat)
    for segment in boundary.sample_segments(4, RunContext()):
        for offset in (-1e-5, 1e-5):
            table = segment.inner + (segment.crossing + offset) * (segment.outer - segment.inner)
            assert check_scenario(Scenario.from_flat(hypergraph, table, FLOAT64)).contextual == (
                offset > 0
            )
        bound = compute_assignment_totals(hypergraph, segment.facet).max()
        assert bound - segment.facet @ hypergraph.uniform == pytest.approx(1)


@pytest.mark.parametrize(
    ("scenario", "order"),
    [(pr_box(), 2**4 * 8), (QUTRITS, 6**4 * 8), (peres_mermin(), 2**9 * 72)],
)
def test_the_generators_give_the_whole_group(scenario, order):
    distinct_values = np.arange(float(scenario.hypergraph.event_count))
    assert (
        len(
            compute_inequality_orbit(
                distinct_values, find_symmetry_generators(scenario.hypergraph), order
            )
        )
        == order
    )


def test_a_6_cycle_is_not_isomorphic_to_two_3_cycles():
    def build_hypergraph(*pairs):
        return Scenario((pair, [1, 1, 1, 1]) for pair in pairs).hypergraph

    hexagon = build_hypergraph("AB", "BC", "CD", "DE", "EF", "FA")
    two_triangles = build_hypergraph("AB", "BC", "CA", "DE", "EF", "FD")
    assert find_isomorphism(hexagon, two_triangles) is None
    assert hexagon.is_cycle
    assert not two_triangles.is_cycle


def test_rows_are_balanced_and_correctly_labeled_with_invariant_features():
    task = resolve_task("peres-mermin")
    data = draw_data(task, 40, seed=1)
    assert data.labels.sum() == 20
    np.testing.assert_array_equal(
        task.compute_exact_outputs(data.rows)["exact_contextual"], data.labels
    )
    for order in find_symmetry_generators(task.hypergraph):
        relabeled = Dataset(data.rows[:, order], data.labels, task)
        np.testing.assert_allclose(
            relabeled.compute_features("canonical"), data.compute_features("canonical"), atol=1e-4
        )


def test_the_scaling_residual_separates_the_labels_and_is_invariant():
    scenario = mermin_star()
    hypergraph = scenario.hypergraph
    data = draw_data(ScenarioTask("star", hypergraph, tuple(scenario.flat)), 200, seed=1)
    residuals, values = run_scaling(hypergraph, data.rows, 96)
    assert compute_auroc(residuals, data.labels) > 0.995
    assert values[~data.labels].max() <= 1 < np.quantile(values[data.labels], 0.1)
    for order in find_symmetry_generators(hypergraph):
        relabeled_residuals, _ = run_scaling(hypergraph, data.rows[:8, order], 96)
        np.testing.assert_allclose(relabeled_residuals, residuals[:8], atol=1e-4)
    rounded_residuals, _ = run_scaling(hypergraph, data.rows[~data.labels].round(3), 96)
    assert np.median(rounded_residuals) < 1e-3
    # The threshold is a visibility of 3/5, and each of 5 contexts adds the excess to the distance.
    residuals, values = run_scaling(hypergraph, np.array([mermin_star(0.7).flat]), 96)
    assert (residuals[0], values[0]) == pytest.approx((0.5, 0.7 / 0.6), abs=0.01)


def test_scaling_is_enabled_only_if_the_families_miss_inequalities():
    assert resolve_task(QUTRITS).scaling_step_count == 0
    assert resolve_task("mermin-star").scaling_step_count > 0


def test_interrupted_labeling_returns_the_completed_rows():
    def raise_interrupt(fraction, status):
        if fraction >= 0.1:
            raise KeyboardInterrupt

    task = ScenarioTask("qutrits", QUTRITS.hypergraph)
    with pytest.raises(Interrupted) as interruption:
        draw_data(task, 200, progress=raise_interrupt)
    data = interruption.value.result
    assert len(data) == 20
    np.testing.assert_array_equal(
        task.compute_exact_outputs(data.rows)["exact_contextual"], data.labels
    )


def test_acyclic_contexts_are_rejected():
    with pytest.raises(InputError, match="no cycle"):
        resolve_task(Scenario([("AB", [1, 1, 1, 1]), ("BC", [1, 1, 1, 1])]))
