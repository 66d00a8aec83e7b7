"""Adam on a Keras network model, as one XLA program over all its weights in one vector.

Two executors run that one descent. On a CPU each start has a thread: that is several times faster
than a batch axis, whose larger buffers make XLA dispatch every small operation to its thread pool.
On a GPU the starts go along a batch axis, with those of any other search that is waiting. All share
one model, so each passes its own weights; Keras's optimizers cannot do that on TensorFlow.
"""

import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import batched

import numpy as np

from tfnetlocal.core.backend import compile_function, keras, ops, use_float32
from tfnetlocal.core.devices import CPU
from tfnetlocal.core.types import Float32Array, Tensor
from tfnetlocal.networks.contraction import unflatten_like
from tfnetlocal.networks.network import Network
from tfnetlocal.search.keras.model import NetworkModel
from tfnetlocal.search.method import SearchProblem
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.population import AnyPopulationMethod, DescentStart, KerasWeights
from tfnetlocal.search.tracker import SearchTracker

# The compiled loop returns to Python this often, to check whether the search has finished.
_SECONDS_PER_CALL = 0.5
_FIRST_CALL_STEPS = 10
# A batch is padded to a fixed size, so that it is compiled once and no result depends on what else
# is in it. Larger models get a smaller size.
MAX_BATCH_SIZE = 512
_MAX_BATCH_ENTRIES = 1 << 27


@dataclass(frozen=True)
class _AdamTuning:
    beta_1: float = 0.9
    epsilon: float = 1e-30
    # The learning rate falls linearly to zero over this final fraction of the steps.
    annealing_fraction: float = 0.85


_ADAM = _AdamTuning()
_build_lock = threading.RLock()


def run_descent(
    method: AnyPopulationMethod, problem: SearchProblem, start: DescentStart
) -> KerasWeights:
    """The weights after one descent on this thread, which is cut short if the search finishes."""
    with _build_lock:
        if problem.tracker.is_finished:
            return start.weights
        descent = _get_descent(method, problem, CPU, is_batched=False)
    weights = descent.run(descent.pack_inputs(start, problem.objective), [problem.tracker])
    return descent.unpack_weights(weights)


def run_batched_descents(
    method: AnyPopulationMethod, problem: SearchProblem, starts: Sequence[DescentStart], device: str
) -> list[KerasWeights]:
    """The weights after a descent from each start, along a batch axis on `device`."""
    with _build_lock:
        descent = _get_descent(method, problem, device, is_batched=True)
    requests = [
        _BatchRequest(descent.pack_inputs(start, problem.objective), problem.tracker)
        for start in starts
    ]
    descent.run_requests(requests)
    return [descent.unpack_weights(request.weights.result()) for request in requests]


def get_shared_model(method: AnyPopulationMethod, network: Network) -> NetworkModel:
    """One model for all threads. Set its weights only through `override_weights`."""
    with _build_lock, use_float32(CPU):
        return _build_cached_model(method, network)


def override_weights(
    model: keras.Model, weights: Sequence[Tensor]
) -> AbstractContextManager[object]:
    """A context in which `model` has these `weights`, for the current thread only."""
    scope: AbstractContextManager[object] = keras.StatelessScope(
        list(zip(model.weights, weights, strict=True))
    )
    return scope


@lru_cache(maxsize=32)
def _build_cached_model(method: AnyPopulationMethod, network: Network) -> NetworkModel:
    return method.build_keras_model(network)


@dataclass(frozen=True)
class _KeyedObjective:
    """An objective that the cache compares by its `graph_key`."""

    key: Hashable
    objective: Objective = field(compare=False)


@dataclass(frozen=True)
class _BatchRequest:
    inputs: list[Float32Array]
    tracker: SearchTracker
    weights: Future[Float32Array] = field(default_factory=Future)


def _get_descent(
    method: AnyPopulationMethod, problem: SearchProblem, device: str, *, is_batched: bool
) -> _CompiledDescent:
    model = get_shared_model(method, problem.network)
    batch_shape: tuple[int, ...] = ()
    if is_batched:
        batch_shape = (max(1, min(MAX_BATCH_SIZE, _MAX_BATCH_ENTRIES // model.entry_count)),)
    objective = _KeyedObjective(problem.objective.graph_key, problem.objective)
    return _compile_descent(model, objective, device, batch_shape)


class _CompiledDescent:
    """The compiled Adam loop, for one start or for a batch of them.

    The hyperparameters and the objective's arrays are its inputs, so one compilation serves every
    start and every target.
    """

    def __init__(
        self,
        model: NetworkModel,
        keyed_objective: _KeyedObjective,
        device: str,
        batch_shape: tuple[int, ...],
    ) -> None:
        self._model = model
        self._objective = keyed_objective.objective
        self._device = device
        self._batch_shape = batch_shape
        self._templates = [np.empty(variable.shape) for variable in model.weights]
        self._weight_sizes = [template.size for template in self._templates]
        self._is_trainable = [variable.trainable for variable in model.weights]
        self._steps_per_call = _FIRST_CALL_STEPS
        self._pending_requests: list[_BatchRequest] = []
        self._queue_lock = threading.Lock()
        self._device_lock = threading.Lock()
        # The weights, both moments and the learning rates; the hyperparameters; the arguments.
        shapes = [(sum(self._weight_sizes),)] * 4 + [(3,)]
        shapes += [np.shape(array) for array in self._objective.arguments]
        with use_float32(device):
            self._program = compile_function(
                self._run_steps, (2,), *((*batch_shape, *shape) for shape in shapes)
            )

    def pack_inputs(self, start: DescentStart, objective: Objective) -> list[Float32Array]:
        """The flat weights, their learning rates, the hyperparameters and the arguments."""
        rates = np.multiply(start.learning_rate, self._is_trainable)
        arrays = [
            np.concatenate(start.weights, axis=None),
            np.repeat(rates, self._weight_sizes),
            [start.step_count, start.weight_decay * rates.max(), start.beta_2],
            *objective.arguments,
        ]
        return [np.asarray(array, np.float32) for array in arrays]

    def unpack_weights(self, flat_weights: Float32Array) -> KerasWeights:
        return list(unflatten_like(flat_weights, self._templates))

    def run(self, inputs: list[Float32Array], trackers: Sequence[SearchTracker]) -> Float32Array:
        """The flat weights after every step, or once all the `trackers` have finished."""
        step_count = int(inputs[2][..., 0].max())
        with use_float32(self._device):
            weights, *constants = map(ops.convert_to_tensor, inputs)
            zeros = ops.convert_to_tensor(np.zeros_like(inputs[0]))
            state = [weights, zeros, zeros]
            step = 0
            while step < step_count and not all(tracker.is_finished for tracker in trackers):
                stop_step = min(step + self._steps_per_call, step_count)
                start_time = time.perf_counter()
                step_range = ops.convert_to_tensor(np.array([step, stop_step], np.float32))
                last_step, *state = self._program(step_range, *state, *constants)
                # Reading a result waits for the device, so that the time is that of the steps.
                completed_count = int(last_step) - step
                steps_per_second = completed_count / (time.perf_counter() - start_time)
                self._steps_per_call = max(1, round(steps_per_second * _SECONDS_PER_CALL))
                step = stop_step
            return np.asarray(state[0])

    def run_requests(self, requests: list[_BatchRequest]) -> None:
        """Complete `requests`. The thread that holds the device runs all that are pending."""
        with self._queue_lock:
            self._pending_requests += requests
        with self._device_lock:
            if all(request.weights.done() for request in requests):
                return
            with self._queue_lock:
                pending_requests = self._pending_requests
                self._pending_requests = []
            try:
                for batch in batched(pending_requests, self._batch_shape[0], strict=False):
                    self._run_batch(batch)
            except BaseException as error:
                for request in pending_requests:
                    if not request.weights.done():
                        request.weights.set_exception(error)
                raise

    def _run_batch(self, requests: Sequence[_BatchRequest]) -> None:
        rows = [request.inputs for request in requests]
        rows += rows[:1] * (self._batch_shape[0] - len(rows))
        inputs = [np.stack(column) for column in zip(*rows, strict=True)]
        weights = self.run(inputs, [request.tracker for request in requests])
        for request, row in zip(requests, weights, strict=False):
            request.weights.set_result(row)

    def _compute_gradient(self, inputs: Sequence[Tensor]) -> Tensor:
        """The gradient of one start, from its flat weights and the objective's arguments."""

        def compute_value(flat_weights: Tensor) -> Tensor:
            parts = ops.split(flat_weights, np.cumsum(self._weight_sizes[:-1]).tolist())
            weights = [
                ops.cast(ops.reshape(part, variable.shape), variable.dtype)
                for part, variable in zip(parts, self._model.weights, strict=True)
            ]
            with override_weights(self._model, weights):
                return self._objective.evaluate_tensor(self._model.table(), *inputs[1:])

        return ops.grad(compute_value)(inputs[0])

    def _run_steps(self, step_range: Tensor, *inputs: Tensor) -> list[Tensor]:
        """Advance the flat weights and the gradient's two moments over `step_range`."""
        learning_rates, hyperparameters, *arguments = inputs[3:]
        step_count, weight_decay, beta_2 = ops.split(hyperparameters, 3, axis=-1)
        decay_rates = weight_decay * ops.sign(learning_rates)
        beta_1 = _ADAM.beta_1

        def take_step(
            step: Tensor, weights: Tensor, mean: Tensor, mean_square: Tensor
        ) -> tuple[Tensor, ...]:
            if self._batch_shape:
                gradient = ops.vectorized_map(self._compute_gradient, [weights, *arguments])
            else:
                gradient = self._compute_gradient([weights, *arguments])
            mean = beta_1 * mean + (1 - beta_1) * gradient
            mean_square = beta_2 * mean_square + (1 - beta_2) * gradient * gradient
            # A start with fewer steps than others in its batch stays at a rate of zero.
            annealing_steps = _ADAM.annealing_fraction * step_count
            rate_factor = ops.clip((step_count - step) / annealing_steps, 0.0, 1.0)
            # Adam's bias correction.
            rate_factor *= ops.sqrt(1 - beta_2 ** (step + 1)) / (1 - beta_1 ** (step + 1))
            update = learning_rates * mean * ops.rsqrt(mean_square + _ADAM.epsilon)
            update += decay_rates * weights
            return step + 1, weights - rate_factor * update, mean, mean_square

        stop_step = step_range[1]
        initial_state = (step_range[0], *inputs[:3])
        return list(ops.while_loop(lambda step, *_: step < stop_step, take_step, initial_state))


_compile_descent = lru_cache(maxsize=32)(_CompiledDescent)
