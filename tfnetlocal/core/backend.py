"""Keras in full float32, whatever the user's own settings, on TensorFlow or on JAX.

Code written in `keras.ops` gets from here the few things that differ between the two. Code that
needs TensorFlow itself imports it from `tensorflow_backend`.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from importlib.abc import MetaPathFinder
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.core.errors import RunError
from tfnetlocal.core.threads import get_default_thread_count
from tfnetlocal.core.types import Tensor

_BACKEND_HINT = (
    "tfnetlocal needs Keras to run on TensorFlow or JAX: set the environment variable "
    "KERAS_BACKEND=tensorflow before Keras is imported."
)
# Keras and TensorFlow load these if they can, to support other data formats, which takes a third
# of their import time. The commands set TFNETLOCAL_LEAN_KERAS to skip them.
_OPTIONAL_MODULES = {
    "jax",
    "matplotlib",
    "pandas",
    "scipy",
    "scipy.signal",
    "scipy.sparse",
    "sklearn",
}


class _OptionalImportBlocker(MetaPathFinder):
    """Makes `_OPTIONAL_MODULES` unimportable in the thread that created it."""

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in _OPTIONAL_MODULES and threading.get_ident() == self._thread_id:
            raise ModuleNotFoundError(name)


if os.environ.get("TFNETLOCAL_LEAN_KERAS") and os.environ.get("KERAS_BACKEND") != "jax":
    sys.meta_path = [_OptionalImportBlocker(), *sys.meta_path]
try:
    import keras
except (ImportError, ValueError) as error:
    raise RunError(f"{_BACKEND_HINT} Importing it failed: {error}") from error
finally:
    sys.meta_path = [
        finder for finder in sys.meta_path if not isinstance(finder, _OptionalImportBlocker)
    ]

ops = keras.ops
IS_JAX: bool = keras.backend.backend() == "jax"
if TYPE_CHECKING or IS_JAX:
    import jax
if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    import tensorflow as tf
elif not IS_JAX:
    raise RunError(f"{_BACKEND_HINT} It is running on {keras.backend.backend()}.")

__all__ = [
    "IS_JAX",
    "compile_function",
    "get_constant_value",
    "has_gpu",
    "keep_constants",
    "keras",
    "ops",
    "use_float32",
]


def _configure_tensorflow() -> None:
    """Both settings fail once TensorFlow is initialized, and the user's are then kept."""
    # Otherwise TensorFlow reserves the whole memory of a GPU, even to compute on the CPU.
    with suppress(RuntimeError, ValueError):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)

    # TensorFlow sizes its pools by CPU affinity alone. Shrink them to a container's quota or the
    # program's default, unless the user has sized them.
    thread_count = get_default_thread_count()
    config = tf.config.threading
    user_settings = (
        config.get_intra_op_parallelism_threads(),
        config.get_inter_op_parallelism_threads(),
        os.environ.get("TF_NUM_INTRAOP_THREADS"),
        os.environ.get("TF_NUM_INTEROP_THREADS"),
    )
    if thread_count < (os.process_cpu_count() or 1) and not any(user_settings):
        with suppress(RuntimeError):
            config.set_intra_op_parallelism_threads(thread_count)
            config.set_inter_op_parallelism_threads(thread_count)


if not IS_JAX:
    _configure_tensorflow()


def has_gpu() -> bool:
    if IS_JAX:
        return bool(jax.default_backend() == "gpu")
    return bool(tf.config.get_visible_devices("GPU"))


def compile_function(
    function: Callable[..., Tensor], *shapes: tuple[int, ...]
) -> Callable[..., Tensor]:
    """`function` of float32 tensors of these `shapes`, traced once, as one XLA program."""
    if IS_JAX:
        arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        return cast("Callable[..., Tensor]", jax.jit(function).lower(*arguments).compile())
    program = tf.function(function, jit_compile=True, autograph=False)
    return cast("Callable[..., Tensor]", program.get_concrete_function(*map(tf.TensorSpec, shapes)))


def keep_constants() -> AbstractContextManager[object]:
    """A context in which `get_constant_value` still knows a constant after it is converted."""
    if IS_JAX:
        return cast("AbstractContextManager[object]", jax.ensure_compile_time_eval())
    return nullcontext()


def get_constant_value(tensor: Tensor) -> NDArray[np.number] | None:
    """The value of `tensor`, or None if it is known only when the traced function runs."""
    if IS_JAX:
        return None if isinstance(tensor, jax.core.Tracer) else np.asarray(tensor)
    return cast("NDArray[np.number] | None", tf.get_static_value(tensor))


# These settings apply to all threads, so the last thread to exit restores them.
_settings_lock = threading.Lock()
_settings_to_restore: list[tuple[str, bool]] = []


@contextmanager
def use_float32(device: str | None = None) -> Iterator[None]:
    """Build and run models in full float32. A GPU multiplies with 10-bit mantissas by default.

    Args:
        device: `devices.CPU` or `devices.GPU`; by default, the backend's own choice.
    """
    with ExitStack() as stack:
        stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy("float32")
        with _settings_lock:
            _settings_to_restore.append(_swap_settings("float32", allow_tf32=False))
        stack.callback(_restore_settings)
        if IS_JAX:
            stack.enter_context(jax.default_matmul_precision("highest"))
            # An expression to maximize is evaluated in float64.
            stack.enter_context(jax.enable_x64())
        if device is not None:
            stack.enter_context(keras.device(device))
        yield


def _swap_settings(floatx: str, allow_tf32: bool) -> tuple[str, bool]:
    """Apply the settings, and return the previous ones."""
    previous_floatx = keras.config.floatx()
    keras.config.set_floatx(floatx)
    if IS_JAX:
        return previous_floatx, allow_tf32
    allowed_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(allow_tf32)
    return previous_floatx, allowed_tf32


def _restore_settings() -> None:
    with _settings_lock:
        _swap_settings(*_settings_to_restore.pop())
