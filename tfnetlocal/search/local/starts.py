"""The initial weights of a descent: random, or a perturbed copy of a good model.

Descents train amplitudes x, with probabilities x²/Σx². Unlike a softmax, these can reach zero.
"""

from functools import lru_cache

import numpy as np

from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.canonical import compute_response_distances
from tfnetlocal.networks.contraction import SymbolCounts, get_factor_shapes
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.network import Network
from tfnetlocal.search.local.polish import normalize_factor

_NEGLIGIBLE_WEIGHT = 1e-15
# Between descents a symbol is unused below this fraction of the mean weight, and two symbols are
# duplicates within this distance of their responses.
_MIN_RELATIVE_WEIGHT = 0.012
_DUPLICATE_DISTANCE = 0.05


def sample_amplitudes(
    network: Network, symbols: SymbolCounts, rng: np.random.Generator
) -> list[FloatArray]:
    """Amplitudes of uniform sources and random responses."""
    response_shapes = get_factor_shapes(network, symbols)[len(symbols) :]
    return [*map(np.ones, symbols), *(rng.normal(size=shape) for shape in response_shapes)]


def decode_amplitudes(network: Network, amplitudes: list[FloatArray]) -> LocalModel:
    factors = [normalize_factor(np.square(x, dtype=np.float64)) for x in amplitudes]
    return LocalModel(network, factors)


def perturb_amplitudes(
    model: LocalModel, noise: float, rng: np.random.Generator
) -> list[FloatArray]:
    """Amplitudes of `model` with a mean square of 1, plus Gaussian `noise` on the responses."""
    amplitudes = [np.sqrt(factor * factor.shape[-1]) for factor in model.factors]
    source_count = len(model.symbols)
    responses = [x + rng.normal(0, noise, x.shape) for x in amplitudes[source_count:]]
    return amplitudes[:source_count] + responses


def resize_model(model: LocalModel, symbols: SymbolCounts, rng: np.random.Generator) -> LocalModel:
    """A model with `symbols`, made by dropping low-weight symbols and splitting heavier ones."""
    indices = {}
    for (source, weights), count in zip(model.weights.items(), symbols, strict=True):
        ranked = np.argsort(-weights * np.exp(rng.normal(size=len(weights))))
        selected = ranked[weights[ranked] > _NEGLIGIBLE_WEIGHT][:count]
        probabilities = weights[selected] / weights[selected].sum()
        copies = rng.choice(selected, count - len(selected), p=probabilities)
        indices[source] = np.concatenate([selected, copies])
    return model.select_symbols(indices)


@lru_cache(maxsize=64)
def compute_effective_weights(model: LocalModel) -> list[FloatArray]:
    """Each source's weights, with zeros for unused symbols and for all but one of duplicates."""
    effective_weights = []
    for source, weights in model.weights.items():
        is_used = weights > _MIN_RELATIVE_WEIGHT / len(weights)
        is_duplicate = compute_response_distances(model, source).max(0) < _DUPLICATE_DISTANCE
        representatives = (is_duplicate & is_used).argmax(1)
        effective_weights.append(
            np.bincount(representatives[is_used], weights[is_used], len(weights))
        )
    return effective_weights


def renew_symbols(
    model: LocalModel,
    symbols: SymbolCounts,
    rng: np.random.Generator,
    *,
    dropped_count: int,
    new_weight: float,
    noise: float,
) -> list[FloatArray]:
    """Amplitudes for `symbols`, near `model`, in which every free symbol has random responses.

    Such a symbol gains weight only if it helps, which splitting an existing one cannot test. The
    other symbols keep their indices if they fit, so that the model's symmetry still applies.

    Args:
        dropped_count: The symbols of each source to free besides the unused ones.
        new_weight: The weight of a new symbol, relative to the mean.
        noise: The standard deviation added to the amplitudes of the responses.
    """
    network = model.network
    indices = {}
    source_weights = {}
    sources = zip(network.sources, compute_effective_weights(model), symbols, strict=True)
    for source, weights, count in sources:
        priorities = weights * np.exp(rng.normal(size=len(weights)))
        kept_count = max(1, min(int(np.count_nonzero(weights)) - dropped_count, count))
        kept = np.argsort(-priorities)[:kept_count]
        new_indices = kept if len(weights) <= count else np.arange(kept_count)
        indices[source] = np.zeros(count, np.intp)
        indices[source][new_indices] = kept
        source_weights[source] = np.zeros(count)
        source_weights[source][new_indices] = weights[kept]

    amplitudes = [np.sqrt(np.where(w > 0, w * len(w), new_weight)) for w in source_weights.values()]
    for party, response in model.responses.items():
        party_sources = network.sources_of(party)
        selected = response[np.ix_(*(indices[source] for source in party_sources))]
        gaussian = rng.normal(size=selected.shape)
        perturbed = np.sqrt(selected * selected.shape[-1]) + noise * gaussian
        for axis, source in enumerate(party_sources):
            is_new = (slice(None),) * axis + (source_weights[source] == 0,)
            perturbed[is_new] = gaussian[is_new]
        amplitudes.append(perturbed)
    return amplitudes
