"""The contraction of source weights and responses to p(outputs | settings)."""

from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.core.einsum import AxisLabels, Einsum
from tfnetlocal.networks.network import Network

SymbolCounts = tuple[int, ...]
"""The number of values of each source, in the network's order."""


def get_factor_labels(network: Network) -> list[AxisLabels]:
    """Einsum labels of a local model's factors: each source's weights, then each response.

    A source's axis is labeled by its name, and any other by its axis in the probability table.
    """
    return [(source,) for source in network.sources] + [
        (*network.sources_of(party), *network.get_table_axes(party)) for party in network.parties
    ]


def get_label_sizes(network: Network, symbols: SymbolCounts) -> dict[Hashable, int]:
    return dict([*zip(network.sources, symbols, strict=True), *enumerate(network.shape)])


def get_factor_shapes(network: Network, symbols: SymbolCounts) -> list[tuple[int, ...]]:
    sizes = get_label_sizes(network, symbols)
    return [tuple(sizes[label] for label in labels) for labels in get_factor_labels(network)]


def unflatten_like[ScalarT: np.generic](
    flat: NDArray[ScalarT], templates: Sequence[NDArray[np.generic]]
) -> list[NDArray[ScalarT]]:
    """Invert `np.concatenate(templates, axis=None)`, along the last axis of `flat`."""
    parts = np.split(flat, np.cumsum([template.size for template in templates[:-1]]), -1)
    return [
        part.reshape(*flat.shape[:-1], *template.shape)
        for part, template in zip(parts, templates, strict=True)
    ]


@lru_cache(maxsize=256)
def build_contraction(network: Network, symbols: SymbolCounts) -> Einsum:
    """The exact sum over every combination of source symbols, as a function of the factors."""
    table_labels = tuple(range(len(network.shape)))
    return Einsum(get_factor_labels(network), table_labels, get_label_sizes(network, symbols))
