import numpy as np
import pytest
import tensorflow as tf

from tfnetlocal.bayes.diagnostics import Diagnostics, compute_rhat_and_ess
from tfnetlocal.bayes.hmc import Sampler
from tfnetlocal.bayes.recipe import Sampling
from tfnetlocal.core.context import RunContext
from tfnetlocal.core.errors import RunError


def test_recovers_the_posterior_of_a_linear_regression():
    rng = np.random.default_rng(0)
    design = (rng.normal(size=(30, 3)) @ [[2, 1, 0], [0, 1, 0], [0, 0, 0.1]]).astype("float32")
    observed = (design @ [1, -1, 0.5] + rng.normal(size=30)).astype("float32")
    covariance = np.linalg.inv(design.T @ design + np.eye(3))
    mean = covariance @ design.T @ observed

    def compute_log_density(weights):
        residuals = tf.matmul(weights, design.T) - observed
        return -(tf.reduce_sum(residuals**2, 1) + tf.reduce_sum(weights**2, 1)) / 2

    sampler = Sampler(compute_log_density, tf.identity, Sampling())
    runs = [sampler.run(rng.normal(size=(4, 3)), RunContext(rng)) for _ in range(8)]
    whitened = (np.vstack([draws for draws, _ in runs]) - mean) @ np.linalg.cholesky(
        np.linalg.inv(covariance)
    )
    np.testing.assert_allclose(whitened.mean(0), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.12)
    for _, diagnostics in runs:
        assert diagnostics.converged
        assert 0.8 < diagnostics.acceptance < 0.98
    assert sampler.sample_block.experimental_get_tracing_count() == 1


@pytest.fixture(scope="module")
def bimodal_sampler():
    """Modes at ±30, between which no chain can move."""

    def compute_log_density(x):
        return tf.reduce_sum(-((tf.abs(x) - 30) ** 2) / 2, 1)

    return Sampler(compute_log_density, tf.identity, Sampling(chains=2, draws=100, max_rounds=20))


def test_sampling_continues_until_convergence(bimodal_sampler):
    _, diagnostics = bimodal_sampler.run(np.full((2, 1), 30.0), RunContext())
    assert diagnostics.converged
    assert diagnostics.draws > 100


def test_chains_in_different_modes_raise_an_rhat_error(bimodal_sampler):
    with pytest.raises(RunError, match="did not converge in 2,000 draws each: R-hat is"):
        bimodal_sampler.run(np.array([[30.0], [-30]]), RunContext())


@pytest.mark.parametrize(("start", "message"), [(0, "is stuck"), (np.nan, "not finite")])
def test_stuck_and_nan_chains_raise_even_without_max_rounds(start, message):
    def compute_spiked_log_density(x):
        return tf.reduce_sum(tf.where(x == 0, 1e4, -(x**2) / 2), 1)

    sampling = Sampling(chains=2, warmup=100, draws=100, leapfrog_steps=3, max_rounds=None)
    with pytest.raises(RunError, match=message):
        Sampler(compute_spiked_log_density, tf.identity, sampling).run(
            np.array([[1], [start]]), RunContext()
        )


def test_divergences_reduce_the_step_size():
    def compute_steep_log_density(x):
        return tf.reduce_sum(-(x**2) / 2 - (10 * tf.nn.relu(x - 2)) ** 4, 1)

    statuses = []
    sampler = Sampler(
        compute_steep_log_density, tf.identity, Sampling(leapfrog_steps=5, acceptance=0.7)
    )
    context = RunContext(progress=lambda _, status: statuses.append(status))
    _, diagnostics = sampler.run(np.zeros((4, 1)), context)
    assert any("diverged" in status for status in statuses)
    assert diagnostics.converged


def test_effective_sample_size_of_an_autoregression_and_rhat_of_one_drifting_chain():
    series = np.random.default_rng(0).normal(size=(4000, 4, 1))
    for step in range(1, len(series)):
        series[step] += 0.5 * series[step - 1]
    rhat, ess = compute_rhat_and_ess(series)
    assert rhat < 1.01
    assert ess == pytest.approx(16_000 * (1 - 0.5) / (1 + 0.5), rel=0.15)
    assert compute_rhat_and_ess(series[:, :1] + np.linspace(0, 5, 4000)[:, None, None])[0] > 1.2


def test_frequent_divergences_are_a_convergence_error():
    assert Diagnostics(4, 1000, 0.8, 41, 0.1, 10, 1.0, 2000).convergence_errors == [
        "41 of 4,000 trajectories diverged"
    ]
