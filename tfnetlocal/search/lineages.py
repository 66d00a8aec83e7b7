"""The bookkeeping of a population: its independent lineages, and which kinds of start succeed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfnetlocal.search.symmetry import ModelSymmetry
from tfnetlocal.search.tracker import AnyCandidate

# Values count as equal within this fraction of |value| + the objective's scale.
_RELATIVE_TOLERANCE = 2e-4
# A smaller relative decrease is kept, but counts as a failure.
_MIN_RELATIVE_GAIN = 6e-4
# A restart succeeds if it ranks in this fraction of all the restarts.
_SUCCESS_FRACTION = 1 / 8
_PRIOR_FAILURE_COUNT = 3


@dataclass(eq=False)
class Lineage:
    """The best model that descends from one start. Lineages never exchange models, so two that
    reach the same value have found it independently.

    Attributes:
        stage: The index of the model size with which the lineage continues.
        symmetry: That of the start, which its descendants may keep.
        failure_count: The descents since the last one that lowered the value.
    """

    best: AnyCandidate
    stage: int = 0
    symmetry: ModelSymmetry | None = None
    failure_count: int = 0

    def submit_child(self, child: AnyCandidate, scale: float, min_gain: float = 0) -> bool:
        """Keep `child` if it is better, and return whether it is so by more than `min_gain`, and by
        more than the descents' own scatter."""
        value = self.best.value
        is_gain = child.value < value - max(
            _MIN_RELATIVE_GAIN * (abs(child.value) + scale), min_gain
        )
        self.failure_count = 0 if is_gain else self.failure_count + 1
        if child.value < value:
            self.best = child
        return is_gain


def count_hits(ranked_lineages: Sequence[Lineage], scale: float) -> int:
    """How many lineages have the value of the first."""
    best_value = ranked_lineages[0].best.value
    limit = best_value + _RELATIVE_TOLERANCE * (abs(best_value) + scale)
    return sum(lineage.best.value <= limit for lineage in ranked_lineages)


class ThompsonSampler:
    """Chooses among options, each with the posterior probability that it succeeds most often."""

    def __init__(self, option_count: int) -> None:
        self._success_counts = np.zeros(option_count)
        self._trial_counts = np.zeros(option_count)

    def choose_option(self, rng: np.random.Generator) -> int:
        failure_counts = self._trial_counts - self._success_counts
        rates = rng.beta(1 + self._success_counts, _PRIOR_FAILURE_COUNT + failure_counts)
        return int(np.argmax(rates))

    def record_trial(self, option: int, *, is_success: bool) -> None:
        self._trial_counts[option] += 1
        self._success_counts[option] += is_success

    @classmethod
    def from_values(cls, option_count: int, trials: Sequence[tuple[float, int]]) -> ThompsonSampler:
        """The sampler for `trials` of (value, option), of which the smallest are the successes."""
        sampler = cls(option_count)
        for rank, (_, option) in enumerate(sorted(trials)):
            sampler.record_trial(option, is_success=rank < _SUCCESS_FRACTION * len(trials))
        return sampler
