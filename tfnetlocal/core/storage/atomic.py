"""Atomic creation of files and directories, and a fallback if a destination cannot be written."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tfnetlocal.core.errors import InputError, RunError
from tfnetlocal.core.storage.json_files import PathLike

PARTIAL_PREFIX = ".partial-"


def require_unused_path(path: PathLike, *, allow_empty_directory: bool = False) -> Path:
    """Return `path` if it is writable and nothing would be overwritten. Call it before long work.

    With `allow_empty_directory`, an existing empty directory is accepted.
    """
    destination = Path(path)
    if os.path.lexists(destination) and not (
        allow_empty_directory and _is_empty_directory(destination)
    ):
        raise InputError(f"{destination} already exists; choose another name or remove it.")
    ancestor = next(parent for parent in destination.absolute().parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(f"Cannot write {destination}: {ancestor} is not a writable directory.")
    return destination


def write_file(path: PathLike, content: bytes, *, replace: bool = False) -> Path:
    """Write a file atomically. Pass `replace` to overwrite, only for files that we generate."""
    destination = Path(path) if replace else require_unused_path(path)
    temporary_path = _prepare_temporary_path(destination)
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            require_unused_path(destination)
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)
    return destination


@contextmanager
def create_directory_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary directory, and move it to `path` if the block raises no exception."""
    destination = require_unused_path(path, allow_empty_directory=True).resolve()
    temporary_path = _prepare_temporary_path(destination)
    temporary_path.mkdir()
    try:
        yield temporary_path
        if require_unused_path(path, allow_empty_directory=True).exists():
            # Keep an existing empty directory: it may be a mount point or a working directory.
            # `result.json` marks a run as complete, so it is moved last.
            entries = sorted(temporary_path.iterdir(), key=lambda file: file.name == "result.json")
            for entry in entries:
                shutil.move(entry, destination / entry.name)
        else:
            temporary_path.rename(destination)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def _is_empty_directory(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _prepare_temporary_path(destination: Path) -> Path:
    """Create the parent directory of `destination`, and return an unused path in it."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    return destination.with_name(PARTIAL_PREFIX + uuid.uuid4().hex)


def save_with_fallback(save: Callable[[Path], Path], path: PathLike) -> Path:
    """Call `save(path)`. On failure, save to a fallback directory and raise `RunError`."""
    destination = Path(path)
    try:
        try:
            return save(destination)
        except KeyboardInterrupt:
            # The result is complete, so retry once. A second interrupt propagates.
            return save(destination)
    except (OSError, InputError) as error:
        message = f"Saving to {destination} failed: {str(error).rstrip('.')}."
    # None selects the temporary directory. The home directory is often on another disk.
    for parent in (None, Path.home()):
        with suppress(OSError):
            directory = Path(tempfile.mkdtemp(prefix="tfnetlocal-rescued-", dir=parent))
            saved_path = save(directory / (destination.resolve().name or "run"))
            raise RunError(f"{message} The result is safe in {saved_path}; move it from there.")
    raise RunError(f"{message} Saving to the temporary and home directories also failed.")
