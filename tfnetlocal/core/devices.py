"""The device policy: which computations run on a GPU. Importing it starts no backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import get_args

from tfnetlocal.core.choices import Device
from tfnetlocal.core.errors import InputError, require_choice

CPU = "cpu:0"
GPU = "gpu:0"

_requested_device: ContextVar[Device] = ContextVar("device", default="auto")


def get_requested_device() -> Device:
    return _requested_device.get()


def set_requested_device(device: Device) -> None:
    """Apply `device` to the rest of this thread. The next `request_device` checks it."""
    _requested_device.set(device)


@contextmanager
def request_device(device: Device | None) -> Iterator[None]:
    """Apply `device` to the block, in this thread. None keeps the enclosing request."""
    device = device or get_requested_device()
    require_choice("device", device, get_args(Device))
    if device == "gpu" and not _has_gpu():
        raise InputError(
            "device is gpu, but the Keras backend sees no GPU. Install tensorflow[and-cuda], or "
            "use the JAX backend; see docs/keras.md."
        )
    token = _requested_device.set(device)
    try:
        yield
    finally:
        _requested_device.reset(token)


def choose_gpu(*, is_faster: bool) -> str | None:
    """The name of the GPU to use, or None for the CPU.

    Args:
        is_faster: Whether a GPU would finish sooner, start-up included. `auto` takes one only then.
    """
    device = get_requested_device()
    return GPU if device == "gpu" or (device == "auto" and is_faster and _has_gpu()) else None


def get_pinned_device() -> str | None:
    """The device that was requested by name; None for `auto`, which keeps the backend's default."""
    return {"cpu": CPU, "gpu": GPU}.get(get_requested_device())


def _has_gpu() -> bool:
    from tfnetlocal.core.backend import has_gpu

    return has_gpu()
