"""From a model that matches in floating point to candidate certificates of locality."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import cast

import numpy as np
from scipy.linalg.lapack import dpstrf

from tfnetlocal.certificates.claims import (
    LocalityGoal,
    build_model_certificate,
    build_model_table_certificate,
)
from tfnetlocal.certificates.exact_model.corrections import (
    apply_moves,
    choose_moves,
    compute_exact_effects,
    solve_exactly,
)
from tfnetlocal.certificates.exact_model.reshaping import (
    add_rare_symbols,
    duplicate_symbols,
    expand_support,
    find_invariant_events,
    round_weights,
    shorten_decimals,
    sort_parties,
    sort_parties_by_freedom,
)
from tfnetlocal.certificates.exact_model.rounding import compute_exact_table, round_distributions
from tfnetlocal.certificates.verifier import Certificate, Claim
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.types import FloatArray, FractionArray
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.strategies import Strategies, find_common_source
from tfnetlocal.search.local import starts
from tfnetlocal.search.local.polish import polish_local_model
from tfnetlocal.search.local.tables import Tables
from tfnetlocal.search.losses import KullbackLeibler
from tfnetlocal.search.optimizers import StoppingCriterion

MAX_COMPLETION_ENTRIES = 1 << 10
_MAX_DENOMINATOR = 10**16
# Python refuses to format an integer of more than 4,300 digits.
_MAX_INTEGER_BITS = 12_000


@dataclass(frozen=True)
class _CompletionTuning:
    """The values of each tuple are tried in order."""

    pruning_ratios: tuple[float, ...] = (3e-2, 1e-3, 1e-5, 1e-8)
    sparse_pruning_ratio: float = 1e-4
    rare_symbol_weights: tuple[float, ...] = (1e-3, 1e-4, 1e-5, 1e-6)
    support_probabilities: tuple[float, ...] = (1e-2, 1e-4)
    step_bounds: tuple[float, ...] = (1e-2, 1e-4)
    # The first gives the simple fractions that a target's zeros often force.
    denominators: tuple[int, ...] = (math.lcm(*range(1, 17)), 10**8, 10**13)
    enlargement_noise_levels: tuple[float, ...] = (0.5, 1.0, 3.0)
    enlarged_polish: StoppingCriterion = field(default=StoppingCriterion(150, 0.3))
    match_tolerance: float = 1e-13
    # The lower bound on a strategy's relative weight when pivots are chosen.
    min_pivot_weight: float = 1e-2
    polish: StoppingCriterion = field(default=StoppingCriterion(60, 0.5))


_TUNING = _CompletionTuning()


def complete_mixture(
    goal: LocalityGoal, strategies: Strategies, weights: FloatArray
) -> Iterator[Certificate]:
    """Candidate certificates from a mixture of deterministic strategies."""
    model = strategies.build_model(weights)
    if goal.tolerance:
        yield _certify_rounded_model(goal, model)
    elif goal.is_region:
        yield from _complete_with_moves(goal.claim, model)
    else:
        yield from _correct_mixture_weights(goal.claim, strategies, weights)


def complete_model(
    goal: LocalityGoal, model: LocalModel, deadline: Deadline
) -> Iterator[Certificate]:
    """Candidate certificates from any model close to `goal`, the shortest first."""
    if goal.tolerance:
        # Any table within the tolerance is accepted, so rounding suffices.
        if _matches_goal(goal, model):
            yield _certify_rounded_model(goal, model)
        for match in _iter_pruned_matches(goal, model, deadline):
            yield _certify_rounded_model(goal, match)
        return
    has_zeros = (goal.table == 0).any()
    matches = []
    for match in _iter_pruned_matches(goal, model, deadline):
        matches.append(match)
        if has_zeros:
            continue
        if goal.claim.radius:
            # With no zero entry, moves cover every table of the enclosure.
            for candidate in (shorten_decimals(match), match):
                yield from _complete_with_moves(replace(goal.claim, surds={}), candidate)
        else:
            yield from _complete_with_rare_symbols(goal, match, deadline)
    if not goal.is_region:
        for match in matches:
            yield from _complete_on_support(goal, match, deadline)
        if has_zeros and matches:
            for match in _iter_enlarged_matches(goal, matches[-1], deadline):
                yield from _complete_on_support(goal, match, deadline)


def _iter_enlarged_matches(
    goal: LocalityGoal, match: LocalModel, deadline: Deadline
) -> Iterator[LocalModel]:
    """Matches with more symbols. One with none to spare may leave a correction no freedom."""
    rng = np.random.default_rng(0)
    symbols = Tables().resolve_sizes(match.network, [match]).get_symbol_counts(match.network)
    for noise in _TUNING.enlargement_noise_levels:
        amplitudes = starts.perturb_amplitudes(starts.resize_model(match, symbols, rng), noise, rng)
        model = starts.decode_amplitudes(match.network, amplitudes)
        model = polish_local_model(
            model,
            KullbackLeibler(goal.table),
            _TUNING.enlarged_polish,
            lambda _: deadline.is_expired,
        )
        if enlarged_match := _polish_to_match(goal, model, deadline):
            yield enlarged_match


def _complete_with_rare_symbols(
    goal: LocalityGoal, match: LocalModel, deadline: Deadline
) -> Iterator[Certificate]:
    """For one exact table with no zero entry: only the responses to added rare symbols change."""
    network = goal.claim.network
    max_source_count = max(len(network.sources_of(party)) for party in network.parties)
    for weight in _TUNING.rare_symbol_weights:
        extended_model = add_rare_symbols(match, weight)
        if extended_model is None:
            continue
        if extended_match := _polish_to_match(goal, extended_model, deadline):
            # The rare symbols can absorb an error of about their joint weight.
            denominator = min(10**15, round(1 / weight) ** max_source_count * 10**4)
            yield from _correct_responses(
                goal.claim, shorten_decimals(extended_match), denominator, match.symbols
            )


def _complete_on_support(
    goal: LocalityGoal, match: LocalModel, deadline: Deadline
) -> Iterator[Certificate]:
    """For one table that may have zeros: corrections stay within the responses' supports."""
    # The polish leaves some entries near zero that a zero of the table requires to be exactly zero.
    pruned_model = match.prune(_TUNING.sparse_pruning_ratio)
    sparse_match = _polish_to_match(goal, pruned_model, deadline) or match
    expanded_matches = []
    for model in (sparse_match, duplicate_symbols(sparse_match)):
        for min_probability in _TUNING.support_probabilities:
            expanded_model = expand_support(model, goal.table == 0, min_probability)
            if expanded_match := _polish_to_match(goal, expanded_model, deadline):
                expanded_matches.append(expanded_match)
    for model in [*expanded_matches, sparse_match]:
        short_model = shorten_decimals(model)
        for denominator in _TUNING.denominators:
            yield from _correct_responses(goal.claim, short_model, denominator)
        if not goal.claim.radius:
            yield from _complete_with_moves(goal.claim, short_model)


def _iter_pruned_matches(
    goal: LocalityGoal, model: LocalModel, deadline: Deadline
) -> Iterator[LocalModel]:
    """The matches that prunings of `model` give, from the strongest pruning to the weakest."""
    for min_ratio in _TUNING.pruning_ratios:
        if match := _polish_to_match(goal, model.prune(min_ratio), deadline):
            yield match


def _polish_to_match(
    goal: LocalityGoal, model: LocalModel, deadline: Deadline
) -> LocalModel | None:
    """`model` polished until it matches `goal`, or None if it does not. Its zeros stay zero."""
    loss = KullbackLeibler(goal.table)
    model = polish_local_model(model, loss, _TUNING.polish, lambda _: deadline.is_expired)
    model = model.prune(_TUNING.match_tolerance / 10)
    return model if _matches_goal(goal, model) else None


def _matches_goal(goal: LocalityGoal, model: LocalModel) -> bool:
    max_error = np.abs(model.probabilities() - goal.table).max()
    return bool(max_error <= (goal.tolerance or _TUNING.match_tolerance))


def _certify_rounded_model(goal: LocalityGoal, model: LocalModel) -> Certificate:
    """A certificate for the table of `model` rounded to fractions."""
    denominator = min(10 ** math.ceil(3 - math.log10(goal.tolerance)), _MAX_DENOMINATOR)
    factors = [round_distributions(factor, denominator) for factor in model.factors]
    return build_model_table_certificate(model.network, factors, goal.claim.name)


def _complete_with_moves(claim: Claim, model: LocalModel) -> Iterator[Certificate]:
    """`model` rounded to fractions, with moves that span every direction of the table."""
    factors = [round_distributions(factor, _MAX_DENOMINATOR // 10) for factor in model.factors]
    for step_bound in _TUNING.step_bounds:
        moves, _ = choose_moves(_to_float_model(claim, factors), step_bound=step_bound)
        yield build_model_certificate(claim, factors, moves=moves.tolist())


def _correct_mixture_weights(
    claim: Claim, strategies: Strategies, weights: FloatArray
) -> Iterator[Certificate]:
    """Round `weights`, then correct the largest ones whose strategies are linearly independent."""
    surd_tables = _get_surd_tables(claim)
    tables = strategies.build_table_matrix().toarray()
    scaled_tables = tables * (weights / weights.max()).clip(_TUNING.min_pivot_weight)
    _, pivots, rank, _ = dpstrf(scaled_tables.T @ scaled_tables)
    basis = pivots[:rank] - 1
    vertices = tables.astype(int)

    # [strategy, radicand]
    exact_weights = np.zeros((len(weights), len(surd_tables)), object)
    exact_weights[:, 0] = round_distributions(weights, _MAX_DENOMINATOR)
    numerators = (exact_weights[:, 0] * _MAX_DENOMINATOR).astype(np.int64)
    residuals = np.column_stack([table.ravel() for table in surd_tables.values()])
    residuals[:, 0] -= (vertices @ numerators).astype(object) * Fraction(1, _MAX_DENOMINATOR)
    corrections = solve_exactly(vertices[:, basis], residuals)
    if corrections is None:
        return
    exact_weights[basis] += corrections

    surd_weights = dict(zip(surd_tables, exact_weights.T, strict=True))
    network = strategies.network
    source_index = list(network.sources).index(str(find_common_source(network)))
    factors = cast(Sequence[FractionArray], strategies.build_model(surd_weights.pop(1)).factors)
    yield from _certify_exact_model(claim, factors, source_index, surd_weights)


def _correct_responses(
    claim: Claim, model: LocalModel, denominator: int, fixed_counts: Sequence[int] | None = None
) -> Iterator[Certificate]:
    """Round `model`, then correct each party's response in turn by an exact linear solve.

    The table is linear in one party's response, which is made to fit every event that the later
    parties cannot affect. Only the last party's response may contain square roots.

    Args:
        fixed_counts: For each source, the number of leading symbols whose responses are fixed.
    """
    network = claim.network
    surd_tables = _get_surd_tables(claim)
    parties = sort_parties(network) if fixed_counts else sort_parties_by_freedom(model)
    first_free = dict(zip(network.sources, fixed_counts or [0] * len(network.sources), strict=True))
    factors = [round_weights(model, source, denominator) for source in network.sources]
    factors += [round_distributions(response, denominator) for response in model.responses.values()]
    for position, party in enumerate(parties):
        later_parties = parties[position + 1 :]
        factor_index = len(network.sources) + network.parties.index(party)
        is_free = np.zeros(factors[factor_index].shape, bool)
        is_free[tuple(slice(first_free[s], None) for s in network.sources_of(party))] = True
        float_model = _to_float_model(claim, factors)
        events = find_invariant_events(float_model, later_parties)
        moves, _ = choose_moves(float_model, events, {factor_index: is_free})
        effects, scale = compute_exact_effects(network, factors, factor_index, moves)
        residual_tables = surd_tables | {1: surd_tables[1] - compute_exact_table(network, factors)}
        residuals = np.column_stack([table.ravel() * scale for table in residual_tables.values()])
        # [move, radicand]
        step_sizes = solve_exactly(
            np.array([effects[event].sum(0) for event in events]),
            np.array([residuals[event].sum(0) for event in events]),
        )
        if step_sizes is None or (later_parties and step_sizes[:, 1:].any()):
            return
        factors = apply_moves(factors, moves, step_sizes[:, 0])

    zeros = [np.zeros(factor.shape, object) for factor in factors]
    assert step_sizes is not None
    surd_terms = {
        radicand: apply_moves(zeros, moves, step_sizes[:, column])[factor_index]
        for column, radicand in enumerate(surd_tables)
        if radicand != 1
    }
    yield from _certify_exact_model(claim, factors, factor_index, surd_terms)


def _get_surd_tables(claim: Claim) -> dict[int, FractionArray]:
    """The claim's table as Σ √n · tables[n], with the rational part n = 1 first."""
    return dict(sorted((claim.surds or {1: claim.table}).items()))


def _certify_exact_model(
    claim: Claim,
    factors: Sequence[FractionArray],
    factor_index: int,
    surd_terms: Mapping[int, FractionArray],
) -> Iterator[Certificate]:
    """The certificate of a model whose factor `factor_index` also has the terms √n · surd_terms[n].

    Yields nothing if a number exceeds `_MAX_INTEGER_BITS`.
    """
    numbers = np.concatenate([*factors, *surd_terms.values()], axis=None)
    if max(abs(x.numerator) + x.denominator for x in numbers).bit_length() > _MAX_INTEGER_BITS:
        return
    surds = {str(n): term.astype(str).tolist() for n, term in surd_terms.items()}
    evidence = {"irrational": {"factor": factor_index, "surds": surds}} if surds else {}
    yield build_model_certificate(claim, factors, **evidence)


def _to_float_model(claim: Claim, factors: Sequence[FractionArray]) -> LocalModel:
    return LocalModel(claim.network, [factor.astype(float) for factor in factors])
