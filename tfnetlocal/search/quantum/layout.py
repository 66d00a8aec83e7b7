"""The shapes of a quantum model's operators, and their contraction to a table."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tfnetlocal.core.einsum import AxisLabels, Einsum
from tfnetlocal.core.operators import ComplexArray
from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.born import to_real_coordinates
from tfnetlocal.networks.network import Network


@dataclass(frozen=True)
class OperatorFactor:
    """Positive operators [*axes, d, d]: a source's state, or a party's effects.

    They sum to the identity along the last of `axes`, or have trace 1 if there are no `axes`. A
    classical source is the case d = 1, with a weight for each symbol. Each operator is R†R for a
    root R, and the roots are the trainable parameters.

    Attributes:
        particles: The dimensions whose product is d.
        labels: Einsum labels of the `axes`, and then of the particles.
    """

    axes: tuple[int, ...]
    particles: tuple[int, ...]
    labels: AxisLabels

    @property
    def dimension(self) -> int:
        return math.prod(self.particles)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.axes, self.dimension, self.dimension)

    def sum_operators(self, operators: ComplexArray) -> ComplexArray:
        """The sum that must be the identity, shaped to broadcast against `operators`."""
        if self.axes:
            return np.asarray(operators.sum(-3, keepdims=True))
        return np.asarray(np.einsum("...ii,jk->...jk", operators, np.eye(self.dimension)))

    def normalize_roots(self, roots: ComplexArray) -> ComplexArray:
        """The nearest roots whose operators are normalized: R(ΣR†R)^(-1/2)."""
        return roots @ compute_matrix_power(self.sum_operators(to_operators(roots)), -0.5)

    def to_coordinates(self, operators: ComplexArray) -> FloatArray:
        """The real coordinates in the Hermitian basis, which the contraction takes."""
        parts = np.ascontiguousarray(operators).view(np.float64).reshape(*self.axes, -1)
        return parts @ build_hermitian_basis(self.particles).T

    def to_matrices(self, values: FloatArray) -> ComplexArray:
        """The inverse of `to_coordinates`, for a batch along the first axis of `values`."""
        parts = values.reshape(-1, self.dimension**2) @ build_hermitian_basis(self.particles)
        return parts.view(np.complex128).reshape(-1, *self.shape)


@dataclass(frozen=True)
class QuantumLayout:
    """The sizes of a quantum model.

    Attributes:
        sizes: For each source, its symbol count or, if it is quantum, the dimension of a particle.
    """

    network: Network
    sizes: tuple[int, ...]
    quantum_sources: tuple[str, ...]

    def get_size(self, source: str) -> int:
        return self.sizes[list(self.network.sources).index(source)]

    def get_classical_sources(self, party: str) -> list[str]:
        return [s for s in self.network.sources_of(party) if s not in self.quantum_sources]

    @cached_property
    def factors(self) -> list[OperatorFactor]:
        """Each source, then each party, whose classical sources select one of its measurements."""
        network = self.network
        factors = []
        for (source, parties), size in zip(network.sources.items(), self.sizes, strict=True):
            if source in self.quantum_sources:
                particle_labels = tuple((source, party) for party in parties)
                factors.append(OperatorFactor((), (size,) * len(parties), particle_labels))
            else:
                factors.append(OperatorFactor((size,), (), (source,)))
        for party in network.parties:
            classical = self.get_classical_sources(party)
            quantum = [s for s in network.sources_of(party) if s in self.quantum_sources]
            axes = (*map(self.get_size, classical), *network.get_classical_axes(party).values())
            labels = (*classical, *network.get_table_axes(party), *((s, party) for s in quantum))
            factors.append(OperatorFactor(axes, tuple(map(self.get_size, quantum)), labels))
        return factors

    @property
    def source_factors(self) -> list[OperatorFactor]:
        return self.factors[: len(self.sizes)]

    @property
    def party_factors(self) -> list[OperatorFactor]:
        return self.factors[len(self.sizes) :]

    @property
    def parameter_count(self) -> int:
        """The number of real parameters in all the roots."""
        return sum(2 * math.prod(factor.shape) for factor in self.factors)

    @cached_property
    def label_sizes(self) -> dict[Hashable, int]:
        sizes: dict[Hashable, int] = {}
        for factor in self.factors:
            shape = (*factor.axes, *(dimension**2 for dimension in factor.particles))
            sizes.update(zip(factor.labels, shape, strict=True))
        return sizes

    @cached_property
    def contraction(self) -> Einsum:
        table_labels = tuple(range(len(self.network.shape)))
        return Einsum([factor.labels for factor in self.factors], table_labels, self.label_sizes)

    def to_coordinates(self, operators: Sequence[ComplexArray]) -> list[FloatArray]:
        return list(map(OperatorFactor.to_coordinates, self.factors, operators, strict=True))

    def compute_vjp(
        self, values: Sequence[FloatArray], cotangents: FloatArray
    ) -> list[ComplexArray]:
        """For each factor, the derivatives of `cotangents` @ table with respect to its operators.

        Args:
            values: The factors' coordinates.
            cotangents: [batch, entries of the table].
        """
        gradients = []
        for index, contract in enumerate(_plan_vjp(self, len(cotangents))):
            gradient = contract([cotangents, *values[:index], *values[index + 1 :]])
            gradients.append(self.factors[index].to_matrices(gradient))
        return gradients


@lru_cache(maxsize=32)
def _plan_vjp(layout: QuantumLayout, batch_size: int) -> list[Einsum]:
    """For each factor, the contraction of a batch of cotangents with all the other factors."""
    all_labels = [factor.labels for factor in layout.factors]
    batch_label = object()
    cotangent_labels = (batch_label, *range(len(layout.network.shape)))
    sizes = layout.label_sizes | {batch_label: batch_size}
    plans = []
    for index, labels in enumerate(all_labels):
        input_labels = [cotangent_labels, *all_labels[:index], *all_labels[index + 1 :]]
        plans.append(Einsum(input_labels, (batch_label, *labels), sizes))
    return plans


@lru_cache(maxsize=16)
def build_hermitian_basis(particles: tuple[int, ...]) -> FloatArray:
    """The orthonormal basis of the Born rule's coordinates: one matrix in each row, with the real
    and imaginary parts of its entries interleaved."""
    dimension = math.prod(particles)
    units = np.eye(2 * dimension**2).reshape(-1, dimension, dimension, 2)
    columns: FloatArray = to_real_coordinates(units[..., 0], units[..., 1], particles)
    return np.ascontiguousarray(columns.reshape(len(units), -1).T)


def conjugate_transpose(matrices: ComplexArray) -> ComplexArray:
    return matrices.conj().swapaxes(-1, -2)


def to_operators(roots: ComplexArray) -> ComplexArray:
    """R†R for each root R."""
    return conjugate_transpose(roots) @ roots


def compute_matrix_power(operators: ComplexArray, exponent: float) -> ComplexArray:
    """A real power of positive semidefinite matrices."""
    eigenvalues, eigenvectors = np.linalg.eigh(operators)
    scaled = eigenvectors * eigenvalues.clip(0)[..., None, :] ** exponent
    return np.asarray(scaled @ conjugate_transpose(eigenvectors))
