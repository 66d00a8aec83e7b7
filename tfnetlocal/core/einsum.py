"""A planned einsum that runs on NumPy (floats or fractions) and on Keras tensors."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import opt_einsum

from tfnetlocal.core.types import Tensor

AxisLabels = tuple[Hashable, ...]
# XLA fuses a transpose with the one in its gradient, then takes time exponential in their axes
# to simplify the index arithmetic: half a minute at five. A gather has no such arithmetic.
_MAX_XLA_TRANSPOSE_RANK = 4


def transpose_axes(array: Tensor, order: Sequence[int], xp: ModuleType = np) -> Tensor:
    """Permute the axes of `array` into `order`, using the module `xp`."""
    sizes: dict[Hashable, int] = dict(enumerate(array.shape))
    return _AxisRearrangement(tuple(sizes), [[axis] for axis in order], sizes)(array, xp)


class _AxisRearrangement:
    """Transposes the axes `labels` into the order of `groups`, and flattens each group."""

    def __init__(
        self,
        labels: AxisLabels,
        groups: Sequence[Sequence[Hashable]],
        sizes: Mapping[Hashable, int],
    ) -> None:
        # Axes that stay adjacent are merged into one run, which lowers the transpose's rank.
        runs: list[list[int]] = []
        for axis in (labels.index(label) for group in groups for label in group):
            if runs and runs[-1][-1] == axis - 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        input_runs = sorted(runs)
        self._merged_shape = [math.prod(sizes[labels[axis]] for axis in run) for run in input_runs]
        self._permutation = [input_runs.index(run) for run in runs]
        self._output_shape = [math.prod(sizes[label] for label in group) for group in groups]

    def __call__(self, array: Tensor, xp: ModuleType) -> Tensor:
        if xp is not np and len(self._permutation) > _MAX_XLA_TRANSPOSE_RANK:
            permuted = self._permute_by_gather(xp.reshape(array, [-1]), xp)
        else:
            permuted = xp.transpose(xp.reshape(array, self._merged_shape), self._permutation)
        return xp.reshape(permuted, self._output_shape)

    def _permute_by_gather(self, flat: Tensor, ops: ModuleType) -> Tensor:
        """The gradient is the inverse gather; the default would be a slow scatter."""
        indices = self(np.arange(math.prod(self._output_shape), dtype=np.int32), np).ravel()
        inverse_indices = np.argsort(indices).astype(np.int32)

        def gather(values: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
            return ops.take(values, indices), lambda gradient: ops.take(gradient, inverse_indices)

        return ops.custom_gradient(gather)(flat)


@dataclass(frozen=True)
class _ContractionStep:
    """The contraction of two pending operands, which are identified by their list indices."""

    left_index: int
    right_index: int
    rearrange_left: _AxisRearrangement
    rearrange_right: _AxisRearrangement
    has_summed_axes: bool


class Einsum:
    """Contracts operands pair by pair, in opt_einsum's order, as batched matrix products.

    `numpy.einsum` skips BLAS when an index is batched, and both libraries' einsums have too few
    subscript letters for large networks. A summed label must occur in at least two operands.

    Attributes:
        multiplication_count: The number of multiplications in one call.
        entry_count: The number of entries in all operands and intermediate results.
    """

    def __init__(
        self, operands: Sequence[AxisLabels], result: AxisLabels, sizes: Mapping[Hashable, int]
    ) -> None:
        def count_entries(labels: Sequence[Hashable]) -> int:
            return math.prod(sizes[label] for label in labels)

        pending = list(operands)
        self._steps: list[_ContractionStep] = []
        self.multiplication_count = 0
        self.entry_count = sum(map(count_entries, operands))
        for left_index, right_index in _find_contraction_order(operands, result, sizes):
            right = pending.pop(right_index)
            left = pending.pop(left_index)
            remaining_labels = set(result).union(*pending)
            batch = [label for label in left if label in right and label in remaining_labels]
            summed = [label for label in left if label in right and label not in remaining_labels]
            rows = [label for label in left if label not in right]
            columns = [label for label in right if label not in left]
            product_labels = (*batch, *rows, *columns)
            self._steps.append(
                _ContractionStep(
                    left_index,
                    right_index,
                    _AxisRearrangement(left, (batch, rows, summed), sizes),
                    _AxisRearrangement(right, (batch, summed, columns), sizes),
                    has_summed_axes=bool(summed),
                )
            )
            pending.append(product_labels)
            self.multiplication_count += count_entries(product_labels) * count_entries(summed)
            self.entry_count += count_entries(product_labels)
        result_groups = [[label] for label in result]
        self._rearrange_result = _AxisRearrangement(pending[0], result_groups, sizes)

    def __call__(self, arrays: Sequence[Tensor], xp: ModuleType = np) -> Tensor:
        """Contract `arrays`, using the module `xp`: numpy or keras.ops."""
        pending = list(arrays)
        for step in self._steps:
            right = step.rearrange_right(pending.pop(step.right_index), xp)
            left = step.rearrange_left(pending.pop(step.left_index), xp)
            pending.append(left @ right if step.has_summed_axes else left * right)
        return self._rearrange_result(pending[0], xp)


def _find_contraction_order(
    operands: Sequence[AxisLabels], result: AxisLabels, sizes: Mapping[Hashable, int]
) -> list[tuple[int, int]]:
    """The list indices of each pair to contract; each product is appended to the list."""
    symbols = {label: opt_einsum.get_symbol(index) for index, label in enumerate(sizes)}

    def format_subscripts(labels: AxisLabels) -> str:
        return "".join(symbols[label] for label in labels)

    path, _ = opt_einsum.contract_path(
        f"{','.join(map(format_subscripts, operands))}->{format_subscripts(result)}",
        *(tuple(sizes[label] for label in labels) for labels in operands),
        shapes=True,
        optimize="branch-2" if len(operands) <= 8 else "greedy",
    )
    pairs = []
    operand_count = len(operands)
    for group in path:
        # opt_einsum groups more than two operands when their order does not affect the cost.
        right_index, *left_indices = sorted(group, reverse=True)
        for left_index in left_indices:
            pairs.append((left_index, right_index))
            operand_count -= 1
            right_index = operand_count - 1
    return pairs
