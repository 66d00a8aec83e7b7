"""Random local models, matched from their distribution alone, on networks of growing size."""

import time
from collections.abc import Iterator

import numpy as np

import tfnetlocal as nl
from tfnetlocal.search.losses import Euclidean
from tfnetlocal.search.method import SearchProblem
from tfnetlocal.search.population import DescentStart
from tfnetlocal.search.tracker import SearchTracker

from .measure import print_table

# (network, outputs, settings)
CASES: list[tuple[str, int, int | None]] = [
    *(("triangle", outputs, None) for outputs in (2, 3, 4, 5, 6, 8)),
    ("bell", 2, 2),
    ("bell", 2, 12),
    ("bell-4", 2, 2),
    ("bilocal", 2, None),
    ("instrumental", 2, None),
    ("star-3", 2, None),
    ("star-4", 2, None),
    *(("ring-4", outputs, None) for outputs in (2, 4)),
    ("ring-5", 4, None),
    ("ring-6", 4, None),
    ("ring-10", 2, None),
]
# Dirichlet concentrations: smooth responses, and nearly deterministic ones near the boundary.
CONCENTRATIONS = (1.0, 0.1)
RANDOM_NETWORKS, MAX_RANDOM_ENTRIES = 50, 2000


def _measure_networks() -> Iterator[list[object]]:
    for index, (name, outputs, settings) in enumerate(CASES):
        network = nl.builtin_network(name).resized(outputs, settings)
        row: list[object] = [name, outputs, network.size]
        for concentration in CONCENTRATIONS:
            true_model = nl.LocalModel.random(network, 4, seed=index, concentration=concentration)
            start_time = time.process_time()
            distance = nl.fit(true_model.behavior()).distance
            row += [f"{distance:.1e}", round(time.process_time() - start_time, 1)]
        yield row


def _sample_network(rng: np.random.Generator) -> nl.Network:
    """2 to 5 parties of 2 to 4 outputs, 1 to 4 sources, and some settings and parents."""
    while True:
        parties = list("ABCDE"[: rng.integers(2, 6)])
        sources = {
            f"s{index}": rng.permutation(parties)[: rng.integers(2, 4)].tolist()
            for index in range(rng.integers(1, 5))
        }
        connected_parties = set().union(*sources.values())
        network = nl.Network(
            sources,
            {party: int(rng.integers(2, 5)) for party in parties},
            {
                p: int(rng.integers(2, 4))
                for p in parties
                if p not in connected_parties or rng.random() < 0.4
            },
            {p: [q for q in parties[:i] if rng.random() < 0.15] for i, p in enumerate(parties)},
        )
        if network.size <= MAX_RANDOM_ENTRIES:
            return network


def measure_compilation() -> Iterator[tuple[float, nl.Network]]:
    """The CPU seconds to build, trace and compile a descent, and take its first step."""
    from tfnetlocal.search.descent import run_descent

    rng = np.random.default_rng(0)
    for _ in range(RANDOM_NETWORKS):
        network = _sample_network(rng)
        method, loss = nl.Tables().resolve_sizes(network), Euclidean(rng.random(network.shape))
        problem = SearchProblem(network, loss, "quick", "map", (), rng, SearchTracker())
        start = DescentStart(method.sample_initial_weights(network, rng), 0.1, step_count=1)
        start_time = time.process_time()
        run_descent(method, problem, start)
        yield time.process_time() - start_time, network


def main() -> None:
    header = ["Network", "Outputs", "Entries"]
    for kind in ("Smooth", "Sharp"):
        header += [f"{kind}: distance", "CPU seconds"]
    print_table("Random local models with 4 symbols a source", header, _measure_networks())
    seconds = [duration for duration, _ in measure_compilation()]
    print_table(
        "Compiling a descent for random small networks, in CPU seconds",
        ["Networks", "Median", "Slowest"],
        [[len(seconds), float(np.median(seconds)), max(seconds)]],
    )
