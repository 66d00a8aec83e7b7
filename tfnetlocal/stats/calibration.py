"""Conversion of a log-likelihood ratio, or of a betting wealth, to a p-value.

The steps that all tests by betting share.

Some trials choose a bet, and each other trial multiplies the wealth by 1 + its return. Under the
null hypothesis the final wealth has a mean of at most 1, and so has any average of such wealths.
Its reciprocal is a p-value, by Markov's inequality.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tfnetlocal.core.choices import Effort
from tfnetlocal.core.context import RunContext
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.types import FloatArray, IntArray
from tfnetlocal.stats.sample import CountArray, Sample

MIN_P_VALUE = 1e-300
# A log-likelihood ratio below this is optimizer error, not evidence.
NEGLIGIBLE_RATIO = 1e-3

# The bootstrap stops once this many replicates are as extreme as the data.
MAX_EXCEEDANCES = 20
# Above this size, refitting one replicate takes a large fraction of a second.
_MAX_SMALL_ENTRIES = 100
_SMALL_TABLE_REPLICATES = {"quick": 99, "normal": 999, "deep": 9999}
_LARGE_TABLE_REPLICATES = {"quick": 39, "normal": 99, "deep": 999}


def is_small_table(sample: Sample) -> bool:
    return len(sample.counts) <= _MAX_SMALL_ENTRIES


def get_max_replicates(sample: Sample, effort: Effort) -> int:
    if is_small_table(sample):
        return _SMALL_TABLE_REPLICATES[effort]
    return _LARGE_TABLE_REPLICATES[effort]


def run_bootstrap(
    sample: Sample,
    table: FloatArray,
    is_as_extreme: Callable[[Sample], bool],
    max_replicates: int,
    context: RunContext,
) -> tuple[float, str]:
    """Return how often counts drawn from `table` are as extreme as `sample`, and the method.

    It stops after `MAX_EXCEEDANCES` such replicates (Besag and Clifford 1991).

    Raises:
        SolverError: If the deadline passes before that many replicates have been drawn.
    """
    exceedance_count = 0
    replicate_count = 0
    for counts in sample.draw_replicates(table, context.rng, max_replicates):
        if context.deadline.is_expired:
            break
        if is_as_extreme(Sample(counts, sample.contexts)):
            exceedance_count += 1
        replicate_count += 1
        fraction = max(replicate_count / max_replicates, exceedance_count / MAX_EXCEEDANCES)
        context.progress(fraction, "bootstrap")
        if exceedance_count == MAX_EXCEEDANCES:
            break
    if replicate_count < MAX_EXCEEDANCES:
        raise SolverError("The time limit passed.")
    method = f"parametric bootstrap, {replicate_count} replicates"
    if exceedance_count == MAX_EXCEEDANCES:
        return exceedance_count / replicate_count, method
    if replicate_count < max_replicates:
        method += " within the time limit"
    if not exceedance_count:
        method += ", which can give no smaller value"
    return (exceedance_count + 1) / (replicate_count + 1), method


def compute_tail_bound(log_ratio: float, degrees_of_freedom: int) -> float:
    """Bound the probability that a sample's log-likelihood ratio to its source exceeds `log_ratio`.

    P(n·KL > x) ≤ e⁻ˣ(ex/k)ᵏ for k degrees of freedom and any number of trials
    (Agrawal, arXiv:1904.02291). Its moment bound multiplies over independent contexts.
    """
    if log_ratio <= degrees_of_freedom or not degrees_of_freedom:
        return 1.0
    exponent = degrees_of_freedom * (1 + math.log(log_ratio / degrees_of_freedom)) - log_ratio
    return max(math.exp(exponent), MIN_P_VALUE)


def compute_chi_squared_tail(log_ratio: float, degrees_of_freedom: int) -> tuple[float, float]:
    """Return P(χ² > 2·log_ratio), and the z-score with the same two-sided tail probability."""
    from scipy.special import chdtrc, ndtri_exp

    tail = float(chdtrc(degrees_of_freedom, 2 * log_ratio))
    if tail > MIN_P_VALUE:
        log_tail = math.log(tail)
    else:
        # The tail underflows, so use the asymptotic form of the incomplete gamma function.
        shape = degrees_of_freedom / 2
        log_tail = shape * math.log(log_ratio) - log_ratio - math.lgamma(shape)
        log_tail -= math.log(log_ratio - shape + 1)
    return tail, abs(float(ndtri_exp(log_tail - math.log(2))))


def split_counts(
    counts: CountArray, fractions: Sequence[float], rng: np.random.Generator
) -> IntArray:
    """Assign each trial to a random part, and return the counts [parts, *counts.shape].

    Given their sizes, the parts are independent. `counts` must hold integer values.
    """
    parts = rng.multinomial(counts.astype(np.int64), fractions)
    return np.moveaxis(parts, -1, 0)


def compute_log_wealth(returns: FloatArray, counts: CountArray) -> FloatArray:
    """Return Σ count · log(1 + return) over the last axis of `returns` [..., entries]."""
    log_wealth: FloatArray = np.log1p(returns) @ counts.astype(float)
    return log_wealth


def average_log_wealth(log_wealths: ArrayLike, weights: FloatArray | None = None) -> FloatArray:
    """Return the log of the mean wealth over axis 0, with uniform `weights` by default."""
    from scipy.special import logsumexp

    values = np.asarray(log_wealths)
    return np.asarray(logsumexp(values, 0, b=1 / len(values) if weights is None else weights))


def convert_to_p_value(log_wealth: float, min_p_value: float = MIN_P_VALUE) -> float:
    """Return 1 / wealth, clipped to [`min_p_value`, 1]."""
    return max(math.exp(-max(log_wealth, 0)), min_p_value)
