"""Strict JSON, read from files of bounded size."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfnetlocal.core.errors import InputError

PathLike = str | os.PathLike[str]
MAX_JSON_BYTES = 256 << 20


def require_file(path: PathLike, max_bytes: int) -> Path:
    """Return `path` if it is a readable file of at most `max_bytes`."""
    file = Path(path)
    if not file.is_file():
        raise InputError(f"{file} is not a file." if file.exists() else f"{file} does not exist.")
    if not os.access(file, os.R_OK):
        raise InputError(f"{file} cannot be read: permission is denied.")
    size = file.stat().st_size
    if size > max_bytes:
        raise InputError(f"{file} is too large: {size:,} bytes, and the limit is {max_bytes:,}.")
    return file


def read_json(
    path: PathLike, max_bytes: int = MAX_JSON_BYTES, parse_float: Callable[[str], object] = float
) -> Any:
    """Parse a JSON file. A duplicate key is an error, since one value would be lost."""
    content = require_file(path, max_bytes).read_bytes()
    if not content.strip():
        raise InputError(f"{path} is empty.")
    try:
        return json.loads(content, parse_float=parse_float, object_pairs_hook=_build_object)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} occurs twice")
        members[key] = value
    return members


def encode_json(data: object) -> bytes:
    """Encode `data` as strict JSON: NaN and infinity are errors."""
    return (json.dumps(data, allow_nan=False) + "\n").encode()
