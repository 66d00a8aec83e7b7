"""An inflated network: several copies of each source, and of the parties that depend on them."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from tfnetlocal.core.types import IndexArray
from tfnetlocal.networks.constraints import find_ancestor_sources
from tfnetlocal.networks.network import Network

_MAX_SPLITS = 64
_MAX_PARTIES_PER_SPLIT = 3


class InflationVariable(NamedTuple):
    """The output of one copy of a party, for one value of its parents' outputs and setting."""

    party: str
    copies: tuple[int, ...]
    context: tuple[int, ...]


class SourceSplit(NamedTuple):
    """Copy 0 of `sources` fixes `event_variables`, the outputs of `parties`.

    The `rest_variables` are independent of them.
    """

    sources: tuple[str, ...]
    parties: tuple[str, ...]
    event_variables: list[int]
    rest_variables: list[int]


class InflationSquare(NamedTuple):
    """Two sides that each take `step` further copies of each source beyond the shared ones.

    Given the shared copies, `left` and `right` are independent and identically distributed.
    """

    step: dict[str, int]
    shared: list[int]
    left: list[int]
    right: list[int]


def count_variables(network: Network, copies: Mapping[str, int], party: str) -> int:
    *input_sizes, _ = network.get_classical_axes(party).values()
    return math.prod([*input_sizes, *(copies[source] for source in network.sources_of(party))])


class InflatedNetwork:
    """The variables of an inflation. An *assignment* gives each a value.

    A set of variables is a sorted list of their indices. Its *joint index* is the mixed-radix
    number of their values, with the first variable most significant.
    """

    def __init__(self, network: Network, copies: Mapping[str, int]) -> None:
        self.network = network
        self.copies = dict(copies)
        self.variables = [
            InflationVariable(party, party_copies, context)
            for party in network.parties
            for party_copies in np.ndindex(
                *(copies[source] for source in network.sources_of(party))
            )
            for context in np.ndindex(*list(network.get_classical_axes(party).values())[:-1])
        ]
        self.sizes = np.array([network.outputs[variable.party] for variable in self.variables])
        self.all_variables = list(range(len(self.variables)))
        self.assignment_count = self.count_values(self.all_variables)

    def count_values(self, variables: Sequence[int]) -> int:
        """The number of joint values of `variables`."""
        return math.prod(self.sizes[list(variables)].tolist())

    def compute_strides(self, variables: Sequence[int]) -> IndexArray:
        """The weight of each variable's value in the joint index."""
        strides = [self.count_values(variables[index + 1 :]) for index in range(len(variables))]
        return np.array(strides, np.intp)

    def decode_values(
        self, variables: Sequence[int], joint_indices: IndexArray | None = None
    ) -> IndexArray:
        """A row of the variables' values for each of `joint_indices`; by default, for all."""
        if joint_indices is None:
            joint_indices = np.arange(self.count_values(variables))
        quotients = joint_indices[:, None] // self.compute_strides(variables)
        values: IndexArray = quotients % self.sizes[list(variables)]
        return values

    def select_variables(self, allowed_copies: Mapping[str, Collection[int]]) -> list[int]:
        """The variables that depend only on `allowed_copies` of each source."""
        return [
            index
            for index, (party, party_copies, _) in enumerate(self.variables)
            if all(
                copy in allowed_copies[source]
                for source, copy in zip(self.network.sources_of(party), party_copies, strict=True)
            )
        ]

    def compute_events(self, variables: Sequence[int]) -> IndexArray:
        """The flat entries of their parties' marginal table that `variables` produce.

        They must be one copy of those parties. There is a row for each of their joint values, and
        a column for each choice of settings.
        """
        network = self.network
        values = self.decode_values(variables)
        variable_parties = [self.variables[index].party for index in variables]
        parties = list(dict.fromkeys(variable_parties))
        setting_counts = {
            party: network.settings[party] for party in parties if party in network.settings
        }
        parents = {party: network.parents.get(party, ()) for party in parties}
        shape = (*(network.outputs[party] for party in parties), *setting_counts.values())
        columns = []
        for settings in np.ndindex(*setting_counts.values()):
            setting_of = dict(zip(setting_counts, settings, strict=True))
            outputs: dict[str, IndexArray] = {}
            for party in TopologicalSorter(parents).static_order():
                context = np.zeros(len(values), np.intp)
                for parent in parents[party]:
                    context = context * network.outputs[parent] + outputs[parent]
                context = context * setting_counts.get(party, 1) + setting_of.get(party, 0)
                outputs[party] = values[
                    np.arange(len(values)), variable_parties.index(party) + context
                ]
            index: list[IndexArray | int] = [*(outputs[party] for party in parties), *settings]
            columns.append(np.ravel_multi_index(index, shape))
        return np.transpose(columns)

    def select_network_copy(self, copy_indices: Sequence[int]) -> list[int]:
        """The variables of the original network, on this copy of each source."""
        pairs = zip(self.copies, copy_indices, strict=True)
        return self.select_variables({source: [copy] for source, copy in pairs})

    def generate_splits(self) -> Iterator[SourceSplit]:
        """The split of all the sources, then those of the sources that some parties depend on."""
        network = self.network
        party_sources = {party: find_ancestor_sources(network, party) for party in network.parties}
        source_sets = [set(network.sources)]
        for party_count in range(1, _MAX_PARTIES_PER_SPLIT + 1):
            for group in itertools.combinations(party_sources.values(), party_count):
                union = set[str]().union(*group)
                if len(source_sets) < _MAX_SPLITS and union not in source_sets:
                    source_sets.append(union)
        first_copy = self.select_network_copy([0] * len(self.copies))
        for source_set in source_sets:
            parties = tuple(
                party for party in network.parties if party_sources[party] <= source_set
            )
            event_variables = [
                index for index in first_copy if self.variables[index].party in parties
            ]
            other_copies = {
                source: range(1 if source in source_set else 0, count)
                for source, count in self.copies.items()
            }
            rest_variables = [
                index
                for index in self.select_variables(other_copies)
                if index not in event_variables
            ]
            sources = tuple(source for source in self.copies if source in source_set)
            yield SourceSplit(sources, parties, event_variables, rest_variables)

    def generate_squares(self) -> Iterator[InflationSquare]:
        for counts in itertools.product(*(range(count // 2 + 1) for count in self.copies.values())):
            if any(counts):
                yield self._build_square(dict(zip(self.copies, counts, strict=True)))

    def _build_square(self, step: dict[str, int]) -> InflationSquare:
        shared_copies = {}
        left_copies = {}
        right_copies = {}
        for source, count in self.copies.items():
            right_start = count - step[source]
            left_start = right_start - step[source]
            shared_copies[source] = range(left_start)
            left_copies[source] = range(right_start)
            right_copies[source] = [*range(left_start), *range(right_start, count)]
        shared = self.select_variables(shared_copies)
        left = sorted(set(self.select_variables(left_copies)) - set(shared))
        right = sorted(set(self.select_variables(right_copies)) - set(shared))
        return InflationSquare(step, shared, left, right)
