"""How often a default fit reaches the best known distance from a cold start."""

from collections.abc import Iterator
from statistics import median

import numpy as np

import tfnetlocal as nl

from .measure import print_table

MATCH_DISTANCE = 1e-9
HIT_TOLERANCE = 1e-3
# A target, its parameters, the best known distance, and the number of seeds.
CASES: list[tuple[str, dict[str, float], float, int]] = [
    ("elegant", {}, 0.0435411, 10),
    ("elegant", {"visibility": 0.9}, 0.0165024, 8),
    ("renou", {"u2": 0.85}, 0.0022339, 8),
    ("renou", {"u2": 0.63}, 0.0067719, 8),
    ("elegant", {"visibility": 0.835}, MATCH_DISTANCE, 10),
    ("fritz", {}, 0.0494355, 3),
    ("fritz", {"visibility": 0.6}, MATCH_DISTANCE, 3),
    ("elegant", {"efficiency": 0.875}, MATCH_DISTANCE, 3),
    ("renou", {"u2": 0.85, "visibility": 0.975}, MATCH_DISTANCE, 3),
    ("renou", {"u2": 0.85, "efficiency": 0.985}, MATCH_DISTANCE, 3),
    ("w", {"visibility": 0.606}, MATCH_DISTANCE, 3),
]


def _measure_hit_rates() -> Iterator[list[object]]:
    for name, parameters, best_distance, seed_count in CASES:
        target = nl.catalog.target(name, parameters)
        fits = [nl.fit(target, seed=seed) for seed in range(seed_count)]
        distances = [fit.distance for fit in fits]
        hit_count = sum(distance <= (1 + HIT_TOLERANCE) * best_distance for distance in distances)
        seconds = [fit.seconds for fit in fits]
        yield [
            target.origin,
            f"{hit_count} of {seed_count}",
            f"{min(distances):.6g}",
            f"{max(distances):.6g}",
            round(median(seconds), 1),
            round(sum(seconds)),
        ]


def _measure_sweep() -> Iterator[list[object]]:
    for seed in range(2):
        result = nl.sweep(nl.catalog.elegant, visibility=np.linspace(0.7, 1, 11), seed=seed)
        yield [seed, result.last_match, result.threshold, round(result.seconds)]


def main() -> None:
    header = ["Target", "Within 0.1% of the best", "Best", "Worst", "Median seconds", "Total"]
    print_table("Default fits", header, _measure_hit_rates())
    header = ["Seed", "Last match", "Threshold", "Seconds"]
    print_table("`sweep elegant --vary visibility=0.7:1:11`", header, _measure_sweep())
