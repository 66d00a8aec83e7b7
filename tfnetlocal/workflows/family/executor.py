"""Evaluating independent points on local threads or on a Dask cluster."""

import logging
import math
import queue
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from tfnetlocal.core.context import Deadline
from tfnetlocal.core.devices import choose_gpu
from tfnetlocal.core.errors import InputError, RunError
from tfnetlocal.core.threads import limit_threads, open_thread_pool

if TYPE_CHECKING:
    import distributed

DEFAULT_WORKER_WAIT = 60.0
"""Seconds for which a cluster may be without a worker."""
# The points that are searched at once, so that their descents fill a batch on a GPU.
_GPU_POINT_COUNT = 64
_MEMORY_ADVICE = "give each worker process 2 GB or more"

type PointEvaluator[OutcomeT] = Callable[[Deadline], OutcomeT]
"""Evaluates one point within the deadline that it receives. It must be picklable."""


@dataclass(frozen=True)
class _ExecutorTimeouts:
    connect_seconds: float = 10
    response_seconds: float = 30
    poll_seconds: float = 1
    # The time that a worker has, after the deadline, to send its outcome.
    grace_seconds: float = 2


_TIMEOUTS = _ExecutorTimeouts()
_logger = logging.getLogger(__name__)


class PointExecutor:
    """Runs evaluators on a local thread pool until a deadline."""

    def __init__(self, executor: Executor, deadline: Deadline) -> None:
        self._executor = executor
        self._deadline = deadline

    def evaluate_points[KeyT: Hashable, OutcomeT](
        self, evaluators: Mapping[KeyT, PointEvaluator[OutcomeT]]
    ) -> Iterator[tuple[KeyT, OutcomeT]]:
        """Yield outcomes in order of completion. Evaluators not started in time are skipped."""
        completed_keys: queue.SimpleQueue[KeyT] = queue.SimpleQueue()
        futures: dict[KeyT, Future[OutcomeT | None]] = {}

        def submit_point(key: KeyT) -> None:
            futures[key] = self._submit_evaluator(evaluators[key])
            futures[key].add_done_callback(lambda _: completed_keys.put(key))

        try:
            for key in evaluators:
                if not self._deadline.is_expired:
                    submit_point(key)
            while futures and self._should_wait():
                try:
                    key = completed_keys.get(timeout=_TIMEOUTS.poll_seconds)
                except queue.Empty:
                    self._check_workers()
                    continue
                outcome = self._get_outcome(futures.pop(key))
                if outcome is not None:
                    yield key, outcome
        finally:
            self._cancel_futures(futures.values())

    def _submit_evaluator[OutcomeT](
        self, evaluator: PointEvaluator[OutcomeT]
    ) -> Future[OutcomeT | None]:
        return self._executor.submit(_evaluate_before_deadline, evaluator, self._deadline)

    def _get_outcome[OutcomeT](self, future: Future[OutcomeT]) -> OutcomeT:
        return future.result()

    def _should_wait(self) -> bool:
        return True

    def _check_workers(self) -> None:
        """Raise `RunError` if no worker can finish the pending points."""

    def _cancel_futures[OutcomeT](self, futures: Iterable[Future[OutcomeT]]) -> None:
        for future in futures:
            future.cancel()


class _DaskPointExecutor(PointExecutor):
    """Runs evaluators on a `distributed.Client`, which has no timeout for missing workers."""

    def __init__(self, client: distributed.Client, deadline: Deadline, worker_wait: float) -> None:
        super().__init__(client, deadline)
        self._client = client
        self._worker_wait = worker_wait
        self._worker_deadline: Deadline | None = None
        # The first jobs that a cluster has requested may stay in a batch queue indefinitely.
        self._has_queued_jobs = bool(getattr(client.cluster, "plan", None))

    @property
    def _response_timeout(self) -> float:
        """Seconds within which the scheduler must respond."""
        return min(_TIMEOUTS.response_seconds, self._deadline.remaining + _TIMEOUTS.grace_seconds)

    def _submit_evaluator[OutcomeT](
        self, evaluator: PointEvaluator[OutcomeT]
    ) -> Future[OutcomeT | None]:
        with self._translate_errors():
            future: Future[OutcomeT | None] = self._client.submit(
                _evaluate_on_worker, evaluator, self._deadline.remaining, pure=False
            )
        return future

    def _get_outcome[OutcomeT](self, future: Future[OutcomeT]) -> OutcomeT:
        self._reset_worker_timeout()
        with self._translate_errors():
            return future.result(self._response_timeout)

    def _should_wait(self) -> bool:
        return self._deadline.elapsed < self._deadline.limit + _TIMEOUTS.grace_seconds

    def _check_workers(self) -> None:
        with self._translate_errors():
            identity = self._client.sync(
                self._client.scheduler.identity,
                n_workers=-1,
                callback_timeout=self._response_timeout,
            )
        statuses = [worker["status"] for worker in identity["workers"].values()]
        if "running" in statuses:
            self._reset_worker_timeout()
        elif self._worker_deadline is None:
            timeout = math.inf if self._has_queued_jobs else self._worker_wait
            self._worker_deadline = Deadline().create_child(timeout)
            _logger.warning("The Dask cluster has no worker ready; waiting for one.")
        elif self._worker_deadline.is_expired and "paused" in statuses:
            raise RunError(f"Dask has paused its workers for lack of memory: {_MEMORY_ADVICE}.")
        elif self._worker_deadline.is_expired:
            raise RunError(f"The Dask cluster has had no worker for {self._worker_wait:g} seconds.")

    def _reset_worker_timeout(self) -> None:
        self._worker_deadline = None
        self._has_queued_jobs = False

    def _cancel_futures[OutcomeT](self, futures: Iterable[Future[OutcomeT]]) -> None:
        # Unlike `cancel`, `release` does not wait for a scheduler that may be unreachable.
        for future in futures:
            cast("distributed.Future", future).release()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert Dask's exceptions to a `RunError` that names the likely cause."""
        from distributed import KilledWorker

        try:
            if self._client.status != "running":
                raise ConnectionError
            yield
        except InputError, RunError:
            raise
        except KilledWorker:
            raise RunError(
                "Several Dask workers died on the same task, most likely for lack of memory: "
                f"{_MEMORY_ADVICE}."
            ) from None
        except Exception as error:
            if self._client.status != "running" or isinstance(error, OSError | CancelledError):
                raise RunError("The Dask scheduler no longer responds.") from None
            raise RunError(
                f"A task failed on the Dask cluster: {error!r}. The scheduler and every worker "
                "need this version of tfnetlocal."
            ) from error


def _evaluate_before_deadline[OutcomeT](
    evaluator: PointEvaluator[OutcomeT], deadline: Deadline
) -> OutcomeT | None:
    return None if deadline.is_expired else evaluator(deadline)


def _evaluate_on_worker[OutcomeT](
    evaluator: PointEvaluator[OutcomeT], remaining_seconds: float
) -> OutcomeT | None:
    """A worker has its own monotonic clock, so it receives a duration and not a `Deadline`."""
    with limit_threads(1):
        return _evaluate_before_deadline(evaluator, Deadline().create_child(remaining_seconds))


@contextmanager
def open_point_executor(
    client: object, deadline: Deadline, worker_wait: float = DEFAULT_WORKER_WAIT
) -> Iterator[PointExecutor]:
    """An executor that raises `RunError` if its cluster fails.

    Args:
        client: A `distributed.Client`, a scheduler's address, or None for a local thread pool.
        worker_wait: Seconds for which a cluster may be without a worker.
    """
    if not worker_wait > 0:
        raise InputError(f"worker_wait must be positive seconds, but is {worker_wait}.")
    if client is None:
        task_deadline = deadline.create_child(math.inf)
        with open_thread_pool(
            min_size=_GPU_POINT_COUNT if choose_gpu(is_faster=False) else 1
        ) as pool:
            try:
                yield PointExecutor(pool, task_deadline)
            finally:
                # Running evaluators stop at once if the caller fails or is interrupted.
                task_deadline.limit = 0
    elif isinstance(client, str):
        with _connect_to_scheduler(client, deadline) as connected_client:
            yield _DaskPointExecutor(connected_client, deadline, worker_wait)
    elif hasattr(client, "scheduler_info"):
        yield _DaskPointExecutor(cast("distributed.Client", client), deadline, worker_wait)
    else:
        raise InputError(f"client must be a Dask Client or an address, but is {client!r}.")


@contextmanager
def _connect_to_scheduler(address: str, deadline: Deadline) -> Iterator[distributed.Client]:
    try:
        from distributed import Client
        from distributed.utils import silence_logging_cmgr
    except ImportError:
        raise InputError("A scheduler needs Dask: install tfnetlocal's `cluster` extra.") from None
    timeout = min(_TIMEOUTS.connect_seconds, deadline.remaining + _TIMEOUTS.grace_seconds)
    try:
        client = Client(address, timeout=timeout, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler responds at {address}: {error}") from None
    try:
        yield client
    finally:
        # Closing a client that has lost its scheduler logs a traceback, or times out.
        with silence_logging_cmgr(logging.CRITICAL), suppress(TimeoutError):
            client.close(_TIMEOUTS.grace_seconds)
