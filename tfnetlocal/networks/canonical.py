"""The canonical form of a local model: distinct symbols, in an order that shows its structure."""

import math

import numpy as np

from tfnetlocal.core.types import FloatArray, IndexArray
from tfnetlocal.networks.local_model import LocalModel

_NEGLIGIBLE_WEIGHT = 1e-14
# Merging two symbols changes the table by the product of two parties' response distances, so by
# about the square of this.
_DUPLICATE_DISTANCE = 1e-7
# Weights and probabilities that agree to this many decimals count as tied when sorting.
_SORT_DECIMALS = 5
_MAX_BLOCK_ENTRIES = 1 << 20


def canonicalize_model(model: LocalModel) -> LocalModel:
    """A model of the same table, without negligible or duplicate symbols, sorted for display.

    The order depends neither on the names of sources or parties nor on the input's order. Parties
    that follow the same strategy therefore get the same table and the same figure.
    """
    model = model.select_symbols(
        {
            source: np.flatnonzero(weights > _NEGLIGIBLE_WEIGHT)
            for source, weights in model.weights.items()
        }
    )
    for source in model.network.sources:
        is_duplicate = compute_response_distances(model, source).max(0) < _DUPLICATE_DISTANCE
        representatives = is_duplicate.argmax(1)
        groups = [np.flatnonzero(representatives == s).tolist() for s in np.unique(representatives)]
        model = model.merge_symbols(source, groups)
    for source in model.network.sources:
        model = model.select_symbols({source: _sort_symbols(model, source)})
    return model


def compute_response_distances(model: LocalModel, source: str) -> FloatArray:
    """The distances [party of `source`, symbol, symbol] between a party's responses to two symbols.

    Each is Euclidean, in root mean square over the party's other sources.
    """
    distances = []
    symbol_count = len(model.weights[source])
    for party in model.network.sources[source]:
        party_sources = model.network.sources_of(party)
        response = model.responses[party]
        for axis, other in enumerate(party_sources):
            if other != source:
                shape = (-1, *[1] * (response.ndim - axis - 1))
                response = response * np.sqrt(model.weights[other]).reshape(shape)
        rows = np.moveaxis(response, party_sources.index(source), 0).reshape(symbol_count, -1)
        # Blocks of rows bound the memory. A Gram matrix would lose half the digits.
        blocks = np.array_split(rows, math.ceil(symbol_count * rows.size / _MAX_BLOCK_ENTRIES))
        differences = (block[:, None] - rows for block in blocks)
        distances.append(np.sqrt(np.concatenate([np.vecdot(x, x) for x in differences])))
    return np.array(distances)


def _sort_symbols(model: LocalModel, source: str) -> IndexArray:
    """Group symbols by their most probable outputs; sort groups and members by falling weight."""
    weights = model.weights[source]
    means = [
        model.average_response(party, retained_sources=[source]).round(_SORT_DECIMALS)
        for party in model.network.sources[source]
    ]
    modes = np.hstack([mean.argmax(-1).reshape(len(weights), -1) for mean in means])
    group_index = np.unique(modes, axis=0, return_inverse=True)[1].ravel()
    keys = [
        -np.bincount(group_index, weights)[group_index].round(_SORT_DECIMALS),
        group_index,
        -weights.round(_SORT_DECIMALS),
        *-np.hstack([mean.reshape(len(weights), -1) for mean in means]).T,
    ]
    return np.lexsort(keys[::-1])
