"""An inter-process lock on a run directory that is written incrementally."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from tfnetlocal.core.errors import InputError
from tfnetlocal.core.storage.atomic import PARTIAL_PREFIX

_LOCK_FILE_NAME = ".lock"
_MARKER_FILE_NAME = ".in-use"
_MARKER_TIMEOUT_SECONDS = 0.2


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, and delete the partial files that a killed process left in it."""
    lock = _acquire_lock(directory)
    try:
        for partial_path in list(directory.rglob(f"{PARTIAL_PREFIX}*")):
            if partial_path.is_dir():
                shutil.rmtree(partial_path)
            else:
                partial_path.unlink(missing_ok=True)
        yield
    finally:
        lock.release()


def _acquire_lock(directory: Path) -> BaseFileLock:
    """Acquire an OS lock, released on process exit, or a marker file if the mount has no locks."""
    message = f"Another process is using {directory}."
    lock: BaseFileLock = FileLock(directory / _LOCK_FILE_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(message) from None
    except OSError, NotImplementedError:
        marker_path = directory / _MARKER_FILE_NAME
        lock = SoftFileLock(marker_path)
        try:
            # The timeout allows a retry, since the first attempt only removes a stale marker.
            lock.acquire(timeout=_MARKER_TIMEOUT_SECONDS)
        except Timeout:
            raise InputError(f"{message} If none is, delete {marker_path}.") from None
    return lock
