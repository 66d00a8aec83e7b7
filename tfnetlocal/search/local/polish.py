"""Levenberg-Marquardt in float64 on a local model's factors.

Each step solves (J M Jᵀ + 1/h) y = g/h and updates the factors by -M Jᵀ y, where g and h are the
objective's derivatives and J is the table's Jacobian. The preconditioner M of an entry p is
p / (damping + the positive part of its reduced gradient). That is Newton's step for an entry that
converges to zero, so convergence stays fast when the target is outside the local set.

A nearly deterministic response adds little rank to J M Jᵀ, so such models have a smaller system.

Near a match of a large table the objective has narrow, curved valleys. There a step is solved
again with the same matrix, to cancel the part of the table's change that J did not predict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.contraction import unflatten_like
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.search.local.jacobian import (
    compute_jacobian_blocks,
    precondition_gradient,
    sum_last_axis,
)
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.optimizers import (
    Iterate,
    LevenbergMarquardtTuning,
    StopCallback,
    StoppingCriterion,
    minimize_levenberg_marquardt,
)

MAX_DIRECT_UNKNOWNS = 1800
_MAX_DENSE_JACOBIAN_ENTRIES = 1 << 24
# Below this size, solving a system again is cheaper than importing SciPy to keep its LU factors.
_MIN_FACTORIZED_SIZE = 300


@dataclass(frozen=True)
class _LocalPolishTuning:
    damping: LevenbergMarquardtTuning = field(
        default=LevenbergMarquardtTuning(
            min_initial_damping=1e-12, min_damping=1e-15, rounding_distance=5e-16
        )
    )
    min_probability: float = 1e-18
    min_curvature: float = 1e-12
    # One step reduces a probability to no less than this fraction of its value.
    min_retained_fraction: float = 0.05
    # Steps are corrected below `correction_distance`, on tables of `min_corrected_entries` or more.
    max_corrections: int = 3
    correction_distance: float = 1e-3
    min_corrected_entries: int = 300
    # Multiplies a system's diagonal, since rounding errors can exceed a tiny damping term.
    diagonal_margin: float = 1 + 1e-14
    lsqr_iterations: int = 100
    # J M Jᵀ is kept as a factor of at most this many rows for each entry of the table.
    max_rank_fraction: float = 0.75
    # Above this trace of h J M Jᵀ, Woodbury's identity loses too many digits.
    max_low_rank_trace: float = 1e10


_TUNING = _LocalPolishTuning()

_StepSolver = Callable[[FloatArray], list[FloatArray]]
"""From a residual of the flat table to the update to subtract from each factor."""


def normalize_factor(factor: FloatArray) -> FloatArray:
    """Scale to sum to one along the last axis. No entry is zero, since that could not change."""
    positive = np.maximum(factor, _TUNING.min_probability)
    return positive / sum_last_axis(positive)


def polish_local_model(
    model: LocalModel,
    objective: Objective,
    criterion: StoppingCriterion,
    should_stop: StopCallback = lambda value: False,
) -> LocalModel:
    """A model at least as good as `model`, with the same symbols."""
    initial = LocalModel(model.network, [normalize_factor(factor) for factor in model.factors])
    return minimize_levenberg_marquardt(
        lambda iterate, check: _LocalLinearization(iterate, objective, check).take_step,
        _evaluate_model(initial, objective),
        objective,
        criterion,
        should_stop,
        _TUNING.damping,
    )


def _evaluate_model(model: LocalModel, objective: Objective) -> Iterate[LocalModel]:
    table = model.probabilities()
    return Iterate(model, table, objective(table))


class _LocalLinearization:
    """The problem linearized at one model. Long loops call `raise_if_stopped`."""

    def __init__(
        self,
        iterate: Iterate[LocalModel],
        objective: Objective,
        raise_if_stopped: Callable[[], None],
    ) -> None:
        self._model = iterate.parameters
        self._table = iterate.table
        self._objective = objective
        self._raise_if_stopped = raise_if_stopped
        self._blocks = compute_jacobian_blocks(self._model)
        gradient, curvature = objective.compute_derivatives(self._table)
        self._gradient = gradient.ravel()
        self._dense_hessian = None if curvature.size == gradient.size else curvature
        diagonal = curvature.ravel() if self._dense_hessian is None else curvature.diagonal()
        self._inverse_curvature = 1 / np.maximum(diagonal, _TUNING.min_curvature)
        self._reduced_gradients = []
        for block, factor in zip(self._blocks, self._model.factors, strict=True):
            factor_gradient = block.compute_vjp(self._gradient)
            reduced_gradient = factor_gradient - sum_last_axis(factor_gradient * factor)
            self._reduced_gradients.append(np.maximum(reduced_gradient, 0))

    def take_step(self, damping: float) -> Iterate[LocalModel]:
        preconditioners = [
            factor / (damping + gradient)
            for factor, gradient in zip(self._model.factors, self._reduced_gradients, strict=True)
        ]
        entry_count = self._table.size
        parameter_count = sum(factor.size for factor in self._model.factors)
        if self._dense_hessian is not None and entry_count <= MAX_DIRECT_UNKNOWNS:
            system = np.eye(entry_count) + self._dense_hessian @ self._compute_gram(preconditioners)
            dual = np.asarray(np.linalg.solve(system, self._gradient), np.float64)
            return self._apply_updates(self._compute_updates(dual, preconditioners))
        residual = self._gradient * self._inverse_curvature
        if not can_solve_directly(entry_count, parameter_count):
            return self._apply_updates(self._solve_iteratively(residual, preconditioners))
        if entry_count <= parameter_count:
            return self._take_corrected_step(self._make_dual_solver(preconditioners), residual)
        return self._take_corrected_step(self._make_primal_solver(preconditioners), residual)

    def _take_corrected_step(self, solve: _StepSolver, residual: FloatArray) -> Iterate[LocalModel]:
        """The step for `residual`, with corrections for curvature near a match of a large table."""
        updates = solve(residual)
        best = self._apply_updates(updates)
        is_near = self._objective.compute_distance(self._table) < _TUNING.correction_distance
        if not is_near or self._table.size < _TUNING.min_corrected_entries:
            return best
        for _ in range(_TUNING.max_corrections):
            prediction_error = (best.table - self._table).ravel() + self._compute_jvp(updates)
            updates = solve(residual + prediction_error)
            corrected = self._apply_updates(updates)
            if not corrected.value < best.value:
                break
            best = corrected
        return best

    def _apply_updates(self, updates: Sequence[FloatArray]) -> Iterate[LocalModel]:
        factors = [
            normalize_factor(np.maximum(factor - update, _TUNING.min_retained_fraction * factor))
            for factor, update in zip(self._model.factors, updates, strict=True)
        ]
        return _evaluate_model(LocalModel(self._model.network, factors), self._objective)

    def _compute_jvp(self, updates: Sequence[FloatArray]) -> FloatArray:
        terms = [
            block.compute_jvp(update) for block, update in zip(self._blocks, updates, strict=True)
        ]
        return np.asarray(np.sum(terms, 0))

    def _compute_updates(
        self, dual: FloatArray, preconditioners: Sequence[FloatArray]
    ) -> list[FloatArray]:
        """M Jᵀ `dual`."""
        return [
            precondition_gradient(block.compute_vjp(dual), preconditioner)
            for block, preconditioner in zip(self._blocks, preconditioners, strict=True)
        ]

    def _compute_gram(self, preconditioners: Sequence[FloatArray]) -> FloatArray:
        """J M Jᵀ."""
        gram = np.zeros((self._table.size, self._table.size))
        for block, preconditioner in zip(self._blocks, preconditioners, strict=True):
            block.add_gram(gram, preconditioner)
        return gram

    def _make_dual_solver(self, preconditioners: Sequence[FloatArray]) -> _StepSolver:
        """The step with one unknown for each entry of the table."""
        curvature = 1 / self._inverse_curvature
        max_rows = _TUNING.max_rank_fraction * len(curvature)
        rows = np.empty((0, len(curvature)))
        dense_blocks = []
        for block, preconditioner in zip(self._blocks, preconditioners, strict=True):
            block_rows = block.factorize_gram(preconditioner, curvature, max_rows - len(rows))
            if block_rows is None:
                dense_blocks.append((block, preconditioner))
            else:
                rows = np.vstack([rows, block_rows])
        if dense_blocks or np.vdot(rows * curvature, rows) > _TUNING.max_low_rank_trace:
            gram = rows.T @ rows
            for block, preconditioner in dense_blocks:
                block.add_gram(gram, preconditioner)
            solve = _make_linear_solver(gram, self._inverse_curvature)
        else:
            solve = _make_low_rank_solver(rows, curvature)
        return lambda residual: self._compute_updates(solve(residual), preconditioners)

    @cached_property
    def _normal_matrix(self) -> FloatArray:
        """Jᵀ h J."""
        rows = np.vstack([block.to_dense_transpose() for block in self._blocks])
        rows /= np.sqrt(self._inverse_curvature)
        return rows @ rows.T

    def _make_primal_solver(self, preconditioners: Sequence[FloatArray]) -> _StepSolver:
        """The same step as M (Jᵀ h J M + 1)⁻¹ Jᵀ g, with one unknown for each parameter."""
        column_blocks = _precondition_flat(self._normal_matrix, preconditioners)
        system = np.hstack([block.reshape(len(block), -1) for block in column_blocks])
        solve = _make_linear_solver(system, 1.0)

        def solve_step(residual: FloatArray) -> list[FloatArray]:
            cotangent = residual / self._inverse_curvature
            gradient = np.concatenate([b.compute_vjp(cotangent) for b in self._blocks], axis=None)
            return _precondition_flat(solve(gradient), preconditioners)

        return solve_step

    def _solve_iteratively(
        self, residual: FloatArray, preconditioners: Sequence[FloatArray]
    ) -> list[FloatArray]:
        """The same step by matrix-free LSQR. A truncated solution is still a descent direction."""
        from scipy.sparse.linalg import LinearOperator, lsqr

        row_scale = self._inverse_curvature**-0.5
        column_scale = np.sqrt(np.concatenate(preconditioners, axis=None))

        def to_updates(unknowns: FloatArray) -> list[FloatArray]:
            return _precondition_flat(unknowns / column_scale, preconditioners)

        def apply_operator(unknowns: FloatArray) -> FloatArray:
            self._raise_if_stopped()
            return row_scale * self._compute_jvp(to_updates(unknowns))

        def apply_adjoint(table: FloatArray) -> FloatArray:
            updates = self._compute_updates(row_scale * table, preconditioners)
            return np.concatenate(updates, axis=None) / column_scale

        shape = (len(row_scale), len(column_scale))
        operator = LinearOperator(shape, apply_operator, apply_adjoint, dtype=np.float64)
        result = lsqr(operator, row_scale * residual, damp=1, iter_lim=_TUNING.lsqr_iterations)
        return to_updates(result[0])


def _precondition_flat(flat: FloatArray, preconditioners: Sequence[FloatArray]) -> list[FloatArray]:
    """Split the last axis of `flat` into factors, and apply M to each."""
    gradients = unflatten_like(flat, preconditioners)
    return list(map(precondition_gradient, gradients, preconditioners, strict=True))


def can_solve_directly(entry_count: int, parameter_count: int) -> bool:
    """Whether a step is solved exactly, which a match on a large table requires."""
    if entry_count <= parameter_count:
        return entry_count <= MAX_DIRECT_UNKNOWNS
    is_jacobian_small = entry_count * parameter_count <= _MAX_DENSE_JACOBIAN_ENTRIES
    return parameter_count <= MAX_DIRECT_UNKNOWNS and is_jacobian_small


def _make_low_rank_solver(
    rows: FloatArray, curvature: FloatArray
) -> Callable[[FloatArray], FloatArray]:
    """A solver for RᵀR + diag(1 / `curvature`), where R is `rows`, by Woodbury's identity."""
    scale = np.sqrt(curvature)
    scaled = rows * scale
    solve = _make_linear_solver(scaled @ scaled.T, 1.0)
    return lambda vector: scale * (scale * vector - solve(scaled @ (scale * vector)) @ scaled)


def _make_linear_solver(
    matrix: FloatArray, diagonal: FloatArray | float
) -> Callable[[FloatArray], FloatArray]:
    """A solver for `matrix` + diag(`diagonal`). Overwrites `matrix`."""
    matrix.flat[:: len(matrix) + 1] = (matrix.diagonal() + diagonal) * _TUNING.diagonal_margin
    if len(matrix) < _MIN_FACTORIZED_SIZE:
        return partial(np.linalg.solve, matrix)
    from scipy.linalg import lu_factor, lu_solve

    return partial(lu_solve, lu_factor(matrix, check_finite=False), check_finite=False)
