"""Counts in several contexts, and independence constraints on their marginals."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfnetlocal.core.types import FloatArray, IndexArray, IntArray

CountArray = IntArray | FloatArray
"""Observed counts, or fractional ones that are smoothed or expected."""

# Above this, the rounding error of a log-likelihood could be mistaken for evidence.
MAX_TRIALS = 10**13
# Replaces zero in a divisor.
MIN_PROBABILITY = 1e-200
# Added to each count, so that an unobserved outcome has a positive estimated probability.
PSEUDOCOUNT = 0.5


@dataclass(frozen=True, eq=False)
class Sample:
    """Independent trials, with a fixed number of them in each context or choice of settings.

    Attributes:
        counts: The count of each entry of the flat table.
        contexts: The context index of each entry.
    """

    counts: CountArray
    contexts: IndexArray

    @cached_property
    def trials(self) -> FloatArray:
        """For each entry, the number of trials in its context."""
        return self.sum_by_context(self.counts)

    @property
    def total(self) -> float:
        """The number of trials in all contexts."""
        return float(self.counts.sum())

    @property
    def context_count(self) -> int:
        return int(self.contexts.max() + 1)

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.counts) - self.context_count

    @property
    def frequencies(self) -> FloatArray:
        frequencies: FloatArray = self.counts / self.trials
        return frequencies

    @property
    def smoothed(self) -> Sample:
        """The sample with `PSEUDOCOUNT` added to each count."""
        return Sample(self.counts.astype(float) + PSEUDOCOUNT, self.contexts)

    def sum_by_context(self, values: CountArray) -> FloatArray:
        """Return, for each entry, the sum of `values` over its context."""
        return np.bincount(self.contexts, values).astype(float)[self.contexts]

    def compute_log_likelihood_ratio(self, table: FloatArray) -> float:
        """Return Σ n log(f / p) for the frequencies f against `table` p: half the deviance."""
        return float(compute_divergence(self.counts, self.trials * table).sum())

    def compute_standard_error(self, coefficients: FloatArray) -> float:
        """Return the standard deviation of `coefficients @ frequencies`.

        For a nonlinear function of the frequencies, pass its gradient (the delta method).
        """
        table = self.smoothed.frequencies
        centered = coefficients - self.sum_by_context(table * coefficients)
        return float(np.sqrt(np.sum(table * centered**2 / self.trials)))

    def compute_max_score(self, scores: FloatArray) -> float:
        """Return the maximum of `scores @ counts` over all counts with the same trials."""
        context_maxima = np.full(self.context_count, -np.inf)
        np.maximum.at(context_maxima, self.contexts, scores)
        return float(context_maxima @ np.bincount(self.contexts, self.counts))

    def draw_replicates(
        self, table: FloatArray, rng: np.random.Generator, replicate_count: int
    ) -> IntArray:
        """Return [replicates, entries]: counts with the same trials, drawn from `table`."""
        replicates = np.empty((replicate_count, len(table)), np.int64)
        for context in range(self.context_count):
            entries = np.flatnonzero(self.contexts == context)
            trial_count = int(self.trials[entries[0]])
            probabilities = table[entries] / table[entries].sum()
            replicates[:, entries] = rng.multinomial(trial_count, probabilities, replicate_count)
        return replicates


@dataclass(frozen=True, eq=False)
class IndependenceConstraint:
    """A contingency table whose rows must be independent of its columns.

    For no signaling, the rows are contexts and the columns are the outcomes that they share.

    Attributes:
        entries: The indices of the flat table's entries that are counted.
        rows, columns: The row and column label of each of those entries, as arbitrary integers.
    """

    entries: IndexArray
    rows: IndexArray
    columns: IndexArray

    @cached_property
    def cells(self) -> tuple[IndexArray, IndexArray]:
        """The zero-based row index and column index of each entry."""
        _, row_indices = np.unique(self.rows, return_inverse=True)
        _, column_indices = np.unique(self.columns, return_inverse=True)
        return row_indices, column_indices

    def build_contingency_table(self, values: CountArray) -> FloatArray:
        """Sum `values` [entries, ...] into the contingency table [rows, columns, ...]."""
        shape = [indices.max() + 1 for indices in self.cells]
        sums = np.zeros((*shape, *values.shape[1:]))
        np.add.at(sums, self.cells, values[self.entries])
        return sums


def compute_divergence(counts: CountArray, expected: FloatArray) -> FloatArray:
    """Return n log(n / m) - n + m for each entry, without cancellation where n is near m."""
    from scipy.special import xlog1py

    excess = counts - expected
    terms: FloatArray = xlog1py(counts, excess / np.maximum(expected, MIN_PROBABILITY)) - excess
    return terms
