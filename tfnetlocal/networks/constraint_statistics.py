"""Converts a network's counts and causal constraints to the inputs of the independence tests."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tfnetlocal.core.exact import RealArray
from tfnetlocal.core.types import IndexArray
from tfnetlocal.networks.constraints import (
    find_independent_groups,
    find_no_signaling_constraints,
    project_on_constraints,
)
from tfnetlocal.networks.network import Network
from tfnetlocal.stats.independence import DETECTION_LEVEL, compute_independence_p_value
from tfnetlocal.stats.sample import IndependenceConstraint, Sample

# The bootstrap stores 999 copies of the table.
MAX_TESTED_ENTRIES = 4096
# Stricter than `DETECTION_LEVEL`, since valid counts lose their noise threshold this often.
NOISY_COUNTS_DETECTION_LEVEL = 0.002


def build_sample(network: Network, counts: RealArray) -> Sample:
    """Flatten `counts` in row-major order, with one context for each choice of settings."""
    context_count = math.prod(network.settings.values())
    return Sample(counts.ravel(), np.arange(network.size) % context_count)


def build_no_signaling_hypotheses(network: Network) -> list[IndependenceConstraint]:
    """Each setting is independent of the outputs that it cannot reach, given the other settings."""
    hypotheses: list[IndependenceConstraint] = []
    for _, setting_axis, parties in find_no_signaling_constraints(network):
        output_axes = _get_output_axes(network, parties)
        hypotheses.extend(_condition_on_settings(network, [setting_axis], output_axes))
    return hypotheses


def build_independence_hypotheses(network: Network) -> list[IndependenceConstraint]:
    """Groups with no cause in common are independent, for each choice of settings."""
    hypotheses: list[IndependenceConstraint] = []
    for first, second in find_independent_groups(network):
        row_axes = _get_output_axes(network, first)
        column_axes = _get_output_axes(network, second)
        hypotheses.extend(_condition_on_settings(network, row_axes, column_axes))
    return hypotheses


class ConstraintPValues(NamedTuple):
    """The p-value of each kind of constraint; None if the network has none of that kind."""

    signalling: float | None
    independence: float | None

    @classmethod
    def from_counts(
        cls, network: Network, counts: RealArray, rng: np.random.Generator
    ) -> ConstraintPValues:
        sample = build_sample(network, counts)
        frequencies = sample.frequencies.reshape(network.shape)
        null_table = project_on_constraints(network, frequencies).ravel()

        def compute_p_value(hypotheses: list[IndependenceConstraint]) -> float | None:
            if not hypotheses:
                return None
            return compute_independence_p_value(sample, hypotheses, null_table, rng)

        return cls(
            compute_p_value(build_no_signaling_hypotheses(network)),
            compute_p_value(build_independence_hypotheses(network)),
        )

    def is_significant(self, level: float = DETECTION_LEVEL) -> bool:
        """Whether either p-value is below `level`."""
        return any(p_value is not None and p_value < level for p_value in self)


def _get_output_axes(network: Network, parties: Collection[str]) -> list[int]:
    return [axis for axis, party in enumerate(network.parties) if party in parties]


def _condition_on_settings(
    network: Network, row_axes: list[int], column_axes: list[int]
) -> Iterator[IndependenceConstraint]:
    """Yield one contingency table for each choice of the settings outside `row_axes`."""
    coordinates = np.indices(network.shape).reshape(-1, network.size)

    def ravel_axes(axes: list[int]) -> IndexArray:
        """For each entry, the flat index of its coordinates along `axes`."""
        indices = np.zeros(network.size, np.intp)
        for axis in axes:
            indices = indices * network.shape[axis] + coordinates[axis]
        return indices

    setting_axes = range(len(network.parties), len(network.shape))
    rows = ravel_axes(row_axes)
    columns = ravel_axes(column_axes)
    conditions = ravel_axes([axis for axis in setting_axes if axis not in row_axes])
    for condition in range(conditions.max() + 1):
        entries = np.flatnonzero(conditions == condition)
        yield IndependenceConstraint(entries, rows[entries], columns[entries])
