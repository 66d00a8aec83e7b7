"""Run directories: a versioned `result.json` beside the files of one run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tfnetlocal.core.errors import InputError
from tfnetlocal.core.storage.atomic import create_directory_atomically, write_file
from tfnetlocal.core.storage.json_files import PathLike, encode_json, read_json
from tfnetlocal.core.storage.migrations import migrate_record
from tfnetlocal.core.types import JsonObject
from tfnetlocal.version import VERSION

RUN_FORMAT = 3
RECORD_FILE_NAME = "result.json"


def encode_record(kind: str, record: Mapping[str, object]) -> bytes:
    """Encode `record`, with its format, kind and version, as the content of `result.json`."""
    return encode_json({"format": RUN_FORMAT, "kind": kind, "version": VERSION, **record})


def write_run(
    path: PathLike,
    kind: str,
    record: Mapping[str, object],
    files: Mapping[str, bytes] | None = None,
) -> Path:
    """Create a run directory atomically. `path` must not exist, or be an empty directory."""
    with create_directory_atomically(path) as directory:
        contents = {**(files or {}), RECORD_FILE_NAME: encode_record(kind, record)}
        for name, content in contents.items():
            write_file(directory / name, content)
    return Path(path)


@contextmanager
def open_run(path: PathLike, kind: str | None = None) -> Iterator[JsonObject]:
    """Yield a run's record. Inside the block, missing or ill-typed content is an `InputError`."""
    file = Path(path) / RECORD_FILE_NAME
    if not file.is_file():
        raise InputError(f"{path} is not a run folder: it has no {RECORD_FILE_NAME}.")
    record = read_json(file)
    try:
        if record["format"] not in range(1, RUN_FORMAT + 1):
            raise InputError(
                f"{file} has format {record['format']!r}; it needs a newer tfnetlocal."
            )
        if kind is not None and record["kind"] != kind:
            raise InputError(f"{path} must hold a {kind} run, but holds a {record['kind']} run.")
        yield migrate_record(record)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, msgspec.ValidationError) as error:
        raise InputError(f"The run in {path} is damaged: {error!r}.") from error


def read_record[RecordT](path: PathLike, kind: str, record_type: type[RecordT]) -> RecordT:
    """A run's `result.json` as a dataclass, with every field's type checked.

    Other keys are ignored. A field that an older format lacks needs a default.
    """
    with open_run(path, kind) as record:
        return msgspec.convert(record, record_type)
