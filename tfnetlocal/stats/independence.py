"""The G-test of independence constraints, and the maximum-likelihood table that obeys them."""

from collections.abc import Sequence

import numpy as np

from tfnetlocal.core.context import Deadline
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.types import BoolArray, FloatArray, IndexArray
from tfnetlocal.stats.calibration import NEGLIGIBLE_RATIO, compute_tail_bound
from tfnetlocal.stats.sample import CountArray, IndependenceConstraint, Sample, compute_divergence

# Signaling or dependence is reported as detected below this p-value.
DETECTION_LEVEL = 0.01

_REPLICATE_COUNT = 999

_RANK_TOLERANCE = 1e-9
_MAX_INTERIOR_POINT_STEPS = 200
_FINAL_BARRIER = 1e-7
_BARRIER_DIVISOR = 30
_RELATIVE_GAP = 1e-9


def compute_independence_p_value(
    sample: Sample,
    constraints: Sequence[IndependenceConstraint],
    table: FloatArray,
    rng: np.random.Generator,
) -> float:
    """Test that all `constraints` hold, by the sum of their G statistics.

    Replicates drawn from `table`, which must obey the constraints, calibrate the test. Below their
    resolution, the result is the smallest finite-sample bound times the number of constraints.
    """
    log_ratios = []
    bounds = []
    for constraint in constraints:
        log_ratio = float(compute_independence_log_ratio(constraint, sample.counts))
        row_count, column_count = constraint.build_contingency_table(sample.counts).shape
        log_ratios.append(log_ratio)
        bounds.append(compute_tail_bound(log_ratio, row_count * (column_count - 1)))
    bound = len(constraints) * min(bounds)
    if bound < 1 / (_REPLICATE_COUNT + 1):
        return bound
    replicates = sample.draw_replicates(table, rng, _REPLICATE_COUNT).T
    replicate_log_ratios = sum(
        compute_independence_log_ratio(constraint, replicates) for constraint in constraints
    )
    exceedance_count = int(np.sum(replicate_log_ratios >= sum(log_ratios) - NEGLIGIBLE_RATIO))
    return (exceedance_count + 1) / (_REPLICATE_COUNT + 1)


def compute_independence_log_ratio(
    constraint: IndependenceConstraint, counts: CountArray
) -> FloatArray:
    """Return half the G statistic of `constraint`, for each column of `counts` [entries, ...]."""
    observed = constraint.build_contingency_table(counts)
    column_totals = observed.sum(0, keepdims=True)
    row_totals = observed.sum(1, keepdims=True)
    expected = column_totals * row_totals / observed.sum((0, 1))
    log_ratios: FloatArray = compute_divergence(observed, expected).sum((0, 1))
    return log_ratios


class ConstrainedTables:
    """The normalized tables that obey independence constraints, as linear equations.

    The equations are exact for no signaling. Independence of outcomes is nonlinear, and is
    linearized at `reference_table`, which must be positive and obey the constraints.
    """

    def __init__(
        self,
        contexts: IndexArray,
        constraints: Sequence[IndependenceConstraint],
        reference_table: FloatArray,
    ) -> None:
        from scipy.linalg.lapack import dpstrf

        self._has_constraints = bool(constraints)
        self._reference_table = reference_table
        # Each constraint is (1 - a1ᵀ) P (1 - 1bᵀ) = 0, for its table P with marginals a and b.
        # Most of these equations are redundant; factorizing their Gram matrix selects a basis.
        gram = np.equal.outer(contexts, contexts).astype(float)
        for constraint in constraints:
            cells = constraint.build_contingency_table(reference_table)
            block = np.ones(())
            for axis, indices in zip((1, 0), constraint.cells, strict=True):
                marginal = cells.sum(axis) / cells.sum()
                centering = np.eye(len(marginal)) - marginal[:, None]
                block = block * (centering.T @ centering)[np.ix_(indices, indices)]
            gram[np.ix_(constraint.entries, constraint.entries)] += block
        factor, pivots, rank, _ = dpstrf(gram, tol=_RANK_TOLERANCE)
        self._equations: FloatArray = np.triu(factor[:rank])[:, np.argsort(pivots)]

    def compute_dimension(self, support: BoolArray) -> int:
        """Return the dimension of the constrained tables that are zero outside `support`."""
        if support.all():
            return len(support) - len(self._equations)
        return int(support.sum() - np.linalg.matrix_rank(self._equations[:, support], 1e-7))

    def maximize_likelihood(self, sample: Sample, deadline: Deadline) -> FloatArray:
        """Return the maximum-likelihood table, by a primal-dual interior-point method.

        It solves table · dual = counts + barrier, where `dual` is in the row space of the
        equations. The barrier keeps entries with no counts positive, and decreases toward zero.
        """
        if not self._has_constraints:
            return sample.frequencies
        counts: FloatArray = sample.counts.astype(float)
        equations = self._equations
        dual = sample.trials
        table: FloatArray = 1 / sample.sum_by_context(np.ones(len(counts)))
        barrier = float(counts.mean())
        for _ in range(_MAX_INTERIOR_POINT_STEPS):
            if deadline.is_expired:
                raise SolverError("The time limit passed.")
            central_table = (counts + barrier) / dual
            scaling = table / dual
            gram = (equations * scaling) @ equations.T
            # Entries with no counts make `gram` numerically singular as the barrier vanishes.
            gram.flat[:: len(gram) + 1] *= 1 + 1e-14
            residual = equations @ (central_table - self._reference_table)
            dual_step = equations.T @ np.linalg.solve(gram, residual)
            table_step = central_table - table - scaling * dual_step
            max_decrease = max(np.max(-table_step / table), np.max(-dual_step / dual), 1e-9)
            step_size = min(1.0, 0.99 / max_decrease)
            table = table + step_size * table_step
            dual = dual + step_size * dual_step
            log_ratio = sample.compute_log_likelihood_ratio(table)
            tolerance = _FINAL_BARRIER + _RELATIVE_GAP * log_ratio
            if barrier == _FINAL_BARRIER and np.sum(table_step**2 / scaling) < tolerance:
                return np.asarray(table)
            if step_size > 0.5:
                barrier = max(barrier / _BARRIER_DIVISOR, _FINAL_BARRIER)
        raise SolverError(
            "The maximum-likelihood fit of a no-signaling table did not converge in "
            f"{_MAX_INTERIOR_POINT_STEPS} steps."
        )
