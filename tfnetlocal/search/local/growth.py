"""Matching a large table with a small model, which gains symbols while that lowers the distance.

Float32 descents cannot resolve a large table's weak correlations among many parties, and the
polish can solve its steps exactly only for a small model. Such a model stalls when the weights of
symbols reach zero, so each round replaces those symbols and adds a few.
"""

from dataclasses import dataclass, field

import numpy as np

from tfnetlocal.networks.contraction import SymbolCounts
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.network import Network
from tfnetlocal.search.local import starts
from tfnetlocal.search.local.polish import can_solve_directly, polish_local_model
from tfnetlocal.search.method import SearchProblem
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.optimizers import StoppingCriterion
from tfnetlocal.search.population import NEAR_DISTANCE
from tfnetlocal.search.sizing import count_parameters
from tfnetlocal.search.tracker import SearchCandidate


@dataclass(frozen=True)
class _GrowthTuning:
    symbols_by_round: tuple[int, ...] = (5, 6, 7, 8, 10, 12, 14, 16)
    min_symbols: int = 3
    # A model with `parameters_per_entry` parameters for each table entry converges fast. If
    # `skip_to_symbols` symbols give that many, the rounds with fewer symbols are skipped.
    parameters_per_entry: int = 2
    skip_to_symbols: int = 8
    noise: float = 0.03
    far_polish: StoppingCriterion = field(default=StoppingCriterion(60, 0.3))
    near_polish: StoppingCriterion = field(default=StoppingCriterion(200, 0.05))
    # A round fails unless it divides the distance by this. Failures are allowed only near a match.
    min_distance_ratio: float = 2
    max_failures_near_match: int = 2


_TUNING = _GrowthTuning()


def grow_model(
    problem: SearchProblem,
    objective: Objective,
    max_symbols: SymbolCounts,
    rng: np.random.Generator,
) -> LocalModel | None:
    """The best model of at most `max_symbols`, or None if even a small one is too costly."""
    network = problem.network
    best: SearchCandidate[LocalModel] | None = None
    failure_count = 0
    for symbol_count in _plan_rounds(network, max_symbols):
        symbols = _choose_solvable_symbols(network, max_symbols, symbol_count)
        if symbols is None:
            break
        if best is None:
            amplitudes = starts.sample_amplitudes(network, symbols, rng)
        else:
            amplitudes = starts.perturb_amplitudes(
                starts.resize_model(best.model, symbols, rng), _TUNING.noise, rng
            )
        candidate = _polish_round(problem, objective, starts.decode_amplitudes(network, amplitudes))
        if best is not None and candidate.distance > best.distance / _TUNING.min_distance_ratio:
            failure_count += 1
        if best is None or candidate.distance < best.distance:
            best = candidate
        max_failures = _TUNING.max_failures_near_match if best.distance < NEAR_DISTANCE else 0
        if problem.tracker.is_finished or failure_count > max_failures:
            break
    return None if best is None else best.model


def _plan_rounds(network: Network, max_symbols: SymbolCounts) -> list[int]:
    """The number of symbols per source in each round."""
    parameter_count = count_parameters(network, _clip_symbols(max_symbols, _TUNING.skip_to_symbols))
    if parameter_count < _TUNING.parameters_per_entry * network.size:
        return list(_TUNING.symbols_by_round)
    return [count for count in _TUNING.symbols_by_round if count >= _TUNING.skip_to_symbols]


def _polish_round(
    problem: SearchProblem, objective: Objective, model: LocalModel
) -> SearchCandidate[LocalModel]:
    """Polish `model`, and polish it for longer if that brings it near a match."""
    for criterion in (_TUNING.far_polish, _TUNING.near_polish):
        model = polish_local_model(
            model, objective, criterion, lambda _: problem.tracker.is_finished
        )
        candidate = SearchCandidate.from_model(model, problem.objective)
        problem.tracker.submit_candidate(candidate, 0)
        if candidate.distance > NEAR_DISTANCE:
            break
    return candidate


def _choose_solvable_symbols(
    network: Network, max_symbols: SymbolCounts, max_count: int
) -> SymbolCounts | None:
    """The most symbols, up to `max_count` per source, for which the polish solves directly."""
    for count in range(max_count, _TUNING.min_symbols - 1, -1):
        symbols = _clip_symbols(max_symbols, count)
        if can_solve_directly(network.size, count_parameters(network, symbols)):
            return symbols
    return None


def _clip_symbols(symbols: SymbolCounts, max_count: int) -> SymbolCounts:
    return tuple(min(count, max_count) for count in symbols)
