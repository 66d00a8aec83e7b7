"""The interface that in-process and remote models share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfnetlocal.bayes.ensemble import PREDICTION_FIELDS
from tfnetlocal.core.errors import InputError, RunError
from tfnetlocal.core.types import JsonObject

NamedArrays = dict[str, NDArray[Any]]


class PredictionFailed(RunError):
    """A server failed during a call. `result` holds the outputs of the rows before the failure."""

    def __init__(self, message: str, result: NamedArrays | None = None) -> None:
        super().__init__(message)
        self.result = result or {}


@dataclass(frozen=True)
class RowType:
    """The NumPy type and the shape of one row of an input or an output."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(['batch', *map(str, self.shape)])}]"


class Predictor(ABC):
    """An exported model. Call it with named inputs to get named outputs.

    Attributes:
        record: The exported part of its run's record; empty if a server's model has none.
    """

    def __init__(self, inputs: Mapping[str, RowType], outputs: Mapping[str, RowType]) -> None:
        self.inputs = dict(sorted(inputs.items()))
        self.is_classifier = set(outputs) == set(PREDICTION_FIELDS) and len(inputs) == 1
        output_names = PREDICTION_FIELDS if self.is_classifier else sorted(outputs)
        self.outputs = {name: outputs[name] for name in output_names}
        self.record: JsonObject = {}
        input_dtypes = {row_type.dtype for row_type in inputs.values()}
        if not (inputs and outputs and input_dtypes <= {"float32", "int32"}):
            raise InputError(f"The model must be one that tfnetlocal exported, but is {self}.")

    @property
    def caveat(self) -> str | None:
        """The run's warning to users of the model, such as that its sampler did not converge."""
        return self.record.get("caveat")

    def __call__(self, inputs: Mapping[str, ArrayLike] | ArrayLike) -> NamedArrays:
        """The outputs for any number of rows. A model's only input may be passed without a name."""
        arrays = self._validate_inputs(inputs)
        batches: list[NamedArrays] = []
        try:
            self._append_outputs(arrays, count_rows(arrays), batches)
        except InputError as error:
            message = str(error)
            if batches:
                message += f" Rows are counted here from row {count_rows(*batches) + 1:,}."
            raise InputError(message) from None
        except RunError as error:
            if not batches:
                raise
            message = f"{error} The first {count_rows(*batches):,} rows were answered."
            raise PredictionFailed(message, self._concatenate_batches(batches)) from None
        return self._concatenate_batches(batches)

    @abstractmethod
    def _append_outputs(
        self, inputs: NamedArrays, row_count: int, batches: list[NamedArrays]
    ) -> None:
        """Append the outputs for all rows to `batches`, in order."""

    def _concatenate_batches(self, batches: list[NamedArrays]) -> NamedArrays:
        return {name: np.concatenate([batch[name] for batch in batches]) for name in self.outputs}

    def _validate_inputs(self, inputs: Mapping[str, ArrayLike] | ArrayLike) -> NamedArrays:
        """Convert `inputs` to the model's types. The model's graph checks their values."""
        named_inputs = inputs if isinstance(inputs, Mapping) else {next(iter(self.inputs)): inputs}
        if named_inputs.keys() != self.inputs.keys():
            raise InputError(
                f"The inputs must be {', '.join(self.inputs)}, but are "
                f"{', '.join(map(str, named_inputs)) or 'none'}."
            )
        arrays = {
            name: _convert_input(name, named_inputs[name], row_type)
            for name, row_type in self.inputs.items()
        }
        row_counts = {name: len(array) for name, array in arrays.items()}
        if len(set(row_counts.values())) > 1:
            raise InputError(f"The inputs must have equally many rows, but have {row_counts}.")
        return arrays

    def __repr__(self) -> str:
        return f"Predictor({_format_row_types(self.inputs)} -> {_format_row_types(self.outputs)})"


def count_rows(*batches: NamedArrays) -> int:
    return sum(len(next(iter(batch.values()))) for batch in batches)


def slice_rows(arrays: NamedArrays, start: int, row_count: int) -> NamedArrays:
    return {name: array[start : start + row_count] for name, array in arrays.items()}


def _format_row_types(row_types: Mapping[str, RowType]) -> str:
    return ", ".join(f"{name}: {row_type}" for name, row_type in row_types.items())


def _convert_input(name: str, values: ArrayLike, row_type: RowType) -> NDArray[np.generic]:
    """Convert one input to `row_type`, rejecting values that the conversion would change."""
    try:
        array = np.array(values, float, ndmin=1 + len(row_type.shape))
    except TypeError, ValueError, OverflowError:
        raise InputError(f"{name} must be a rectangular list of numbers, but is not.") from None
    if array.shape[1:] != row_type.shape or not array.size:
        row_shape = " × ".join(map(str, row_type.shape))
        expected = f"{row_shape} numbers" if row_type.shape else "one number"
        raise InputError(f"{name} must have {expected} per row, but has shape {array.shape}.")
    requirement = "a finite number"
    is_valid = np.abs(array) < 2**31
    if row_type.dtype == "int32":
        requirement = "a non-negative integer"
        is_valid &= (array >= 0) & (array == array.round())
    if not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0])
        raise InputError(
            f"{name} must be {requirement}, but is {array[index]:.10g} in row {index[0] + 1}."
        )
    return array.astype(row_type.dtype)
