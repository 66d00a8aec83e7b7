"""Products whose mean is a mean of squares, and so at least 0 in every inflated model."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfnetlocal.certificates.verifier.fields import SquareFields
from tfnetlocal.certificates.verifier.inflated import (
    CALL_OPERATIONS,
    OutputVariable,
    ScoredInflation,
)
from tfnetlocal.certificates.verifier.numbers import (
    Int64Array,
    raise_if_canceled,
    read_integers,
    require,
)

MAX_ROWS = 1 << 11
MAX_SQUARES = 1 << 16
_SQUARE_OPERATIONS = 16 * CALL_OPERATIONS


class _SquareLayout(NamedTuple):
    """The shared variables' axes, each side's index in every assignment, and its index count."""

    shared_axes: list[int]
    rows: Int64Array | int
    columns: Int64Array | int
    size: int


def subtract_squares(inflation: ScoredInflation, squares: Sequence[SquareFields]) -> None:
    """Lower the mean score by Σ f(left) f(right) over the vectors f of each of `squares`.

    The last 2 · `step` copies of each source are split between two sides; the others are shared.
    Given the shared copies, the variables that the sides add are independent and identically
    distributed. So the product's mean is at least 0, also for one value of the shared variables.
    """
    require(len(squares) <= MAX_SQUARES, f"There must be at most {MAX_SQUARES:,} squares.")
    layouts: dict[str, _SquareLayout] = {}
    terms = []
    # Every square is read and its work is reserved before the first is subtracted.
    for square in squares:
        key = repr(square.step)
        if key not in layouts:
            layouts[key] = _compute_layout(inflation, square.step)
        layout = layouts[key]
        scores = _select_scores(inflation, layout.shared_axes, square.shared)
        vectors = read_integers("The vectors", square.vectors, (len(square.vectors), layout.size))
        operation_count = _SQUARE_OPERATIONS + scores.size + (len(vectors) + 1) * layout.size**2
        # By Cauchy and Schwarz, no partial sum exceeds the largest sum on the diagonal.
        inflation.reserve_capacity((vectors * vectors).sum(0).max(), operation_count)
        terms.append((scores, layout, np.ascontiguousarray(vectors.T, np.int64)))
    for scores, layout, factor in terms:
        raise_if_canceled()
        scores -= (factor @ factor.T)[layout.rows, layout.columns]


def _compute_layout(inflation: ScoredInflation, step: Mapping[str, int]) -> _SquareLayout:
    shared, left, right = _partition_variables(inflation, step)
    size = math.prod(inflation.network.outputs[variable.party] for variable in left)
    require(size <= MAX_ROWS, f"A side of a square must have at most {MAX_ROWS} values.")
    inflation.reserve_capacity(0, len(inflation.variables) * _SQUARE_OPERATIONS)
    rows, _ = inflation.compute_joint_index(left)
    columns, _ = inflation.compute_joint_index(right)
    return _SquareLayout(list(map(inflation.variables.index, shared)), rows, columns, size)


def _select_scores(inflation: ScoredInflation, axes: Sequence[int], values: object) -> Int64Array:
    """A view of the scores of the assignments that have these `values` on these `axes`."""
    index = [slice(None)] * len(inflation.shape)
    outputs = read_integers("The shared values", values, (len(axes),))
    for axis, output in zip(axes, outputs, strict=True):
        require(0 <= output < inflation.shape[axis], "A shared value must be an output.")
        index[axis] = slice(output, output + 1)
    return inflation.scores[tuple(index)]


def _partition_variables(
    inflation: ScoredInflation, step: Mapping[str, int]
) -> tuple[list[OutputVariable], list[OutputVariable], list[OutputVariable]]:
    """The shared variables, and those that each side adds, in matching order."""
    copies = inflation.copies
    is_valid_step = step.keys() == copies.keys() and all(
        type(step[source]) is int and 0 <= 2 * step[source] <= copies[source] for source in copies
    )
    require(is_valid_step, "A step must take at most half the copies of each source.")
    shared_counts = {source: copies[source] - 2 * step[source] for source in copies}
    shared = inflation.select_variables({source: range(shared_counts[source]) for source in copies})
    shared_and_left = inflation.select_variables(
        {source: range(shared_counts[source] + step[source]) for source in copies}
    )
    left = [variable for variable in shared_and_left if variable not in shared]
    right = []
    for variable in left:
        shifted_copies = tuple(
            copy + step[source] if copy >= shared_counts[source] else copy
            for source, copy in inflation.get_source_copies(variable).items()
        )
        right.append(variable._replace(copies=shifted_copies))
    return shared, left, right
