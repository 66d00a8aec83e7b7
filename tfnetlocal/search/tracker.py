"""The best model of a search so far, and the conditions that end the search."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

from tfnetlocal.core.context import Deadline
from tfnetlocal.core.errors import RunError
from tfnetlocal.core.progress import ProgressCallback, ignore_progress
from tfnetlocal.core.result import SearchEvidence
from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.network import Network
from tfnetlocal.search.losses import MATCH_DISTANCE
from tfnetlocal.search.objective import Objective


class SearchModel(Protocol):
    """What a search returns: a local model or a quantum model."""

    @property
    def network(self) -> Network: ...

    def probabilities(self) -> FloatArray: ...


@dataclass(frozen=True, eq=False)
class SearchCandidate[ModelT: SearchModel]:
    """A model with its objective's value, distance and status text."""

    model: ModelT
    value: float
    distance: float
    status: str

    @classmethod
    def from_model(cls, model: ModelT, objective: Objective) -> SearchCandidate[ModelT]:
        table = model.probabilities()
        value = objective(table)
        distance = objective.compute_distance(table)
        if not math.isfinite(value):
            value = distance = math.inf
        return cls(model, value, distance, objective.format_status(value, distance))


AnyCandidate = SearchCandidate[Any]


@dataclass
class SearchTracker:
    """The state of a search. The caller owns it, so the best model survives an interrupt.

    Attributes:
        target_distance: The distance at which to stop.
        target_objective: The value of the objective at which to stop.
        evidence: None unless the method has independent starts.
    """

    target_distance: float = MATCH_DISTANCE
    deadline: Deadline = field(default_factory=Deadline)
    progress: ProgressCallback = ignore_progress
    target_objective: float = -math.inf
    best: AnyCandidate | None = None
    is_canceled: bool = False
    evidence: SearchEvidence | None = None

    def submit_candidate(self, candidate: AnyCandidate, fraction: float) -> None:
        """Keep `candidate` if it is the best, and report `fraction` of the work as complete."""
        if self.best is None or candidate.value < self.best.value:
            self.best = candidate
        time_fraction = self.elapsed_seconds / max(self.deadline.limit, 1e-9)
        self.progress(min(max(fraction, time_fraction), 1), self.best.status)

    def cancel(self) -> None:
        self.is_canceled = True

    @property
    def final_candidate(self) -> AnyCandidate:
        if self.best is None or not math.isfinite(self.best.value):
            raise RunError("Training diverged: no model has a finite objective. Try another seed.")
        return self.best

    @property
    def elapsed_seconds(self) -> float:
        return self.deadline.elapsed

    @property
    def is_finished(self) -> bool:
        best = self.best
        if best is not None and (
            best.distance <= self.target_distance or best.value <= self.target_objective
        ):
            return True
        return self.is_canceled or self.deadline.is_expired
