"""Every command as a whole process, alone and beside two busy processes.

Run it on an otherwise idle machine. It exits with an error if any ratio exceeds `MAX_RATIO`.
"""

import contextlib
import itertools
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import numpy as np

import tfnetlocal as nl

from .counts import sample_counts
from .measure import print_table, run_command

MAX_RATIO = 3
_BUSY_PROCESS_COUNT = 2
# NEW stands for an unused path. `predict` reads what `export` saved.
COMMANDS = """
list
target elegant
fit elegant
fit bell-counts.npy --network bell
fit triangle-counts.npy --effort quick
simplify fit-run
sweep cglmp --vary visibility=0.5:1:11 --out NEW
prove elegant --copies 2
prove elegant -p visibility=0.7
verify certificate.json
bracket cglmp --vary visibility=0.5:1
maximize chsh --dimension 2
maximize bilocal
realize chsh --dimension 2
explore chsh --vary visibility=0.6:1 --vary efficiency=0.8:1 --points 30 --out NEW
context check yu-oh
context data --samples 500 --out NEW
context train --cycle 6 --out NEW
plot fit-run
export fit-run --to models
predict models sources.csv
"""
# The loop ends with its parent, even if that is killed.
_BUSY_LOOP = """
import os, sys
while os.getppid() == int(sys.argv[1]):
    sum(range(1_000_000))
"""


def _write_inputs() -> None:
    rng = np.random.default_rng(0)
    nl.write_behavior(sample_counts(nl.catalog.chsh(0.75), 200, rng), "bell-counts.npy")
    nl.write_behavior(sample_counts(nl.catalog.ghz(0.6), 10_000, rng), "triangle-counts.npy")
    np.savetxt("sources.csv", rng.random((1000, 3)), "%.6f", ",", header="alpha,beta,gamma")
    nl.fit(nl.catalog.elegant(0.7)).save("fit-run")
    nl.prove(nl.catalog.elegant(0.7)).save("certificate.json")


@contextlib.contextmanager
def _run_busy_processes() -> Iterator[None]:
    arguments = [sys.executable, "-c", _BUSY_LOOP, str(os.getpid())]
    with contextlib.ExitStack() as stack:
        for _ in range(_BUSY_PROCESS_COUNT):
            process = stack.enter_context(subprocess.Popen(arguments))
            stack.callback(process.kill)
        yield


def _measure_commands(ratios: dict[str, float]) -> Iterator[list[object]]:
    """Yield each command's row, and add its ratio to `ratios`."""
    path_indices = itertools.count()

    def time_command(line: str) -> float:
        return run_command(
            *shlex.split(line.replace("NEW", f"new-{next(path_indices)}.csv"))
        ).seconds

    for line in COMMANDS.strip().splitlines():
        idle_seconds = time_command(line)
        with _run_busy_processes():
            busy_seconds = time_command(line)
        name = line.removesuffix(" --out NEW")
        ratios[name] = busy_seconds / idle_seconds
        yield [f"`{name}`", f"{idle_seconds:.1f}", f"{busy_seconds:.1f}", f"{ratios[name]:.2f}"]


def main() -> None:
    ratios: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        _write_inputs()
        header = ["Command", "Alone (s)", "Beside two busy processes (s)", "Ratio"]
        print_table("Every command under load", header, _measure_commands(ratios))
    if slow_commands := [name for name, ratio in ratios.items() if ratio > MAX_RATIO]:
        raise SystemExit(f"The ratio exceeds {MAX_RATIO} for: {'; '.join(slow_commands)}.")
