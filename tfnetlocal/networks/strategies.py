"""Deterministic strategies: the vertices of the local polytope, if one source feeds every party.

A party's context is its parents' outputs with its setting. A strategy maps each to an output.
"""

import math
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from tfnetlocal.core.types import BoolArray, FloatArray, IndexArray
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.network import Network

if TYPE_CHECKING:
    from scipy.sparse import csc_array


class ResponseShape(NamedTuple):
    """The size of one party's response function."""

    context_count: int
    output_count: int

    @property
    def strategy_count(self) -> int:
        return int(self.output_count**self.context_count)


def find_common_source(network: Network) -> str | None:
    """Return a source that feeds every party, if any. It makes all other sources redundant."""
    for source, parties in network.sources.items():
        if len(parties) == len(network.parties):
            return source
    return None


def get_response_shapes(network: Network) -> list[ResponseShape]:
    """Return the response shape of each party, in the order of `network.parties`."""
    shapes = (list(network.get_classical_axes(party).values()) for party in network.parties)
    return [ResponseShape(math.prod(shape[:-1]), shape[-1]) for shape in shapes]


def count_strategies(network: Network) -> int:
    return math.prod(shape.strategy_count for shape in get_response_shapes(network))


@dataclass(frozen=True, eq=False)
class Strategies:
    """A sequence of deterministic strategies.

    Attributes:
        outputs: [strategy, column], with one column for each context of each party in turn.
    """

    network: Network
    outputs: IndexArray

    @classmethod
    def enumerate_all(cls, network: Network) -> Self:
        """Return all strategies, in lexicographic order."""
        radices = []
        for shape in get_response_shapes(network):
            radices += [shape.output_count] * shape.context_count
        strides = np.cumprod([1, *radices[:0:-1]])[::-1]
        return cls(network, np.arange(math.prod(radices))[:, None] // strides % radices)

    @classmethod
    def sample_uniform(cls, network: Network, count: int, rng: np.random.Generator) -> Self:
        outputs = [
            rng.integers(shape.output_count, size=(count, shape.context_count))
            for shape in get_response_shapes(network)
        ]
        return cls(network, np.hstack(outputs))

    def __add__(self, other: Self) -> Self:
        return type(self)(self.network, np.vstack([self.outputs, other.outputs]))

    def __len__(self) -> int:
        return len(self.outputs)

    def __getitem__(self, selection: slice | list[int] | IndexArray | BoolArray) -> Self:
        return type(self)(self.network, self.outputs[selection])

    def remove_duplicates(self) -> Self:
        """Return the first occurrence of each strategy, in the original order."""
        compact = self.outputs.astype(np.min_scalar_type(max(self.network.outputs.values())), "C")
        row_bytes = compact.view(f"V{compact[0].nbytes}").ravel()
        _, first_indices = np.unique(row_bytes, return_index=True)
        return self[np.sort(first_indices)]

    def split_by_party(self) -> list[IndexArray]:
        """Return each party's outputs, [strategy, context]."""
        ends = np.cumsum([shape.context_count for shape in get_response_shapes(self.network)])
        return np.split(self.outputs, ends[:-1], axis=1)

    def build_table_matrix(self) -> csc_array:
        """Return a sparse matrix whose columns are the strategies' flat tables."""
        from scipy import sparse

        network = self.network
        party_outputs = dict(zip(network.parties, self.split_by_party(), strict=True))
        joint_setting_count = math.prod(network.settings.values())
        settings = np.indices(tuple(network.settings.values())).reshape(-1, 1, joint_setting_count)
        # For each axis of the table, its index at each [strategy, joint setting].
        axis_indices: dict[int, IndexArray] = dict(enumerate(settings, len(network.parties)))
        parents = {party: network.parents.get(party, ()) for party in network.parties}
        for party in TopologicalSorter(parents).static_order():
            *input_axes, output_axis = network.get_table_axes(party)
            contexts = np.zeros((len(self), joint_setting_count), int)
            for axis in input_axes:
                contexts = contexts * network.shape[axis] + axis_indices[axis]
            axis_indices[output_axis] = np.take_along_axis(party_outputs[party], contexts, 1)
        indices = [axis_indices[axis] for axis in sorted(axis_indices)]
        rows = np.ravel_multi_index(indices, network.shape)
        column_starts = np.arange(len(self) + 1) * joint_setting_count
        return sparse.csc_array(
            (np.ones(rows.size), rows.ravel(), column_starts), (network.size, len(self))
        )

    def build_model(self, weights: FloatArray) -> LocalModel:
        """Return the model whose common source selects each strategy with its weight.

        The model's tables take the dtype of `weights`, so fractions stay exact.
        """
        network = self.network
        selector = find_common_source(network)
        constant = np.ones(1, weights.dtype)
        factors = [weights if source == selector else constant for source in network.sources]
        for party, outputs in zip(network.parties, self.split_by_party(), strict=True):
            symbol_counts = [
                len(self) if source == selector else 1 for source in network.sources_of(party)
            ]
            one_hot = np.eye(network.outputs[party], dtype=weights.dtype)[outputs]
            factors.append(
                one_hot.reshape(*symbol_counts, *network.get_classical_axes(party).values())
            )
        return LocalModel(network, factors)
