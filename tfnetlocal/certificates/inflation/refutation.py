"""The search for multipliers and squares that no local model of a claim could satisfy."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfnetlocal.certificates.inflation.config import SCHEDULE_CONFIG, SOLVER_CONFIG
from tfnetlocal.certificates.inflation.program import (
    MAX_EXACT_INTEGER,
    InflationConstraints,
    InflationEvidence,
    InflationProgram,
)
from tfnetlocal.certificates.inflation.solver import ConicProblem, SolverIterate, generate_iterates
from tfnetlocal.certificates.verifier import Claim, to_common_denominator
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.threads import open_thread_pool
from tfnetlocal.core.types import FloatArray, IndexArray
from tfnetlocal.networks.constraints import project_on_constraints
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.symmetry import Relabeling, find_orbit_representatives, find_relabelings


class StepLimitReached(SolverError):
    """The solver found neither a contradiction nor a feasible point within its step limit."""


class InflationTarget:
    """A claim in floating point, with its symmetries.

    Attributes:
        table: A table of the claim that has those symmetries and satisfies the causal constraints.
        low, high: Bounds on every image of every table of the claim.
        zero_mask: Which entries are zero.
    """

    def __init__(self, claim: Claim, *, use_symmetries: bool = True) -> None:
        network = claim.network
        self.network = network
        self.relabelings = _find_claim_symmetries(claim) if use_symmetries else []
        representatives = _find_entry_orbits(network, self.relabelings)
        low = np.ones(network.size)
        high = np.zeros(network.size)
        np.minimum.at(low, representatives, claim.low.ravel().astype(float))
        np.maximum.at(high, representatives, claim.high.ravel().astype(float))
        self.low = low[representatives].reshape(network.shape)
        self.high = high[representatives].reshape(network.shape)
        self.zero_mask = self.high <= SOLVER_CONFIG.zero_threshold
        means = _average_over_orbits(claim.table.astype(float), representatives)
        self.table = project_on_constraints(network, means * ~self.zero_mask, float(claim.radius))

    def generate_approximate_symmetries(self) -> Iterator[list[Relabeling]]:
        """Generators of groups that nearly preserve `table`, in order of decreasing tolerance."""
        deviations = self.table - self.table.mean()
        max_error = SCHEDULE_CONFIG.max_symmetrization_error * np.linalg.norm(deviations)
        for relative_tolerance in SCHEDULE_CONFIG.symmetry_tolerances:
            tolerance = relative_tolerance * float(np.abs(deviations).max())
            relabelings = find_relabelings(self.network, self.table, tolerance)
            means = _average_over_orbits(self.table, _find_entry_orbits(self.network, relabelings))
            if np.linalg.norm(means - self.table) <= max_error:
                yield relabelings


def _find_entry_orbits(network: Network, relabelings: Sequence[Relabeling]) -> IndexArray:
    """For each entry of the flat table, the smallest index in its orbit."""
    permutations = [relabeling.get_entry_permutation(network) for relabeling in relabelings]
    return find_orbit_representatives(permutations, network.size)


def _average_over_orbits(table: FloatArray, representatives: IndexArray) -> FloatArray:
    orbit_sums = np.bincount(representatives, table.ravel())
    means = orbit_sums[representatives] / np.bincount(representatives)[representatives]
    return means.reshape(table.shape)


def _find_claim_symmetries(claim: Claim) -> list[Relabeling]:
    """The table's symmetries that pass the verifier's exact test, within twice the radius."""
    network = claim.network
    numerators, denominator = to_common_denominator(claim.table.ravel())
    tolerance = min(2 * float(claim.radius), SOLVER_CONFIG.max_asymmetry)
    max_difference = 2 * claim.radius * denominator
    return [
        relabeling
        for relabeling in find_relabelings(network, claim.table.astype(float), tolerance)
        if np.abs(numerators[relabeling.get_entry_permutation(network)] - numerators).max()
        <= max_difference
    ]


class InfeasibilityCertificate(NamedTuple):
    """A dual solution in floating point. It shows infeasibility if `margin` is positive.

    Attributes:
        multipliers: Those of the constraints.
        iterate: Holds those of the blocks.
        margin: The minimum score.
    """

    multipliers: FloatArray
    iterate: SolverIterate
    margin: float


def find_infeasibility_certificate(
    program: InflationProgram,
    constraints: InflationConstraints,
    target: InflationTarget,
    max_steps: float,
    deadline: Deadline,
    start: SolverIterate | None = None,
    max_feasible_updates: float = math.inf,
) -> InfeasibilityCertificate | None:
    """Multipliers and squares that give every orbit a positive score, for the whole claim.

    Equalities for one table are faster to solve. If they are too many, or refute that table but
    not the claim, inequalities for the whole claim replace them.

    Args:
        max_feasible_updates: A limit on consecutive iterates with a negative `identity_multiple`.
            They indicate feasibility long before a feasible point is found, but do not prove it.

    Returns:
        None if the solver finds a feasible point, so that this inflation has no contradiction.

    Raises:
        SolverError: At the deadline or on a numerical failure; at either limit, its subclass.
    """
    unknown_count = len(program.sqrt_weights)
    if not unknown_count:
        empty = np.zeros(0)
        iterate = SolverIterate(empty, empty, empty, empty, 0)
        return InfeasibilityCertificate(np.zeros(len(constraints)), iterate, 1)
    can_project = min(len(constraints), unknown_count) <= SOLVER_CONFIG.max_projection_size
    equality_modes = (True, False) if can_project else (False,)
    for has_equalities in equality_modes:
        problem = _build_problem(program, constraints, target, has_equalities)
        solutions: list[InfeasibilityCertificate] = []
        recent_iterates: deque[SolverIterate] = deque(maxlen=SOLVER_CONFIG.averaging_window)
        # The number of updates that refute `target.table`, but not the whole claim.
        table_only_count = 0
        feasible_update_count = 0
        is_feasible = False
        with open_thread_pool() as pool:
            for iterate in generate_iterates(problem, start, deadline, pool):
                recent_iterates.append(iterate)
                candidates = [iterate, _average_multipliers(recent_iterates)]
                solution = _select_candidate(
                    program, constraints, candidates, target.low, target.high
                )
                if solution.margin > 0 or solutions:
                    solutions.append(solution)
                elif has_equalities:
                    solution = _select_candidate(
                        program, constraints, candidates, target.table, target.table
                    )
                    if solution.margin > 0:
                        table_only_count += 1
                        start = solution.iterate
                is_done = max(len(solutions), table_only_count) > SOLVER_CONFIG.extra_update_count
                if is_done or iterate.step_count > max_steps:
                    break
                appears_feasible = iterate.identity_multiple < 0 and not solutions
                feasible_update_count = feasible_update_count + 1 if appears_feasible else 0
                if feasible_update_count >= max_feasible_updates:
                    raise StepLimitReached(
                        f"The solver stopped after {iterate.step_count:,} steps, undecided: "
                        "the inflation appears feasible."
                    )
            else:
                is_feasible = True
        if solutions or not table_only_count:
            break
    if not solutions and not is_feasible:
        raise StepLimitReached(
            f"The solver reached its limit of {max_steps:,.0f} steps, undecided."
        )
    return max(solutions, key=lambda solution: solution.margin, default=None)


def _build_problem(
    program: InflationProgram,
    constraints: InflationConstraints,
    target: InflationTarget,
    has_equalities: bool,
) -> ConicProblem:
    if has_equalities:
        rows = -constraints.build_residual_map(target.table)
    else:
        upper_rows = -constraints.build_residual_map(target.high)
        lower_rows = constraints.build_residual_map(target.low)
        rows = sparse.vstack([upper_rows, lower_rows], "csr")
    return ConicProblem(
        program.sqrt_weights, program.blocks, constraints.marginal_map, rows, has_equalities
    )


def _average_multipliers(iterates: Sequence[SolverIterate]) -> SolverIterate:
    """The last iterate, with the mean of all the iterates' multipliers.

    Each update is inexact, and on a table with zeros its error can exceed the margin for thousands
    of steps, so that a positive score would depend on the rounding. The errors cancel in the mean.
    """
    return iterates[-1]._replace(
        row_multipliers=np.mean([iterate.row_multipliers for iterate in iterates], axis=0),
        sign_multipliers=np.mean([iterate.sign_multipliers for iterate in iterates], axis=0),
        block_multipliers=np.mean([iterate.block_multipliers for iterate in iterates], axis=0),
    )


def _select_candidate(
    program: InflationProgram,
    constraints: InflationConstraints,
    candidates: Sequence[SolverIterate],
    low: FloatArray,
    high: FloatArray,
) -> InfeasibilityCertificate:
    """The first candidate whose margin is positive between `low` and `high`, or else the last."""
    row_count = len(constraints)
    for iterate in candidates:
        multipliers = iterate.row_multipliers
        if len(multipliers) != row_count:
            multipliers = multipliers[:row_count] - multipliers[row_count:]
        gradient = constraints.compute_worst_case_gradient(multipliers, low, high)
        gradient -= program.blocks.apply_adjoint(iterate.block_multipliers)
        margin = program.compute_min_score(gradient)
        if margin > 0:
            break
    return InfeasibilityCertificate(multipliers, iterate, margin)


def build_inflation_evidence(
    program: InflationProgram, target: InflationTarget, solution: InfeasibilityCertificate
) -> InflationEvidence | None:
    """The evidence of an `inflation` certificate; None if its integers would be too large."""
    groups = program.split_constraints
    constraints = InflationConstraints(groups)
    event_shapes = [group.compute_event_probabilities(target.table).shape for group in groups]
    orbit_sizes = np.concatenate(
        [
            np.repeat(group.orbit_sizes, math.prod(shape))
            for group, shape in zip(groups, event_shapes, strict=True)
        ]
    )

    @cache
    def round_multipliers(scale: int) -> FloatArray:
        return np.asarray(np.rint(scale * orbit_sizes * solution.multipliers) / orbit_sizes)

    def compute_linear_gradient(scale: int) -> FloatArray:
        gradient = constraints.compute_worst_case_gradient(
            round_multipliers(scale), target.low, target.high
        )
        # The verifier rounds each split's mean up.
        return np.asarray(gradient - len(groups) * program.sqrt_weights)

    rounded = program.round_squares(
        solution.iterate.block_multipliers, compute_linear_gradient, solution.margin
    )
    if rounded is None:
        return None
    scale, factors = rounded
    multipliers = round_multipliers(scale)
    tables = []
    for group, shape, group_multipliers in zip(
        groups, event_shapes, constraints.split_multipliers(multipliers), strict=True
    ):
        table = np.zeros((*shape, program.inflated.count_values(group.split.rest_variables)))
        integer_multipliers = np.rint(group_multipliers.T * group.orbit_sizes)
        table[..., group.rest_indices] = integer_multipliers.reshape(*shape, -1)
        tables.append(table)
    tables[0][target.zero_mask] += _compute_zero_penalty(program, multipliers, factors)
    if max(np.abs(table).max() for table in tables) > MAX_EXACT_INTEGER:
        return None
    evidence = program.build_evidence(factors)
    evidence["splits"] = [
        {"sources": list(group.split.sources), "multipliers": table.astype(np.int64).tolist()}
        for group, table in zip(groups, tables, strict=True)
        if table.any()
    ]
    return evidence


def _compute_zero_penalty(
    program: InflationProgram, multipliers: FloatArray, factors: list[FloatArray]
) -> int:
    """A multiplier for the target's zeros, so that every assignment with one scores above 0.

    Such an assignment produces a zero entry on at least one of the copies of the network.
    """
    max_square_by_step: dict[str, float] = {}
    for matrix, factor in zip(program.blocks.matrices, factors, strict=True):
        step = str(matrix.square.step)
        max_square = np.square(factor).sum(1).max() / matrix.orbit_size
        max_square_by_step[step] = max(max_square_by_step.get(step, 0), max_square)
    inflated = program.inflated
    term_count = 2 * len(program.split_constraints) * math.prod(inflated.network.settings.values())
    max_other_terms = sum(max_square_by_step.values()) + term_count * (
        1 + np.abs(multipliers).max()
    )
    return math.ceil(float(max_other_terms) * math.prod(inflated.copies.values()))
