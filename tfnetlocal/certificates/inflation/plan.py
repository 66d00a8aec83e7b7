"""An inflation's size, time and memory, estimated before anything large is built."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from tfnetlocal.certificates.inflation.config import COST_MODEL, SCHEDULE_CONFIG
from tfnetlocal.certificates.inflation.group import (
    MAX_GROUP_ORDER,
    InflationGroup,
    compute_support_mask,
)
from tfnetlocal.certificates.inflation.inflated import (
    InflatedNetwork,
    InflationSquare,
    count_variables,
)
from tfnetlocal.core.choices import Effort
from tfnetlocal.core.types import BoolArray
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.symmetry import Relabeling

MAX_PLAN_COPIES = 7
MAX_PLAN_VARIABLES = 32
MAX_PLAN_ASSIGNMENTS = 1 << 27
MAX_PLAN_BYTES = 3 << 30
_MAX_SQUARE_ROWS = 1024
_MAX_EVENTS = 1 << 22


def is_within_size_limits(network: Network, copies: Mapping[str, int]) -> bool:
    """Whether an inflation is within the limits on its copies, variables and assignments."""
    setting_count = math.prod(network.settings.values())
    return (
        max(copies.values()) <= MAX_PLAN_COPIES
        and sum(count_variables(network, copies, party) for party in network.parties)
        <= MAX_PLAN_VARIABLES
        and _count_assignments(network, copies) <= MAX_PLAN_ASSIGNMENTS
        and _count_assignments(network, dict.fromkeys(copies, 1)) * setting_count <= _MAX_EVENTS
        and math.prod(map(math.factorial, copies.values())) <= MAX_GROUP_ORDER
    )


def _count_assignments(network: Network, copies: Mapping[str, int]) -> int:
    return math.prod(
        output_count ** count_variables(network, copies, party)
        for party, output_count in network.outputs.items()
    )


class InflationPlan:
    """An inflation that `is_within_size_limits`, with the symmetries and the zeros of a target.

    Attributes:
        zero_mask: For each entry of the table, whether it is zero.
        squares: One from each orbit, except those that would dominate the cost.
        step_seconds: The estimated time of one step of the solver.
        estimated_seconds: The estimated time to build and solve the program.
    """

    def __init__(
        self,
        network: Network,
        copies: Mapping[str, int],
        relabelings: Sequence[Relabeling],
        zero_mask: BoolArray,
    ) -> None:
        self.inflated = InflatedNetwork(network, copies)
        self.copies = self.inflated.copies
        self.group = InflationGroup.generate(self.inflated, relabelings)
        self.zero_mask = zero_mask

        assignment_count = self.inflated.assignment_count
        setting_count = math.prod(network.settings.values())
        unknown_count = assignment_count / len(self.group)
        term_count = unknown_count * setting_count * math.prod(copies.values())
        split = next(self.inflated.generate_splits())
        split_stabilizer = self.group.find_stabilizer(split.event_variables, split.rest_variables)
        visit_count = assignment_count * setting_count / len(split_stabilizer)
        entry_count = unknown_count
        self.squares: list[InflationSquare] = []
        for square, stabilizer_order in self._generate_distinct_squares():
            variables = square.shared + square.left + square.right
            square_entry_count = self.inflated.count_values(variables) / (2 * stabilizer_order)
            if square_entry_count <= SCHEDULE_CONFIG.max_entries_per_unknown * unknown_count:
                self.squares.append(square)
                entry_count += square_entry_count
                visit_count += assignment_count / stabilizer_order

        cost = COST_MODEL
        support_fraction = self._estimate_support_fraction()
        dense_seconds = cost.seconds_per_entry * entry_count + cost.seconds_per_term * term_count
        self.step_seconds = cost.seconds_per_step + support_fraction * dense_seconds
        build_seconds = cost.seconds_per_visit * (assignment_count + visit_count)
        build_seconds += cost.seconds_per_entry * unknown_count
        self.estimated_seconds = build_seconds + cost.typical_step_count * self.step_seconds
        self.estimated_bytes = (
            cost.bytes_per_assignment * assignment_count
            + cost.bytes_per_visit * visit_count
            + cost.bytes_per_entry * max(unknown_count, support_fraction * entry_count)
        )

    def __str__(self) -> str:
        return f"inflation with copies ({', '.join(map(str, self.copies.values()))})"

    @cached_property
    def cache_key(self) -> Hashable:
        """Plans for one network with equal keys build equal programs."""
        return (*self.copies.values(), repr(self.group.relabelings), self.zero_mask.tobytes())

    @property
    def relabeling_count(self) -> int:
        """The order of the group, without the permutations of copies."""
        return len(self.group) // math.prod(map(math.factorial, self.copies.values()))

    def fits_budget(self, effort: Effort) -> bool:
        """Whether the estimated time and memory are within the budget of `effort`."""
        max_seconds = SCHEDULE_CONFIG.max_seconds[effort]
        return self.estimated_seconds <= max_seconds and self.estimated_bytes <= MAX_PLAN_BYTES

    def is_contained_in(self, other: InflationPlan) -> bool:
        """Whether `other` has at least as many copies of each source, and more of some."""
        return other is not self and all(
            count <= other.copies[source] for source, count in self.copies.items()
        )

    def compute_step_limit(self, effort: Effort) -> float:
        min_step_count = SCHEDULE_CONFIG.min_solver_seconds / self.step_seconds
        return max(SCHEDULE_CONFIG.max_steps[effort], min_step_count)

    def _estimate_support_fraction(self) -> float:
        """A high estimate of the fraction of assignments that `zero_mask` allows."""
        sample_count = COST_MODEL.sample_count
        sample = np.random.default_rng(0).integers(
            self.inflated.assignment_count, size=sample_count
        )
        allowed_count = int(compute_support_mask(self.inflated, self.zero_mask, sample).sum())
        return min(1, 2 * (1 + allowed_count) / sample_count)

    def _generate_distinct_squares(self) -> Iterator[tuple[InflationSquare, float]]:
        """One square from each orbit, with the order of its stabilizer."""
        # Only the action on the variables matters here, and many elements act identically.
        _, distinct_indices = np.unique(self.group.variable_images, return_index=True, axis=0)
        action = self.group.select_elements(distinct_indices)
        squares = {
            action.compute_orbit_key(square.shared, square.left, square.right): square
            for square in self.inflated.generate_squares()
            if self.inflated.count_values(square.left) <= _MAX_SQUARE_ROWS
        }
        for square in squares.values():
            stabilizer = action.find_stabilizer(square.shared, square.left, square.right)
            yield square, len(stabilizer) * len(self.group) / len(action)


def generate_plans(
    network: Network, relabelings: Sequence[Relabeling], zero_mask: BoolArray, effort: Effort
) -> Iterator[InflationPlan]:
    """Plans with more and more copies, up to the first ones beyond the budget of `effort`.

    Copy counts stay nearly equal, since an inflation is about as strong as its least copied
    sources. Of copy counts that a symmetry maps to each other, only one is used.
    """
    level = [dict.fromkeys(network.sources, 1)]
    while level:
        level = [copies for copies in level if is_within_size_limits(network, copies)]
        level.sort(key=lambda copies: (max(copies.values()), _count_assignments(network, copies)))
        level_plans = [
            InflationPlan(network, copies, relabelings, zero_mask)
            for copies in level[: SCHEDULE_CONFIG.max_plans_per_level]
        ]
        yield from level_plans
        next_counts = {
            _canonicalize_copies(plan.copies | {source: count + 1}, relabelings)
            for plan in level_plans
            for source, count in plan.copies.items()
            if plan.fits_budget(effort) and count < 2 * min(plan.copies.values())
        }
        level = [dict(zip(network.sources, counts, strict=True)) for counts in sorted(next_counts)]


def _canonicalize_copies(
    copies: dict[str, int], relabelings: Sequence[Relabeling]
) -> tuple[int, ...]:
    """The lexicographically smallest copy counts in the orbit of `copies`."""
    orbit = [copies]
    for counts in orbit:
        for relabeling in relabelings:
            image = {source: counts[relabeling.sources[source]] for source in counts}
            if image not in orbit:
                orbit.append(image)
    return min(tuple(counts.values()) for counts in orbit)


def select_plans(
    network: Network,
    relabelings: Sequence[Relabeling],
    zero_mask: BoolArray,
    effort: Effort,
    min_copies: int = 1,
) -> list[InflationPlan]:
    """The plans within the budget of `effort`, cheapest first.

    A plan is dropped if another contains it at under `min_speedup` times the cost.
    """
    candidates = [
        plan
        for plan in generate_plans(network, relabelings, zero_mask, effort)
        if plan.fits_budget(effort) and min(plan.copies.values()) >= min_copies
    ]
    selected: list[InflationPlan] = []
    for plan in sorted(
        candidates, key=lambda plan: (-plan.estimated_seconds, -sum(plan.copies.values()))
    ):
        max_seconds = SCHEDULE_CONFIG.min_speedup * plan.estimated_seconds
        is_dominated = any(
            plan.is_contained_in(larger) and larger.estimated_seconds < max_seconds
            for larger in selected
        )
        if not is_dominated:
            selected.append(plan)
    return selected[::-1]


def choose_step_limit(
    plan: InflationPlan, schedule: Sequence[InflationPlan], effort: Effort
) -> float:
    """The limit of `effort`, or that of `quick` if a plan in `schedule` contains `plan`.

    Many steps are better spent on the larger inflation.
    """
    return plan.compute_step_limit("quick" if any(map(plan.is_contained_in, schedule)) else effort)
