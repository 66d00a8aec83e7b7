"""Transformations of a fitted model that let it be corrected, and make its certificate short.

For a target with zeros, they depend on which entries of the model must be zero.
"""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from scipy.sparse.csgraph import connected_components

from tfnetlocal.certificates.exact_model.corrections import apply_moves, choose_moves
from tfnetlocal.certificates.exact_model.rounding import round_distributions
from tfnetlocal.core.types import BoolArray, FloatArray, FractionArray, IndexArray
from tfnetlocal.networks.constraints import find_ancestors
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.network import Network
from tfnetlocal.search.local.jacobian import compute_jacobian_blocks

_MAX_RARE_SYMBOLS = 64
# A total weight within the tolerance of a fraction with at most this denominator is set to it.
_MAX_SIMPLE_DENOMINATOR = 10**4
_SIMPLE_FRACTION_TOLERANCE = 1e-10


@dataclass(frozen=True)
class _ShorteningTuning:
    response_decimals: tuple[int, ...] = (2, 3, 4, 6, 8)
    weight_decimals: int = 8
    newton_steps: int = 30
    tolerance: float = 2e-15


_TUNING = _ShorteningTuning()


def sort_parties(network: Network) -> list[str]:
    """Parents before children, and otherwise by increasing number of sources."""
    return sorted(
        network.parties, key=lambda p: (len(find_ancestors(network, p)), len(network.sources_of(p)))
    )


def duplicate_symbols(model: LocalModel) -> LocalModel:
    """Each symbol twice, with randomly rescaled entries that keep their zeros.

    That gives each party more independent directions in which to correct the table.
    """
    rng = np.random.default_rng(0)
    duplicated_model = model.select_symbols(
        {source: np.arange(len(weights)).repeat(2) for source, weights in model.weights.items()}
    )
    factors = [factor * rng.uniform(0.5, 1.5, factor.shape) for factor in duplicated_model.factors]
    return LocalModel(model.network, [factor / factor.sum(-1, keepdims=True) for factor in factors])


def add_rare_symbols(model: LocalModel, weight: float) -> LocalModel | None:
    """Append symbols of this `weight` to each source; None if it needs over `_MAX_RARE_SYMBOLS`.

    A rare symbol determines the responses of the source's parties, except the last in
    `sort_parties`, which therefore knows them. That party can then correct its correlations with
    the others through a nearly diagonal system, whose solution has short fractions.
    """
    network = model.network
    party_order = sort_parties(network)
    controlled_parties = {
        source: sorted(parties, key=party_order.index)[:-1]
        for source, parties in network.sources.items()
    }
    bases = {party: _build_response_basis(network, party) for party in network.parties}
    rare_counts = {
        source: math.prod(len(bases[party]) for party in parties)
        for source, parties in controlled_parties.items()
    }
    if max(rare_counts.values()) > _MAX_RARE_SYMBOLS:
        return None
    factors = [
        np.append(weights * (1 - weight * rare_counts[source]), [weight] * rare_counts[source])
        for source, weights in model.weights.items()
    ]
    for party, table in model.responses.items():
        party_sources = network.sources_of(party)
        padding = [(0, rare_counts[source]) for source in party_sources]
        padding += [(0, 0)] * (table.ndim - len(party_sources))
        response = np.pad(table, padding, constant_values=1 / table.shape[-1])
        for axis, source in enumerate(party_sources):
            parties = controlled_parties[source]
            if party not in parties:
                continue
            assignments = itertools.product(*(range(len(bases[p])) for p in parties))
            for symbol, assignment in enumerate(assignments, table.shape[axis]):
                if basis_index := assignment[parties.index(party)]:
                    np.moveaxis(response, axis, 0)[symbol] = bases[party][basis_index]
        factors.append(response)
    return LocalModel(network, factors)


def _build_response_basis(network: Network, party: str) -> list[FloatArray]:
    """An affine basis of responses: the uniform one, then each with one output in one context."""
    *context_shape, output_count = network.get_classical_axes(party).values()
    uniform = np.full((*context_shape, output_count), 1 / output_count)
    basis = [uniform]
    for context, output in itertools.product(np.ndindex(*context_shape), range(1, output_count)):
        response = uniform.copy()
        response[context] = np.eye(output_count)[output]
        basis.append(response)
    return basis


def shorten_decimals(model: LocalModel) -> LocalModel:
    """A model of the same table in which most entries have few decimals; `model` if none is found.

    After rounding, Newton's method restores the table by changing as few entries as possible.
    """
    network = model.network
    target_table = model.probabilities()
    for decimals in _TUNING.response_decimals:
        factors = [
            round_distributions(w, 10**_TUNING.weight_decimals) for w in model.weights.values()
        ]
        factors += [round_distributions(table, 10**decimals) for table in model.responses.values()]
        short_model = LocalModel(network, [factor.astype(float) for factor in factors])
        moves, effects = choose_moves(short_model)
        pseudoinverse = np.linalg.pinv(effects)
        for _ in range(_TUNING.newton_steps):
            residual = (target_table - short_model.probabilities()).ravel()
            if np.abs(residual).max() < _TUNING.tolerance:
                return short_model
            step_sizes = pseudoinverse @ residual
            short_model = LocalModel(network, apply_moves(short_model.factors, moves, step_sizes))
            if min(factor.min() for factor in short_model.factors) < 0:
                break
    return model


def expand_support(model: LocalModel, zero_mask: BoolArray, min_probability: float) -> LocalModel:
    """Raise to `min_probability` every output that cannot cause an outcome in `zero_mask`.

    That gives each party as much freedom as the zeros allow, starting from the last party in
    `sort_parties`.
    """
    network = model.network
    factors = list(model.factors)
    for party in reversed(sort_parties(network)):
        index = len(network.sources) + network.parties.index(party)
        block = compute_jacobian_blocks(LocalModel(network, factors))[index]
        is_forbidden = block.compute_vjp(zero_mask.ravel().astype(float)) > 0
        response = np.where(is_forbidden, factors[index], factors[index].clip(min_probability))
        factors[index] = response / response.sum(-1, keepdims=True)
    return LocalModel(network, factors)


def sort_parties_by_freedom(model: LocalModel) -> list[str]:
    """Parents before children, and otherwise by increasing number of free response entries."""

    def get_sort_key(party: str) -> tuple[int, int]:
        response = model.responses[party]
        free_count = np.count_nonzero(response) - response[..., 0].size
        return len(find_ancestors(model.network, party)), int(free_count)

    return sorted(model.network.parties, key=get_sort_key)


def _classify_outputs(model: LocalModel, party: str) -> IndexArray:
    """A class for each output, such that the party's sources and setting determine the class."""
    support = model.responses[party].reshape(-1, model.network.outputs[party]) > 0
    adjacency = support.T @ support
    if party in model.network.parents:
        adjacency[:] = True
    classes: IndexArray = connected_components(adjacency)[1]
    return classes


def find_invariant_events(model: LocalModel, parties: Collection[str]) -> BoolArray:
    """Events [event, flat entry] that no move within the responses of `parties` can change.

    They distinguish those parties' outputs only by class. With no zeros, they form a marginal.
    """
    network = model.network
    index = list(np.indices(network.shape).reshape(-1, network.size))
    for party in parties:
        axis = network.parties.index(party)
        index[axis] = _classify_outputs(model, party)[index[axis]]
    labels = np.ravel_multi_index(index, network.shape)
    events: BoolArray = np.unique(labels)[:, None] == labels
    return events


def round_weights(model: LocalModel, source: str, denominator: int) -> FractionArray:
    """The weights in fractions, with simple totals over symbols that determine the same classes.

    A target's zeros often force such totals: in Renou's distribution, each source is a fair coin.
    """
    network = model.network
    weights = model.weights[source]
    symbol_classes = []
    for party in network.sources[source]:
        classes = _classify_outputs(model, party)[model.responses[party].argmax(-1)]
        classes = np.moveaxis(classes, network.sources_of(party).index(source), 0)
        symbol_classes.append(classes.reshape(len(weights), -1))
    _, group_index = np.unique(np.hstack(symbol_classes), axis=0, return_inverse=True)
    totals = np.bincount(group_index, weights)
    simple_totals = np.array(
        [Fraction(total).limit_denominator(_MAX_SIMPLE_DENOMINATOR) for total in totals]
    )
    max_error = np.abs(simple_totals - totals).max()
    if simple_totals.sum() != 1 or max_error > _SIMPLE_FRACTION_TOLERANCE:
        return round_distributions(weights, denominator)
    fractions = np.zeros(len(weights), object)
    for group, total in enumerate(simple_totals):
        is_member = group_index == group
        fractions[is_member] = total * round_distributions(weights[is_member], denominator)
    return fractions
