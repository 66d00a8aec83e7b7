"""A scenario's deterministic assignments, and the inequality that a table violates most.

That inequality has a closed form for cycles, and otherwise comes from a linear program.
Abramsky, Barbosa and Mansfield, Phys. Rev. Lett. 119, 050504 (2017).
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tfnetlocal.contextuality.cycle import ZERO_TOLERANCE, find_odd_signs
from tfnetlocal.contextuality.hypergraph import Hypergraph
from tfnetlocal.contextuality.inequality import (
    NoncontextualityInequality,
    Overlap,
    build_overlaps,
    build_parity_table,
)
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.linear_program import SolverError, solve_linear_program
from tfnetlocal.core.types import FloatArray, IndexArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_ASSIGNMENTS = 1 << 22
MAX_EVENTS = 2048
# Many assignments tie, and those with adjacent indices are similar; noise diversifies a batch.
_TIE_BREAKING_NOISE = 0.05
# A solution that violates one of its constraints by more than this is rejected.
_MAX_CONSTRAINT_VIOLATION = 1e-6


@dataclass(frozen=True)
class AssignmentOracle:
    """The `VertexOracle` of a scenario, which scores every assignment."""

    hypergraph: Hypergraph

    def find_best_vertices(self, scores: FloatArray) -> FloatArray:
        """Return [vertices, events]: the flat tables of the highest-scoring assignments."""
        ranking = compute_assignment_totals(self.hypergraph, -scores).argsort()
        return build_assignment_tables(self.hypergraph, ranking[: self.hypergraph.event_count // 2])


def count_assignments(hypergraph: Hypergraph) -> int:
    """Return the number of assignments of an outcome to every observable."""
    return math.prod(hypergraph.outcome_counts.values())


def validate_scenario_size(hypergraph: Hypergraph) -> None:
    """Raise `InputError` if the scenario has too many assignments or events to enumerate."""
    assignment_count = count_assignments(hypergraph)
    if assignment_count > MAX_ASSIGNMENTS or hypergraph.event_count > MAX_EVENTS:
        raise InputError(
            f"The scenario is too large: it has 2^{math.log2(assignment_count):.3g} assignments of "
            f"outcomes and {hypergraph.event_count:,} table entries, and the limits are "
            f"2^{math.log2(MAX_ASSIGNMENTS):g} and {MAX_EVENTS:,}."
        )


def decode_assignments(hypergraph: Hypergraph, indices: IndexArray) -> dict[str, IndexArray]:
    """Return each observable's outcome in the assignments with these `indices`."""
    digits = np.unravel_index(indices, tuple(hypergraph.outcome_counts.values()))
    return dict(zip(hypergraph.outcome_counts, digits, strict=True))


def compute_assignment_totals(hypergraph: Hypergraph, weights: FloatArray) -> FloatArray:
    """Return, for every assignment, the sum of the `weights` of its events."""
    shape = tuple(hypergraph.outcome_counts.values())
    outcomes = dict(zip(hypergraph.outcome_counts, np.indices(shape, sparse=True), strict=True))
    totals = np.zeros(shape)
    for names, table in zip(hypergraph.contexts, hypergraph.split_tables(weights), strict=True):
        totals += table[tuple(outcomes[name] for name in names)]
    return totals.ravel()


def compute_assignment_events(hypergraph: Hypergraph, indices: IndexArray) -> IndexArray:
    """Return [assignments, contexts]: the event that each assignment gives in each context."""
    outcomes = decode_assignments(hypergraph, indices)
    offsets = [
        np.ravel_multi_index([outcomes[name] for name in names], shape)
        for names, shape in zip(hypergraph.contexts, hypergraph.shapes, strict=True)
    ]
    event_indices: IndexArray = np.stack(offsets, axis=1) + hypergraph.starts[:-1]
    return event_indices


def build_assignment_tables(hypergraph: Hypergraph, indices: IndexArray) -> FloatArray:
    """Return [assignments, events]: the flat tables of the assignments with these `indices`."""
    tables = np.zeros((len(indices), hypergraph.event_count))
    np.put_along_axis(tables, compute_assignment_events(hypergraph, indices), 1, axis=1)
    return tables


def find_strongest_inequality(
    hypergraph: Hypergraph, table: FloatArray, deadline: Deadline | None = None
) -> NoncontextualityInequality:
    """Return the inequality that the flat `table` violates most.

    If `table` has no disturbance, the violation is twice the contextual fraction.
    """
    if not hypergraph.is_cycle:
        return solve_inequality_program(hypergraph, table, deadline)
    outcome_products = build_parity_table(2).ravel()
    correlators = table.reshape(-1, 4) @ outcome_products
    coefficients = np.outer(find_odd_signs(correlators), outcome_products).ravel()
    bound = len(hypergraph.contexts) - 2.0
    value = float(coefficients @ table)
    return NoncontextualityInequality(
        hypergraph, coefficients, bound, build_overlaps(hypergraph, table), value
    )


def solve_inequality_program(
    hypergraph: Hypergraph, table: FloatArray, deadline: Deadline | None = None
) -> NoncontextualityInequality:
    """Solve the dual program of the contextual fraction, with the allowance for disturbance.

    It gives each event a weight in [0, 1], minimizing the weight of `table` subject to a weight of
    at least 1 for every assignment. Only violated constraints are added, so few are ever built.
    The bound is then computed over all assignments, and holds whatever the solver's accuracy.
    """
    from scipy.sparse import vstack

    table_overlaps = build_overlaps(hypergraph, table)
    event_count = len(table)
    trivial_inequality = NoncontextualityInequality(
        hypergraph, np.zeros(event_count), 0.0, table_overlaps, 0.0
    )
    if hypergraph.is_acyclic:
        return trivial_inequality
    validate_scenario_size(hypergraph)
    gain_costs, gain_rows = _build_gain_constraints(table_overlaps, table)
    cost = np.concatenate([table, gain_costs])
    lower_bounds = np.zeros(len(cost))
    if not len(gain_costs):
        # Without disturbance, weight 1 is optimal for an event of probability 0.
        lower_bounds[table == 0] = 1
    weights = lower_bounds[:event_count]
    active_indices = np.empty(0, np.intp)
    batch_size = 2 * event_count
    rng = np.random.default_rng(0)
    while True:
        totals = compute_assignment_totals(hypergraph, weights)
        violated = np.flatnonzero(totals < 1 - ZERO_TOLERANCE)
        violated = np.setdiff1d(violated, active_indices, assume_unique=True)
        if not len(violated):
            break
        if len(violated) > batch_size:
            noisy_totals = totals[violated] + _TIE_BREAKING_NOISE * rng.random(len(violated))
            violated = violated[noisy_totals.argpartition(batch_size)[:batch_size]]
        active_indices = np.concatenate([active_indices, violated])
        assignment_rows = _build_assignment_rows(hypergraph, active_indices, len(cost))
        limits = np.concatenate([-np.ones(len(active_indices)), np.zeros(gain_rows.shape[0])])
        solution = solve_linear_program(
            cost,
            inequalities=(vstack([-assignment_rows, gain_rows]), limits),
            bounds=np.column_stack([lower_bounds, np.ones(len(cost))]),
            deadline=deadline,
        )
        if solution.value > 1 - ZERO_TOLERANCE:
            return trivial_inequality
        weights = solution.x[:event_count].clip(0, 1)
    if totals.min() < 1 - _MAX_CONSTRAINT_VIOLATION:
        raise SolverError(
            f"The linear program's solution violates its constraints by {1 - totals.min():.3g}."
        )
    # Adding 0 turns -0.0 into 0.0.
    coefficients = (1 - 2 * weights).round(12) + 0
    bound = float(compute_assignment_totals(hypergraph, coefficients).max())
    return NoncontextualityInequality(
        hypergraph, coefficients, bound, table_overlaps, float(coefficients @ table)
    )


def _build_assignment_rows(
    hypergraph: Hypergraph, indices: IndexArray, column_count: int
) -> csr_array:
    """Return the assignments' flat tables as sparse rows, padded to `column_count`."""
    from scipy.sparse import csr_array

    columns = compute_assignment_events(hypergraph, indices).ravel()
    row_starts = np.arange(len(indices) + 1) * len(hypergraph.contexts)
    return csr_array((np.ones(len(columns)), columns, row_starts), (len(indices), column_count))


def _build_gain_constraints(
    table_overlaps: list[Overlap], table: FloatArray
) -> tuple[FloatArray, csr_array]:
    """Add a variable for each gain in the allowance; return their costs, and A with A x ≤ 0.

    Each row of A is weight(event with the reference outcome) − weight(event) − gain.
    """
    from scipy.sparse import csr_array

    costs: list[float] = []
    column_triples = [np.empty((0, 3), np.intp)]
    for overlap in table_overlaps:
        excess = overlap.compute_excess(table)
        for copy_index, outcome in np.argwhere(excess):
            copy = overlap.copies[copy_index]
            is_replaced = (copy.outcomes == outcome) & (copy.events != copy.reference_events)
            gain_column = np.full(is_replaced.sum(), len(table) + len(costs))
            column_triples.append(
                np.column_stack(
                    [copy.reference_events[is_replaced], copy.events[is_replaced], gain_column]
                )
            )
            costs.append(excess[copy_index, outcome])
    columns = np.vstack(column_triples)
    values = np.tile([1.0, -1, -1], len(columns))
    row_starts = 3 * np.arange(len(columns) + 1)
    shape = (len(columns), len(table) + len(costs))
    return np.array(costs), csr_array((values, columns.ravel(), row_starts), shape)
