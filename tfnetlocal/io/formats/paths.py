"""Paths of the form FILE:NAME, where NAME selects a variable, a sheet or a JSON key."""

import os
import re
from pathlib import Path

from tfnetlocal.core.storage.json_files import PathLike

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
VARIABLE_SUFFIXES = (".npz", ".mat")
_SUFFIX_PATTERN = "|".join(map(re.escape, (*WORKBOOK_SUFFIXES, *VARIABLE_SUFFIXES, ".json")))
_SELECTOR = re.compile(rf"(.+(?:{_SUFFIX_PATTERN})):(.+)", re.IGNORECASE)


def split_selector(path: PathLike) -> tuple[Path, str | None]:
    """FILE and NAME. Any other colon, and any path that exists, is left in FILE.

    >>> [split_selector(path)[1] for path in ("C:/run.npz:counts", "C:/run.npz", "mine.py:build")]
    ['counts', None, None]
    """
    match = _SELECTOR.fullmatch(str(path))
    if match is None or os.path.lexists(path):
        return Path(path), None
    return Path(match[1]), match[2]


def get_suffix(path: PathLike) -> str:
    """The suffix of FILE, in lower case."""
    return split_selector(path)[0].suffix.lower()
