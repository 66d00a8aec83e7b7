"""The interface through which a result provides its model to `export` and `predict`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal, Protocol, runtime_checkable

from tfnetlocal.core.types import JsonObject, Tensor

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class ServedInput:
    """One input of a served model, and the check that the exported graph makes on each row.

    Attributes:
        dtype: The element type.
        shape: The shape of one row.
        check_rows: Maps a tensor [rows, *shape] to a boolean tensor [rows].
        requirement: The condition that `check_rows` tests, worded to complete "NAME must ...".
    """

    dtype: Literal["float32", "int32"]
    shape: tuple[int, ...]
    check_rows: Callable[[Tensor], Tensor]
    requirement: str

    @classmethod
    def from_interval(cls, low: float = 0, high: float = 1) -> ServedInput:
        """One real number in [`low`, `high`] per row, such as the value of a source."""
        requirement = f"lie between {low:g} and {high:g}"
        return cls("float32", (), lambda x: (x >= low) & (x <= high), requirement)

    @classmethod
    def from_count(cls, count: int) -> ServedInput:
        """One integer in 0, ..., `count` − 1 per row, such as a setting."""
        return cls("int32", (), lambda x: (x >= 0) & (x < count), f"lie between 0 and {count - 1}")


@dataclass(frozen=True)
class ServedModel:
    """A Keras model from named inputs to named outputs, batched by row, that uses no XLA.

    Attributes:
        description: The JSON metadata that a client needs to build input rows. It is exported.
    """

    model: keras.Model
    inputs: Mapping[str, ServedInput]
    description: Mapping[str, object] = field(default_factory=dict)


@runtime_checkable
class Servable(Protocol):
    """A result with one model. A `caveat` in its record is shown with every prediction."""

    kind: ClassVar[str]

    def served(self) -> ServedModel:
        """Build the model from the result's own weights, ignoring changes to the user's copy."""

    def serialize_run(self) -> tuple[JsonObject, dict[str, bytes]]: ...
