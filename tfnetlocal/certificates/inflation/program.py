"""The semidefinite program of an inflation, and the rounding of its squares to integers.

The target constrains it by q(event, rest) = p(event) q(rest).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import sparse

from tfnetlocal.certificates.inflation.blocks import SemidefiniteBlocks
from tfnetlocal.certificates.inflation.group import AssignmentOrbits
from tfnetlocal.certificates.inflation.inflated import InflatedNetwork, SourceSplit
from tfnetlocal.certificates.inflation.plan import InflationPlan
from tfnetlocal.certificates.schema import InequalityJson, SplitJson, SquareJson
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.types import FloatArray, IndexArray
from tfnetlocal.networks.symmetry import find_orbit_representatives

# Integers up to this are exact in floating point, and in any JSON parser.
MAX_EXACT_INTEGER = 2.0**52
# Columns of a factor below one of these fractions of the largest are dropped, if the margin allows.
_TRUNCATION_THRESHOLDS = 4.0 ** -np.arange(1, 16)


class ConstraintGroup(Protocol):
    """The constraints that one independence gives.

    Attributes:
        joint_map: From the unknowns to q(event, rest), with the events of one rest adjacent.
        rest_map: From the unknowns to q(rest).
    """

    joint_map: sparse.csr_array
    rest_map: sparse.csr_array

    def compute_event_probabilities(self, table: FloatArray) -> FloatArray:
        """p(event), for each event."""


class SplitConstraints:
    """A split's constraints, for one value of the rest from each orbit.

    Attributes:
        rest_indices: The joint indices of those values.
        orbit_sizes: The size of each one's orbit.
    """

    def __init__(self, orbits: AssignmentOrbits, split: SourceSplit) -> None:
        inflated = orbits.inflated
        self.split = split
        self._network = inflated.network
        event = split.event_variables
        rest = split.rest_variables
        self.rest_indices, self.orbit_sizes = orbits.group.find_stabilizer(event, rest).find_orbits(
            rest
        )
        densities = orbits.build_marginal_map((rest, self.rest_indices), (event, None))
        weights = sparse.diags_array(self.orbit_sizes / inflated.count_values(event + rest))
        self.joint_map = (
            sparse.kron(weights, _build_event_matrix(inflated, event), "csr") @ densities
        )
        self.rest_map = (
            sparse.kron(weights, np.ones((1, inflated.count_values(event))), "csr") @ densities
        )

    def compute_event_probabilities(self, table: FloatArray) -> FloatArray:
        """The marginal table of the split's parties, with the others' settings at 0."""
        network = self._network
        parties = self.split.parties
        settings = (slice(None) if party in parties else 0 for party in network.settings)
        other_axes = tuple(
            axis for axis, party in enumerate(network.parties) if party not in parties
        )
        return np.asarray(table[(..., *settings)].sum(other_axes))


class ProductConstraints:
    """q(first, second) = p(first) p(second), for two copies of the network that share no source.

    Attributes:
        pair_orbits: For each pair of entries, the index of its orbit. Each orbit is one event.
    """

    def __init__(self, orbits: AssignmentOrbits) -> None:
        inflated = orbits.inflated
        size = inflated.network.size
        first = inflated.select_network_copy([0] * len(inflated.copies))
        second = inflated.select_network_copy([1] * len(inflated.copies))
        pairs = np.arange(size * size).reshape(size, size)
        pair_permutations = [pairs.T.ravel()]
        for relabeling in orbits.group.relabelings:
            permutation = relabeling.get_entry_permutation(inflated.network)
            pair_permutations.append(pairs[np.ix_(permutation, permutation)].ravel())
        _, pair_orbits = np.unique(
            find_orbit_representatives(pair_permutations, pairs.size), return_inverse=True
        )
        self.pair_orbits: IndexArray = pair_orbits.reshape(pairs.shape)
        # One value of the first copy represents its orbit.
        representatives, orbit_sizes = orbits.group.find_stabilizer(first, second).find_orbits(
            first
        )
        event_matrix = _build_event_matrix(inflated, first)
        weights = sparse.diags_array(orbit_sizes / inflated.count_values(first + second))
        orbit_sums = sparse.csr_array((np.ones(pairs.size), (pair_orbits, pairs.ravel())))
        events = orbit_sums @ sparse.kron(
            event_matrix[:, representatives] @ weights, event_matrix, "csr"
        )
        self.joint_map = events @ orbits.build_marginal_map(
            (first, representatives), (second, None)
        )
        self.rest_map = sparse.csr_array(orbits.sqrt_weights[None])

    def compute_event_probabilities(self, table: FloatArray) -> FloatArray:
        return np.asarray(np.bincount(self.pair_orbits.ravel(), np.outer(table, table).ravel()))


def _build_event_matrix(inflated: InflatedNetwork, variables: Sequence[int]) -> sparse.csr_array:
    """For each event and each joint value of `variables`, 1 if the value produces the event."""
    events = inflated.compute_events(variables)
    joint_indices = np.repeat(np.arange(len(events)), events.shape[1])
    return sparse.csr_array((np.ones(events.size), (events.ravel(), joint_indices)))


class InflationConstraints:
    """The rows of several constraint groups, one for each value of a rest and each event."""

    def __init__(self, groups: Sequence[ConstraintGroup]) -> None:
        self._groups = groups
        maps = [group.joint_map for group in groups] + [group.rest_map for group in groups]
        self.marginal_map = sparse.vstack(maps, "csr")
        event_counts = []
        for group in groups:
            rest_count = group.rest_map.shape[0]
            event_counts += [group.joint_map.shape[0] // rest_count] * rest_count
        self._rest_indices = np.repeat(np.arange(len(event_counts)), event_counts)

    def __len__(self) -> int:
        return len(self._rest_indices)

    def build_residual_map(self, table: FloatArray) -> sparse.csr_array:
        """The map from the output of `marginal_map` to q(event, rest) − p(event) q(rest)."""
        indices = (np.arange(len(self)), self._rest_indices)
        products = sparse.csr_array((self._compute_row_probabilities(table), indices))
        return sparse.hstack([sparse.eye_array(len(self)), -products], "csr")

    def compute_worst_case_gradient(
        self, multipliers: FloatArray, low: FloatArray, high: FloatArray
    ) -> FloatArray:
        """The gradient of multipliers · residuals, minimized over p(event) from `low` to `high`."""
        max_products = np.maximum(
            multipliers * self._compute_row_probabilities(low),
            multipliers * self._compute_row_probabilities(high),
        )
        rest_multipliers = -np.bincount(self._rest_indices, max_products)
        gradient: FloatArray = self.marginal_map.T @ np.append(multipliers, rest_multipliers)
        return gradient

    def split_multipliers(self, multipliers: FloatArray) -> list[FloatArray]:
        """For each group, a row of multipliers for each value of its rest."""
        ends = np.cumsum([group.joint_map.shape[0] for group in self._groups])
        segments = zip(np.split(multipliers, ends[:-1]), self._groups, strict=True)
        return [segment.reshape(group.rest_map.shape[0], -1) for segment, group in segments]

    def _compute_row_probabilities(self, table: FloatArray) -> FloatArray:
        return np.concatenate(
            [
                np.tile(group.compute_event_probabilities(table).ravel(), group.rest_map.shape[0])
                for group in self._groups
            ]
        )


class InflationEvidence(InequalityJson, total=False):
    """The method `inflation` has `copies`, `symmetries`, `squares` and `splits`."""

    splits: list[SplitJson]


class InflationProgram:
    """The unknowns and the blocks of a plan, valid for every target with its symmetries and zeros.

    A *score* is a function of assignments, averaged over each orbit.
    """

    def __init__(self, plan: InflationPlan, deadline: Deadline) -> None:
        self.plan = plan
        self.inflated = plan.inflated
        self.orbits = AssignmentOrbits(plan.group, plan.zero_mask, deadline)
        self.sqrt_weights = self.orbits.sqrt_weights
        self.blocks = SemidefiniteBlocks(self.orbits, plan.squares, deadline)

    @cached_property
    def split_constraints(self) -> list[SplitConstraints]:
        """For one split from each orbit, starting with the split of all the sources."""
        distinct_splits = {
            self.plan.group.compute_orbit_key(split.event_variables, split.rest_variables): split
            for split in self.inflated.generate_splits()
        }
        return [SplitConstraints(self.orbits, split) for split in distinct_splits.values()]

    @cached_property
    def product_constraints(self) -> ProductConstraints:
        return ProductConstraints(self.orbits)

    def compute_min_score(self, gradient: FloatArray) -> float:
        """The minimum score of the function whose mean has this gradient in the unknowns."""
        return float((gradient / self.sqrt_weights).min(initial=np.inf))

    def round_squares(
        self,
        block_multipliers: FloatArray,
        compute_linear_gradient: Callable[[int], FloatArray],
        margin: float,
    ) -> tuple[int, list[FloatArray]] | None:
        """A scale, and a few small integer vectors whose squares keep every score positive.

        Args:
            compute_linear_gradient: For a scale, the gradient of the other terms, multiplied by
                the scale and rounded.
            margin: The minimum score before rounding.

        Returns:
            None if that needs integers above `MAX_EXACT_INTEGER`.
        """
        blocks = self.blocks
        factors = blocks.compute_factors(block_multipliers)
        column_sizes = [
            np.square(factor).max(0) / matrix.orbit_size
            for factor, matrix in zip(factors, blocks.matrices, strict=True)
        ]
        max_size = max((sizes.max() for sizes in column_sizes), default=0)
        max_scale = math.ceil(MAX_EXACT_INTEGER / (margin + max_size))
        linear_gradient = compute_linear_gradient(max_scale) / max_scale
        for threshold in _TRUNCATION_THRESHOLDS:
            truncated_factors = [
                factor[:, sizes > threshold * max_size]
                for factor, sizes in zip(factors, column_sizes, strict=True)
            ]
            gradient = linear_gradient - blocks.compute_factor_gradient(truncated_factors)
            if self.compute_min_score(gradient) > margin / 2:
                factors = truncated_factors
                break
        sqrt_scale = 1 << max(0, math.floor(-math.log2(margin) / 2))
        while sqrt_scale**2 * (margin + max_size) < MAX_EXACT_INTEGER:
            scale = sqrt_scale**2
            integer_factors = [np.rint(sqrt_scale * factor) for factor in factors]
            gradient = compute_linear_gradient(scale) - blocks.compute_factor_gradient(
                integer_factors
            )
            if self.compute_min_score(gradient) > scale * margin / 8:
                return scale, [factor[:, factor.any(0)] for factor in integer_factors]
            sqrt_scale *= 2
        return None

    def build_evidence(self, factors: list[FloatArray]) -> InflationEvidence:
        """The keys that the methods `inflation` and `quadratic` have in common."""
        squares: list[SquareJson] = [
            {
                "step": matrix.square.step,
                "shared": self.inflated.decode_values(matrix.square.shared)[
                    matrix.shared_index
                ].tolist(),
                "vectors": factor.T.astype(np.int64).tolist(),
            }
            for matrix, factor in zip(self.blocks.matrices, factors, strict=True)
            if factor.size
        ]
        return {
            "copies": self.inflated.copies,
            "symmetries": [asdict(relabeling) for relabeling in self.plan.group.relabelings],
            "squares": squares,
        }
