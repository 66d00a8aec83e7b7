"""Quantum bounds and refutations beside `inflation` and ncpol2sdpa, with free solvers.

The peers are installed with uv into `build/peers`, and run there by `peer_runner.py`.
"""

import json
import math
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tfnetlocal as nl
from tfnetlocal.certificates.moments.evidence import prove_linear_bound
from tfnetlocal.core.choices import SourceKind
from tfnetlocal.core.context import RunContext
from tfnetlocal.core.threads import limit_threads
from tfnetlocal.core.types import FractionArray

from .measure import print_table

Row = Sequence[object]
REPOSITORY = Path(__file__).resolve().parents[1]
ENVIRONMENT_DIRECTORY = REPOSITORY / "build/peers"
PEER_PYTHON_VERSION = "3.14"
PEER_REQUIREMENTS = (
    "inflation==2.0.3", "ncpol2sdpa==1.14.0",
    "numba==0.68.1", "numpy==2.5.5", "scipy==1.18.1", "sympy==1.14.0",
    "sdpa-python==0.2.3", "scs==3.3.1", "cvxopt==1.3.3", "clarabel==0.11.1",
)  # fmt: skip
THREAD_VARIABLES = (
    "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
)  # fmt: skip
PEER_TIMEOUT = 90
# A peer refutes a table if its program's smallest eigenvalue is below minus this.
REFUTATION_TOLERANCE = 1e-6
MAX_REPEAT_COUNT, MAX_REPEAT_SECONDS = 5, 1.0
PEER_HEADER = ("Peer", "Rows; unknowns", "Solver", "Build, s", "Solve, s")


class PeerRelaxation(NamedTuple):
    """The relaxation that a peer builds.

    Attributes:
        level: Its name in `inflation`, or "nonfanout" for the linear program.
        max_length: The most operators in a row of the moment matrix; 0 for no limit.
        use_symmetries: Whether `inflation` reduces the unknowns by the table's symmetries.
    """

    level: str
    copies: int = 1
    max_length: int = 0
    use_symmetries: bool = False


class BoundQuestion(NamedTuple):
    """A Bell expression as coefficients[a, b, x, y], and its `optimum` in `relaxation`."""

    name: str
    coefficients: FractionArray
    relaxation: PeerRelaxation
    optimum: float


class RefutationQuestion(NamedTuple):
    name: str
    target: nl.Behavior
    kind: SourceKind
    relaxation: PeerRelaxation


def list_bound_questions() -> list[BoundQuestion]:
    a, b, x, y = np.indices((2, 2, 2, 2))
    chsh = (-1) ** (a + b + x * y)
    i3322 = np.zeros((2, 2, 3, 3), int)
    i3322[0, 0] = [[1, 1, 1], [1, 1, -1], [1, -1, 0]]
    i3322[0, :, 0, 0] -= 1
    i3322[:, 0, 0, :] -= [2, 1, 0]
    # For each pair of settings, the values of b − a modulo 3 that score 1 and −1.
    a, b, x, y = np.indices((3, 3, 2, 2))
    positive, negative = np.array([[[0, 0], [1, 0]], [[1, 2], [0, 1]]])
    cglmp = 1 * ((b - a) % 3 == positive[x, y]) - 1 * ((b - a) % 3 == negative[x, y])
    to_fractions = np.vectorize(Fraction, [object])
    return [
        BoundQuestion(name, to_fractions(coefficients), PeerRelaxation(level), optimum)
        for name, coefficients, level, optimum in (
            ("CHSH", chsh, "npa1", math.sqrt(8)),
            ("I3322", i3322, "npa3", 0.25087556),
            ("CGLMP, d = 3", cglmp, "local1", 1 + math.sqrt(11 / 3)),
        )
    ]


def list_refutation_questions() -> list[RefutationQuestion]:
    a, b, c, x, y, z = np.indices((2,) * 6)
    bilocal_table = (1 + Fraction("0.51") * (-1) ** (a + b + c + x * y + y * z)) / 8
    bilocal = nl.Behavior(bilocal_table, nl.builtin_network("bilocal"))
    physical_rows = PeerRelaxation("physical2", copies=2, max_length=4, use_symmetries=True)
    level_two = PeerRelaxation("npa2", copies=2, use_symmetries=True)
    # With the table's symmetries, this linear program no longer refutes GHZ at 0.42.
    hexagon = PeerRelaxation("nonfanout", copies=2)
    return [
        RefutationQuestion("W at 0.77", nl.catalog.w(0.77), "quantum", physical_rows),
        RefutationQuestion("W at 0.75", nl.catalog.w(0.75), "quantum", physical_rows),
        RefutationQuestion("GHZ at 0.42", nl.catalog.ghz(0.42), "no-signalling", hexagon),
        RefutationQuestion("Bilocal at 0.51", bilocal, "quantum", level_two),
    ]


def refute_target(target: nl.Behavior, kind: SourceKind) -> bool:
    """Whether a verified certificate excludes sources of this `kind`."""
    return nl.prove(target, source_kinds=kind).verdict == "incompatible"


def prove_bound(network: nl.Network, coefficients: FractionArray, attained_value: float) -> float:
    """A quantum bound, as the verifier computes it in exact arithmetic."""
    kinds: dict[str, SourceKind] = dict.fromkeys(network.sources, "quantum")
    bound = prove_linear_bound(network, kinds, coefficients, RunContext(), attained_value)
    return math.inf if bound is None else float(bound.value)


def measure_cpu_seconds[T](call: Callable[[], T]) -> tuple[T, float]:
    """The result and CPU seconds of `call` on one thread: the minimum of a short call's repeats."""
    durations: list[float] = []
    with limit_threads(1):
        while len(durations) < MAX_REPEAT_COUNT and sum(durations) < MAX_REPEAT_SECONDS:
            start_time = time.process_time()
            result = call()
            durations.append(time.process_time() - start_time)
    return result, min(durations)


def install_peers() -> Path:
    """Create or update the peers' environment, and return its interpreter."""
    uv = shutil.which("uv") or shutil.which(REPOSITORY / ".uv/bin/uv")
    if uv is None:
        raise SystemExit("The peers benchmark needs uv on PATH or in .uv/bin. Run `make uv`.")
    python = ENVIRONMENT_DIRECTORY / "bin/python"
    for arguments in (
        ["venv", "--allow-existing", "--python", PEER_PYTHON_VERSION, str(ENVIRONMENT_DIRECTORY)],
        ["pip", "install", "--python", str(python), *PEER_REQUIREMENTS],
    ):
        subprocess.run([uv, "--quiet", *arguments], check=True)
    return python


def run_peer(
    python: Path, tool: str, network: nl.Network, relaxation: PeerRelaxation, **question: object
) -> dict[str, Any]:
    """The report of `peer_runner.py`. It has no `value` if no solver converged in time."""
    request = {
        "tool": tool,
        "timeout": PEER_TIMEOUT,
        "sources": dict(network.sources),
        "parties": network.parties,
        "outputs": [network.outputs[party] for party in network.parties],
        "settings": [network.settings.get(party, 1) for party in network.parties],
        **relaxation._asdict(),
        **question,
    }
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
    script = Path(__file__).with_name("peer_runner.py")
    output = subprocess.check_output([python, "-I", script, json.dumps(request)], env=environment)
    return dict(json.loads(output.splitlines()[-1]))


def format_peer_cells(tool: str, report: dict[str, Any]) -> Row:
    timeout_text = f"capped at {PEER_TIMEOUT}"
    return (
        tool,
        f"{report['row_count']}; {report['unknown_count']}" if report else "",
        report.get("solver", ""),
        report.get("build_seconds", timeout_text),
        report.get("solve_seconds", f"capped at {PEER_TIMEOUT} or not converged" if report else ""),
    )


def compute_ratio(report: dict[str, Any], seconds: float) -> float:
    return float(report["build_seconds"] + report["solve_seconds"]) / seconds


def compare_bounds(python: Path) -> Iterator[Row]:
    for name, coefficients, relaxation, optimum in list_bound_questions():
        output_count, _, setting_count, _ = coefficients.shape
        network = nl.builtin_network("bell").resized(output_count, setting_count)
        values = coefficients.astype(float).tolist()
        for tool in ("inflation", "ncpol2sdpa"):
            report = run_peer(
                python, tool, network, relaxation, coefficients=values, optimum=optimum
            )
            # A floating-point bound may be below the optimum, where no valid bound can meet it.
            attained_value = max(report.get("value", optimum), optimum)
            bound, seconds = measure_cpu_seconds(
                partial(prove_bound, network, coefficients, attained_value)
            )
            is_solved = "value" in report
            yield (
                name,
                *format_peer_cells(tool, report),
                f"{report['value']:.9f}" if is_solved else "",
                f"{bound:.9f}",
                seconds,
                compute_ratio(report, seconds) if is_solved else "",
            )


def compare_refutations(python: Path) -> Iterator[Row]:
    for name, target, kind, relaxation in list_refutation_questions():
        table = target.probabilities.tolist()
        report = run_peer(python, "inflation", target.network, relaxation, table=table)
        is_refuted, seconds = measure_cpu_seconds(partial(refute_target, target, kind))
        is_refuted_by_peer = report.get("value", 0) < -REFUTATION_TOLERANCE
        peer_verdict = "refuted" if is_refuted_by_peer else "not refuted"
        yield (
            f"{name}, {kind}",
            *format_peer_cells("inflation", report),
            f"{peer_verdict} ({report['value']:.1e})" if "value" in report else "",
            "refuted" if is_refuted else "not refuted",
            seconds,
            compute_ratio(report, seconds) if is_refuted and is_refuted_by_peer else "",
        )


def main() -> None:
    python = install_peers()
    print("CPU seconds on one thread, without imports or numba's compilation.")
    header = ["Expression", *PEER_HEADER, "Peer's bound", "Our bound", "Ours, s", "Ratio"]
    print_table("Bounds", header, compare_bounds(python))
    header = ["Table", *PEER_HEADER, "Peer's verdict", "Our verdict", "Ours, s", "Ratio"]
    print_table("Refutations", header, compare_refutations(python))
