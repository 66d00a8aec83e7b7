"""The closest models, and the largest parameters matched, at deep effort from cold starts."""

import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from .measure import print_table, run_command

# For each kind of noise, values on both sides of the last match.
TARGETS = [
    "elegant",
    "renou -p u2=0.85",
    "renou -p u2=0.63",
    "fritz -p visibility=0.7071",
    *(f"elegant -p visibility={value}" for value in ("0.835", "0.84")),
    *(f"elegant -p efficiency={value}" for value in ("0.88", "0.885")),
    *(f"renou -p visibility={value}" for value in ("0.975", "0.98", "0.985")),
    *(f"renou -p efficiency={value}" for value in ("0.9875", "0.99")),
    *(f"w -p visibility={value}" for value in ("0.606", "0.607", "0.61")),
]


def _measure_records(directory: Path) -> Iterator[list[object]]:
    for target in TARGETS:
        command_arguments, run = target.split(), directory / uuid.uuid4().hex
        fit = run_command("fit", *command_arguments, "--effort", "deep", "--seed", 0, "--out", run)
        verdict = ""
        if fit.json["verdict"] == "match":
            proof = run_command(
                "prove", *command_arguments, "--start", run, "--out", run / "certificate.json"
            )
            verdict = proof.json["verdict"]
        yield [f"`{target}`", f"{fit.json['distance']:.7g}", round(fit.seconds), verdict]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            "`tfnetlocal fit TARGET --effort deep --seed 0`, then `prove TARGET --start RUN`",
            ["Target", "Distance", "Seconds", "Proof"],
            _measure_records(Path(directory)),
        )
