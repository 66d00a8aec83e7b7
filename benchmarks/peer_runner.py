"""One question for `inflation` or ncpol2sdpa: `python -I peer_runner.py REQUEST_JSON`.

`benchmarks.peers` runs this in the peers' environment. The peer builds its relaxation, and each
free solver in turn receives it as sparse matrices. The last line of the output is a JSON report
with the fastest solver that converges. Without `-I`, the adjacent `inflation.py` shadows the peer.
"""

import gc
import json
import math
import multiprocessing
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import clarabel  # type: ignore[import-not-found]
import cvxopt  # type: ignore[import-not-found]
import inflation  # type: ignore[import-not-found]
import ncpol2sdpa  # type: ignore[import-not-found]
import numpy as np
import scs  # type: ignore[import-not-found]
import sdpap  # type: ignore[import-not-found]
from scipy import optimize, sparse

type Request = dict[str, Any]

SOLVER_TOLERANCE = 1e-7
# The largest accepted error of a bound.
VALUE_TOLERANCE = 1e-6
MAX_REPEAT_COUNT, MAX_REPEAT_SECONDS = 5, 1.0


class Program(NamedTuple):
    """Maximize `objective` · y, where y[0] = 1, subject to two constraints.

    Attributes:
        inequalities: [inequality, unknown]. The product with y must be non-negative.
        matrix: [entry, unknown]. The product with y must be a positive semidefinite matrix.
    """

    objective: Any
    inequalities: sparse.csr_array
    matrix: sparse.csr_array

    @property
    def row_count(self) -> int:
        return math.isqrt(self.matrix.shape[0])

    def stack_constraints(self, matrix_map: sparse.sparray | None = None) -> tuple[Any, Any]:
        """A and b such that b − A y[1:] lies in the cones, after `matrix_map` on the entries."""
        matrix = self.matrix if matrix_map is None else matrix_map @ self.matrix
        stacked = sparse.csc_matrix(sparse.vstack([self.inequalities, matrix]))
        return -stacked[:, 1:], stacked[:, 0].toarray().ravel()

    def build_triangle_map(self, rows: Any, columns: Any) -> sparse.csr_array:
        """The isometry from a symmetric matrix to its entries at `rows` and `columns`."""
        weights = np.where(rows == columns, 1, np.sqrt(2))
        indices = (np.arange(len(rows)), rows * self.row_count + columns)
        return sparse.csr_array((weights, indices), (len(rows), self.row_count**2))


def build_bell_objective(coefficients: Any, operators: Sequence[Any]) -> Any:
    """Σ coefficients[a, b, x, y] p(ab|xy), in operators[party][setting][output but the last]."""
    output_count, _, setting_count, _ = coefficients.shape
    # [output, setting, operator]: each projector, in the identity and the party's operators.
    expansion = np.zeros((output_count, setting_count, 1 + setting_count * (output_count - 1)))
    for index, (setting, output) in enumerate(np.ndindex(setting_count, output_count - 1), 1):
        expansion[[output, -1], setting, index] = 1, -1
    expansion[-1, :, 0] = 1
    weights = np.einsum("abxy,axi,byj->ij", coefficients, expansion, expansion)
    first, second = ([1, *(x for setting in party for x in setting)] for party in operators)
    return sum(float(weights[i, j]) * first[i] * second[j] for i, j in np.argwhere(weights))


def build_ncpol2sdpa_program(request: Request) -> Program:
    coefficients = np.array(request["coefficients"])
    output_count, _, setting_count, _ = coefficients.shape
    scenario = ncpol2sdpa.Probability(*[[output_count] * setting_count] * 2)
    is_local = request["level"] == "local1"
    relaxation = ncpol2sdpa.SdpRelaxation(scenario.get_all_operators())
    relaxation.get_relaxation(
        1 if is_local else int(request["level"].removeprefix("npa")),
        objective=build_bell_objective(coefficients, scenario.parties),
        substitutions=scenario.substitutions,
        extramonomials=scenario.get_extra_monomials("AB") if is_local else None,
    )
    (row_count,) = relaxation.block_struct
    triangle = sparse.csr_array(relaxation.F)[:, : relaxation.n_vars + 1]
    entries = np.arange(row_count**2).reshape(row_count, row_count)
    matrix = triangle[np.minimum(entries, entries.T).ravel()]
    objective = np.array([relaxation.constant_term, *relaxation.obj_facvar], float)
    return Program(objective, matrix[:0], matrix)


def build_inflation_program(request: Request) -> Program:
    is_bound = "coefficients" in request
    table = np.array(request["coefficients" if is_bound else "table"])
    table = table.reshape(*request["outputs"], *request["settings"])
    problem = inflation.InflationProblem(
        dag=request["sources"],
        outcomes_per_party=request["outputs"],
        settings_per_party=request["settings"],
        inflation_level_per_source=[request["copies"]] * len(request["sources"]),
        order=request["parties"],
    )
    if request["use_symmetries"]:
        problem.add_symmetries(
            inflation.symmetry_utils.discover_distribution_symmetries(table, problem)
        )
    if request["level"] == "nonfanout":
        relaxation = inflation.InflationLP(problem, nonfanout=True)
        relaxation.set_distribution(table, use_lpi_constraints=True)
        unknown_map = build_unknown_map(relaxation, relaxation.compmonomial_to_idx)
        inequalities = sparse.vstack([relaxation.sparse_inequalities @ unknown_map, unknown_map])
        return build_margin_program(inequalities, unknown_map[:0])
    relaxation = inflation.InflationSDP(problem)
    relaxation.generate_relaxation(
        relaxation.build_columns(request["level"], max_monomial_length=request["max_length"])
    )
    if is_bound:
        operators = [party[0, :, :-1] for party in problem.measurements_symbolic]
        relaxation.set_objective(build_bell_objective(table, operators))
    else:
        relaxation.set_distribution(table, use_lpi_constraints=True)
    moments = relaxation.compmoment_from_idx
    indices = {moment: index for index, moment in enumerate(dict.fromkeys(moments.values()))}
    unknown_map = build_unknown_map(relaxation, indices)
    moment_indices = np.zeros(max(moments) + 1, int)
    moment_indices[list(moments)] = [indices[moment] for moment in moments.values()]
    matrix = unknown_map[moment_indices[relaxation.momentmatrix.ravel()]]
    inequalities = unknown_map[[indices[moment] for moment in relaxation.moment_lowerbounds]]
    if not is_bound:
        return build_margin_program(inequalities, matrix)
    objective = np.zeros(len(indices))
    for moment, coefficient in relaxation.objective.items():
        objective[indices[moment]] = coefficient
    return Program(objective @ unknown_map, inequalities, matrix)


def build_unknown_map(relaxation: Any, indices: dict[Any, int]) -> sparse.csr_array:
    """[moment, unknown]: each moment, as a multiple of the constant or of one unknown."""
    columns = {relaxation.One: 0}
    entries = []
    for moment, index in indices.items():
        if moment.is_zero or moment in relaxation.known_moments:
            factor, unknown = relaxation.known_moments.get(moment, 0), relaxation.One
        else:
            factor, unknown = relaxation.semiknown_moments.get(moment, (1, moment))
        entries.append((float(factor), index, columns.setdefault(unknown, len(columns))))
    factors, *coordinates = zip(*entries, strict=True)
    return sparse.csr_array((factors, coordinates))


def build_margin_program(inequalities: sparse.sparray, matrix: sparse.csr_array) -> Program:
    """Maximize the smallest eigenvalue of `matrix`, or if it is empty the smallest inequality."""
    identity = np.eye(math.isqrt(matrix.shape[0])).reshape(-1, 1)
    shifts = np.full((inequalities.shape[0], 1), 0.0 if identity.size else 1.0)
    objective = np.zeros(matrix.shape[1] + 1)
    objective[-1] = 1
    return Program(
        objective,
        sparse.hstack([inequalities, sparse.csr_array(-shifts)], "csr"),
        sparse.hstack([matrix, sparse.csr_array(-identity)], "csr"),
    )


def solve_with_sdpa(program: Program) -> float | None:
    """Like each solver, it returns the dual value without the constant; None if not converged."""
    coefficients, constants = program.stack_constraints()
    options = sdpap.param(
        {
            "print": "no",
            "numThreads": 1,
            "epsilonStar": SOLVER_TOLERANCE,
            "epsilonDash": SOLVER_TOLERANCE,
            "lambdaStar": 1.0,
        }
    )
    # This entry point omits `sdpap.solve`'s conversions and its eigenvalue check of the solution.
    *_, information = sdpap.sdpacall.solve_sdpa(
        sparse.csc_matrix(coefficients.T),
        sparse.csc_matrix(program.objective[1:, None]),
        sparse.csc_matrix(constants[:, None]),
        sdpap.SymCone(l=program.inequalities.shape[0], s=(program.row_count,)),
        options,
    )
    gap = abs(information["primalObj"] - information["dualObj"])
    return float(information["primalObj"]) if gap < VALUE_TOLERANCE else None


def solve_with_scs(program: Program) -> float | None:
    triangle_map = program.build_triangle_map(*np.triu_indices(program.row_count))
    coefficients, constants = program.stack_constraints(triangle_map)
    information = scs.solve(
        {"A": coefficients, "b": constants, "c": -program.objective[1:]},
        {"l": program.inequalities.shape[0], "s": [program.row_count]},
        eps_abs=VALUE_TOLERANCE,
        eps_rel=VALUE_TOLERANCE,
        verbose=False,
    )["info"]
    return -float(information["dobj"]) if information["status"] == "solved" else None


def solve_with_clarabel(program: Program) -> float | None:
    triangle_map = program.build_triangle_map(*np.tril_indices(program.row_count))
    coefficients, constants = program.stack_constraints(triangle_map)
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.max_threads = 1
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = SOLVER_TOLERANCE
    cones = [
        clarabel.NonnegativeConeT(program.inequalities.shape[0]),
        clarabel.PSDTriangleConeT(program.row_count),
    ]
    quadratic = sparse.csc_matrix((coefficients.shape[1],) * 2)
    solution = clarabel.DefaultSolver(
        quadratic, -program.objective[1:], coefficients, constants, cones, settings
    ).solve()
    return -float(solution.obj_val_dual) if str(solution.status).endswith("Solved") else None


def solve_with_cvxopt(program: Program) -> float | None:
    coefficients, constants = program.stack_constraints()
    entries = coefficients.tocoo()
    solution = cvxopt.solvers.conelp(
        cvxopt.matrix(-program.objective[1:]),
        cvxopt.spmatrix(entries.data, entries.row.tolist(), entries.col.tolist(), entries.shape),
        cvxopt.matrix(constants),
        {"l": program.inequalities.shape[0], "q": [], "s": [program.row_count]},
        kktsolver="chol",
        options={"show_progress": False, "abstol": SOLVER_TOLERANCE, "reltol": SOLVER_TOLERANCE},
    )
    return -float(solution["dual objective"]) if solution["status"] == "optimal" else None


def solve_with_highs(program: Program) -> float | None:
    coefficients, constants = program.stack_constraints()
    solution = optimize.linprog(
        -program.objective[1:], coefficients, constants, bounds=(None, None)
    )
    return -float(solution.fun) if solution.success else None


BUILDERS = {"inflation": build_inflation_program, "ncpol2sdpa": build_ncpol2sdpa_program}
LINEAR_SOLVERS = {"HiGHS": solve_with_highs}
SEMIDEFINITE_SOLVERS = {
    "SDPA": solve_with_sdpa,
    "SCS": solve_with_scs,
    "CVXOPT": solve_with_cvxopt,
    "Clarabel": solve_with_clarabel,
}
# Clarabel factorizes a dense matrix of (row_count² / 2)² entries, which is 14 GB at 287 rows.
MAX_CLARABEL_ROWS = 100


def get_cpu_seconds() -> float:
    """While a CPU timer is set, Linux updates `time.process_time` only at scheduler ticks."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def measure_call[T](call: Callable[[], T], timeout: float) -> tuple[T, float] | None:
    """The result and CPU seconds of `call` in a child process; None after `timeout` CPU seconds.

    A short call is repeated, and the minimum is returned.
    """

    def send_measurement(connection: Connection) -> None:
        durations: list[float] = []
        while len(durations) < MAX_REPEAT_COUNT and sum(durations) < MAX_REPEAT_SECONDS:
            # SIGPROF has no handler, so it also terminates native code.
            signal.setitimer(signal.ITIMER_PROF, timeout + MAX_REPEAT_SECONDS * bool(durations))
            start_time = get_cpu_seconds()
            result = call()
            durations.append(get_cpu_seconds() - start_time)
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send((result, min(durations)))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_measurement, args=(sender,))
    process.start()
    sender.close()
    try:
        measurement: tuple[T, float] = receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode != -signal.SIGPROF:
            raise RuntimeError(f"The child process exited with code {process.exitcode}.") from None
        return None
    process.join()
    return measurement


def run_request(request: Request) -> dict[str, Any]:
    """The peer's measurements. Keys are absent from the first step that reaches the timeout."""
    build_program = BUILDERS[request["tool"]]
    if request["tool"] == "inflation":
        # Compile numba's functions on a relaxation with short rows.
        build_program(request | {"max_length": 2})
    # Exclude the imported modules from the garbage collections that `inflation` requests.
    gc.collect()
    gc.freeze()
    measurement = measure_call(lambda: build_program(request), request["timeout"])
    if measurement is None:
        return {}
    program, build_seconds = measurement
    report: dict[str, Any] = {
        "row_count": program.row_count,
        "unknown_count": len(program.objective) - 1,
        "build_seconds": build_seconds,
    }
    timeout = max(request["timeout"] - build_seconds, 1e-3)
    for name, solve in (SEMIDEFINITE_SOLVERS if program.row_count else LINEAR_SOLVERS).items():
        if name == "Clarabel" and program.row_count > MAX_CLARABEL_ROWS:
            continue
        dual_value, seconds = measure_call(partial(solve, program), timeout) or (None, timeout)
        if dual_value is None or seconds >= report.get("solve_seconds", np.inf):
            continue
        value = dual_value + program.objective[0]
        if abs(value - request.get("optimum", value)) <= VALUE_TOLERANCE:
            report |= {"solver": name, "value": value, "solve_seconds": seconds}
            # The margin allows for a solver's first call, which is slower than its repeats.
            timeout = min(timeout, seconds + 0.1)
    return report


if __name__ == "__main__":
    print(json.dumps(run_request(json.loads(sys.argv[1]))))
