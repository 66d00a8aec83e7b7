"""Bounds and refutations for quantum and no-signaling sources, each as a whole process."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .measure import print_table, run_command

QUANTUM = "--source-kind quantum"
PROOFS = (
    f"w -p visibility=0.75 {QUANTUM}",
    f"ghz -p visibility=0.396 {QUANTUM}",
    "w -p visibility=0.7968 --source-kind no-signalling",
    "ghz -p visibility=0.4143 --source-kind no-signalling",
    "elegant_swapping -p visibility=0.8945 --full-network",
    "star -p visibility=0.882 --full-network",
)
MAXIMA = (
    f"chsh {QUANTUM}",
    f"i3322 {QUANTUM}",
    f"bonet {QUANTUM}",
    "bonet --source-kind no-signalling",
    f"E000-E011-E101-E110 --network triangle --outputs 2 --settings 2 {QUANTUM}",
)


def measure_proofs(directory: Path) -> Iterator[list[object]]:
    for index, arguments in enumerate(PROOFS):
        path = directory / f"proof-{index}.json"
        run = run_command("prove", *arguments.split(), "--out", path)
        verify_seconds = round(run_command("verify", path).seconds, 1)
        size = path.stat().st_size // 1000
        yield [f"`{arguments}`", run.json["verdict"], round(run.seconds, 1), verify_seconds, size]


def measure_maxima(directory: Path) -> Iterator[list[object]]:
    for index, arguments in enumerate(MAXIMA):
        run = run_command("maximize", *arguments.split(), "--out", directory / f"maximum-{index}")
        value, bound = (json.dumps(round(run.json[key], 9)) for key in ("value", "upper_bound"))
        yield [f"`{arguments}`", value, bound, round(run.seconds, 1)]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        header = ["`prove`", "Verdict", "Seconds", "Verify (s)", "Certificate (kB)"]
        print_table("Proofs", header, measure_proofs(Path(directory)))
        header = ["`maximize`", "Value", "Upper bound", "Seconds"]
        print_table("Maxima", header, measure_maxima(Path(directory)))
