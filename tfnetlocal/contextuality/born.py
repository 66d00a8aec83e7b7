"""The statistics of quantum observables that are measured together."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tfnetlocal.contextuality.hypergraph import ObservableNames, format_context
from tfnetlocal.contextuality.scenario import MAX_CONTEXTS, Scenario
from tfnetlocal.core.errors import InputError, add_error_context, require_choice
from tfnetlocal.core.exact import Number, parse_probability
from tfnetlocal.core.operators import (
    OPERATOR_TOLERANCE,
    ComplexArray,
    OperatorLike,
    compute_born_precision,
    compute_povm_error,
    convert_single_measurement,
    get_factor_dimensions,
    normalize_born_table,
    require_same_factors,
    to_density_matrix,
)
from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.behavior import Origin

type _CommutatorNorms = Mapping[tuple[str, str], float]

_MAX_OPERATOR_ENTRIES = 1 << 24


def born_scenario[NameT](
    state: OperatorLike,
    observables: Mapping[NameT, OperatorLike],
    contexts: Iterable[Sequence[object]] | None = None,
    *,
    visibility: Number = 1,
    **noise: Number,
) -> Scenario:
    """The tables p(a, b, … | A, B, …) = Tr[ρ Aₐ B_b …] of commuting measurements.

    Args:
        state: A ket [d] or a density matrix [d, d].
        observables: By name, a Hermitian matrix, whose outcomes run from its largest eigenvalue
            down; a list of kets or of effects; or a measurement made by `observable`, `basis` or
            `povm`. QuTiP objects are accepted, and their `dims` must agree.
        contexts: The names that are measured together: by default, every maximal commuting set.
        visibility: The state ρ becomes vρ + (1 − v)I/d.
        noise: `efficiency`, `detection` and `lost`, as for `Scenario.with_noise`.

    >>> z, one = np.diag([1, -1]), np.eye(2)
    >>> pair = born_scenario([0.6, 0, 0, 0.8], {"A": np.kron(z, one), "B": np.kron(one, z)})
    >>> pair.contexts[0].probabilities
    array([[0.36, 0.  ],
           [0.  , 0.64]])
    """
    noiseless_matrix = to_density_matrix("The state", state)
    state_weight = parse_probability("visibility", visibility)
    dimension = len(noiseless_matrix)
    white_noise = float(1 - state_weight) * np.eye(dimension) / dimension
    matrix = float(state_weight) * noiseless_matrix + white_noise
    effects = {
        str(name): _convert_observable(name, operators, dimension)
        for name, operators in observables.items()
    }
    named_operators = {"The state": state}
    named_operators |= {f"Observable {name}": effects[name] for name in effects}
    require_same_factors(
        {name: get_factor_dimensions(name, value) for name, value in named_operators.items()}
    )
    commutator_norms = {
        (first, second): _compute_commutator_norm(effects[first], effects[second])
        for first, second in itertools.product(effects, repeat=2)
    }
    if contexts is None:
        contexts = _find_maximal_commuting_sets(list(effects), commutator_norms)
    error = abs(matrix.trace() - 1) + sum(map(compute_povm_error, effects.values()))
    tables = []
    for context in contexts:
        names = tuple(map(str, context))
        for name in names:
            require_choice("observable", name, effects)
        error = max(error, _require_commuting(names, commutator_norms))
        tables.append((names, _compute_context_table(matrix, names, effects)))
    precision = compute_born_precision(error, amplification=dimension)
    origin = Origin("quantum observables")
    if state_weight != 1:
        origin = replace(origin, noise=("state visibility v: the state ρ becomes vρ + (1 - v)I/d",))
    return Scenario(tables, origin, precision=precision).with_noise(**noise)


def _convert_observable(name: object, operators: OperatorLike, dimension: int) -> ComplexArray:
    with add_error_context(f"Observable {name}"):
        effects = convert_single_measurement(operators)
        if effects.shape[1:] != (dimension, dimension):
            raise InputError(
                f"it must be one measurement in the state's {dimension} dimensions, but its "
                f"effects have shape {effects.shape}."
            )
    return effects


def _compute_commutator_norm(first: ComplexArray, second: ComplexArray) -> float:
    """The largest entry of any commutator of an effect of `first` with one of `second`."""
    return float(np.abs(first[:, None] @ second - second @ first[:, None]).max())


def _require_commuting(names: ObservableNames, commutator_norms: _CommutatorNorms) -> float:
    """Return the largest commutator norm among `names`; raise `InputError` above the tolerance."""
    max_norm = 0.0
    for first, second in itertools.combinations(names, 2):
        if commutator_norms[first, second] > OPERATOR_TOLERANCE:
            raise InputError(
                f"The observables of context {format_context(names)} must commute, but {first} "
                f"and {second} do not."
            )
        max_norm = max(max_norm, commutator_norms[first, second])
    return max_norm


def _compute_context_table(
    state: ComplexArray, names: ObservableNames, effects: Mapping[str, ComplexArray]
) -> FloatArray:
    product = state
    for name in names:
        if product.size * len(effects[name]) > _MAX_OPERATOR_ENTRIES:
            raise InputError(f"Context {format_context(names)} has too many joint outcomes.")
        product = product[..., None, :, :] @ effects[name]
    return normalize_born_table(np.trace(product, axis1=-2, axis2=-1).real, output_axes=None)


def _find_maximal_commuting_sets(
    names: Sequence[str], commutator_norms: _CommutatorNorms
) -> list[ObservableNames]:
    """The maximal cliques of the commutation graph, extended by one observable at a time."""
    cliques: list[ObservableNames] = [()]
    for name in names:
        neighbors = {
            other for other in names if commutator_norms[name, other] <= OPERATOR_TOLERANCE
        }
        extended = [
            (*(other for other in clique if other in neighbors), name) for clique in cliques
        ]
        member_sets = {clique: set(clique) for clique in cliques + extended}
        cliques = [
            clique
            for clique, members in member_sets.items()
            if not any(members < other_members for other_members in member_sets.values())
        ]
        if len(cliques) > MAX_CONTEXTS:
            raise InputError(f"There are over {MAX_CONTEXTS} commuting sets: pass `contexts`.")
    return cliques
