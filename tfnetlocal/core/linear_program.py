"""Linear programs, solved by HiGHS. A failure raises an exception."""

from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from tfnetlocal.core.context import Deadline
from tfnetlocal.core.errors import RunError
from tfnetlocal.core.types import FloatArray

type LinearConstraints = tuple[object, ArrayLike | None]
"""A dense or SciPy sparse matrix A, and a right-hand side b."""

_FEASIBILITY_TOLERANCE = 1e-9
_STATUS_TIMEOUT = 1
_STATUS_INFEASIBLE = 2
_TIMEOUT_MESSAGE = "The linear program ran out of time."


class SolverError(RunError):
    """A solver failed or timed out, which implies nothing about the target."""


class InfeasibleError(SolverError):
    """The solver found no point that satisfies the constraints."""


class LinearProgramSolution(NamedTuple):
    """The minimizer, the minimum, and its derivative by each constraint's right-hand side."""

    x: FloatArray
    value: float
    equality_duals: FloatArray
    inequality_duals: FloatArray


def solve_linear_program(
    cost: ArrayLike,
    *,
    equalities: LinearConstraints = (None, None),
    inequalities: LinearConstraints = (None, None),
    bounds: object = (0, None),
    deadline: Deadline | None = None,
    method: Literal["highs-ipm", "highs-ds"] = "highs-ipm",
) -> LinearProgramSolution:
    """Minimize cost · x, with A x = b for `equalities` = (A, b) and A x ≤ b for `inequalities`.

    Args:
        bounds: The bounds on x, as for `scipy.optimize.linprog`.
        method: The interior-point method is several times faster on large programs, and also
            returns a vertex.
    """
    from scipy.optimize import linprog

    deadline = deadline or Deadline()
    if deadline.is_expired:
        raise SolverError(_TIMEOUT_MESSAGE)
    options = {
        "time_limit": deadline.remaining,
        "presolve": False,
        "primal_feasibility_tolerance": _FEASIBILITY_TOLERANCE,
        "dual_feasibility_tolerance": _FEASIBILITY_TOLERANCE,
    }
    result = linprog(
        cost, *inequalities, *equalities, bounds=bounds, method=method, options=options
    )
    if result.status == _STATUS_TIMEOUT:
        raise SolverError(_TIMEOUT_MESSAGE)
    if not result.success:
        error_type = InfeasibleError if result.status == _STATUS_INFEASIBLE else SolverError
        raise error_type(f"The linear program failed: {result.message}")
    return LinearProgramSolution(
        result.x, result.fun, result.eqlin.marginals, result.ineqlin.marginals
    )
