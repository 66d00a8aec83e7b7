"""The Jacobian of a local model's table with respect to its factors.

The table is linear in each factor, with the contraction of all the other factors as its
coefficients. A `preconditioner` has a factor's shape and scales the update of each entry;
`precondition_gradient` applies it while keeping every distribution normalized.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property, lru_cache

import numpy as np

from tfnetlocal.core.einsum import Einsum
from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.contraction import SymbolCounts, get_factor_labels, get_label_sizes
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.network import Network

# A row of a Gram matrix's factor is negligible below this curvature-weighted squared norm.
_NEGLIGIBLE_SQUARED_NORM = 1e-3


class JacobianBlock(ABC):
    """The columns J of the Jacobian that belong to one factor. Tables are flat."""

    @abstractmethod
    def compute_vjp(self, cotangent: FloatArray) -> FloatArray:
        """Jᵀ `cotangent`, in the factor's shape."""

    @abstractmethod
    def compute_jvp(self, tangent: FloatArray) -> FloatArray:
        """J `tangent`."""

    @abstractmethod
    def to_dense_transpose(self) -> FloatArray:
        """Jᵀ as a dense matrix."""

    @abstractmethod
    def add_gram(self, gram: FloatArray, preconditioner: FloatArray) -> None:
        """Add J M Jᵀ to `gram`, where M is the matrix of `precondition_gradient`."""

    @abstractmethod
    def factorize_gram(
        self, preconditioner: FloatArray, curvature: FloatArray, max_rows: float
    ) -> FloatArray | None:
        """R with RᵀR = J M Jᵀ, without the rows that are negligible beside diag(1 / `curvature`).

        Returns:
            None if R would have more than `max_rows` rows.
        """


def precondition_gradient(gradient: FloatArray, preconditioner: FloatArray) -> FloatArray:
    """An update of a factor that sums to zero along the last axis."""
    mean = sum_last_axis(preconditioner * gradient) / sum_last_axis(preconditioner)
    return preconditioner * (gradient - mean)


def sum_last_axis(factor: FloatArray) -> FloatArray:
    """`factor.sum(-1, keepdims=True)`, but several times faster on a short axis."""
    size = factor.shape[-1]
    return (factor.reshape(-1, size) @ np.ones(size)).reshape(*factor.shape[:-1], 1)


class _SourceBlock(JacobianBlock):
    def __init__(self, coefficients: FloatArray) -> None:
        self._columns = coefficients.reshape(-1, coefficients.shape[-1])

    def compute_vjp(self, cotangent: FloatArray) -> FloatArray:
        return cotangent @ self._columns

    def compute_jvp(self, tangent: FloatArray) -> FloatArray:
        return self._columns @ tangent

    def to_dense_transpose(self) -> FloatArray:
        return self._columns.T

    def add_gram(self, gram: FloatArray, preconditioner: FloatArray) -> None:
        rows = self._scale_columns(preconditioner)
        gram += rows.T @ rows

    def factorize_gram(
        self, preconditioner: FloatArray, curvature: FloatArray, max_rows: float
    ) -> FloatArray | None:
        return self._scale_columns(preconditioner) if len(preconditioner) <= max_rows else None

    def _scale_columns(self, preconditioner: FloatArray) -> FloatArray:
        """The rows of R, with none omitted."""
        centered = self._columns - (self._columns @ preconditioner / preconditioner.sum())[:, None]
        centered *= np.sqrt(preconditioner)
        return centered.T


class _ResponseBlock(JacobianBlock):
    """A response's entry affects only the table entries with its parents, setting and output."""

    def __init__(
        self, coefficients: FloatArray, shape: tuple[int, ...], network: Network, party: str
    ) -> None:
        party_axes = network.get_table_axes(party)
        axis_count = len(party_axes)
        context_count = math.prod(network.shape[axis] for axis in party_axes[:-1])
        indices = np.arange(network.size).reshape(network.shape)
        indices = np.moveaxis(indices, party_axes, range(axis_count))
        self._shape = shape
        # [context, output, other entries]
        self._table_indices = indices.reshape(context_count, network.outputs[party], -1)
        # [context, output, other entries, source symbols]; the output axis has size 1 if no other
        # party sees the output.
        other_shape = coefficients.shape[axis_count - 1 :]
        self._coefficients = np.broadcast_to(
            coefficients, (*shape[-axis_count:-1], *other_shape)
        ).reshape(context_count, other_shape[0], self._table_indices.shape[-1], -1)

    def _move_symbols_last(self, factor: FloatArray) -> FloatArray:
        """`factor` with the axes [context, output, source symbols]."""
        return factor.reshape(-1, *self._table_indices.shape[:2]).transpose(1, 2, 0).copy()

    def compute_vjp(self, cotangent: FloatArray) -> FloatArray:
        columns = cotangent[self._table_indices][:, :, None, :] @ self._coefficients
        return columns.transpose(3, 0, 1, 2).reshape(self._shape)

    def compute_jvp(self, tangent: FloatArray) -> FloatArray:
        products = self._coefficients @ self._move_symbols_last(tangent)[..., None]
        table = np.empty(self._table_indices.size)
        table[self._table_indices] = products[..., 0]
        return table

    def to_dense_transpose(self) -> FloatArray:
        context_count, output_count, _ = self._table_indices.shape
        cell_count = self._coefficients.shape[-1]
        entry_count = self._table_indices.size
        rows = np.zeros((cell_count, context_count * output_count, entry_count))
        row_indices = np.arange(context_count * output_count).reshape(-1, output_count, 1)
        rows[:, row_indices, self._table_indices] = np.moveaxis(self._coefficients, -1, 0)
        return rows.reshape(-1, entry_count)

    def add_gram(self, gram: FloatArray, preconditioner: FloatArray) -> None:
        context_count, output_count, other_count = self._table_indices.shape
        columns = self._move_symbols_last(preconditioner)[:, :, None, :]
        scaled = self._coefficients * columns
        same_output = scaled @ self._coefficients.swapaxes(2, 3)
        scaled /= np.sqrt(columns.sum(1, keepdims=True))
        scaled = scaled.reshape(context_count, output_count * other_count, -1)
        rows = self._table_indices.reshape(context_count, -1)
        if context_count == 1:
            # Reordering the rows of the operand is much faster than scattering the product.
            ordered = scaled[0, np.argsort(rows[0])]
            gram -= ordered @ ordered.T
        else:
            gram[rows[:, :, None], rows[:, None, :]] -= scaled @ scaled.swapaxes(1, 2)
        gram[self._table_indices[..., None], self._table_indices[..., None, :]] += same_output

    @cached_property
    def _squared_coefficients(self) -> FloatArray:
        return self._coefficients**2

    def factorize_gram(
        self, preconditioner: FloatArray, curvature: FloatArray, max_rows: float
    ) -> FloatArray | None:
        """Each entry has a row, which is negligible if its distribution is nearly deterministic."""
        scales = self._move_symbols_last(preconditioner)
        fractions = scales / scales.sum(1, keepdims=True)
        column_norms = curvature[self._table_indices][:, :, None, :] @ self._squared_coefficients
        norm_bounds = scales * (1 - fractions) ** 2 * column_norms.sum(1)
        contexts, outputs, cells = np.nonzero(norm_bounds > _NEGLIGIBLE_SQUARED_NORM)
        if len(cells) > max_rows:
            return None
        tangents = np.eye(scales.shape[1])[outputs] - fractions[contexts, :, cells]
        tangents *= np.sqrt(scales[contexts, outputs, cells, None])
        rows = np.zeros((len(cells), self._table_indices.size))
        rows[np.arange(len(cells))[:, None, None], self._table_indices[contexts]] = (
            tangents[..., None] * self._coefficients[contexts, :, :, cells]
        )
        return rows


def compute_jacobian_blocks(model: LocalModel) -> list[JacobianBlock]:
    """The Jacobian at `model`, one block for each factor."""
    network = model.network
    factors = list(model.factors)
    source_count = len(network.sources)
    blocks: list[JacobianBlock] = []
    for index, (contract, shape) in enumerate(_plan_environments(network, model.symbols)):
        coefficients = contract(factors[:index] + factors[index + 1 :]).reshape(shape)
        if index < source_count:
            blocks.append(_SourceBlock(coefficients))
        else:
            party = network.parties[index - source_count]
            blocks.append(_ResponseBlock(coefficients, factors[index].shape, network, party))
    return blocks


@lru_cache(maxsize=256)
def _plan_environments(
    network: Network, symbols: SymbolCounts
) -> list[tuple[Einsum, tuple[int, ...]]]:
    """For each factor, the contraction of the others, and its shape with absent axes as 1."""
    all_labels = get_factor_labels(network)
    sizes = get_label_sizes(network, symbols)
    plans = []
    for index, labels in enumerate(all_labels):
        other_labels = all_labels[:index] + all_labels[index + 1 :]
        present = set().union(*other_labels)
        axis_order = [
            *(axis for axis in labels if axis not in network.sources),
            *(axis for axis in range(len(network.shape)) if axis not in labels),
            *(source for source in labels if source in network.sources),
        ]
        output_labels = tuple(label for label in axis_order if label in present)
        shape = tuple(sizes[label] if label in present else 1 for label in axis_order)
        plans.append((Einsum(other_labels, output_labels, sizes), shape))
    return plans
