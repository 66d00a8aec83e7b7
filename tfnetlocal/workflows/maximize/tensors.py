"""A function of the table that is written in TensorFlow or Keras operations."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tfnetlocal.core.backend import use_float32
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.tensorflow_backend import tf
from tfnetlocal.core.types import FloatArray, Tensor
from tfnetlocal.networks.network import Network
from tfnetlocal.workflows.maximize.terms import Tape, Term, TermArray, TermValue, reduce_terms


def _reduce_axes(
    binary_fn: Callable[[Term, Term], Term], terms: TermArray, axes: tuple[int, ...]
) -> TermValue:
    transposed = np.moveaxis(terms, axes, range(len(axes)))
    return reduce_terms(binary_fn, list(transposed.reshape(-1, *transposed.shape[len(axes) :])))


_ELEMENTWISE_OPS: dict[str, Callable[..., Tensor]] = {
    "AddV2": operator.add,
    "AddN": lambda *terms: sum(terms),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "RealDiv": operator.truediv,
    "Pow": operator.pow,
    "Neg": operator.neg,
    "Abs": abs,
    "Square": np.square,
    "SquaredDifference": lambda x, y: (x - y) ** 2,
    "Sqrt": np.sqrt,
    "Log": np.log,
    "Exp": np.exp,
    "Maximum": np.frompyfunc(Term.maximum, 2, 1),
    "Minimum": np.frompyfunc(Term.minimum, 2, 1),
    "Cast": operator.pos,
}
_REDUCTION_OPS: dict[str, Callable[..., Tensor]] = {
    "Sum": np.sum,
    "Mean": np.mean,
    "Prod": partial(_reduce_axes, operator.mul),
    "Max": partial(_reduce_axes, Term.maximum),
    "Min": partial(_reduce_axes, Term.minimum),
}
# These only move entries, so running them on the entries' indices gives the mapping.
_DATA_MOVEMENT_OPS = {
    *("Identity", "Reshape", "ExpandDims", "Squeeze", "Transpose", "ReverseV2", "Roll"),
    *("StridedSlice", "Slice", "GatherV2", "GatherNd", "MatrixDiagPartV3", "SelectV2"),
    *("Pack", "Unpack", "ConcatV2", "Split", "Tile", "BroadcastTo"),
}


class TensorFunction:
    """Evaluates and differentiates `function` in float64, or in float32 if it requires that."""

    def __init__(self, function: Callable[[Tensor], Tensor], network: Network) -> None:
        self.network = network
        errors = []
        for dtype in (tf.float64, tf.float32):
            self._dtype = dtype
            try:
                with use_float32():
                    self._concrete_fn = tf.function(
                        lambda table: tf.reshape(function(table), []), autograph=False
                    ).get_concrete_function(tf.TensorSpec(network.shape, dtype))
                break
            except Exception as error:
                errors.append(error)
        else:
            raise InputError(
                f"The function must take a table of shape {network.shape} and return one number, "
                f"but fails: {errors[0]}"
            ) from errors[0]
        output_dtype = self._concrete_fn.outputs[0].dtype
        if not output_dtype.is_floating:
            raise InputError(
                f"The function must return a real number, but returns {output_dtype.name}."
            )

    def __call__(self, table: FloatArray) -> float:
        return float(self._concrete_fn(tf.constant(table, self._dtype)))

    def evaluate_tensor(self, table: Tensor) -> Tensor:
        return tf.cast(self._concrete_fn(tf.cast(table, self._dtype)), table.dtype)

    def compute_gradient(self, table: FloatArray) -> FloatArray:
        tensor = tf.constant(table, self._dtype)
        with tf.GradientTape() as tape:
            tape.watch(tensor)
            value = self._concrete_fn(tensor)
        gradient = tape.gradient(value, tensor)
        if gradient is None:
            raise InputError(
                "The function must be differentiable in the table, but has no gradient."
            )
        return np.asarray(tf.convert_to_tensor(gradient), np.float64)

    def evaluate_symbolically(self, table: TermArray) -> Term | None:
        """Replay the graph on a table of terms; None if it has an unsupported operation."""
        graph = self._concrete_fn.graph
        tape = table.item(0).tape
        values = {placeholder.name: captured for captured, placeholder in graph.captures}
        values[graph.inputs[0].name] = table
        for op in graph.get_operations():
            if op.type in ("Placeholder", "NoOp"):
                continue
            inputs = [values[tensor.name] for tensor in op.inputs]
            if any(isinstance(value, np.ndarray) for value in inputs):
                outputs = _run_op_symbolically(op, inputs, tape)
            else:
                outputs = None if op.op_def.is_stateful else _run_op_eagerly(op, inputs)
            if outputs is None:
                return None
            for tensor, output in zip(op.outputs, outputs, strict=True):
                values[tensor.name] = output
        result = values[graph.outputs[0].name]
        return result.item() if isinstance(result, np.ndarray) else None


def _run_op_eagerly(op: tf.Operation, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Run one operation of a graph in TensorFlow; None for control flow and function calls."""
    if op.type == "Const":
        return [tf.constant(tf.make_ndarray(op.get_attr("value")))]
    if op.type.endswith(("Call", "If", "While", "IdentityN")):
        return None
    raw_op = getattr(tf.raw_ops, op.type)
    parameter_names = inspect.signature(raw_op).parameters
    kwargs = {name: op.get_attr(name) for name in parameter_names if name in op.node_def.attr}
    input_iterator = iter(inputs)
    for argument in op.op_def.input_arg:
        if argument.number_attr:
            list_length = op.get_attr(argument.number_attr)
            kwargs[argument.name] = [next(input_iterator) for _ in range(list_length)]
        else:
            kwargs[argument.name] = next(input_iterator)
    return list(tf.nest.flatten(raw_op(**kwargs)))


def _run_op_symbolically(
    op: tf.Operation, inputs: Sequence[Tensor], tape: Tape
) -> list[Tensor] | None:
    """Run one operation of a graph, where some `inputs` are arrays of terms."""
    if not all(output.dtype in (tf.float32, tf.float64) for output in op.outputs):
        return None
    arrays = [
        _convert_to_terms(value, tape) if tensor.dtype.is_floating else np.asarray(value)
        for value, tensor in zip(inputs, op.inputs, strict=True)
    ]
    if op.type in _DATA_MOVEMENT_OPS:
        return _move_terms(op, arrays)
    if op.type in _ELEMENTWISE_OPS:
        result = _ELEMENTWISE_OPS[op.type](*arrays)
    elif op.type in _REDUCTION_OPS:
        result = _REDUCTION_OPS[op.type](arrays[0], tuple(arrays[1].flat))
    elif op.type == "Einsum":
        result = np.einsum(op.get_attr("equation").decode(), *arrays)
    elif op.type == "MatMul":
        left = arrays[0].T if op.get_attr("transpose_a") else arrays[0]
        right = arrays[1].T if op.get_attr("transpose_b") else arrays[1]
        result = np.matmul(left, right)
    else:
        return None
    shape = op.outputs[0].shape
    return [np.reshape(result, shape)] if shape.is_fully_defined() else [np.asarray(result)]


def _move_terms(op: tf.Operation, arrays: Sequence[Tensor]) -> list[TermArray]:
    """Run a data movement `op` on the indices of the terms in `arrays`, then look them up."""
    terms: list[Term] = []
    inputs = []
    for array, tensor in zip(arrays, op.inputs, strict=True):
        if array.dtype == object:
            start = len(terms)
            terms += list(array.flat)
            array = np.arange(start, len(terms)).reshape(array.shape)
        inputs.append(tf.constant(array, tensor.dtype))
    outputs = _run_op_eagerly(op, inputs) or []
    return [np.asarray(np.array(terms)[np.asarray(indices, np.intp)]) for indices in outputs]


def _convert_to_terms(values: Tensor, tape: Tape) -> TermArray:
    array = np.asarray(values)
    return np.fromiter(map(tape.convert_to_term, array.flat), object).reshape(array.shape)
