"""The thread policy: parallel work runs in our own thread pools, and BLAS on one thread.

BLAS and OpenMP threads busy-wait for each other, so they are many times slower on a loaded machine,
and their number changes the rounding. Our threads block while they wait, and the results do not
depend on their number. XLA and BLAS release the GIL.
"""

import functools
import importlib
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import cast

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

from tfnetlocal.core.choices import Device
from tfnetlocal.core.devices import get_requested_device, request_device, set_requested_device
from tfnetlocal.core.errors import require_integer

_NATIVE_POOL_VARIABLES = (
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class _CallState(threading.local):
    """`thread_count` is that of this thread's innermost `limit_threads`; None outside any."""

    thread_count: int | None = None


_call_state = _CallState()
_process_thread_count: int | None = None


def count_available_cpus() -> int:
    """The CPUs that this process may use, given its affinity and its container's cgroup quota."""
    from loky import cpu_count  # type: ignore[import-untyped]

    return int(cpu_count())


def get_default_thread_count() -> int:
    """The count given to `configure_process`, or else one thread for each available CPU."""
    return _process_thread_count or count_available_cpus()


def get_thread_count() -> int:
    """The number of threads that the current call may use."""
    return _call_state.thread_count or get_default_thread_count()


def configure_process(thread_count: int | None = None) -> None:
    """Set a program's default thread count. Call it before importing NumPy, Polars or TensorFlow.

    It sets environment variables, so the library itself never calls it.
    """
    global _process_thread_count
    if thread_count is not None:
        thread_count = require_integer("--threads", thread_count, 1)
        os.environ["POLARS_MAX_THREADS"] = str(min(thread_count, count_available_cpus()))
    _process_thread_count = thread_count
    os.environ.update(dict.fromkeys(_NATIVE_POOL_VARIABLES, "1"))


@contextmanager
def limit_threads(thread_count: int | None = None) -> Iterator[None]:
    """Run a block with single-threaded BLAS and OpenMP, and restore their settings afterwards.

    Args:
        thread_count: The size of our thread pools in the block. None keeps the enclosing count.
    """
    if thread_count is None:
        thread_count = get_thread_count()
    thread_count = require_integer("thread_count", thread_count, 1)
    enclosing_count = _call_state.thread_count
    with ExitStack() as stack:
        if enclosing_count is None:
            stack.enter_context(_limit_native_pools())
        stack.callback(setattr, _call_state, "thread_count", enclosing_count)
        _call_state.thread_count = thread_count
        yield


def apply_resource_policy[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function to run under `limit_threads(thread_count)`, and under
    `request_device(device)` if it has that parameter.

    The function declares the keyword-only parameter `thread_count: int | None = None` itself,
    because a decorator cannot add a keyword to a signature's static type.
    """
    parameter = inspect.signature(function).parameters.get("thread_count")
    if parameter is None or parameter.kind != parameter.KEYWORD_ONLY:
        raise TypeError(f"{function.__name__} needs the keyword-only parameter thread_count.")

    @functools.wraps(function)
    def call_with_limit(*args: P.args, **kwargs: P.kwargs) -> T:
        thread_count = cast("int | None", kwargs.get("thread_count"))
        with (
            limit_threads(thread_count),
            request_device(cast("Device | None", kwargs.get("device"))),
        ):
            return function(*args, **kwargs)

    return call_with_limit


@contextmanager
def open_thread_pool(
    on_error: Callable[[], None] = lambda: None, min_size: int = 1
) -> Iterator[Executor]:
    """A pool of `get_thread_count()` threads, whose tasks each have a thread count of 1.

    Leaving the block cancels the queued tasks and waits for the running ones.

    Args:
        on_error: Called before that wait if the block raises, to stop the running tasks.
        min_size: For tasks that mostly wait, such as for a GPU.
    """
    with limit_threads():
        initializer = functools.partial(_initialize_worker, get_requested_device())
        pool = ThreadPoolExecutor(max(get_thread_count(), min_size), initializer=initializer)
        try:
            yield pool
        except BaseException:
            on_error()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _initialize_worker(device: Device) -> None:
    """The pool's owner holds the process-wide limit; the per-thread one ends with the thread."""
    _call_state.thread_count = 1
    set_requested_device(device)
    for library in filter(_has_per_thread_size, _find_libraries()):
        library.set_num_threads(1)


@contextmanager
def _limit_native_pools() -> Iterator[None]:
    libraries = _find_libraries()
    shared_libraries = [library for library in libraries if not _has_per_thread_size(library)]
    with ExitStack() as stack:
        stack.enter_context(_shared_pools.limit(shared_libraries))
        for library in filter(_has_per_thread_size, libraries):
            stack.callback(library.set_num_threads, library.num_threads)
            library.set_num_threads(1)
        yield


def _find_libraries() -> list[LibController]:
    # Only a loaded library can be limited, and SciPy has an OpenBLAS of its own. Loading it early
    # is unnecessary if the environment already limits it.
    if os.environ.get("OPENBLAS_NUM_THREADS") != "1":
        importlib.import_module("scipy.linalg")
    return list(ThreadpoolController().lib_controllers)


def _has_per_thread_size(library: LibController) -> bool:
    """Whether `set_num_threads` affects only the calling thread, and not the whole process."""
    is_openmp_build = getattr(library, "threading_layer", None) == "openmp"
    return library.internal_api in ("openmp", "mkl") or (
        library.internal_api == "openblas" and is_openmp_build
    )


class _SharedPools:
    """A reference-counted limit on process-wide pools: the last thread to leave restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_sizes: dict[str, tuple[LibController, int]] = {}

    @contextmanager
    def limit(self, libraries: list[LibController]) -> Iterator[None]:
        try:
            with self._lock:
                self._reference_count += 1
                for library in libraries:
                    original_size = (library, library.num_threads)
                    self._original_sizes.setdefault(library.filepath, original_size)
                    _resize_shared_pool(library, 1)
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                while not self._reference_count and self._original_sizes:
                    _, (library, size) = self._original_sizes.popitem()
                    _resize_shared_pool(library, size)


def _resize_shared_pool(library: LibController, size: int) -> None:
    library.set_num_threads(size)
    # Otherwise threadpoolctl ignores later calls from other threads, including the restoring one.
    OpenBLASController.clear_controlling_thread()


_shared_pools = _SharedPools()
