"""Geometry of a polytope whose vertices are deterministic tables.

The local tables of a network with one source and the noncontextual tables of a scenario are such
polytopes. The verifier uses nothing from this module.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

from tfnetlocal.core.context import Deadline
from tfnetlocal.core.linear_program import solve_linear_program
from tfnetlocal.core.types import FloatArray, IntArray

if TYPE_CHECKING:
    from scipy.sparse import csc_array


class VertexOracle(Protocol):
    """Maximizes linear functions over a polytope. Every entry must be 1 in some vertex."""

    def find_best_vertices(self, scores: FloatArray) -> FloatArray:
        """Return [vertices, entries]: vertices of high `vertex @ scores`, including the best."""
        ...


class VertexMixture[VerticesT](NamedTuple):
    """A convex combination of vertices.

    Attributes:
        vertices: One row for each vertex: its flat table, or the outcomes that define it.
        weights: The weight of each row.
    """

    vertices: VerticesT
    weights: FloatArray


class BoundaryCrossing(NamedTuple):
    """The last point start + step · (end − start) of a ray that is inside a polytope.

    Attributes:
        weights: The non-negative column weights that give this point.
        normal: The dual solution, which is normal to the face that contains this point.
    """

    step: float
    weights: FloatArray
    normal: FloatArray


def compute_mixture_table(mixture: VertexMixture[FloatArray]) -> FloatArray:
    """Return the flat table of a mixture whose rows are flat tables."""
    return mixture.weights @ mixture.vertices


def create_full_support_mixture(
    oracle: VertexOracle, entry_count: int
) -> VertexMixture[FloatArray]:
    """Return a uniform mixture of greedily chosen vertices in which every entry is positive."""
    vertices = np.empty((0, entry_count))
    for _ in range(entry_count):
        uncovered = 1 - vertices.max(0, initial=0)
        if not uncovered.any():
            break
        candidates = oracle.find_best_vertices(uncovered)
        vertices = np.vstack([vertices, candidates[np.argmax(candidates @ uncovered)]])
    return VertexMixture(vertices, np.full(len(vertices), 1 / len(vertices)))


def project_euclidean(
    vertices: FloatArray, table: FloatArray, max_iterations: int | None = None
) -> FloatArray:
    """Return the weights ≥ 0 that minimize |weights @ vertices − table|, without normalizing."""
    from scipy.optimize import nnls

    weights: FloatArray = nnls(vertices.T, table, maxiter=max_iterations)[0]
    return weights


def find_boundary_crossing(
    matrix: csc_array,
    start: FloatArray,
    end: FloatArray,
    *,
    max_step: float = 1,
    max_weight: float = np.inf,
    deadline: Deadline | None = None,
    method: Literal["highs-ipm", "highs-ds"] = "highs-ipm",
) -> BoundaryCrossing:
    """Maximize the step subject to matrix @ weights = start + step · (end − start).

    Args:
        matrix: Maps weights to a flat table. Any further rows must map them to zero.
        start: A flat table inside the polytope.

    Raises:
        SolverError: If the solver fails or the `deadline` passes.
    """
    from scipy import sparse

    row_count, weight_count = matrix.shape
    padding = (0, row_count - len(start))
    step_column = sparse.csc_array(np.pad(start - end, padding)[:, None])
    upper_bounds = np.append(np.full(weight_count, max_weight), max_step)
    solution = solve_linear_program(
        np.append(np.zeros(weight_count), -1),
        equalities=(sparse.hstack([matrix, step_column]), np.pad(start, padding)),
        bounds=np.column_stack([np.zeros(weight_count + 1), upper_bounds]),
        deadline=deadline,
        method=method,
    )
    return BoundaryCrossing(
        float(solution.x[-1]), solution.x[:-1].clip(0), solution.equality_duals[: len(start)]
    )


def round_inequality(coefficients: FloatArray, scale: int) -> IntArray:
    """Return integers nearly proportional to `coefficients`, of maximum magnitude `scale`.

    Rounding changes the inequality's bound, so the caller must compute it again.
    """
    rounded: FloatArray = np.rint(coefficients / np.abs(coefficients).max() * scale)
    return rounded.astype(np.int64)
