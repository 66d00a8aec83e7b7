"""A GPU against two of its machine's cores. It needs a GPU that the Keras backend sees."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import tfnetlocal as nl
from tfnetlocal.core.choices import Device, Effort
from tfnetlocal.core.devices import GPU
from tfnetlocal.core.threads import limit_threads, open_thread_pool
from tfnetlocal.search.descent import MAX_BATCH_SIZE, run_batched_descents, run_descent
from tfnetlocal.search.losses import Euclidean
from tfnetlocal.search.method import SearchProblem
from tfnetlocal.search.tracker import SearchTracker

from .measure import print_table, time_call

THREAD_COUNT = 2
STEP_COUNT = 2500
THREADED_DESCENT_COUNT = 16
DEVICES: tuple[Device, ...] = ("cpu", "gpu")


def measure_descent_rates() -> Iterator[list[object]]:
    """Descents a second on the Elegant distribution, once compiled."""
    target = nl.catalog.elegant()
    rng = np.random.default_rng(0)
    objective = Euclidean(target.probabilities)
    problem = SearchProblem(target.network, objective, "normal", "alone", (), rng, SearchTracker())
    for symbol_count in (12, 24, 36):
        method = nl.Tables(symbol_count).resolve_sizes(target.network)
        sample_start = method.list_start_samplers(problem)[1]
        starts = [replace(sample_start(rng), step_count=STEP_COUNT) for _ in range(MAX_BATCH_SIZE)]
        run_on_thread = partial(run_descent, method, problem)
        run_on_thread(starts[0])
        with limit_threads(THREAD_COUNT), open_thread_pool() as pool:
            results = pool.map(run_on_thread, starts[:THREADED_DESCENT_COUNT])
            threaded_rate = THREADED_DESCENT_COUNT / time_call(list, results)[1]
        run_batched_descents(method, problem, starts, GPU)
        batched_rate = (
            len(starts) / time_call(run_batched_descents, method, problem, starts, GPU)[1]
        )
        yield [symbol_count, threaded_rate, batched_rate, f"{batched_rate / threaded_rate:.0f}×"]


def measure_fits(effort: Effort, time_limit: float | None = None) -> Iterator[list[object]]:
    for device in DEVICES:
        target = nl.catalog.elegant(0.9)
        result = nl.fit(
            target, effort=effort, time_limit=time_limit, device=device, thread_count=THREAD_COUNT
        )
        yield [effort, device, f"{result.distance:.7g}", result.search, result.seconds]


def measure_maps() -> Iterator[list[object]]:
    for device in DEVICES:
        result = nl.sweep(
            nl.catalog.elegant,
            visibility=np.linspace(0.88, 1, 10),
            efficiency=np.linspace(0.95, 1, 10),
            device=device,
            thread_count=THREAD_COUNT,
        )
        yield [device, f"{result.distances.mean():.6g}", result.seconds]


def main() -> None:
    header = ["Symbols", "Two cores", "GPU", "Ratio"]
    print_table(f"Descents of {STEP_COUNT} steps, a second", header, measure_descent_rates())
    header = ["Effort", "Device", "Distance", "Search", "Seconds"]
    rows = [*measure_fits("normal"), *measure_fits("deep", time_limit=30)]
    print_table("Elegant at visibility 0.9", header, rows)
    print_table("A map of 100 points", ["Device", "Mean distance", "Seconds"], measure_maps())
