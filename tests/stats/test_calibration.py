import numpy as np
import pytest
from scipy.stats import binom, norm

from tfnetlocal.core.context import Deadline, RunContext
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.stats.calibration import compute_chi_squared_tail, compute_tail_bound, run_bootstrap
from tfnetlocal.stats.sample import Sample

COIN = Sample(np.array([15, 15]), np.zeros(2, int))


def test_the_tail_bound_holds_for_a_binomial():
    heads = np.arange(31)
    samples = [Sample(np.array([k, 30 - k]), COIN.contexts) for k in heads]
    log_ratios = np.array(
        [sample.compute_log_likelihood_ratio(np.array([0.1, 0.9])) for sample in samples]
    )
    for log_ratio in log_ratios:
        tail = binom.pmf(heads, 30, 0.1)[log_ratios >= log_ratio].sum()
        assert tail <= compute_tail_bound(log_ratio, 1) + 1e-12


def test_bootstrap_estimates_a_binomial_tail_down_to_its_resolution():
    def compute_p_value(heads, deadline):
        def is_as_extreme(replicate):
            return replicate.counts[0] >= heads

        context = RunContext(deadline=deadline)
        return run_bootstrap(COIN, COIN.frequencies, is_as_extreme, 999, context)

    # Twenty exceedances give a relative standard error of 22%.
    assert 0.5 < compute_p_value(19, Deadline())[0] / binom.sf(18, 30, 0.5) < 2
    assert compute_p_value(31, Deadline())[0] == 0.001
    with pytest.raises(SolverError, match="time limit"):
        compute_p_value(31, Deadline().create_child(0))


@pytest.mark.parametrize("expected_z_score", [0.5, 7, 37, 38, 500])
def test_one_degree_of_freedom_recovers_the_z_score(expected_z_score):
    tail, z_score = compute_chi_squared_tail(expected_z_score**2 / 2, 1)
    assert (tail, z_score) == pytest.approx((2 * norm.sf(expected_z_score), expected_z_score))
