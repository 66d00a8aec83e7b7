"""What a search minimizes: a differentiable function of the table p(outputs | settings)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import ClassVar

import numpy as np

from tfnetlocal.core.types import FloatArray, Tensor
from tfnetlocal.networks.network import Network
from tfnetlocal.search.symmetry import AxisSymmetry


class Objective(ABC):
    """A function to minimize, with the derivatives that descents and the polish need."""

    scale: ClassVar[float] = 1.0
    """Changes of the value are measured relative to |value| + `scale`."""

    @abstractmethod
    def __call__(self, table: FloatArray) -> float:
        """The value, in float64."""

    @abstractmethod
    def evaluate_tensor(self, table: Tensor, *arguments: Tensor) -> Tensor:
        """The value of a float32 tensor, in operations that XLA can compile."""

    @abstractmethod
    def compute_derivatives(self, table: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The gradient, and an approximation of the Hessian: a positive diagonal in the table's
        shape, or a positive semidefinite matrix over the flat table."""

    @property
    def arguments(self) -> tuple[FloatArray, ...]:
        """Arrays passed to `evaluate_tensor` at run time, so that they are not compiled into it."""
        return ()

    @property
    def graph_key(self) -> Hashable:
        """Objectives with equal keys differ only in their `arguments`, and share a compilation."""
        return self

    def compute_distance(self, table: FloatArray) -> float:
        """The distance of `table` from the target, if any. A search stops at `Tracker.goal`."""
        return math.inf

    def get_matching_objective(self) -> Objective | None:
        """An objective whose polish reaches a distance of zero sooner, if there is one."""
        return None

    def sample_symmetries(self, network: Network, rng: np.random.Generator) -> list[AxisSymmetry]:
        """Random relabelings that leave the value unchanged, for symmetric starts."""
        return []

    def format_status(self, value: float, distance: float) -> str:
        """The status text of a progress report."""
        return f"value {value:.6g}"
