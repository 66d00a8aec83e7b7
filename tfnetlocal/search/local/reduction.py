"""Greedy simplification of a local model: first fewer symbols, then fewer random choices.

Each step simplifies the model and polishes it. The step is accepted if the objective returns to
its limit. Since this is greedy, a smaller model may exist.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tfnetlocal.core.choices import Effort
from tfnetlocal.core.context import RunContext
from tfnetlocal.core.types import BoolArray, FloatArray
from tfnetlocal.networks.canonical import canonicalize_model, compute_response_distances
from tfnetlocal.networks.contraction import unflatten_like
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.search.local.polish import polish_local_model
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.optimizers import StoppingCriterion


@dataclass(frozen=True)
class _ReductionTuning:
    # Consecutive failures after which a source keeps its symbols.
    max_merge_failures: Mapping[Effort, int]
    # Consecutive failures after which the model keeps its random choices.
    max_pruning_failures: Mapping[Effort, int]
    # An attempt with `min_restart_noise` or more leaves the model's local minimum. Unless the limit
    # is a match, that noise is not tried again on a source once it ends with this many times the
    # smallest excess over the limit.
    max_restart_excess_ratio: Mapping[Effort, float]
    min_restart_noise: float = 0.3
    # The weight of a random model that is mixed in before the polish, cycled over the attempts.
    noise_levels: tuple[float, ...] = (0, 0.02, 0.3, 0, 1, 0.3)
    negligible_probability: float = 1e-12
    # Applies to the objective's excess over the limit, and not to the objective itself.
    restoring_polish: StoppingCriterion = field(default=StoppingCriterion(200, 0.4, window_size=10))
    final_polish: StoppingCriterion = field(default=StoppingCriterion(200, 1e-8))


_TUNING = _ReductionTuning(
    max_merge_failures={"quick": 3, "normal": 12, "deep": 100},
    max_pruning_failures={"quick": 20, "normal": 120, "deep": 2000},
    max_restart_excess_ratio={"quick": 100, "normal": 100, "deep": math.inf},
)


@dataclass(frozen=True)
class ModelReducer:
    """Simplifies models while `objective` stays at or below `limit`."""

    objective: Objective
    limit: float
    context: RunContext

    def iter_simpler_models(self, model: LocalModel) -> Iterator[LocalModel]:
        """Yield successively simpler models, so that the caller can stop at any of them."""
        model = canonicalize_model(model)
        model = self._restore_objective(model) or model
        yield model
        for reduce_model in (self._reduce_symbols, self._reduce_random_choices):
            for simpler_model in reduce_model(model):
                model = simpler_model
                yield model
        polished_model = polish_local_model(
            model, self.objective, _TUNING.final_polish, lambda _: self.context.deadline.is_expired
        ).prune_outputs(_TUNING.negligible_probability)
        is_as_simple = count_random_choices(polished_model) <= count_random_choices(model)
        if is_as_simple and self._compute_excess(polished_model) <= 0:
            model = polished_model
        yield canonicalize_model(model)

    def _reduce_symbols(self, model: LocalModel) -> Iterator[LocalModel]:
        """Always reduce the largest reducible source, which keeps the symbol counts balanced."""
        reducible_sources = list(model.network.sources)
        while reducible_sources and not self.context.deadline.is_expired:
            source = max(reducible_sources, key=lambda name: len(model.weights[name]))
            if simpler_model := self._merge_symbols(model, source):
                model = canonicalize_model(simpler_model)
                yield model
            else:
                reducible_sources.remove(source)

    def _merge_symbols(self, model: LocalModel, source: str) -> LocalModel | None:
        """A model within `limit` with fewer symbols of `source`, or None if none is found."""
        min_excess = math.inf
        noise_limit = math.inf
        for smaller_model, noise in self._propose_merges(model, source):
            if self.context.deadline.is_expired:
                break
            if noise >= noise_limit:
                continue
            polished_model = self._polish_to_limit(smaller_model)
            excess = self._compute_excess(polished_model)
            if excess <= 0:
                return polished_model
            min_excess = min(min_excess, excess)
            max_excess = _TUNING.max_restart_excess_ratio[self.context.effort] * min_excess
            is_restart = noise >= _TUNING.min_restart_noise
            if is_restart and min_excess < abs(self.limit) and excess > max_excess:
                noise_limit = noise
        return None

    def _propose_merges(self, model: LocalModel, source: str) -> Iterator[tuple[LocalModel, float]]:
        """Models with fewer symbols of `source`, each with its noise level: many pairs
        merged first, then single pairs."""
        pairs = _rank_symbol_pairs(model, source)
        if not pairs:
            return
        symbol_count = len(model.weights[source])
        pair_count = symbol_count // 4
        while pair_count > 1:
            yield model.merge_symbols(source, _group_symbols(symbol_count, pairs, pair_count)), 0
            pair_count //= 4
        for attempt in range(_TUNING.max_merge_failures[self.context.effort]):
            pair = pairs[attempt // 2 % len(pairs)]
            smaller_model = model.merge_symbols(source, _group_symbols(symbol_count, [pair], 1))
            noise = _TUNING.noise_levels[attempt % len(_TUNING.noise_levels)]
            yield self._add_noise(smaller_model, noise), noise

    def _add_noise(self, model: LocalModel, noise: float) -> LocalModel:
        factors = []
        for factor in model.factors:
            random_factor = self.context.rng.dirichlet(np.ones(factor.shape[-1]), factor.shape[:-1])
            factors.append((1 - noise) * factor + noise * random_factor)
        return LocalModel(model.network, factors)

    def _reduce_random_choices(self, model: LocalModel) -> Iterator[LocalModel]:
        """Zero the least probable outputs, in batches that grow on success and else shrink."""
        source_count = len(model.symbols)
        is_required = np.zeros(sum(table.size for table in model.responses.values()), bool)
        batch_size = len(is_required)
        failure_count = 0
        max_failures = _TUNING.max_pruning_failures[self.context.effort]
        while failure_count < max_failures and not self.context.deadline.is_expired:
            responses = model.factors[source_count:]
            entries = np.concatenate(responses, axis=None)
            is_mode = np.concatenate([_mask_modes(table) for table in responses], axis=None)
            removable = np.flatnonzero((entries > 0) & ~is_mode & ~is_required)
            if not len(removable):
                return
            batch = removable[np.argsort(entries[removable], kind="stable")][:batch_size]
            entries[batch] = 0
            factors = [*model.factors[:source_count], *unflatten_like(entries, responses)]
            simpler_model = self._restore_objective(
                LocalModel(model.network, factors).prune_outputs(_TUNING.negligible_probability)
            )
            if simpler_model and count_random_choices(simpler_model) < count_random_choices(model):
                batch_size = 2 * len(batch)
                failure_count = 0
                model = simpler_model
                yield model
            else:
                batch_size = max(len(batch) // 4, 1)
                failure_count += 1
                is_required[batch] = len(batch) == 1

    def _restore_objective(self, model: LocalModel) -> LocalModel | None:
        """`model` polished until the objective is within `limit`, or None if that fails."""
        polished_model = self._polish_to_limit(model)
        return polished_model if self._compute_excess(polished_model) <= 0 else None

    def _polish_to_limit(self, model: LocalModel) -> LocalModel:
        """`model` polished until the objective is within `limit`, or stalls."""
        criterion = _TUNING.restoring_polish
        excesses: list[float] = []

        def should_stop(value: float) -> bool:
            excesses.append(value - self.limit)
            is_above_limit = 0 < excesses[-1] < np.inf
            return (
                not is_above_limit
                or criterion.is_stalled(excesses)
                or self.context.deadline.is_expired
            )

        step_limit = StoppingCriterion(criterion.max_steps, min_relative_decrease=0)
        polished_model = polish_local_model(model, self.objective, step_limit, should_stop)
        # The polish leaves tiny probabilities in place of zeros.
        pruned_model = polished_model.prune_outputs(_TUNING.negligible_probability)
        return pruned_model if self._compute_excess(pruned_model) <= 0 else polished_model

    def _compute_excess(self, model: LocalModel) -> float:
        return self.objective(model.probabilities()) - self.limit


def count_random_choices(model: LocalModel) -> int:
    """The number of possible outputs beyond one for each party's input; 0 if deterministic."""
    return sum(
        int(np.count_nonzero(table)) - table.size // table.shape[-1]
        for table in model.responses.values()
    )


def _mask_modes(response: FloatArray) -> BoolArray:
    """True at the most probable output of each distribution."""
    return np.asarray(np.eye(response.shape[-1], dtype=bool)[response.argmax(-1)])


def _rank_symbol_pairs(model: LocalModel, source: str) -> list[list[int]]:
    """Pairs of symbols, sorted by how much merging them changes the table.

    The change is about w w' / (w + w') times the two largest response distances among the parties.
    A difference in only one party's response becomes that party's local randomness.
    """
    weights = model.weights[source]
    distance_products = np.sort(compute_response_distances(model, source), axis=0)[-2:].prod(0)
    changes = distance_products / np.add.outer(1 / weights, 1 / weights)
    pairs = np.transpose(np.triu_indices(len(weights), 1))
    return list(pairs[np.argsort(changes[*pairs.T], kind="stable")].tolist())


def _group_symbols(symbol_count: int, pairs: list[list[int]], max_pairs: int) -> list[list[int]]:
    """Partition the symbols into the first `max_pairs` disjoint `pairs`, and singletons."""
    unpaired = set(range(symbol_count))
    groups = []
    for pair in pairs:
        if unpaired.issuperset(pair):
            unpaired.difference_update(pair)
            groups.append(pair)
            if len(groups) == max_pairs:
                break
    return groups + [[symbol] for symbol in sorted(unpaired)]
