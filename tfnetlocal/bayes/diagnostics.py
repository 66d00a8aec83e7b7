"""Convergence diagnostics of Markov chains."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfnetlocal.core.types import FloatArray

MAX_RHAT = 1.05
MIN_ESS = 200
MAX_DIVERGENT_FRACTION = 0.01


@dataclass(frozen=True)
class Diagnostics:
    """The state of a sampler after its warm-up. The field names are JSON keys.

    Attributes:
        draws: Per chain, in the part of the run that was kept.
        acceptance: The mean probability of accepting a proposal.
        leapfrog_steps: The mean number in a trajectory.
        max_rhat: The maximum rank-normalized split R-hat among the monitored predictions.
        min_ess: The minimum bulk effective sample size among them, over all chains.
        warmed_up: False if the run stopped so early that it kept draws of the warm-up.
    """

    chains: int
    draws: int
    acceptance: float
    divergences: int
    step_size: float
    leapfrog_steps: float
    max_rhat: float
    min_ess: float
    warmed_up: bool = True

    @property
    def has_excess_divergences(self) -> bool:
        """Whether so many trajectories diverge that the step size must be too large."""
        return self.divergences > MAX_DIVERGENT_FRACTION * self.chains * self.draws

    @property
    def convergence_errors(self) -> list[str]:
        """A message for each convergence criterion that fails."""
        errors = []
        if not self.warmed_up:
            errors.append("the draws are from the warm-up")
        if self.max_rhat > MAX_RHAT:
            errors.append(f"R-hat is {self.max_rhat:.3f}, above {MAX_RHAT}")
        if self.min_ess < MIN_ESS:
            errors.append(f"the effective sample size is {self.min_ess:.0f}, below {MIN_ESS}")
        if self.has_excess_divergences:
            trajectory_count = self.chains * self.draws
            errors.append(f"{self.divergences:,} of {trajectory_count:,} trajectories diverged")
        return errors

    @property
    def converged(self) -> bool:
        return not self.convergence_errors

    @property
    def warning(self) -> str | None:
        """The warning for users of a posterior whose chains did not converge."""
        if self.converged:
            return None
        return f"The sampler did NOT converge: {'; '.join(self.convergence_errors)}."


def compute_rhat_and_ess(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """R-hat and effective sample size of each quantity in `values` [draws, chains, quantities].

    Vehtari, Gelman, Simpson, Carpenter and Bürkner, Bayesian Analysis 16, 667 (2021).
    """
    from arviz_stats.base.array import BaseArray

    array_stats: Any = BaseArray()  # Its methods have no annotations.
    series = np.ascontiguousarray(values.T, float)
    quantity_count, chain_count, draw_count = series.shape
    if chain_count == 1:
        # R-hat needs two chains, so compare the halves of the single one.
        series = series[..., draw_count % 2 :].reshape(quantity_count, 2, -1)
    return array_stats.rhat(series), array_stats.ess(series)
