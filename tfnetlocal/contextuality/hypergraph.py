"""The structure of a scenario: which observables are measured together."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tfnetlocal.contextuality.cycle import ZERO_TOLERANCE
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.exact import RealArray
from tfnetlocal.core.table import normalize_contexts
from tfnetlocal.core.types import FloatArray, IndexArray

ObservableNames = tuple[str, ...]


def format_context(observables: ObservableNames) -> str:
    return f"({', '.join(observables)})"


@dataclass(frozen=True)
class Hypergraph:
    """The contexts of a scenario, and the shape of each one's table.

    An event is one entry of one context's table. A flat vector lists the events context by
    context, each table in row-major order.
    """

    contexts: tuple[ObservableNames, ...]
    shapes: tuple[tuple[int, ...], ...]

    def __post_init__(self) -> None:
        member_sets = set()
        for names, shape in zip(self.contexts, self.shapes, strict=True):
            members = frozenset(names)
            if members in member_sets:
                raise InputError(
                    f"Context {format_context(names)} must be given once in a run, but is given "
                    "twice."
                )
            member_sets.add(members)
            for name, size in zip(names, shape, strict=True):
                if self.outcome_counts[name] != size:
                    raise InputError(
                        f"{name} must have the same outcomes in every context, but has "
                        f"{self.outcome_counts[name]} in one and {size} in {format_context(names)}."
                    )

    @classmethod
    def create_cycle(cls, n: int) -> Hypergraph:
        """Two-valued observables 0 … n − 1, measured in neighboring pairs."""
        return cls(tuple((str(i), str((i + 1) % n)) for i in range(n)), ((2, 2),) * n)

    @cached_property
    def outcome_counts(self) -> dict[str, int]:
        """Each observable's number of outcomes."""
        return dict(
            zip(itertools.chain(*self.contexts), itertools.chain(*self.shapes), strict=True)
        )

    @cached_property
    def starts(self) -> IndexArray:
        """The index of each context's first event, followed by the number of events."""
        return np.cumsum([0, *map(math.prod, self.shapes)])

    @property
    def event_count(self) -> int:
        return int(self.starts[-1])

    @property
    def uniform(self) -> FloatArray:
        """The flat table in which all outcomes of a context are equally likely."""
        return self.normalize(np.ones(self.event_count))

    def normalize(self, flat: RealArray) -> FloatArray:
        """Divide weights or counts [..., events] by the total of their context."""
        return normalize_contexts(flat, self.starts)

    def split_tables(self, flat: RealArray) -> list[RealArray]:
        """Split a flat vector into one table for each context."""
        parts = np.split(flat, self.starts[1:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def get_event_indices(self, context_index: int) -> IndexArray:
        """The indices of one context's events in a flat vector."""
        return np.arange(self.starts[context_index], self.starts[context_index + 1])

    def restrict_outcomes(
        self, observables: ObservableNames, subset: ObservableNames
    ) -> IndexArray:
        """For each joint outcome of `observables`, the index of the joint outcome of `subset`."""
        coordinates = np.indices([self.outcome_counts[name] for name in observables])
        indices = np.zeros(coordinates[0].size, np.intp)
        for name in subset:
            indices = (
                indices * self.outcome_counts[name] + coordinates[observables.index(name)].ravel()
            )
        return indices

    @cached_property
    def overlaps(self) -> dict[ObservableNames, list[int]]:
        """The indices of the contexts that contain each overlap.

        An overlap is the intersection of two contexts, or a single observable in one.
        """
        member_sets = list(map(set, self.contexts))
        shared_sets: set[ObservableNames] = set()
        for first, second in itertools.combinations(member_sets, 2):
            intersection = sorted(first & second)
            if intersection:
                shared_sets.add(tuple(intersection))
                shared_sets.update((name,) for name in intersection)
        return {
            names: [index for index, members in enumerate(member_sets) if members.issuperset(names)]
            for names in sorted(shared_sets)
        }

    @cached_property
    def equalities(self) -> tuple[FloatArray, FloatArray]:
        """A and b such that A p = b for exactly the normalized flat tables with no disturbance."""

        def build_marginal_matrix(context_index: int, subset: ObservableNames) -> FloatArray:
            outcomes = self.restrict_outcomes(self.contexts[context_index], subset)
            matrix = np.zeros((outcomes.max() + 1, self.event_count))
            matrix[outcomes, self.get_event_indices(context_index)] = 1
            return matrix

        totals = [build_marginal_matrix(index, ()) for index in range(len(self.contexts))]
        differences = [
            build_marginal_matrix(other, names) - build_marginal_matrix(first, names)
            for names, (first, *others) in self.overlaps.items()
            for other in others
        ]
        matrix = np.vstack(totals + differences)
        return matrix, (np.arange(len(matrix)) < len(totals)).astype(float)

    @cached_property
    def directions(self) -> FloatArray:
        """An orthonormal basis [events, dimension] of the null space of the equalities."""
        matrix, _ = self.equalities
        eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
        return eigenvectors[:, eigenvalues < ZERO_TOLERANCE]

    def remove_disturbance(self, flat: FloatArray) -> FloatArray:
        """Project `flat` on the tables that satisfy the equalities. Entries may be negative."""
        return self.uniform + (flat - self.uniform) @ self.directions @ self.directions.T

    def project_on_constraints(self, flat: FloatArray, visibility: float = 1.0) -> FloatArray:
        """That projection at `visibility`, which is lowered until no entry is negative."""
        offset = self.remove_disturbance(flat) - self.uniform
        visibility /= max(1, visibility * (-offset / self.uniform).max())
        return (self.uniform + visibility * offset).clip(0)

    @cached_property
    def is_cycle(self) -> bool:
        """Whether the contexts are pairs of two-valued observables that form one cycle."""
        if set(self.shapes) != {(2, 2)} or len(self.contexts) != len(self.outcome_counts):
            return False
        start, end = self.contexts[0]
        remaining = list(self.contexts[1:])
        while True:
            incident_contexts = [names for names in remaining if end in names]
            if len(incident_contexts) != 1:
                return end == start and not remaining
            remaining.remove(incident_contexts[0])
            (end,) = set(incident_contexts[0]) - {end}

    @cached_property
    def is_acyclic(self) -> bool:
        """Whether the contexts form a tree, on which no table is contextual.

        Vorob'ev, Theory Probab. Appl. 7, 147 (1962). A leaf is a context whose shared observables
        all lie in one other context. Repeatedly removing a leaf reduces a tree to one context.
        """
        remaining = list(map(set, self.contexts))

        def is_leaf(context: set[str]) -> bool:
            intersections = [context & other for other in remaining if other is not context]
            return set().union(*intersections) in intersections

        while (leaf := next(filter(is_leaf, remaining), None)) is not None:
            remaining.remove(leaf)
        return len(remaining) == 1
