"""A validated table over contexts, on which both `Behavior` and `Scenario` are built.

A context is one probability distribution: a choice of settings in a network, or a set of jointly
measured observables in a contextuality scenario.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tfnetlocal.core.errors import InputError
from tfnetlocal.core.exact import RealArray
from tfnetlocal.core.precision import (
    COUNTS,
    EXACT,
    MAX_CONTEXT_COUNT,
    NORMALIZATION_TOLERANCE,
    Precision,
)
from tfnetlocal.core.types import FloatArray, IndexArray, IntArray

type ContextFormatter = Callable[[int], str]
"""Maps a context's index to the phrase, with a leading space, that identifies it in an error."""

# A computed probability that should be 0 can be negative by this much.
_NEGATIVE_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False)
class ContextTable:
    """One normalized distribution for each context, with its precision.

    Attributes:
        probabilities: Flat, one context after another.
        starts: The index of each context's first entry, followed by the number of entries.
        counts: The counts from which `probabilities` were computed, in the same order.
    """

    probabilities: FloatArray
    starts: IndexArray
    precision: Precision
    counts: IntArray | None = None

    @classmethod
    def from_probabilities(
        cls,
        probabilities: FloatArray,
        starts: IndexArray,
        precision: Precision,
        format_context: ContextFormatter,
    ) -> ContextTable:
        """Divide each context by its sum, and widen `precision` by the resulting shift.

        Args:
            probabilities: Flat, finite and non-negative; see `require_valid_entries`.
            precision: The declared precision, or the provisional one of the entries' digits.

        Raises:
            InputError: If rounding cannot explain a context's sum.
        """
        totals = np.add.reduceat(probabilities, starts[:-1])
        sizes = np.diff(starts)
        gaps = np.abs(totals - 1)
        is_declared_exact = precision == EXACT and not precision.is_provisional
        for index in (int(gaps.argmax()), int((gaps / sizes).argmax())):
            context = probabilities[starts[index] : starts[index + 1]]
            required_precision = precision.fit_to_context_sum(context)
            if required_precision is None or (is_declared_exact and required_precision != EXACT):
                subject = "Exact probabilities" if is_declared_exact else "Probabilities"
                raise InputError(
                    f"{subject} must sum to 1{format_context(index)}, but sum to "
                    f"{totals[index]:.15g}."
                )
            precision = required_precision
        ranges = pairwise(starts[: MAX_CONTEXT_COUNT + 1])
        first_contexts = [probabilities[start:stop] for start, stop in ranges]
        precision = precision.infer_from_contexts(first_contexts)
        # Dividing a normalized table would change its last bits on every reload.
        if gaps.max() <= NORMALIZATION_TOLERANCE:
            return cls(probabilities, starts, precision)
        normalized = normalize_contexts(probabilities, starts)
        max_shift = np.abs(normalized - probabilities).max()
        return cls(normalized, starts, precision.widen(max_shift))

    @classmethod
    def from_counts(
        cls,
        counts: RealArray,
        starts: IndexArray,
        format_context: ContextFormatter,
        *,
        max_total_bits: int = 62,
    ) -> ContextTable:
        """Compute each context's frequencies, and keep `counts`.

        Args:
            counts: Flat, finite and non-negative; see `require_valid_entries`.
            max_total_bits: The sum of `counts` must be below 2 to this power.

        Raises:
            InputError: If a count is not an integer, the total is too large, or a context is empty.
        """
        is_fractional = counts % 1 != 0
        if is_fractional.any():
            raise InputError(
                f"Counts must be whole numbers, but one is {counts[is_fractional][0]}."
            )
        total = counts.astype(np.float64).sum()
        if total >= 2.0**max_total_bits:
            raise InputError(
                f"Counts must total less than 2^{max_total_bits}, but total {total:.3g}."
            )
        integer_counts = counts.astype(np.int64)
        trial_counts = np.add.reduceat(integer_counts, starts[:-1])
        if not trial_counts.all():
            raise InputError(f"There are no trials{format_context(int(trial_counts.argmin()))}.")
        return cls(normalize_contexts(integer_counts, starts), starts, COUNTS, integer_counts)

    def renormalize(self) -> ContextTable:
        """Divide each context by its sum, even if that is within `NORMALIZATION_TOLERANCE` of 1."""
        contexts = np.split(self.probabilities, self.starts[1:-1])
        normalized = np.concatenate([context / context.sum() for context in contexts])
        return replace(self, probabilities=normalized)


def normalize_contexts(weights: RealArray, starts: IndexArray) -> FloatArray:
    """Divide `weights` [..., entries] by the total of their context."""
    totals = np.add.reduceat(weights, starts[:-1], axis=-1)
    return np.asarray(weights / np.repeat(totals, np.diff(starts), axis=-1))


def require_valid_entries(name: str, entries: FloatArray, *, allow_rounding: bool = True) -> None:
    """Raise `InputError` unless all `entries` are finite and non-negative.

    Args:
        name: The subject of the error message.
        allow_rounding: Whether to accept negative entries of the size of float rounding.
    """
    min_entry = -_NEGATIVE_TOLERANCE if allow_rounding else 0
    invalid_masks = {"finite": ~np.isfinite(entries), "non-negative": entries < min_entry}
    for requirement, is_invalid in invalid_masks.items():
        if is_invalid.any():
            index = tuple(np.argwhere(is_invalid)[0].tolist())
            raise InputError(
                f"{name} must be {requirement}, but entry {index} is {entries[index]:.9g}."
            )
