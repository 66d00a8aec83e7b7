import importlib
import inspect
import io
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg  # noqa: F401
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

import tfnetlocal as nl
from tfnetlocal.core.threads import (
    apply_resource_policy,
    count_available_cpus,
    get_thread_count,
    limit_threads,
    open_thread_pool,
)


def get_blas_sizes():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture
def three_blas_threads():
    if not ThreadpoolController().select(internal_api="openblas").lib_controllers:
        pytest.skip("NumPy does not use OpenBLAS.")
    with threadpool_limits(3, "blas"):
        yield


@apply_resource_policy
def call_function(function, *, thread_count=None):
    return function()


def run_script(source):
    """Run `source` in a new process, whose environment sets no thread counts."""
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    subprocess.run([sys.executable, "-c", source], env=environment, check=True)


def test_the_limit_is_restored_after_an_error(three_blas_threads):
    environment = dict(os.environ)
    assert call_function(get_blas_sizes) == {1}
    with pytest.raises(ZeroDivisionError):
        call_function(lambda: 1 / 0)
    assert get_blas_sizes() == {3}
    assert dict(os.environ) == environment


def test_nested_calls_inherit_the_count_unless_they_give_one(three_blas_threads):
    default_count = get_thread_count()
    with limit_threads(5):
        assert call_function(get_thread_count) == 5
        assert call_function(get_thread_count, thread_count=7) == 7
        assert (get_thread_count(), get_blas_sizes()) == (5, {1})
    assert get_thread_count() == default_count


def test_the_limit_holds_until_the_last_of_overlapping_calls_returns(three_blas_threads):
    has_entered, may_return = threading.Event(), threading.Event()

    def wait_inside_call():
        has_entered.set()
        may_return.wait()
        return get_thread_count(), get_blas_sizes()

    with ThreadPoolExecutor(1) as pool:
        with limit_threads(5):
            future = pool.submit(call_function, wait_inside_call, thread_count=7)
            has_entered.wait()
        may_return.set()
        assert future.result() == (7, {1})
    assert get_blas_sizes() == {3}


def test_a_pool_has_the_requested_threads_and_its_tasks_have_one():
    barrier = threading.Barrier(3, timeout=600)

    def run_task(_):
        barrier.wait()
        return threading.get_ident(), get_thread_count()

    with limit_threads(3), open_thread_pool() as pool:
        identifiers, counts = zip(*pool.map(run_task, range(9)), strict=True)
    assert (len(set(identifiers)), set(counts)) == (3, {1})


@pytest.mark.parametrize("thread_count", [0, -1, 1.5, True, "2"])
def test_an_invalid_count_raises_input_error(thread_count):
    with pytest.raises(nl.InputError, match="thread_count"):
        nl.prove(nl.catalog.chsh(), thread_count=thread_count)


def test_the_decorator_keeps_the_signature_and_requires_the_keyword():
    assert inspect.signature(nl.certify).parameters["thread_count"].default is None
    with pytest.raises(TypeError, match="keyword-only"):
        apply_resource_policy(lambda thread_count=None: None)


def test_a_blas_that_is_imported_during_a_call_is_limited():
    run_script("""
from threadpoolctl import threadpool_info
from tfnetlocal.core.threads import limit_threads
with limit_threads():
    import numpy, scipy.linalg, scipy.optimize
    assert {pool["num_threads"] for pool in threadpool_info()} <= {1}
""")


def test_a_configured_process_limits_every_library():
    run_script("""
import sys
from tfnetlocal.core.threads import configure_process, get_thread_count
configure_process(1)
assert "numpy" not in sys.modules
import os, flint, polars, scipy.linalg, threadpoolctl
from tfnetlocal.core.tensorflow_backend import tf
assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} <= {1}
assert get_thread_count() == polars.thread_pool_size() == flint.ctx.threads == 1
assert tf.config.threading.get_intra_op_parallelism_threads() == 1 or os.process_cpu_count() == 1
""")


@pytest.mark.parametrize(
    "contents",
    [
        {"cpu.max": "250000 100000"},
        {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"},
    ],
    ids=["v2", "v1"],
)
def test_the_default_respects_affinity_and_a_cgroup_quota(contents, monkeypatch):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in contents.items()}
    context = importlib.import_module("loky.backend.context")
    with monkeypatch.context() as patch:
        patch.setattr(context, "open", lambda path: io.StringIO(files[path]), raising=False)
        patch.setattr(os.path, "exists", files.__contains__)
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
        assert count_available_cpus() == 3
        files.clear()
        assert count_available_cpus() == 8


def test_a_search_does_not_depend_on_the_thread_count():
    tables = []
    for thread_count in (1, 32):
        with limit_threads(thread_count):
            tables.append(nl.fit(nl.catalog.w(), effort="quick").behavior.probabilities)
    np.testing.assert_array_equal(*tables)
