"""Tests on a polytope that comes from no network: two coins, at most one of which shows heads."""

import numpy as np
import pytest
from scipy.stats import binom

from tfnetlocal.core.context import RunContext
from tfnetlocal.stats.independence import ConstrainedTables
from tfnetlocal.stats.polytope import PolytopeBettingTest
from tfnetlocal.stats.sample import Sample

CONTEXTS = np.array([0, 0, 1, 1])
VERTICES = np.array([[1.0, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1]])


class CoinOracle:
    def find_best_vertices(self, scores):
        return VERTICES


def create_betting_test(heads, trials, rng):
    sample = Sample(np.column_stack([heads, np.subtract(trials, heads)]).ravel(), CONTEXTS)
    constrained_tables = ConstrainedTables(CONTEXTS, [], VERTICES.mean(0))
    return PolytopeBettingTest(sample, CoinOracle(), constrained_tables, 1, RunContext(rng))


@pytest.mark.parametrize("probability", [0.5, 0.03])
def test_no_bet_has_a_positive_mean_at_any_vertex(probability):
    rng = np.random.default_rng(0)
    trials = (300, 2000)
    for _ in range(10):
        heads = rng.binomial(trials, [probability, 1 - probability])
        betting_test = create_betting_test(heads, trials, rng)
        assert betting_test.compute_p_value() > 0.01
        for scores, block in betting_test._bets_by_shuffle[0]:
            assert np.max(VERTICES @ (block.trials * scores)) < 1e-12


def test_p_value_is_slightly_above_the_exact_tail():
    betting_test = create_betting_test([5300, 5300], (10_000, 10_000), np.random.default_rng(0))
    exact_tail = binom.sf(10_599, 20_000, 0.5)
    assert exact_tail < betting_test.compute_p_value() < 1e5 * exact_tail


def test_exempting_the_violating_fraction_removes_the_evidence():
    betting_test = create_betting_test([5300, 5300], (10_000, 10_000), np.random.default_rng(0))
    assert betting_test.compute_p_value(0.02) < 0.01 < betting_test.compute_p_value(0.06)
