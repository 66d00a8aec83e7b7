"""The polish of a model with one source, continued with the strategies that it lacks.

The polish stalls once the weights of too many symbols have reached zero. With one source the local
set is a polytope, so the vertex that is best for the gradient shows whether a convex objective can
still fall, and gives the symbol to add: a step of Frank and Wolfe.
"""

import numpy as np

from tfnetlocal.core.context import Deadline
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.strategy_oracle import StrategyOracle
from tfnetlocal.search.local.polish import polish_local_model
from tfnetlocal.search.local.starts import compute_effective_weights
from tfnetlocal.search.losses import MATCH_DISTANCE
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.optimizers import StopCallback, StoppingCriterion

_POLISH = StoppingCriterion(100, 1e-7)
_MAX_ADDED_STRATEGIES = 12
_MIN_RELATIVE_GAP = 1e-4
_NEW_WEIGHT = 0.01
_SCORE_SCALE = 2**40


def polish_with_strategies(
    model: LocalModel, objective: Objective, should_stop: StopCallback
) -> LocalModel:
    """A model at least as good as `model`, whose only source feeds every party."""
    oracle = StrategyOracle(model.network)
    model = polish_local_model(model, objective, _POLISH, should_stop)
    for _ in range(_MAX_ADDED_STRATEGIES):
        table = model.probabilities()
        value = objective(table)
        gradient = objective.compute_derivatives(table)[0]
        is_done = should_stop(value) or objective.compute_distance(table) <= MATCH_DISTANCE
        if is_done or not 0 < np.abs(gradient).max() < np.inf:
            break
        scores = np.rint(-_SCORE_SCALE * gradient.ravel() / np.abs(gradient).max()).astype(np.int64)
        strategy = oracle.find_best_strategy(scores, Deadline()).build_model(np.ones(1))
        gap = np.vdot(gradient, table - strategy.probabilities())
        if gap <= _MIN_RELATIVE_GAP * (abs(value) + objective.scale):
            break
        extended_model = _replace_lightest_symbol(model, strategy)
        extended_model = polish_local_model(extended_model, objective, _POLISH, should_stop)
        if not objective(extended_model.probabilities()) < value:
            break
        model = extended_model
    return model


def _replace_lightest_symbol(model: LocalModel, strategy: LocalModel) -> LocalModel:
    factors = [factor.copy() for factor in [*compute_effective_weights(model), *model.factors[1:]]]
    index = factors[0].argmin()
    for factor, strategy_factor in zip(factors, strategy.factors, strict=True):
        factor[index] = strategy_factor[0]
    factors[0][index] = _NEW_WEIGHT
    return LocalModel(model.network, factors)
