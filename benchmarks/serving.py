"""The shipped SavedModels, in plain TensorFlow and through our loader."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfnetlocal.contextuality.tasks.datasets import cycle_data
from tfnetlocal.io.context_data import write_dataset
from tfnetlocal.serving.loading import load_model
from tfnetlocal.serving.predictor import NamedArrays, Predictor

from .measure import print_table, run_command, time_call

SHIPPED_MODELS_DIRECTORY = Path(__file__).parents[1] / "saved_models"
BATCH_SIZE = 10_000


def sample_inputs(model: Predictor, rows: int) -> NamedArrays:
    if "behavior" in model.inputs:
        return {"behavior": cycle_data(5, BATCH_SIZE).rows[:rows].astype(np.float32)}
    rng = np.random.default_rng(0)
    return {name: rng.random((rows, *row.shape), np.float32) for name, row in model.inputs.items()}


def measure_median_seconds(call: Callable[[], object], repeat_count: int) -> float:
    call()
    return statistics.median(time_call(call)[1] for _ in range(repeat_count))


def call_plain_tensorflow(loaded: Any, inputs: NamedArrays) -> NamedArrays:
    outputs = loaded.signatures["serving_default"](**{k: tf.constant(v) for k, v in inputs.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def measure_speeds() -> Iterator[list[object]]:
    for directory in sorted(SHIPPED_MODELS_DIRECTORY.glob("*/1")):
        model = load_model(directory)
        callers: dict[str, Callable[[NamedArrays], NamedArrays]] = {
            "plain TensorFlow": partial(call_plain_tensorflow, tf.saved_model.load(str(directory))),
            "`load_model`": model,
        }
        kilobytes = (
            sum(file.stat().st_size for file in directory.rglob("*") if file.is_file()) // 1000
        )
        for caller_name, run in callers.items():
            latency = measure_median_seconds(partial(run, sample_inputs(model, 1)), 300)
            batch_seconds = measure_median_seconds(
                partial(run, sample_inputs(model, BATCH_SIZE)), 20
            )
            yield [
                directory.parent.name,
                kilobytes,
                caller_name,
                1e3 * latency,
                f"{BATCH_SIZE / batch_seconds:,.0f}",
            ]


def measure_commands() -> Iterator[list[object]]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        for rows in (10, 100_000):
            file = write_dataset(cycle_data(5, rows), Path(temporary_directory, f"{rows}.csv"))
            completed = run_command("predict", SHIPPED_MODELS_DIRECTORY / "kcbs", file)
            yield [f"{rows:,}", completed.seconds, completed.megabytes]


def main() -> None:
    header = ["model", "kB", "called through", "batch 1 (ms)", f"batch {BATCH_SIZE:,} (rows/s)"]
    print_table("Shipped models, in process", header, measure_speeds())
    print_table(
        "`predict saved_models/kcbs FILE --json`",
        ["rows", "seconds", "peak MB"],
        measure_commands(),
    )
