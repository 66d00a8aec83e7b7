"""The inputs of a search, and the base class of the search methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from tfnetlocal.core.choices import Effort
from tfnetlocal.core.types import JsonObject
from tfnetlocal.networks.network import Network
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.options import LossName
from tfnetlocal.search.tracker import SearchModel, SearchTracker

SearchRole = Literal["alone", "curve", "map", "refine"]
"""How a search is used, which sets its budget.

- `alone`: a standalone search, on the whole thread pool. The other roles use one thread.
- `curve`, `map`: one point of a sweep or of an exploration, which shares models with its neighbors.
- `refine`: only from the initial models, without random restarts.
"""


@dataclass(frozen=True, eq=False)
class SearchProblem:
    """The inputs of one search.

    Attributes:
        initial_models: Models to start from, in addition to random restarts.
        tracker: Receives every candidate, and decides when to stop.
        map: Like the built-in, possibly on several threads.
    """

    network: Network
    objective: Objective
    effort: Effort
    role: SearchRole
    initial_models: Sequence[Any]
    rng: np.random.Generator
    tracker: SearchTracker
    map: Callable[..., Iterable[Any]] = map


class Method[ModelT: SearchModel](ABC):
    """A model family with its training. Subclasses are frozen dataclasses of their options,
    and import no TensorFlow until they run."""

    name: ClassVar[str]
    default_loss: ClassVar[LossName] = "euclidean"

    @abstractmethod
    def run(self, problem: SearchProblem) -> None:
        """Offer `problem.tracker` at least one candidate, and more until it is finished."""

    def resolve_sizes(self, network: Network, initial_models: Sequence[ModelT] = ()) -> Self:
        """This method with every size fixed. Raises an `InputError` if `network` is too large."""
        return self

    def can_continue(self, model: object) -> bool:
        """Whether the method can start from `model`."""
        return True

    def canonicalize_model(self, model: ModelT) -> ModelT:
        """An equivalent model, in the canonical form that results report."""
        return model

    def to_json(self) -> JsonObject:
        """The name and options, as stored in a run's settings."""
        return {"method": self.name, "symbols": None, "perceptron": None}


AnyMethod = Method[Any]
