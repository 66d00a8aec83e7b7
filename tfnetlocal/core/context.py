"""What every step of a long computation shares, and how an interrupted one keeps its work."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from tfnetlocal.core.choices import EFFORTS, Effort
from tfnetlocal.core.errors import InputError, Interrupted, require_choice, require_integer
from tfnetlocal.core.progress import ProgressCallback, ignore_progress


class Deadline:
    """A timer that starts at construction and expires after `seconds`; never, if that is None."""

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is not None and not 0 < seconds < math.inf:
            raise InputError(f"The time limit must be positive seconds, but is {seconds}.")
        self.limit = math.inf if seconds is None else seconds
        self._start_time = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def remaining(self) -> float:
        """The seconds until expiry, which may be infinite."""
        return max(self.limit - self.elapsed, 0.0)

    @property
    def is_expired(self) -> bool:
        return self.remaining == 0

    def create_child(self, seconds: float) -> Deadline:
        """Create a deadline that expires after `seconds`, or with this one if that is sooner."""
        child = Deadline()
        child.limit = min(seconds, self.remaining)
        return child


@dataclass(frozen=True)
class RunContext:
    """The random generator, deadline, effort and progress callback of one computation."""

    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    deadline: Deadline = field(default_factory=Deadline)
    effort: Effort = "normal"
    progress: ProgressCallback = ignore_progress

    @classmethod
    def create(
        cls,
        *,
        seed: int = 0,
        time_limit: float | None = None,
        effort: Effort = "normal",
        progress: ProgressCallback = ignore_progress,
    ) -> RunContext:
        """Validate a public function's options, and start its clock."""
        require_choice("effort", effort, EFFORTS)
        rng = np.random.default_rng(require_integer("seed", seed, 0))
        return cls(rng, Deadline(time_limit), effort, progress)

    def reseed(self, seed: int) -> RunContext:
        """This context with a new generator, for a step that must not depend on earlier ones."""
        return replace(self, rng=np.random.default_rng(seed))


@contextmanager
def capture_interrupt(
    get_partial_result: Callable[[], object | None], error_type: type[Interrupted] = Interrupted
) -> Iterator[None]:
    """Turn a `KeyboardInterrupt` in the block into an `Interrupted` that holds the finished work.

    If `get_partial_result` returns None, the interrupt propagates as is.
    """
    try:
        yield
    except KeyboardInterrupt:
        partial_result = get_partial_result()
        if partial_result is None:
            raise
        raise error_type(partial_result) from None
