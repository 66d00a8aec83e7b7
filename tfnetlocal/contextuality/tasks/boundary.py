"""Line segments that cross the boundary of the noncontextual polytope."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfnetlocal.contextuality.fraction import build_assignment_tables, count_assignments
from tfnetlocal.contextuality.hypergraph import Hypergraph, ObservableNames
from tfnetlocal.core.context import RunContext
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.linear_program import solve_linear_program
from tfnetlocal.core.polytope import find_boundary_crossing, project_euclidean
from tfnetlocal.core.types import FloatArray

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_MAX_VARIABLES = 20_000
_MAX_DENSE_ENTRIES = 1 << 25
# The fraction of segments that end at the reference table, if there is one.
_REFERENCE_FRACTION = 1 / 3
# A segment that crosses later than this has too short a contextual part.
_MAX_CROSSING = 1 - 1e-4
_MAX_VERTEX_ATTEMPTS = 2000
_SEGMENTS_PER_VERTEX = 10


class Segment(NamedTuple):
    """The flat tables inner + t·(outer − inner), which are contextual exactly for t > `crossing`.

    Attributes:
        facet: The coefficients of the inequality that is tight at the crossing, scaled so that
            facet · (p − uniform) ≤ 1 for every noncontextual p.
    """

    inner: FloatArray
    outer: FloatArray
    crossing: float
    facet: FloatArray


class Boundary:
    """The boundary of a scenario's noncontextual polytope, computed by linear programs.

    A table is noncontextual if it is the marginal of a distribution over all observables. One
    exists exactly when the cliques of a junction tree have consistent distributions (Wainwright
    and Jordan, Found. Trends Mach. Learn. 1, 1 (2008), section 2.5), which need fewer variables.

    Attributes:
        reference_table: Flat; None unless one was given and is contextual.
    """

    def __init__(self, hypergraph: Hypergraph, reference: FloatArray | None = None) -> None:
        if hypergraph.is_acyclic:
            raise InputError("The contexts form no cycle, so no table on them is contextual.")
        self.hypergraph = hypergraph
        self._marginal_matrix = _build_junction_tree_matrix(hypergraph)
        self.reference_table: FloatArray | None = None
        if reference is not None and self.find_crossing(hypergraph.uniform, reference) is not None:
            self.reference_table = reference

    def find_crossing(self, inner: FloatArray, outer: FloatArray) -> Segment | None:
        """Return the segment from the noncontextual `inner` to `outer`, if that is contextual."""
        step, _, normal = find_boundary_crossing(
            self._marginal_matrix, inner, outer, max_weight=1, method="highs-ds"
        )
        if step > _MAX_CROSSING:
            return None
        facet = self._project_coefficients(normal)
        bound = facet @ (inner + step * (outer - inner) - self.hypergraph.uniform)
        return Segment(inner, outer, step, facet / bound)

    def sample_segments(self, count: int, context: RunContext) -> Iterator[Segment]:
        """Yield segments from random noncontextual tables to the reference or contextual vertices.

        At least one is yielded, even after the deadline.
        """
        rng = context.rng
        vertex = self._sample_contextual_vertex(rng)
        for index in range(count):
            context.progress(index / count, "labeling rows")
            if (index + 1) % _SEGMENTS_PER_VERTEX == 0:
                vertex = self._sample_contextual_vertex(rng)
            outer = vertex
            if self.reference_table is not None and rng.random() < _REFERENCE_FRACTION:
                outer = self.reference_table
            segment = self.find_crossing(self._sample_noncontextual_table(rng), outer)
            while segment is None:
                segment = self.find_crossing(self._sample_noncontextual_table(rng), vertex)
            yield segment
            if context.deadline.is_expired:
                return

    def find_nearest_inequality(self) -> FloatArray | None:
        """Return the inequality that is tight at the reference's projection, scaled like a facet.

        Unlike the solution of a linear program, it has every symmetry of `reference_table`.
        """
        hypergraph = self.hypergraph
        assignment_count = count_assignments(hypergraph)
        if (
            self.reference_table is None
            or assignment_count * hypergraph.event_count > _MAX_DENSE_ENTRIES
        ):
            return None
        tables = build_assignment_tables(hypergraph, np.arange(assignment_count))
        normal = self._project_coefficients(
            self.reference_table - project_euclidean(tables, self.reference_table) @ tables
        )
        scaled: FloatArray = normal / ((tables - hypergraph.uniform) @ normal).max()
        return scaled

    def _project_coefficients(self, coefficients: FloatArray) -> FloatArray:
        """Remove the terms that are constant on the tables without disturbance."""
        return self.hypergraph.directions @ (coefficients @ self.hypergraph.directions)

    def _sample_contextual_vertex(self, rng: np.random.Generator) -> FloatArray:
        """Return a contextual table without disturbance that is extremal in a random direction."""
        hypergraph = self.hypergraph
        for _ in range(_MAX_VERTEX_ATTEMPTS):
            cost = rng.normal(size=hypergraph.event_count)
            vertex = solve_linear_program(
                cost, equalities=hypergraph.equalities, method="highs-ds"
            ).x.clip(0)
            # A vertex is noncontextual only if it is deterministic.
            if not np.allclose(vertex, vertex.round()):
                return vertex
        raise InputError(
            f"No contextual table was found on these contexts in {_MAX_VERTEX_ATTEMPTS} attempts."
        )

    def _sample_noncontextual_table(self, rng: np.random.Generator) -> FloatArray:
        """Return a random mixture of the uniform table and a log-uniform number of assignments."""
        hypergraph = self.hypergraph
        count = round(hypergraph.event_count ** rng.random())
        indices = rng.integers(count_assignments(hypergraph), size=count)
        table: FloatArray = rng.dirichlet(np.ones(count)) @ build_assignment_tables(
            hypergraph, indices
        )
        return table + rng.random() * (hypergraph.uniform - table)


def _build_junction_tree_matrix(hypergraph: Hypergraph) -> csc_array:
    """Map the cliques' distributions to the flat table, followed by rows that must be zero.

    Observables are eliminated one at a time, smallest clique first. An observable's clique is the
    union of the pending contexts and separators that contain it.
    """
    from scipy.sparse import coo_array

    def count_outcomes(names: ObservableNames) -> int:
        return math.prod(hypergraph.outcome_counts[name] for name in names)

    def build_clique(observable: str) -> ObservableNames:
        members = (name for names, _ in pending if observable in names for name in names)
        return tuple(dict.fromkeys(members))

    # Sets of observables whose marginal a later clique must give, each with its first row.
    pending = list(zip(hypergraph.contexts, hypergraph.starts.tolist(), strict=False))
    remaining = list(hypergraph.outcome_counts)
    row_count = hypergraph.event_count
    column_count = 0
    triplets = []
    while remaining:
        clique = min(map(build_clique, remaining), key=count_outcomes)
        first_column = column_count
        column_count += count_outcomes(clique)
        if column_count > _MAX_VARIABLES:
            raise InputError(
                "The scenario is too large to label thousands of rows: its linear program has "
                f"over {_MAX_VARIABLES:,} variables."
            )
        marginals = [(names, row, 1) for names, row in pending if set(names) <= set(clique)]
        pending = [(names, row) for names, row in pending if not set(names) <= set(clique)]
        remaining = [name for name in remaining if any(name in names for names, _ in pending)]
        separator = tuple(name for name in clique if name in remaining)
        if separator:
            marginals.append((separator, row_count, -1))
            pending.append((separator, row_count))
            row_count += count_outcomes(separator)
        columns = np.arange(first_column, column_count)
        for names, first_row, sign in marginals:
            rows = first_row + hypergraph.restrict_outcomes(clique, names)
            triplets.append([np.full(len(columns), sign), rows, columns])
    signs, *indices = np.hstack(triplets)
    return coo_array((signs.astype(float), indices), (row_count, column_count)).tocsc()
