"""The Keras layers of a quantum model, for the same routed graph as a local one.

They represent operators by their real coordinates in a Hermitian basis. A quantum source then has
one value for each of its particles, and the Born rule is the same sum as for classical sources.
A weight's last axis holds its real and imaginary parts.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tfnetlocal.core.backend import keras, ops, use_float32
from tfnetlocal.core.einsum import transpose_axes
from tfnetlocal.core.served import ServedInput, ServedModel
from tfnetlocal.core.types import Tensor
from tfnetlocal.networks.network import OUTPUT_AXIS
from tfnetlocal.search.keras.layers import Bins, Response, gather_entries, register_serializable
from tfnetlocal.search.keras.model import NetworkModel
from tfnetlocal.search.keras.ports import PortNames
from tfnetlocal.search.quantum.layout import QuantumLayout, build_hermitian_basis
from tfnetlocal.search.quantum.model import QuantumModel

# XLA runs a batch of matrix products or decompositions as a loop. Up to this many real columns,
# elementwise operations are several times faster, because it fuses them.
_MAX_FUSED_WIDTH = 12


def _multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    if right.shape[-1] > _MAX_FUSED_WIDTH:
        return left @ right
    return ops.sum(left[:, :, :, None] * right[:, None], axis=2)


def _transpose_matrices(matrices: Tensor) -> Tensor:
    return ops.transpose(matrices, (0, 2, 1))


def _multiply_adjoint(left: Tensor, right: Tensor) -> Tensor:
    """L†R for matrices [n, rows, 2d], in real form [n, 2d, 2d]: x + iy is [[x, y], [-y, x]].

    Products, adjoints and Cholesky factors carry over, and `keras.ops` has few complex operations.
    """
    products = _multiply_matrices(_transpose_matrices(left), right)
    size = products.shape[-1] // 2
    swapped = ops.flip(ops.reshape(products, (-1, 2, size, 2)), (1, 3))
    signs = np.tile(np.array([[1, -1], [-1, 1]], np.float32), (size, size))
    return products + ops.reshape(swapped, products.shape) * signs


def _compute_coordinates(roots: Tensor, particles: tuple[int, ...]) -> Tensor:
    """The coordinates [n, d²] of R†R for n roots [..., d, d, 2], in any shape."""
    size = math.prod(particles)
    roots = ops.reshape(roots, (-1, size, 2 * size))
    parts = build_hermitian_basis(particles).T.reshape(size, size, 2, -1)
    real, imaginary = np.unstack(parts, axis=2)
    # An entry of R†R has the real part xx' + yy' and the imaginary part xy' - yx'.
    basis = np.array([[real, imaginary], [-imaginary, real]], np.float32)
    basis = basis.transpose(2, 0, 3, 1, 4).reshape(-1, size**2)
    products = _multiply_matrices(_transpose_matrices(roots), roots)
    return ops.reshape(products, (-1, len(basis))) @ basis


def _invert_cholesky_factor(gram: Tensor) -> Tensor:
    """L⁻¹, where L Lᵀ is `gram`, in real form."""
    width = gram.shape[-1]
    identities = ops.broadcast_to(np.eye(width, dtype=np.float32), gram.shape)
    if width > _MAX_FUSED_WIDTH:
        return ops.solve_triangular(ops.cholesky(gram), identities, lower=True)
    # Gaussian elimination turns [gram | I] into [Lᵀ | L⁻¹], one row of 2 × 2 blocks at a time.
    remaining_rows = ops.concatenate([gram, identities], axis=-1)
    inverse_rows = []
    for index in range(0, width, 2):
        pivot_rows = remaining_rows[:, :2] * ops.rsqrt(remaining_rows[:, :1, index : index + 1])
        inverse_rows.append(pivot_rows[:, :, width:])
        remaining_rows = remaining_rows[:, 2:]
        for row in ops.split(pivot_rows, 2, axis=1):
            remaining_rows -= row[:, 0, index + 2 : width, None] * row
    return ops.concatenate(inverse_rows, axis=1)


def _orthonormalize_columns(matrices: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The Q of each QR decomposition of `matrices` [n, rows, 2d], and its custom gradient, since
    that of Cholesky is slow to compile."""
    size = matrices.shape[-1] // 2
    inverse = _invert_cholesky_factor(_multiply_adjoint(matrices, matrices))
    isometries = _multiply_matrices(matrices, _transpose_matrices(inverse))

    def backpropagate(gradient: Tensor) -> Tensor:
        mask = np.kron(np.triu(np.ones((size, size))) - np.eye(size) / 2, np.ones((2, 2)))
        upper = _multiply_adjoint(isometries, gradient) * mask.astype(np.float32)
        normal_component = _multiply_matrices(isometries, upper + _transpose_matrices(upper))
        return _multiply_matrices(gradient - normal_component, inverse)

    return isometries, backpropagate


@register_serializable
class State(keras.layers.Layer):
    """A quantum source: any density matrix of `particles` with these dimensions, as R†R/Tr R†R."""

    def __init__(self, particles: Sequence[int], **options: object) -> None:
        super().__init__(**options)
        self.particles = tuple(particles)
        shape = (math.prod(particles),) * 2
        self.roots = self.add_weight(name="roots", shape=(*shape, 2), initializer="random_normal")
        self.built = True

    def factor(self) -> Tensor:
        """The state's coordinates, with an axis for each particle."""
        values = _compute_coordinates(self.roots, self.particles) / ops.sum(ops.square(self.roots))
        return ops.reshape(values, [d * d for d in self.particles])


@register_serializable
class Measurement(Response):
    """A party's POVMs, one for each of its classical symbols, parents' outputs and settings.

    The roots of a POVM's effects are stacked vertically and orthonormalized to an isometry.

    Args:
        shape: The shape of the table of coordinates: as for a `Response`, with d² for a particle.
        quantum: The indices of the axes, among the first `sources`, that are particles.
    """

    def __init__(
        self, shape: Sequence[int], sources: int, quantum: Sequence[int], **options: object
    ) -> None:
        super().__init__(shape, sources, **options)
        self.quantum = tuple(quantum)
        self._classical_axes = [axis for axis in range(len(shape)) if axis not in self.quantum]
        self._particles = tuple(math.isqrt(shape[axis]) for axis in self.quantum)
        size = math.prod(self._particles)
        root_shape = (*(shape[axis] for axis in self._classical_axes), size, size, 2)
        self.roots = self.add_weight(name="roots", shape=root_shape, initializer="random_normal")
        self.built = True

    def call(self, inputs: list[Tensor]) -> Tensor:
        size = math.prod(self._particles)
        order = [*self._classical_axes, *self.quantum]
        stacked = ops.reshape(self.roots, (-1, self.shape[-1] * size, 2 * size))
        isometries = ops.custom_gradient(_orthonormalize_columns)(stacked)
        values = _compute_coordinates(isometries, self._particles)
        table = ops.reshape(values, [self.shape[axis] for axis in order])
        table = transpose_axes(table, np.argsort(order).tolist(), ops)
        return gather_entries(table, inputs, self.sources)


@use_float32()
def build_quantum_network_model(layout: QuantumLayout) -> NetworkModel:
    """The routed model with a `State` or `Bins` per source, and a `Measurement` per party."""
    network = layout.network
    ports = PortNames.from_network(network)
    sources: list[keras.layers.Layer] = []
    value_counts = {}
    for factor, (source, name) in zip(layout.factors, ports.sources.items(), strict=False):
        if source in layout.quantum_sources:
            sources.append(State(factor.particles, name=f"{name}.state"))
            value_counts[source] = layout.get_size(source) ** 2
        else:
            sources.append(Bins(layout.get_size(source), name=f"{name}.bins"))
            value_counts[source] = layout.get_size(source)
    responses = []
    for party, name in ports.parties.items():
        party_sources = network.sources_of(party)
        shape = (
            *(value_counts[s] for s in party_sources),
            *network.get_classical_axes(party).values(),
        )
        quantum_axes = [axis for axis, s in enumerate(party_sources) if s in layout.quantum_sources]
        responses.append(Measurement(shape, len(party_sources), quantum_axes, name=name))
    symbols = tuple(value_counts.values())
    return NetworkModel(network, symbols, sources, responses, layout.quantum_sources)


def to_keras_model(model: QuantumModel) -> NetworkModel:
    """A new Keras model that computes the table of `model`."""
    network_model = build_quantum_network_model(model.layout)
    network_model.set_weights(model.to_keras_weights())
    return network_model


class _TableEntry(keras.layers.Layer):
    """The entry of a model's table for each row of outputs and settings."""

    def __init__(self, model: NetworkModel, **options: object) -> None:
        super().__init__(**options)
        self.model = model
        self.built = True

    def call(self, indices: list[Tensor]) -> Tensor:
        return gather_entries(ops.maximum(self.model.table(), 0.0), indices, source_count=0)

    def compute_output_spec(self, indices: list[Tensor]) -> Tensor:
        return keras.KerasTensor(indices[0].shape, "float32")


@use_float32()
def build_served_model(model: QuantumModel) -> ServedModel:
    """From each party's output and setting to their `probability`. Unlike a local model, a
    quantum one has no hidden values that could be inputs."""
    network = model.network
    ports = PortNames.from_network(network)
    names = [
        *(f"{name}_{OUTPUT_AXIS}" for name in ports.parties.values()),
        *ports.settings.values(),
    ]
    inputs = {name: keras.Input((), dtype="int32", name=name) for name in names}
    entry_layer = _TableEntry(to_keras_model(model), name="probability")
    outputs = {"probability": entry_layer(list(inputs.values()))}
    input_specs = dict(zip(names, map(ServedInput.from_count, network.shape), strict=True))
    return ServedModel(keras.Model(inputs, outputs, name="quantum"), input_specs)
