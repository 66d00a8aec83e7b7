"""Hamiltonian Monte Carlo over a network's weights, run until the chains have converged."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tfnetlocal.core.backend import use_float32
from tfnetlocal.core.devices import get_pinned_device

# TensorFlow must be imported first, or `tfp.mcmc` warns about TensorFloat-32 even on a CPU.
from tfnetlocal.core.tensorflow_backend import tf

# isort: split
import tensorflow_probability as tfp

from tfnetlocal.bayes.diagnostics import Diagnostics, compute_rhat_and_ess
from tfnetlocal.bayes.ensemble import MAX_DRAW_COUNT, MONITORED_ROW_COUNT, Ensemble, Posterior
from tfnetlocal.bayes.network import BatchedDenseNetwork, compute_log_likelihood
from tfnetlocal.bayes.recipe import Recipe, Sampling
from tfnetlocal.core.context import RunContext, capture_interrupt
from tfnetlocal.core.errors import Interrupted, RunError, require_integer
from tfnetlocal.core.types import Float32Array, Tensor

StateFunction = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _SamplerTuning:
    """The constants of HMC that a recipe does not set.

    Attributes:
        max_block_size: Steps in one call of the compiled program. Every block size divides it.
        row_steps_per_block: Steps × training rows in a block that takes about a second.
        min_bias_unit: The data constrain the first layer's biases as tightly as its weights. In
            the prior's units, the biases would nearly halve the step size.
        initial_leapfrog_steps: The prior has unit scale, so the first trajectories have length 1.
        min_draw_count: The draws per chain that the diagnostics need.
        min_acceptance: A chain whose acceptance rate is lower is stuck.
        divergence_energy: A trajectory whose energy error is larger has diverged.
    """

    max_block_size: int = 100
    row_steps_per_block: int = 100_000
    min_bias_unit: float = 0.25
    initial_step_size: float = 0.02
    initial_leapfrog_steps: int = 50
    max_leapfrog_steps: int = 1000
    min_draw_count: int = 20
    min_acceptance: float = 0.05
    divergence_energy: float = 1000.0


_TUNING = _SamplerTuning()


class _ChainTrace(NamedTuple):
    """Each field has steps on its first axis."""

    states: Tensor
    monitored_values: Tensor
    log_accept_ratio: Tensor
    step_size: Tensor
    leapfrog_steps: Tensor


class Sampler:
    """Samples a density with all chains in one XLA program, compiled once.

    Args:
        log_density: From states [chains, dimensions] to [chains].
        monitor_fn: From states to the quantities [chains, k] on which convergence is tested.
        block_size: The steps between two checks of the deadline.
        dimension_weights: The weight of each dimension in adapting the trajectory length.
    """

    def __init__(
        self,
        log_density: StateFunction,
        monitor_fn: StateFunction,
        sampling: Sampling,
        block_size: int = _TUNING.max_block_size,
        dimension_weights: Float32Array | float = 1.0,
    ) -> None:
        self.sampling = sampling
        self.block_size = block_size
        self.warmup_block_count = math.ceil(sampling.warmup / block_size)
        self._log_density = log_density
        self._monitor_fn = monitor_fn
        warmup_step_count = self.warmup_block_count * block_size
        kernel = tfp.mcmc.HamiltonianMonteCarlo(
            log_density,
            _TUNING.initial_step_size,
            sampling.leapfrog_steps or _TUNING.initial_leapfrog_steps,
            store_parameters_in_results=True,
        )
        if sampling.leapfrog_steps is None:
            kernel = tfp.experimental.mcmc.GradientBasedTrajectoryLengthAdaptation(
                kernel,
                warmup_step_count,
                max_leapfrog_steps=_TUNING.max_leapfrog_steps,
                criterion_fn=partial(_compute_chees_criterion, dimension_weights),
            )
        self.kernel = tfp.mcmc.DualAveragingStepSizeAdaptation(
            kernel, warmup_step_count, target_accept_prob=sampling.acceptance
        )
        self.sample_block = tf.function(self._sample_block, jit_compile=True, autograph=False)

    def run(
        self, initial_states: Float32Array, context: RunContext
    ) -> tuple[Float32Array, Diagnostics]:
        """Return evenly spaced draws [at most MAX_DRAW_COUNT, dimensions], and the diagnostics.

        At the deadline, these describe the draws so far, converged or not. The `min_draw_count`
        draws that the diagnostics need are taken even after it.

        Raises:
            Interrupted: With the same pair as at a deadline.
        """
        states = tf.constant(initial_states, tf.float32)
        if not np.isfinite(self._log_density(states)).all():
            raise RunError("The sampler failed: the log density is not finite at an initial state.")
        sampler_run = _SamplerRun(self, states, context)
        with capture_interrupt(lambda: sampler_run.summarize_draws(is_interrupted=True)):
            return sampler_run.sample_until_converged()

    def _sample_block(
        self, states: Tensor, kernel_results: Tensor, seed: Tensor
    ) -> tuple[Tensor, Tensor, _ChainTrace]:
        def trace_step(states: Tensor, kernel_results: Tensor) -> _ChainTrace:
            while not hasattr(kernel_results, "log_accept_ratio"):
                kernel_results = kernel_results.inner_results
            proposal = kernel_results.proposed_results
            return _ChainTrace(
                states,
                self._monitor_fn(states),
                kernel_results.log_accept_ratio,
                proposal.step_size,
                proposal.num_leapfrog_steps,
            )

        chain = tfp.experimental.mcmc.sample_chain(
            self.kernel, self.block_size, states, kernel_results, trace_fn=trace_step, seed=seed
        )
        final = chain.resume_kwargs
        return final["current_state"], final["previous_kernel_results"], chain.trace


class _SamplerRun:
    """The mutable state of one call of `Sampler.run`."""

    def __init__(self, sampler: Sampler, states: Tensor, context: RunContext) -> None:
        sampling = sampler.sampling
        self._sampler = sampler
        self._context = context
        self._states = states
        self._kernel_results = sampler.kernel.bootstrap_results(states)
        self._blocks_per_round = math.ceil(sampling.draws / sampler.block_size)
        stride = sampling.draws * sampling.chains // (2 * MAX_DRAW_COUNT)
        self._thinning_stride = max(1, min(stride, sampler.block_size))
        self._completed_block_count = 0
        self._planned_block_count = sampler.warmup_block_count + self._blocks_per_round
        self._warmup_traces: list[_ChainTrace] = []
        self._traces: list[_ChainTrace] = []

    def sample_until_converged(self) -> tuple[Float32Array, Diagnostics]:
        sampler = self._sampler
        max_rounds = sampler.sampling.max_rounds
        self._append_blocks(self._warmup_traces, sampler.warmup_block_count, "warming up")
        status = "sampling"
        for _ in range(max_rounds or 1):
            self._append_blocks(self._traces, self._blocks_per_round, status)
            draws, diagnostics = self.summarize_draws(is_interrupted=False)
            if diagnostics.converged or max_rounds is None or self._context.deadline.is_expired:
                return draws, diagnostics
            if diagnostics.has_excess_divergences:
                # Draws that miss high-curvature regions are biased: restart with half the step.
                step_size = self._kernel_results.new_step_size / 2
                self._kernel_results = self._kernel_results._replace(new_step_size=step_size)
                self._traces.clear()
            self._planned_block_count += self._blocks_per_round
            status = f"sampling again: {diagnostics.convergence_errors[0]}"
        draw_count = (self._completed_block_count - sampler.warmup_block_count) * sampler.block_size
        raise RunError(
            f"The chains did not converge in {draw_count:,} draws each: "
            f"{'; '.join(diagnostics.convergence_errors)}. "
            f"Set draws above {sampler.sampling.draws:,}."
        )

    def summarize_draws(self, *, is_interrupted: bool) -> tuple[Float32Array, Diagnostics]:
        """Select and diagnose the draws so far, after sampling more if they are too few."""
        # Slow convergence suggests that the warm-up was too short: drop a third of the rounds.
        dropped_round_count = len(self._traces) // (3 * self._blocks_per_round)
        traces = self._traces[dropped_round_count * self._blocks_per_round :]
        min_block_count = math.ceil(_TUNING.min_draw_count / self._sampler.block_size)
        is_warmed_up = len(traces) >= min_block_count
        if not is_warmed_up:
            traces = self._warmup_traces[len(self._warmup_traces) // 2 :] + traces
            while len(traces) < min_block_count:
                traces.append(self._sample_next_block())
        trace = _ChainTrace(*map(np.concatenate, zip(*traces, strict=True)))
        is_stopped = is_interrupted or self._context.deadline.is_expired
        diagnostics = replace(_diagnose_chains(trace, is_stopped), warmed_up=is_warmed_up)
        states = trace.states.swapaxes(0, 1).reshape(-1, self._states.shape[1])
        draw_count = min(MAX_DRAW_COUNT, len(states))
        return states[np.arange(draw_count) * len(states) // draw_count], diagnostics

    def _append_blocks(self, traces: list[_ChainTrace], block_count: int, status: str) -> None:
        for _ in range(block_count):
            if self._context.deadline.is_expired:
                return
            self._context.progress(self._completed_block_count / self._planned_block_count, status)
            traces.append(self._sample_next_block())

    def _sample_next_block(self) -> _ChainTrace:
        seed = tf.constant(self._context.rng.integers(1 << 31, size=2), tf.int32)
        self._states, self._kernel_results, tensors = self._sampler.sample_block(
            self._states, self._kernel_results, seed
        )
        self._completed_block_count += 1
        trace = _ChainTrace(*(tensor.numpy() for tensor in tensors))
        return trace._replace(states=trace.states[:: self._thinning_stride].copy())


def _compute_chees_criterion(
    dimension_weights: Float32Array | float,
    previous_states: Tensor,
    proposed_states: Tensor,
    *args: object,
    **kwargs: object,
) -> Tensor:
    """The criterion of Hoffman, Radul and Sountsov (AISTATS 2021), on rescaled states."""
    rescaled_states = tf.nest.map_structure(
        lambda states: states * dimension_weights, [previous_states, proposed_states]
    )
    return tfp.experimental.mcmc.chees_criterion(*rescaled_states, *args, **kwargs)


def _diagnose_chains(trace: _ChainTrace, is_stopped: bool) -> Diagnostics:
    """Compute the diagnostics; raise for stuck or non-finite chains, which more draws cannot fix.

    If `is_stopped`, the step size may not be adapted yet, so no chain counts as stuck.
    """
    if not (np.isfinite(trace.states).all() and np.isfinite(trace.monitored_values).all()):
        raise RunError("The sampler failed: a chain reached values that are not finite.")
    log_ratio = np.nan_to_num(trace.log_accept_ratio, nan=-np.inf)
    acceptance = np.exp(np.minimum(log_ratio, 0)).mean(0)
    is_constant = (trace.monitored_values == trace.monitored_values[0]).all((0, 2))
    is_stuck = is_constant | (acceptance < _TUNING.min_acceptance)
    if is_stuck.any() and not is_stopped:
        chain_index = is_stuck.argmax()
        raise RunError(
            f"The sampler failed: chain {chain_index + 1} is stuck. It accepts "
            f"{acceptance[chain_index]:.1%} of its proposals, at a step size of "
            f"{trace.step_size[-1]:.2g}."
        )
    rhat, ess = compute_rhat_and_ess(trace.monitored_values)
    if not (np.isfinite(rhat).all() and np.isfinite(ess).all()):
        raise RunError("The sampler failed: some predictions are constant, so R-hat is undefined.")
    draw_count, chain_count = log_ratio.shape
    return Diagnostics(
        chains=chain_count,
        draws=draw_count,
        acceptance=float(acceptance.mean()),
        divergences=int((log_ratio < -_TUNING.divergence_energy).sum()),
        step_size=float(trace.step_size[-1]),
        leapfrog_steps=float(trace.leapfrog_steps.mean()),
        max_rhat=float(rhat.max()),
        min_ess=float(ess.min()),
    )


@contextmanager
def _use_requested_device() -> Iterator[None]:
    with use_float32(get_pinned_device()):
        yield


class WeightSampler:
    """Samples posteriors that share a recipe and a number of features.

    A state is the weights divided by `units`, mostly the prior's standard deviations, so that one
    step size suits every dimension. The data are variables, padded to `capacity` rows with rows of
    zero weight, so new data need no recompilation.
    """

    @_use_requested_device()
    def __init__(self, recipe: Recipe, feature_count: int, capacity: int) -> None:
        self.recipe = recipe
        self._weight_shapes = np.array(recipe.list_weight_shapes(feature_count))
        scales = recipe.compute_prior_scales(feature_count)
        # The first layer's biases take the unit of its kernel, within limits.
        scales[1] = np.clip(scales[0], _TUNING.min_bias_unit, 1)
        self.units = np.repeat(scales, self._weight_shapes.prod(1)).astype(np.float32)
        prior_scales = recipe.compute_flat_prior_scales(feature_count)
        self._prior_factors = (self.units / prior_scales).astype(np.float32)
        self._network = BatchedDenseNetwork(recipe, feature_count, recipe.sampling.chains)
        self._features = tf.Variable(tf.zeros((capacity, feature_count)))
        self._signs = tf.Variable(tf.zeros((capacity,)))
        self._monitored_features = tf.Variable(tf.zeros((MONITORED_ROW_COUNT, feature_count)))
        self.sampler = Sampler(
            self.compute_log_density,
            self._compute_monitored_log_odds,
            recipe.sampling,
            _choose_block_size(capacity),
            self._prior_factors,
        )

    @_use_requested_device()
    def sample_posterior(
        self, posterior: Posterior, context: RunContext
    ) -> tuple[Ensemble, Diagnostics]:
        """Run new chains. As in `Sampler.run`, `Interrupted` holds a partial result."""
        self.set_data(posterior)
        try:
            states, diagnostics = self.sampler.run(self.sample_initial_states(context.rng), context)
        except Interrupted as interruption:
            states, diagnostics = interruption.result
            ensemble = posterior.create_ensemble(states * self.units)
            raise Interrupted((ensemble, diagnostics)) from None
        return posterior.create_ensemble(states * self.units), diagnostics

    def set_data(self, posterior: Posterior) -> None:
        """Copy the data of `posterior` into the compiled program's variables."""
        capacity = self._signs.shape[0]
        row_count = require_integer("The number of rows", len(posterior.signs), 1, capacity)
        padding = (0, capacity - row_count)
        self._features.assign(np.pad(posterior.features, (padding, (0, 0))))
        self._signs.assign(np.pad(posterior.signs, padding))
        self._monitored_features.assign(
            np.resize(posterior.monitored_features, self._monitored_features.shape)
        )

    def sample_initial_states(self, rng: np.random.Generator) -> Float32Array:
        """Sample dispersed initial states whose outputs are moderate under any prior."""
        layer_stddevs = np.minimum(self._weight_shapes[:, 1] ** -0.5, 0.5)
        stddevs = np.repeat(layer_stddevs, self._weight_shapes.prod(1))
        weights = rng.normal(0, stddevs, (self.recipe.sampling.chains, len(stddevs)))
        return (weights / self.units).astype(np.float32)

    def compute_log_density(self, states: Tensor) -> Tensor:
        log_odds = self._compute_log_odds(states, self._features)
        log_likelihood = compute_log_likelihood(log_odds, self._signs)
        return log_likelihood - tf.reduce_sum(tf.square(states * self._prior_factors), axis=1) / 2

    def _compute_monitored_log_odds(self, states: Tensor) -> Tensor:
        return self._compute_log_odds(states, self._monitored_features)

    def _compute_log_odds(self, states: Tensor, features: Tensor) -> Tensor:
        return self._network.compute_log_odds(states * self.units, tf.convert_to_tensor(features))


def _choose_block_size(row_count: int) -> int:
    """The largest divisor of `max_block_size` within `row_steps_per_block`."""
    max_size = max(_TUNING.row_steps_per_block // row_count, 1)
    return max(size for size in range(1, max_size + 1) if _TUNING.max_block_size % size == 0)
