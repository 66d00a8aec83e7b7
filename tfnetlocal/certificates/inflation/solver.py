"""A first-order solver for an inflation's semidefinite program.

It is the augmented Lagrangian method (Rockafellar, Math. Oper. Res. 1, 97), with a few L-BFGS steps
between updates of the multipliers. The multipliers always lie in their cones, so any iterate may
already be a certificate. The program is periodically rescaled by the current distribution, which
near a threshold spans many orders of magnitude.
"""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfnetlocal.certificates.inflation.blocks import SemidefiniteBlocks
from tfnetlocal.certificates.inflation.config import SOLVER_CONFIG
from tfnetlocal.certificates.inflation.group import check_deadline
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.types import FloatArray


@dataclass(frozen=True, eq=False)
class ConicProblem:
    """Unknowns x ≥ 0 whose blocks are positive semidefinite, with `rows @ marginal_map @ x` equal
    to 0 if `has_equalities`, and otherwise at least 0.

    With a `cost`, minimize it over distributions. Without, minimize the multiple of the identity
    that must be added to the unknowns and the blocks: it is positive if there is no such x.
    """

    sqrt_weights: FloatArray
    blocks: SemidefiniteBlocks
    marginal_map: sparse.csr_array
    rows: sparse.csr_array
    has_equalities: bool = True
    cost: FloatArray | None = None


class SolverIterate(NamedTuple):
    """The unknowns, and the multipliers of the rows, of x ≥ 0 and of the blocks.

    Attributes:
        step_count: How many times the blocks were diagonalized.
        identity_multiple: An estimate of the minimum of a `ConicProblem` without a `cost`.
    """

    unknowns: FloatArray
    row_multipliers: FloatArray
    sign_multipliers: FloatArray
    block_multipliers: FloatArray
    step_count: int
    identity_multiple: float = 0


def generate_iterates(
    problem: ConicProblem, start: SolverIterate | None, deadline: Deadline, pool: Executor
) -> Iterator[SolverIterate]:
    """Iterates from the uniform distribution, or from `start`, a similar problem's solution.

    They end only if there is no `cost`, and a feasible point is found.

    Raises:
        SolverError: At the deadline, or on a numerical failure.
    """
    update_count = SOLVER_CONFIG.updates_before_rescaling
    step_count = 0
    iterate = start
    try:
        while True:
            solver = _ScaledSolver(problem, iterate, deadline, pool)
            for _ in range(update_count):
                iterate = solver.update_multipliers()
                yield iterate._replace(step_count=step_count + solver.step_count)
            if problem.cost is None and solver.find_feasible_point():
                return
            update_count *= SOLVER_CONFIG.rescaling_growth_factor
            step_count += solver.step_count
    except (np.linalg.LinAlgError, FloatingPointError) as error:
        raise SolverError(f"The solver failed numerically: {error}.") from error


class _ScaledSolver:
    """Solves the problem with each unknown, row and entry divided by the root of its expected size.

    A point is the unknowns and then the multiple of the identity. Its image is the inequalities'
    rows, the unknowns and the blocks.
    """

    def __init__(
        self, problem: ConicProblem, start: SolverIterate | None, deadline: Deadline, pool: Executor
    ) -> None:
        self._problem = problem
        self._deadline = deadline
        self._pool = pool
        self.step_count = 0
        self._history: deque[tuple[FloatArray, FloatArray, float]] = deque(
            maxlen=SOLVER_CONFIG.lbfgs_history_size
        )

        sqrt_weights = problem.sqrt_weights
        uniform = sqrt_weights / (sqrt_weights @ sqrt_weights)
        unknowns = reference = uniform
        if start is not None and start.unknowns.max() > 0:
            unknowns = start.unknowns.clip(0) / (sqrt_weights @ start.unknowns.clip(0))
            uniform_weight = SOLVER_CONFIG.uniform_weight
            reference = (unknowns + uniform_weight * uniform) / (1 + uniform_weight)
        self._column_scales = np.sqrt(reference / sqrt_weights)
        self._entry_scales = problem.blocks.estimate_densities(reference) ** -0.5
        self._marginal_map = problem.marginal_map @ sparse.diags_array(self._column_scales)
        row_sizes = abs(problem.rows) @ (problem.marginal_map @ reference)
        self._row_scales = np.where(row_sizes > 0, row_sizes, np.inf) ** -0.5
        self._rows = sparse.diags_array(self._row_scales) @ problem.rows
        self._inequality_count = 0 if problem.has_equalities else len(row_sizes)
        self._prepare_rows()
        self._prepare_objective()

        point = np.append(unknowns / self._column_scales, 0)
        self._point = self._project_onto_equalities(point / (self._normalization @ point))
        if self._is_consistent:
            self._point += self._normal * (1 - self._normal @ self._point) / self._normal_square
        self._multipliers = SOLVER_CONFIG.multiplier_norm * self._identity
        if start is not None:
            self._multipliers = self._rescale_multipliers(start, row_sizes)

    def _prepare_rows(self) -> None:
        """Equalities are enforced by projection; inequalities are scaled to a fixed norm."""
        rows = self._rows
        self._projector: EqualityProjector | None = None
        if not self._problem.has_equalities:
            vector = np.random.default_rng(0).normal(size=self._marginal_map.shape[1])
            for _ in range(SOLVER_CONFIG.power_iteration_count):
                image = rows @ (self._marginal_map @ vector) / np.linalg.norm(vector)
                vector = self._apply_rows_adjoint(image)
            factor = SOLVER_CONFIG.inequality_norm / np.sqrt(np.linalg.norm(vector))
            self._rows = rows * factor
            self._row_scales = self._row_scales * factor
        elif rows.shape[0]:
            self._projector = EqualityProjector(rows, self._marginal_map)

    def _prepare_objective(self) -> None:
        """Set the cost, and the normalization: its product with every point is 1."""
        problem = self._problem
        ones = np.ones(len(self._column_scales))
        self._identity = np.r_[np.zeros(self._inequality_count), ones, problem.blocks.identity]
        if problem.cost is None:
            # A certificate then has the same margin for error in each of the unknowns.
            self._normalization = np.append(ones / np.linalg.norm(ones), 0)
            self._identity /= np.linalg.norm(self._identity)
            self._cost = np.append(np.zeros_like(ones), SOLVER_CONFIG.multiplier_norm)
            self._cost_scale = 1.0
        else:
            self._normalization = np.append(problem.sqrt_weights * self._column_scales, 0)
            self._identity *= 0
            cost = np.append(problem.cost * self._column_scales, 0)
            cost -= self._normalization * (self._normalization @ cost)
            self._cost_scale = float(np.linalg.norm(cost)) / SOLVER_CONFIG.multiplier_norm or 1.0
            self._cost = cost / self._cost_scale
        self._normal = self._project_onto_equalities(self._normalization)
        self._normal_square = float(self._normal @ self._normal)
        self._is_consistent = self._normal_square > SOLVER_CONFIG.rank_tolerance

    def _rescale_multipliers(self, start: SolverIterate, row_sizes: FloatArray) -> FloatArray:
        row_multipliers = np.zeros(self._inequality_count)
        if len(start.row_multipliers) == self._inequality_count:
            np.divide(
                start.row_multipliers, self._row_scales, out=row_multipliers, where=row_sizes > 0
            )
        multipliers: FloatArray = np.r_[
            row_multipliers,
            start.sign_multipliers * self._column_scales,
            start.block_multipliers / self._entry_scales,
        ]
        relative_norm = self._identity @ multipliers / SOLVER_CONFIG.multiplier_norm
        multipliers /= relative_norm if relative_norm > 0 else self._cost_scale
        return multipliers

    def update_multipliers(self) -> SolverIterate:
        """Take a few L-BFGS steps, then update the multipliers. The result is unscaled."""
        if not self._is_consistent:
            # No distribution satisfies the equalities, and their multipliers alone show it.
            self.step_count += SOLVER_CONFIG.steps_per_update
            rows = -self._fit_equality_multipliers(self._normalization[:-1]) * self._row_scales
            zeros = np.zeros_like(self._column_scales)
            return SolverIterate(zeros, rows, zeros, np.zeros_like(self._entry_scales), 0)
        self._multipliers = self._minimize_lagrangian()
        rows, signs, blocks = self._split_image(self._multipliers * self._cost_scale)
        if self._problem.has_equalities:
            residual = self._apply_adjoint(self._multipliers) - self._cost
            residual -= self._normalization * (self._normal @ residual) / self._normal_square
            rows = -self._fit_equality_multipliers(residual[:-1]) * self._cost_scale
        return SolverIterate(
            self._point[:-1] * self._column_scales,
            rows * self._row_scales,
            signs / self._column_scales,
            blocks * self._entry_scales,
            self.step_count,
            float(self._point[-1]),
        )

    def find_feasible_point(self) -> bool:
        """Minimize the distance to the cones while it falls fast, and return whether it reached 0.

        If the problem is feasible, this shows it much sooner than the updates do. It discards the
        multipliers, so no update can follow.
        """
        self._identity = np.zeros_like(self._identity)
        self._cost = np.zeros_like(self._cost)
        self._multipliers = np.zeros_like(self._multipliers)
        self._history.clear()
        if not self._is_consistent:
            return False
        max_distance = np.inf
        while (distance := float(np.linalg.norm(self._minimize_lagrangian()))) < max_distance:
            if distance < SOLVER_CONFIG.feasibility_tolerance:
                return True
            max_distance = distance * SOLVER_CONFIG.max_distance_ratio
        return False

    def _minimize_lagrangian(self) -> FloatArray:
        """Lower the augmented Lagrangian, and return the next multipliers."""
        value, gradient, multipliers = self._evaluate_point(self._point)
        for _ in range(SOLVER_CONFIG.steps_per_update):
            step = -self._apply_inverse_hessian(gradient)
            for _ in range(SOLVER_CONFIG.max_backtracks):
                new_value, new_gradient, multipliers = self._evaluate_point(self._point + step)
                if new_value <= value + SOLVER_CONFIG.sufficient_decrease * (gradient @ step):
                    break
                step *= SOLVER_CONFIG.backtrack_factor
            else:
                # The decrease is below the rounding error, which would corrupt the history.
                self._history.clear()
                break
            gradient_change = new_gradient - gradient
            curvature = float(step @ gradient_change)
            if curvature > 0:
                self._history.append((step, gradient_change, curvature))
            self._point = self._point + step
            value = new_value
            gradient = new_gradient
        return multipliers

    def _evaluate_point(self, point: FloatArray) -> tuple[float, FloatArray, FloatArray]:
        """The augmented Lagrangian, its projected gradient, and the next multipliers."""
        check_deadline(self._deadline)
        self.step_count += 1
        blocks = self._problem.blocks
        unknowns = point[:-1]
        rows = self._rows @ (self._marginal_map @ unknowns) if self._inequality_count else []
        entries = self._entry_scales * blocks.apply(self._column_scales * unknowns)
        shifted = self._multipliers - np.concatenate([rows, unknowns, entries])
        shifted -= point[-1] * self._identity
        linear_part, block_part = np.split(shifted, [self._inequality_count + len(unknowns)])
        multipliers = np.append(
            linear_part.clip(0), blocks.project_onto_cone(block_part, self._pool)
        )
        gradient = self._project_onto_equalities(self._cost - self._apply_adjoint(multipliers))
        gradient -= self._normal * (self._normal @ gradient) / self._normal_square
        value = float(self._cost @ point + multipliers @ multipliers / 2)
        if not math.isfinite(value):
            raise FloatingPointError(f"the objective is {value}")
        return value, gradient, multipliers

    def _apply_adjoint(self, multipliers: FloatArray) -> FloatArray:
        rows, signs, blocks = self._split_image(multipliers)
        block_gradient = self._problem.blocks.apply_adjoint(self._entry_scales * blocks)
        gradient = signs + self._column_scales * block_gradient
        if self._inequality_count:
            gradient += self._apply_rows_adjoint(rows)
        return np.append(gradient, self._identity @ multipliers)

    def _apply_inverse_hessian(self, gradient: FloatArray) -> FloatArray:
        """The gradient times L-BFGS's estimate of the inverse Hessian (Nocedal's two loops)."""
        direction = gradient.copy()
        weights = []
        for step, change, curvature in reversed(self._history):
            weights.append(step @ direction / curvature)
            direction -= weights[-1] * change
        if self._history:
            _, change, curvature = self._history[-1]
            direction *= curvature / (change @ change)
        for step, change, curvature in self._history:
            direction += (weights.pop() - change @ direction / curvature) * step
        return direction

    def _split_image(self, image: FloatArray) -> list[FloatArray]:
        """The segments for the inequalities, the unknowns and the blocks."""
        return np.split(
            image, [self._inequality_count, self._inequality_count + len(self._column_scales)]
        )

    def _apply_rows_adjoint(self, multipliers: FloatArray) -> FloatArray:
        gradient: FloatArray = self._marginal_map.T @ (self._rows.T @ multipliers)
        return gradient

    def _fit_equality_multipliers(self, gradient: FloatArray) -> FloatArray:
        """The multipliers of the equalities whose adjoint is nearest to `gradient`."""
        return self._projector.fit_multipliers(gradient) if self._projector else np.zeros(0)

    def _project_onto_equalities(self, vector: FloatArray) -> FloatArray:
        if self._projector is None:
            return vector.copy()
        return np.append(self._projector.project(vector[:-1]), vector[-1])


class EqualityProjector:
    """Orthogonal projection onto the solutions of A x = 0, for A = `rows @ marginal_map`.

    It diagonalizes the smaller of A Aᵀ and AᵀA. A large table has far more rows than unknowns,
    most of them redundant.
    """

    def __init__(self, rows: sparse.csr_array, marginal_map: sparse.csr_array) -> None:
        self._rows = rows
        self._marginal_map = marginal_map
        self._is_overdetermined = rows.shape[0] > marginal_map.shape[1]
        if self._is_overdetermined:
            gram = marginal_map.T @ ((rows.T @ rows) @ marginal_map)
        else:
            gram = rows @ (marginal_map @ marginal_map.T) @ rows.T
        eigenvalues, eigenvectors = np.linalg.eigh(gram.toarray())
        is_nonzero = eigenvalues > SOLVER_CONFIG.rank_tolerance * eigenvalues.max(initial=1)
        self._eigenvalues = eigenvalues[is_nonzero]
        self._eigenvectors = eigenvectors[:, is_nonzero]

    def fit_multipliers(self, gradient: FloatArray) -> FloatArray:
        """The shortest y that minimizes |Aᵀy − `gradient`|."""
        if self._is_overdetermined:
            return self._apply_matrix(self._solve_gram(gradient))
        return self._solve_gram(self._apply_matrix(gradient))

    def project(self, vector: FloatArray) -> FloatArray:
        """The nearest x to `vector` with A x = 0."""
        if self._is_overdetermined:
            normal_part = self._eigenvectors @ (vector @ self._eigenvectors)
        else:
            normal_part = self._marginal_map.T @ (self._rows.T @ self.fit_multipliers(vector))
        return np.asarray(vector - normal_part)

    def _apply_matrix(self, vector: FloatArray) -> FloatArray:
        return np.asarray(self._rows @ (self._marginal_map @ vector))

    def _solve_gram(self, vector: FloatArray) -> FloatArray:
        """Multiply by the Gram matrix's pseudoinverse."""
        return np.asarray(self._eigenvectors @ (vector @ self._eigenvectors / self._eigenvalues))
