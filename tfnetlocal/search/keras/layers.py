"""The Keras layers of a local model.

A response's inputs are its sources as positions in [0, 1], then its parents' outputs and its
setting as integers. These broadcast against each other: they may be a batch, or a whole grid.
"""

import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from tfnetlocal.core.backend import get_constant_value, keras, ops, use_float32
from tfnetlocal.core.einsum import transpose_axes
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.types import JsonObject, Tensor

# The rounding error allowed in float32 probabilities.
FLOAT32_TOLERANCE = 1e-4

# Registered class names, config keys and the attributes that hold weights and sublayers are part of
# the `.keras` format.
register_serializable = keras.saving.register_keras_serializable("tfnetlocal")


def _to_probabilities(amplitudes: Tensor) -> Tensor:
    """x²/Σx² along the last axis. Unlike a softmax, this can reach zero."""

    def normalize_squares(x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        inverse_sum = 1 / ops.sum(x * x, -1, keepdims=True)
        probabilities = x * x * inverse_sum

        # The longer formula of automatic differentiation would double the time of a whole step.
        def compute_vjp(upstream: Tensor) -> Tensor:
            scale = 2 * x * inverse_sum
            return scale * (upstream - ops.sum(upstream * probabilities, -1, keepdims=True))

        return probabilities, compute_vjp

    # The product turns a variable into a tensor, which TensorFlow's custom gradients need.
    return ops.custom_gradient(normalize_squares)(amplitudes * 1)


def _flatten_inputs(inputs: Sequence[Tensor]) -> tuple[list[Tensor], tuple[int, ...]]:
    """The `inputs` as flat columns of equal length, and the shape that they broadcast to."""
    if any(None in tuple(tensor.shape) for tensor in inputs):
        return list(inputs), (-1,)
    shape = np.broadcast_shapes(*(tuple(tensor.shape) for tensor in inputs))
    return [ops.reshape(ops.broadcast_to(tensor, shape), [-1]) for tensor in inputs], shape


def _ravel_index(indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    return sum(index * math.prod(sizes[axis + 1 :]) for axis, index in enumerate(indices))


def gather_entries(table: Tensor, inputs: Sequence[Tensor], source_count: int) -> Tensor:
    """The entries of `table` at a party's `inputs`; the first `source_count` are positions."""
    sizes = tuple(table.shape[: len(inputs)])
    entry_shape = tuple(table.shape[len(inputs) :])
    scales = [*sizes[:source_count], *[1] * (len(inputs) - source_count)]
    constants = [values for values in map(get_constant_value, inputs) if values is not None]
    if len(constants) == len(inputs):
        # A whole grid only transposes the table, which differentiates much faster than a gather.
        static_indices = [(x * n).astype(int) for x, n in zip(constants, scales, strict=True)]
        flat_indices = _ravel_index(static_indices, sizes)
        all_indices = np.arange(math.prod(sizes)).reshape(sizes)
        axes = np.argsort([np.argmax(values.shape) for values in constants]).tolist()
        if np.array_equal(flat_indices.ravel(), all_indices.transpose(axes).ravel()):
            entries = transpose_axes(table, [*axes, *range(len(inputs), len(table.shape))], ops)
            return ops.reshape(entries, (*flat_indices.shape, *entry_shape))
    columns, shape = _flatten_inputs(inputs)
    indices = [ops.cast(x * n, "int32") for x, n in zip(columns, scales, strict=True)]
    entries = ops.take(ops.reshape(table, (-1, *entry_shape)), _ravel_index(indices, sizes), axis=0)
    return ops.reshape(entries, (*shape, *entry_shape))


@register_serializable
class Bins(keras.layers.Layer):
    """A source of `symbols` values, with learned weights.

    Called on a uniform value in [0, 1], it selects a symbol k by the cumulative weights and returns
    that symbol's position, (k + 1/2) / `symbols`.
    """

    def __init__(self, symbols: int, **options: object) -> None:
        super().__init__(**options)
        self.symbols = symbols
        self.amplitudes = self.add_weight(name="amplitudes", shape=(symbols,), initializer="ones")
        self.built = True

    def factor(self) -> Tensor:
        """The weight of each symbol."""
        return _to_probabilities(self.amplitudes)

    def call(self, value: Tensor) -> Tensor:
        symbol = ops.searchsorted(ops.cumsum(self.factor())[:-1], value, side="right")
        return (ops.cast(symbol, "float32") + 0.5) / self.symbols

    def compute_output_shape(self, shape: tuple[int]) -> tuple[int]:
        return shape


class Response(keras.layers.Layer):
    """The base class of layers that return the probabilities of a party's outputs.

    Args:
        shape: The shape of the response table: symbols, parents' outputs, setting, output.
        sources: The number of those axes that are symbols.
    """

    def __init__(self, shape: Sequence[int], sources: int, **options: object) -> None:
        super().__init__(**options)
        self.shape = tuple(shape)
        self.sources = sources

    def compute_output_shape(self, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
        return (*shapes[0], self.shape[-1])


@register_serializable
class Lookup(Response):
    """A response that is a table of learned probabilities."""

    def __init__(self, shape: Sequence[int], sources: int, **options: object) -> None:
        super().__init__(shape, sources, **options)
        self.amplitudes = self.add_weight(name="amplitudes", shape=self.shape, initializer="ones")
        self.built = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        return gather_entries(_to_probabilities(self.amplitudes), inputs, self.sources)


@register_serializable
class Pointwise(Response):
    """A response that is any Keras `layer` from rows of features to rows of probabilities.

    The features are the sources' positions, scaled to mean 0 and variance 1. If the party has a
    setting or parents, a one-hot code of their combination follows.
    """

    def __init__(
        self, shape: Sequence[int], sources: int, layer: keras.layers.Layer, **options: object
    ) -> None:
        super().__init__(shape, sources, **options)
        self.layer = layer
        self._context_count = math.prod(self.shape[sources:-1])
        self._feature_count = sources
        if self._context_count > 1:
            self._feature_count += self._context_count
        layer(keras.Input((self._feature_count,)))
        self.built = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        columns, shape = _flatten_inputs(inputs)
        features = [(x[:, None] - 0.5) * math.sqrt(12) for x in columns[: self.sources]]
        if self._context_count > 1:
            context = _ravel_index(columns[self.sources :], self.shape[self.sources : -1])
            features.append(ops.one_hot(context, self._context_count))
        # Dropout or batch statistics would make the trained model differ from the reported one.
        probabilities = self.layer(ops.concatenate(features, 1), training=False)
        return ops.reshape(ops.cast(probabilities, "float32"), (*shape, self.shape[-1]))

    @use_float32()
    def require_independent_rows(self) -> None:
        """Raise an `InputError` if the layer has the wrong output shape, or mixes rows."""
        rows = np.random.default_rng(0).normal(size=(3, self._feature_count)).astype(np.float32)
        outputs = np.asarray(self.layer(rows, training=False))
        expected_shape = (len(rows), self.shape[-1])
        if outputs.shape != expected_shape:
            raise InputError(
                f"{self.name}'s layer must give shape {expected_shape}, not {outputs.shape}."
            )
        if not np.allclose(
            self.layer(rows[:1], training=False), outputs[:1], atol=FLOAT32_TOLERANCE
        ):
            raise InputError(f"{self.name}'s layer must compute each row from that row alone.")

    def get_config(self) -> JsonObject:
        return {
            "shape": self.shape,
            "sources": self.sources,
            "layer": keras.saving.serialize_keras_object(self.layer),
            "name": self.name,
            "trainable": self.trainable,
            "dtype": self.dtype,
        }

    @classmethod
    def from_config(cls, config: JsonObject) -> Self:
        return cls(**config | {"layer": keras.saving.deserialize_keras_object(config["layer"])})
