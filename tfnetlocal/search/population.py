"""An adaptive search over many short descents of one Keras model.

1. Polish the initial models and an initial guess. An easy target ends here, before the backend is
   imported.
2. Descend from small random starts, mostly of the kinds that have done best. Each begins a lineage.
3. Perturb the best lineages until they stop improving, with more symbols if they need them.
4. Stop once several lineages have reached the best value, or the budget is spent, and polish.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.core.choices import Effort
from tfnetlocal.core.devices import choose_gpu
from tfnetlocal.core.result import SearchEvidence
from tfnetlocal.networks.network import Network
from tfnetlocal.search.lineages import Lineage, ThompsonSampler, count_hits
from tfnetlocal.search.method import Method, SearchProblem, SearchRole
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.optimizers import StopCallback, StoppingCriterion
from tfnetlocal.search.symmetry import ModelSymmetry
from tfnetlocal.search.tracker import SearchCandidate, SearchModel

if TYPE_CHECKING:
    from tfnetlocal.search.keras.model import NetworkModel

KerasWeights = list[NDArray[Any]]
"""Values for a Keras model's `weights`, in their order, in float32 or float64."""

# Float32 descents converge slowly below this distance, where the polish may still reach a match.
NEAR_DISTANCE = 5e-4
# On larger tables a polish costs many descents, so only the first and the final best get one.
MAX_CHEAP_POLISH_ENTRIES = 300


@dataclass(frozen=True)
class _PopulationTuning:
    max_lineage_count: int = 512
    # After the first restarts, this fraction of each generation is still restarts.
    restart_fraction: float = 1 / 4
    children_per_lineage: int = 3
    # A lineage ends after consecutive failures: `failures_per_lead` times the ratio of the best
    # restart's squared distance to its own, within this range.
    failure_count_range: tuple[int, int] = (6, 90)
    failures_per_lead: float = 3
    # A child fails unless it gains this fraction of its lineage's lead over the best restart.
    min_gain_fraction: float = 0.01
    # The best lineage has converged after this many failures.
    converged_failure_count: int = 2
    # A larger model costs a compilation, so the first generations of children do without.
    generations_before_growth: int = 3
    # If perturbations have lowered the distance of the best restart below `promising_ratio` of it,
    # a match may be near, and the budget is multiplied by `budget_extension`.
    promising_ratio: float = 0.7
    budget_extension: float = 5
    # A standalone search on a GPU has this many times the descents in each generation.
    gpu_width: int = 16
    initial_model_polish: StoppingCriterion = field(default=StoppingCriterion(40, 0.01))
    initial_guess_polish: StoppingCriterion = field(default=StoppingCriterion(30, 0.05))
    matching_polish: StoppingCriterion = field(default=StoppingCriterion(150, 0.3))
    short_matching_polish: StoppingCriterion = field(default=StoppingCriterion(40, 0.3))
    final_min_relative_decrease: float = 1e-6


_TUNING = _PopulationTuning()


@dataclass(frozen=True)
class SearchPlan:
    """The budget of a search.

    Attributes:
        restart_count: Descents from random starts before any model is perturbed.
        budget: The most work, in units of the cost of one restart.
        generation_size: The descents that run together. The results do not depend on their order.
        required_hits: The search stops once this many lineages have reached the best value.
        steps: Adam steps from a random start.
        perturbed_steps: Adam steps from a perturbed model.
        polish_steps: The maximum number of steps of the final polish.
    """

    restart_count: int
    budget: float
    generation_size: int
    required_hits: float
    steps: int
    perturbed_steps: int
    polish_steps: int = 300

    def scale_descents(self, factor: float) -> SearchPlan:
        """This plan with `factor` times as many descents, in about as many generations."""
        return replace(
            self,
            restart_count=math.ceil(self.restart_count * factor),
            budget=self.budget * factor,
            generation_size=2 * math.ceil(self.generation_size * factor / 2),
        )


@dataclass(frozen=True, eq=False)
class DescentStart:
    """The initial weights and hyperparameters of one descent.

    Attributes:
        learning_rate: One for all `weights`, or one for each array.
        weight_decay: Stops amplitudes from growing, which would shrink the effective learning rate.
        beta_2: The decay rate of Adam's second moment. A low one keeps the steps noisy enough to
            leave shallow minima until the rate is annealed.
        symmetry: One under which `weights` are invariant.
    """

    weights: KerasWeights
    learning_rate: float | Sequence[float]
    weight_decay: float = 0.0
    beta_2: float = 0.99
    symmetry: ModelSymmetry | None = None
    step_count: int = 0


type StartSampler = Callable[[np.random.Generator], DescentStart]


class PopulationMethod[ModelT: SearchModel](Method[ModelT]):
    """A method that defines how to build, initialize and polish models for a `Population`.

    Its hooks are called from several threads, on its stages, which must be hashable.
    """

    @abstractmethod
    def plan_search(self, problem: SearchProblem) -> SearchPlan:
        """The budget for the problem's effort and role."""

    @abstractmethod
    def build_keras_model(self, network: Network) -> NetworkModel:
        """A new Keras model."""

    @abstractmethod
    def list_start_samplers(self, problem: SearchProblem) -> Sequence[StartSampler]:
        """A sampler for each kind of random start."""

    @abstractmethod
    def perturb_model(
        self, model: ModelT, symmetry: ModelSymmetry | None, rng: np.random.Generator
    ) -> DescentStart:
        """A start near `model`, which is invariant under `symmetry`."""

    @abstractmethod
    def decode_weights(self, network: Network, weights: KerasWeights) -> ModelT:
        """The model that these Keras `weights` encode."""

    def list_stages(self, problem: SearchProblem) -> Sequence[Self]:
        """This method with each of its sizes fixed, the smallest first."""
        return [self.resolve_sizes(problem.network, problem.initial_models)]

    def is_saturated(self, model: ModelT) -> bool:
        """Whether `model` needs a larger stage than this one."""
        return False

    def estimate_step_cost(self, network: Network) -> float:
        """The time of a step, relative to that of the other stages."""
        return 1

    def guess_model(self, problem: SearchProblem, rng: np.random.Generator) -> ModelT | None:
        """A model to polish before any descent."""
        return None

    def finish_descent(self, problem: SearchProblem, model: ModelT) -> ModelT:
        """The model with which a descent competes, from the one that Adam reached."""
        return model

    def compact_model(self, model: ModelT) -> ModelT:
        """A model near `model`, without the parts that it hardly uses."""
        return model

    def polish_model(
        self,
        model: ModelT,
        objective: Objective,
        criterion: StoppingCriterion,
        should_stop: StopCallback,
    ) -> ModelT:
        """A model at least as good as `model`, from a float64 optimizer."""
        return model

    def run(self, problem: SearchProblem) -> None:
        Population(self, problem).evolve()


AnyPopulationMethod = PopulationMethod[Any]


def choose_search_gpu(effort: Effort, role: SearchRole = "alone") -> str | None:
    """The GPU on which searches of this `effort` and `role` run their descents, if any."""
    return choose_gpu(is_faster=effort == "deep" and role == "alone")


@dataclass(frozen=True, eq=False)
class _Trial:
    """One descent: a restart of the kind `option`, or a child of `parent`, symmetric if 1."""

    parent: Lineage | None
    option: int
    stage: int
    rng: np.random.Generator


class Population[ModelT: SearchModel]:
    """The lineages of one search. Results do not depend on how threads are scheduled."""

    def __init__(self, method: PopulationMethod[ModelT], problem: SearchProblem) -> None:
        self._stages = method.list_stages(problem)
        self._method = self._stages[-1]
        self._problem = problem
        self._objective = problem.objective
        self._tracker = problem.tracker
        self._plan = method.plan_search(problem)
        self._is_polish_cheap = problem.network.size <= MAX_CHEAP_POLISH_ENTRIES
        self._gpu: str | None = None
        # Sorted by value between generations.
        self._lineages: list[Lineage] = []
        self._start_count = 0
        self._restart_values: list[tuple[float, int]] = []
        self._best_restart_distance = math.inf
        self._child_sampler = ThompsonSampler(2)
        self._spent_budget = 0.0

    def evolve(self) -> None:
        problem = self._problem
        self._add_lineages(self._polish_initial_model, problem.initial_models)
        if self._plan.restart_count and not self._is_finished:
            guess = self._method.guess_model(problem, problem.rng.spawn(1)[0])
            self._add_lineages(self._polish_guess, [] if guess is None else [guess])
        if self._plan.steps and not self._is_finished:
            self._gpu = choose_search_gpu(problem.effort, problem.role)
        if self._gpu and problem.role == "alone":
            self._plan = self._plan.scale_descents(_TUNING.gpu_width)

        plan = self._plan
        while not self._lineages or (
            len(self._restart_values) < plan.restart_count and not self._is_finished
        ):
            remaining_count = max(plan.restart_count - len(self._restart_values), 1)
            self._run_generation(min(remaining_count, plan.generation_size), [])
        if plan.restart_count and self._has_budget and not self._is_polish_cheap:
            self._polish_best_lineages(self._match_if_near, 2)

        generation_count = 0
        while self._has_budget and not self._is_finished and not self._is_confirmed:
            if generation_count >= _TUNING.generations_before_growth:
                self._grow_lineages()
            parents = self._choose_parents()
            if not parents and not plan.restart_count:
                break
            self._run_generation(
                plan.generation_size - len(parents) if plan.restart_count else 0, parents
            )
            generation_count += 1
        hit_count = min(count_hits(self._lineages, self._objective.scale), plan.required_hits)
        self._polish_best_lineages(self._polish_finalist, max(int(hit_count), 2))

    @property
    def _is_finished(self) -> bool:
        return bool(self._lineages) and self._tracker.is_finished

    @property
    def _budget(self) -> float:
        distance = self._lineages[0].best.distance
        is_promising = distance < _TUNING.promising_ratio * self._best_restart_distance < math.inf
        return self._plan.budget * (_TUNING.budget_extension if is_promising else 1)

    @property
    def _has_budget(self) -> bool:
        return self._spent_budget < self._budget

    @property
    def _is_confirmed(self) -> bool:
        """Whether enough lineages agree, and neither perturbations nor more symbols may help."""
        best = self._lineages[0]
        return (
            count_hits(self._lineages, self._objective.scale) >= self._plan.required_hits
            and best.failure_count >= _TUNING.converged_failure_count
            and not self._needs_growth(best)
        )

    @cached_property
    def _start_samplers(self) -> Sequence[StartSampler]:
        return self._stages[0].list_start_samplers(self._problem)

    def _needs_growth(self, lineage: Lineage) -> bool:
        is_largest = lineage.stage == len(self._stages) - 1
        return not is_largest and self._stages[lineage.stage].is_saturated(lineage.best.model)

    def _grow_lineages(self) -> None:
        """Move saturated lineages to their next stage, but none beyond the largest in use unless
        it is the best lineage."""
        max_stage = max(lineage.stage for lineage in self._lineages)
        for lineage in self._lineages[: self._plan.generation_size]:
            may_grow = lineage is self._lineages[0] or lineage.stage < max_stage
            if may_grow and self._needs_growth(lineage):
                lineage.stage += 1
                lineage.failure_count = 0
                max_stage = max(max_stage, lineage.stage)

    def _compute_max_failure_count(self, lineage: Lineage) -> float:
        """The further a lineage is ahead of every restart, the more attempts it is worth."""
        distance = lineage.best.distance
        min_count, max_count = _TUNING.failure_count_range
        if lineage.best.value == math.inf:
            return 0
        if not 0 < distance < self._best_restart_distance < math.inf:
            return min_count
        count = _TUNING.failures_per_lead * (self._best_restart_distance / distance) ** 2
        return min(max(count, min_count), max_count)

    def _choose_parents(self) -> list[Lineage]:
        """A parent for each child of the next generation: the best lineages that still improve."""
        child_count = self._plan.generation_size
        if self._plan.restart_count:
            child_count -= int(child_count * _TUNING.restart_fraction)
        active_lineages = [
            lineage
            for lineage in self._lineages
            if lineage.failure_count < self._compute_max_failure_count(lineage)
        ]
        selected = active_lineages[: math.ceil(child_count / _TUNING.children_per_lineage)]
        return (selected * _TUNING.children_per_lineage)[:child_count]

    def _run_generation(self, restart_count: int, parents: Sequence[Lineage]) -> None:
        rng = self._problem.rng
        trials = []
        for parent in parents:
            option = self._child_sampler.choose_option(rng) if parent.symmetry else 0
            trials.append(_Trial(parent, option, parent.stage, rng.spawn(1)[0]))
        if restart_count:
            sampler = ThompsonSampler.from_values(len(self._start_samplers), self._restart_values)
            for trial_rng in rng.spawn(restart_count):
                trials.append(_Trial(None, sampler.choose_option(rng), 0, trial_rng))
        # Every child starts from its parent's model as it is now.
        models = [trial.parent.best.model if trial.parent else None for trial in trials]
        for trial, (start, candidate) in zip(trials, self._run_trials(trials, models), strict=True):
            self._record_trial(trial, start, candidate)
            if self._tracker.is_finished:
                break
        self._rank_lineages()

    def _run_trials(
        self, trials: Sequence[_Trial], models: Sequence[ModelT | None]
    ) -> Iterable[tuple[DescentStart, SearchCandidate[ModelT]]]:
        problem = self._problem
        if self._gpu is None:
            return problem.map(self._run_trial_on_thread, trials, models)
        from tfnetlocal.search.descent import run_batched_descents

        starts = list(map(self._create_start, trials, models, strict=True))
        weights: dict[_Trial, KerasWeights] = {}
        for index, stage in enumerate(self._stages):
            batch = {
                trial: start
                for trial, start in zip(trials, starts, strict=True)
                if trial.stage == index
            }
            if batch:
                results = run_batched_descents(stage, problem, list(batch.values()), self._gpu)
                weights.update(zip(batch, results, strict=True))
        candidates = problem.map(self._evaluate_trial, trials, map(weights.get, trials))
        return zip(starts, candidates, strict=True)

    def _run_trial_on_thread(
        self, trial: _Trial, model: ModelT | None
    ) -> tuple[DescentStart, SearchCandidate[ModelT]]:
        start = self._create_start(trial, model)
        weights = start.weights
        if start.step_count:
            from tfnetlocal.search.descent import run_descent

            weights = run_descent(self._stages[trial.stage], self._problem, start)
        return start, self._evaluate_trial(trial, weights)

    def _create_start(self, trial: _Trial, model: ModelT | None) -> DescentStart:
        if trial.parent is None or model is None:
            start = self._start_samplers[trial.option](trial.rng)
            return replace(start, step_count=self._plan.steps)
        symmetry = trial.parent.symmetry if trial.option else None
        start = self._stages[trial.stage].perturb_model(model, symmetry, trial.rng)
        return replace(start, step_count=self._plan.perturbed_steps)

    def _evaluate_trial(self, trial: _Trial, weights: KerasWeights) -> SearchCandidate[ModelT]:
        stage = self._stages[trial.stage]
        model = stage.decode_weights(self._problem.network, weights)
        model = stage.finish_descent(self._problem, model)
        candidate = SearchCandidate.from_model(model, self._objective)
        return self._match_if_near(candidate) if self._is_polish_cheap else candidate

    def _record_trial(
        self, trial: _Trial, start: DescentStart, candidate: SearchCandidate[ModelT]
    ) -> None:
        network = self._problem.network
        step_cost = self._stages[trial.stage].estimate_step_cost(network)
        step_ratio = start.step_count / self._plan.steps if self._plan.steps else 1
        self._spent_budget += step_ratio * step_cost / self._stages[0].estimate_step_cost(network)
        if trial.parent is None:
            self._lineages.append(Lineage(candidate, symmetry=start.symmetry))
            self._start_count += 1
            self._restart_values.append((candidate.value, trial.option))
            self._best_restart_distance = min(self._best_restart_distance, candidate.distance)
        else:
            restart_value, _ = min(self._restart_values, default=(-math.inf, 0))
            min_gain = _TUNING.min_gain_fraction * (restart_value - trial.parent.best.value)
            is_gain = trial.parent.submit_child(candidate, self._objective.scale, min_gain)
            if trial.parent.symmetry:
                self._child_sampler.record_trial(trial.option, is_success=is_gain)
        self._submit_candidate(candidate)

    def _submit_candidate(self, candidate: SearchCandidate[ModelT]) -> None:
        self._tracker.submit_candidate(candidate, self._spent_budget / max(self._budget, 1))

    def _rank_lineages(self) -> None:
        self._lineages.sort(key=lambda lineage: lineage.best.value)
        del self._lineages[_TUNING.max_lineage_count :]
        if self._lineages:
            hit_count = count_hits(self._lineages, self._objective.scale)
            self._tracker.evidence = SearchEvidence(self._start_count, hit_count)

    def _map_until_finished[T](
        self, function: Callable[[T], SearchCandidate[ModelT]], items: Sequence[T]
    ) -> Iterator[SearchCandidate[ModelT]]:
        if self._is_finished:
            return
        for candidate in self._problem.map(function, items):
            yield candidate
            self._submit_candidate(candidate)
            if self._tracker.is_finished:
                return

    def _add_lineages(
        self, polish: Callable[[ModelT], SearchCandidate[ModelT]], models: Sequence[ModelT]
    ) -> None:
        for candidate in self._map_until_finished(polish, models):
            lineage = Lineage(candidate)
            # An initial model must not lose symbols, but a guess grows like any restart.
            while models is self._problem.initial_models and self._needs_growth(lineage):
                lineage.stage += 1
            self._lineages.append(lineage)
            self._start_count += 1
        self._rank_lineages()

    def _polish_best_lineages(
        self, polish: Callable[[SearchCandidate[ModelT]], SearchCandidate[ModelT]], count: int
    ) -> None:
        candidates = [lineage.best for lineage in self._lineages[:count]]
        for index, candidate in enumerate(self._map_until_finished(polish, candidates)):
            self._lineages[index].best = candidate
        self._rank_lineages()

    def _polish_model(
        self, model: ModelT, objective: Objective, criterion: StoppingCriterion
    ) -> SearchCandidate[ModelT]:
        polished_model = self._method.polish_model(
            model, objective, criterion, lambda _: self._tracker.is_finished
        )
        return SearchCandidate.from_model(polished_model, self._objective)

    def _try_matching(
        self, candidate: SearchCandidate[ModelT], criterion: StoppingCriterion
    ) -> SearchCandidate[ModelT]:
        """The better of `candidate` and its polish under the matching objective."""
        objective = self._objective.get_matching_objective()
        if objective is None:
            return candidate
        polished_candidate = self._polish_model(candidate.model, objective, criterion)
        return min(candidate, polished_candidate, key=lambda member: member.value)

    def _match_if_near(self, candidate: SearchCandidate[ModelT]) -> SearchCandidate[ModelT]:
        if candidate.distance < NEAR_DISTANCE:
            return self._try_matching(candidate, _TUNING.matching_polish)
        return candidate

    def _polish_initial_model(self, model: ModelT) -> SearchCandidate[ModelT]:
        candidate = self._polish_model(model, self._objective, _TUNING.initial_model_polish)
        return self._match_if_near(candidate)

    def _polish_guess(self, model: ModelT) -> SearchCandidate[ModelT]:
        candidate = SearchCandidate.from_model(model, self._objective)
        if not self._is_polish_cheap:
            return self._try_matching(candidate, _TUNING.short_matching_polish)
        candidate = self._try_matching(candidate, _TUNING.matching_polish)
        return self._polish_model(candidate.model, self._objective, _TUNING.initial_guess_polish)

    def _polish_finalist(self, candidate: SearchCandidate[ModelT]) -> SearchCandidate[ModelT]:
        if candidate.value == np.inf:
            return candidate
        if not self._is_polish_cheap:
            candidate = self._match_if_near(candidate)
        criterion = StoppingCriterion(self._plan.polish_steps, _TUNING.final_min_relative_decrease)
        # Near a match, what little a symbol adds may be all that is missing.
        if candidate.distance > NEAR_DISTANCE:
            compact_model = self._method.compact_model(candidate.model)
            compact_candidate = self._polish_model(compact_model, self._objective, criterion)
            if compact_candidate.value <= candidate.value or compact_model is candidate.model:
                return compact_candidate
        return self._polish_model(candidate.model, self._objective, criterion)
