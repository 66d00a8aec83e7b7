"""An inflated network, and an integer score for each of its assignments."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from tfnetlocal.certificates.verifier.numbers import (
    ExactArray,
    Int64Array,
    raise_if_canceled,
    require,
)
from tfnetlocal.networks.network import Network

MAX_COPIES = 8
MAX_VARIABLES = 32
MAX_ASSIGNMENTS = 1 << 27
MAX_OPERATIONS = 1 << 33
MAX_SCORE = 1 << 62
# The fixed cost of one NumPy call, in operations on array elements.
CALL_OPERATIONS = 1 << 11
_MAX_INDEX_ENTRIES = 1 << 28
_TOO_MANY_TERMS = "The inflation has too many terms to check."


EventIndex = tuple[Int64Array | int, ...]
"""An index into a table, whose arrays broadcast over the assignments."""


class OutputVariable(NamedTuple):
    """The output of one copy of a party, for one value of its parents' outputs and setting."""

    party: str
    copies: tuple[int, ...]
    context: tuple[int, ...]


class InflatedVariables:
    """The variables of an inflation. If they exceed `max_count`, only one more is listed."""

    def __init__(self, network: Network, copies: Mapping[str, int], max_count: int) -> None:
        has_valid_counts = all(type(n) is int and 1 <= n <= MAX_COPIES for n in copies.values())
        require(
            copies.keys() == network.sources.keys() and has_valid_counts,
            f"Each source must have from 1 to {MAX_COPIES} copies.",
        )
        self.network = network
        self.copies = {source: copies[source] for source in network.sources}
        self.variables = list(itertools.islice(self._generate_variables(), max_count + 1))

    def __str__(self) -> str:
        return ", ".join(f"{count} of {source}" for source, count in self.copies.items())

    def _generate_variables(self) -> Iterator[OutputVariable]:
        for party in self.network.parties:
            copy_ranges = [range(self.copies[source]) for source in self.network.sources_of(party)]
            *input_ranges, _ = map(range, self.network.get_classical_axes(party).values())
            for copies in itertools.product(*copy_ranges):
                for context in itertools.product(*input_ranges):
                    yield OutputVariable(party, copies, context)

    def get_source_copies(self, variable: OutputVariable) -> dict[str, int]:
        """The copy of each source that `variable` depends on."""
        return dict(zip(self.network.sources_of(variable.party), variable.copies, strict=True))


class ScoredInflation(InflatedVariables):
    """Every assignment of outputs to the variables, as an array with one axis for each variable.

    Attributes:
        scores: Each assignment's score. It starts at 0.
    """

    def __init__(self, network: Network, copies: Mapping[str, int]) -> None:
        super().__init__(network, copies, MAX_VARIABLES)
        self.shape = tuple(network.outputs[variable.party] for variable in self.variables)
        self.size = math.prod(self.shape)
        require(
            len(self.shape) <= MAX_VARIABLES and self.size <= MAX_ASSIGNMENTS,
            f"The inflation must have at most {MAX_ASSIGNMENTS:,} assignments "
            f"of {MAX_VARIABLES} variables.",
        )
        self.scores = np.zeros(self.shape, np.int64)
        self._values = dict(zip(self.variables, np.indices(self.shape, sparse=True), strict=True))
        self._score_bound = 0
        self._operation_count = 0

    def select_variables(
        self, allowed_copies: Mapping[str, Collection[int]]
    ) -> list[OutputVariable]:
        """The variables that depend only on `allowed_copies` of each source."""
        return [
            variable
            for variable in self.variables
            if all(
                copy in allowed_copies[source]
                for source, copy in self.get_source_copies(variable).items()
            )
        ]

    def compute_joint_index(
        self, variables: Sequence[OutputVariable]
    ) -> tuple[Int64Array | int, int]:
        """The mixed-radix index of `variables` in each assignment, and the number of indices."""
        joint_index: Int64Array | int = 0
        index_count = 1
        for variable in variables:
            values = self._values[variable]
            joint_index = joint_index * values.size + values
            index_count *= values.size
        return joint_index, index_count

    def generate_events(self, parties: Sequence[str], copy: int = 0) -> Iterator[EventIndex]:
        """For each choice of settings, the marginal's entry that `copy` of `parties` produces."""
        network = self.network
        setting_parties = [party for party in parties if party in network.settings]
        setting_counts = [network.settings[party] for party in setting_parties]
        parents = {party: network.parents.get(party, ()) for party in parties}
        event_count = math.prod(setting_counts)
        self.reserve_capacity(0, event_count * len(parties) * len(self.variables) * CALL_OPERATIONS)
        for settings in itertools.product(*map(range, setting_counts)):
            setting_of = dict(zip(setting_parties, settings, strict=True))
            outputs: dict[str, Int64Array | int] = {}
            for party in TopologicalSorter(parents).static_order():
                context = [outputs[parent] for parent in parents[party]]
                if party in setting_of:
                    context.append(setting_of[party])
                outputs[party] = sum(
                    values * math.prod(map(np.equal, context, variable.context, strict=True))
                    for variable, values in self._values.items()
                    if variable.party == party and all(n == copy for n in variable.copies)
                    if party not in setting_of or variable.context[-1] == setting_of[party]
                )
            index_size = sum(map(np.size, outputs.values()))
            require(event_count * index_size <= _MAX_INDEX_ENTRIES, _TOO_MANY_TERMS)
            yield (*(outputs[party] for party in parties), *settings)

    def add_entries(self, table: ExactArray, indices: Sequence[EventIndex]) -> None:
        """Add to each score the integers of `table` that its assignment's `indices` select."""
        sum_shape = np.broadcast_shapes(*(np.shape(axis) for index in indices for axis in index))
        self.reserve_capacity(
            len(indices) * np.abs(table).max(), self.size + len(indices) * math.prod(sum_shape)
        )
        integer_table = table.astype(np.int64)
        self.scores += sum(integer_table[index] for index in indices)

    @property
    def score_capacity(self) -> int:
        """The largest further change of a score that `reserve_capacity` would allow."""
        return MAX_SCORE - 1 - self._score_bound

    def reserve_capacity(self, max_change: int, operation_count: int) -> None:
        """Call this before any score changes by up to `max_change`, so that none can overflow."""
        raise_if_canceled()
        self._score_bound += max_change
        self._operation_count += operation_count
        require(self._score_bound < MAX_SCORE, "The scores are too large to check.")
        require(self._operation_count <= MAX_OPERATIONS, _TOO_MANY_TERMS)
