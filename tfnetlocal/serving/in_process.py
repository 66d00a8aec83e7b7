"""Models that run in this process: from a run, or from a SavedModel."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import tensorflow as tf

from tfnetlocal.core.devices import CPU
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.served import Servable
from tfnetlocal.core.types import Tensor
from tfnetlocal.serving.export_format import DEFAULT_SIGNATURE, read_exported_record
from tfnetlocal.serving.predictor import NamedArrays, Predictor, RowType, slice_rows

_BATCH_SIZE = 1 << 16


class GraphPredictor(Predictor):
    """Calls a TensorFlow function from named tensors to named tensors.

    Args:
        owner: The object that owns the function's variables. A graph does not keep them alive.
    """

    def __init__(
        self,
        function: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]],
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        owner: object,
    ) -> None:
        super().__init__(_get_row_types(inputs), _get_row_types(outputs))
        self._function = function
        self._owner = owner

    @classmethod
    def from_result(cls, result: Servable) -> GraphPredictor:
        from tfnetlocal.core.backend import use_float32
        from tfnetlocal.serving.endpoint import Endpoint

        with use_float32(CPU):
            endpoint = Endpoint(result)
            function = tf.function(endpoint.serve, autograph=False)
            graph = function.get_concrete_function(endpoint.specs)
        predictor = cls(graph, endpoint.specs, graph.structured_outputs, endpoint)
        predictor.record = endpoint.record
        return predictor

    @classmethod
    def from_saved_model(cls, directory: Path) -> GraphPredictor:
        try:
            with tf.device("CPU"):
                saved_model = tf.saved_model.load(str(directory))
            signature = saved_model.signatures[DEFAULT_SIGNATURE]
        except (OSError, LookupError, ValueError, RuntimeError, tf.errors.OpError) as error:
            raise InputError(
                f"{directory} must hold a SavedModel with {DEFAULT_SIGNATURE}, but: {error}"
            ) from error
        _, input_specs = signature.structured_input_signature
        predictor = cls(
            lambda inputs: signature(**inputs),
            input_specs,
            signature.structured_outputs,
            saved_model,
        )
        predictor.record = read_exported_record(directory)
        return predictor

    def _append_outputs(
        self, inputs: NamedArrays, row_count: int, batches: list[NamedArrays]
    ) -> None:
        for start in range(0, row_count, _BATCH_SIZE):
            batches.append(self._predict_batch(slice_rows(inputs, start, _BATCH_SIZE)))

    def _predict_batch(self, inputs: NamedArrays) -> NamedArrays:
        try:
            with tf.device("CPU"):
                outputs = self._function({name: tf.constant(rows) for name, rows in inputs.items()})
        except tf.errors.InvalidArgumentError as error:
            assertion = re.search(r"assertion failed: \[(.*)\]", error.message)
            raise InputError(assertion[1] if assertion else error.message) from None
        return {name: tensor.numpy() for name, tensor in outputs.items()}


def _get_row_types(tensors: Mapping[str, Tensor]) -> dict[str, RowType]:
    row_types = {}
    for name, tensor in tensors.items():
        shape = tensor.shape.as_list() if tensor.shape else []
        row_types[name] = RowType(tensor.dtype.name, tuple(shape[1:]))
    return row_types
