"""Reading users' files: time and peak memory of a whole process, from small tables to long logs."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from .measure import print_table, run_process

_BLOCK_ROW_COUNT = 1_000_000
_READ_TARGET = """
import sys, time
from tfnetlocal.io.behaviors import read_behavior
start = time.perf_counter()
behavior = read_behavior(*sys.argv[1:])
seconds = time.perf_counter() - start
print([seconds, behavior.network.size if behavior.counts is None else int(behavior.counts.sum())])
"""
_READ_NUMBERS = """
import sys, time
from tfnetlocal.io.formats.delimited import read_table
start = time.perf_counter()
table = read_table(sys.argv[1], lambda key: key.startswith("m"))
values, _ = table.read_floats(list(table.names))
print([time.perf_counter() - start, len(values)])
"""


def _write_log(path: Path, trials: int, *, spreadsheet_format: bool) -> None:
    """Bell trials: bare digits, or as a laboratory's spreadsheet would export them."""
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, trials, _BLOCK_ROW_COUNT):
            size = min(_BLOCK_ROW_COUNT, trials - start)
            frame = pl.DataFrame({name: random.integers(2, size=size) for name in "xyab"})
            if spreadsheet_format:
                frame = frame.with_columns(
                    pl.col("x", "y") * 22.5,
                    pl.col("a", "b") * -2 + 1,
                    time=pl.Series(np.arange(start, start + size) * 1.37e-3),
                )
            frame.write_csv(
                file,
                include_header=not start,
                separator=";" if spreadsheet_format else ",",
                decimal_comma=spreadsheet_format,
                line_terminator="\r\n" if spreadsheet_format else "\n",
            )


def _measure_file(
    name: str, script: str, path: Path, expected_count: int, *arguments: str
) -> list[object]:
    completed = run_process(sys.executable, "-c", script, path, *arguments)
    seconds, row_count = completed.json
    if row_count != expected_count:
        raise RuntimeError(f"{name}: read {row_count} rows of {expected_count}.")
    size = path.stat().st_size / 1e6
    path.unlink()
    return [
        name,
        f"{expected_count:,}",
        size,
        seconds,
        completed.seconds,
        round(completed.megabytes),
    ]


def _measure_files(directory: Path) -> Iterator[list[object]]:
    path, random = directory / "table.csv", np.random.default_rng(0)
    for trials in (1_000, 1_000_000, 10_000_000):
        _write_log(path, trials, spreadsheet_format=False)
        yield _measure_file("Trial log", _READ_TARGET, path, trials, "bell")
    _write_log(path, 10_000_000, spreadsheet_format=True)
    yield _measure_file(
        "Trial log with times, ±1, decimal commas", _READ_TARGET, path, 10_000_000, "bell"
    )
    for outputs in (4, 32, 100):
        labels = dict(zip("abc", np.indices((outputs,) * 3).reshape(3, -1), strict=True))
        probabilities = random.dirichlet(np.ones(outputs**3))
        pl.DataFrame({**labels, "p": probabilities}).write_csv(path)
        yield _measure_file("Probabilities, a,b,c,p", _READ_TARGET, path, outputs**3)
    for width in (10, 24):
        numbers = random.uniform(-1, 1, (_BLOCK_ROW_COUNT, width))
        pl.DataFrame(numbers, [f"m{index}" for index in range(width)]).write_csv(path)
        yield _measure_file(f"{width} numbers a row", _READ_NUMBERS, path, _BLOCK_ROW_COUNT)


def main() -> None:
    header = ["File", "Rows", "Size (MB)", "Reading (s)", "Process (s)", "Peak memory (MB)"]
    with tempfile.TemporaryDirectory() as directory:
        print_table("Reading files", header, _measure_files(Path(directory)))
