"""The options of a fit, as its result records them."""

from dataclasses import dataclass
from typing import TypedDict, Unpack

from tfnetlocal.core.choices import EFFORTS, Effort
from tfnetlocal.core.errors import require_choice, require_integer
from tfnetlocal.core.types import JsonObject
from tfnetlocal.search.losses import LOSSES
from tfnetlocal.search.method import Method
from tfnetlocal.search.options import LossName
from tfnetlocal.search.tracker import SearchModel


class _RunOptions(TypedDict, total=False):
    """The fields of `FitSettings` that do not depend on the method."""

    effort: Effort
    seed: int
    time_limit: float | None
    continued: bool


@dataclass(frozen=True)
class FitSettings:
    """The options that, with the target, reproduce a fit.

    Attributes:
        perceptron: The `depth`, `width` and `activation`, if the responses are perceptrons.
        continued: Whether the fit was given a `start` model.
    """

    method: str = "table"
    effort: Effort = "normal"
    loss: LossName = "euclidean"
    seed: int = 0
    symbols: int | tuple[int, ...] | None = None
    perceptron: JsonObject | None = None
    time_limit: float | None = None
    continued: bool = False

    def __post_init__(self) -> None:
        require_choice("effort", self.effort, EFFORTS)
        require_choice("loss", self.loss, LOSSES)
        object.__setattr__(self, "seed", require_integer("seed", self.seed, 0))

    @classmethod
    def from_method[ModelT: SearchModel](
        cls, method: Method[ModelT], loss: LossName | None = None, **options: Unpack[_RunOptions]
    ) -> FitSettings:
        """The settings of a fit by `method`. `loss` defaults to the method's own."""
        return cls(**method.to_json(), loss=loss or method.default_loss, **options)
