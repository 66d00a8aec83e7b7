"""Directories that tests read."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
STORED = REPOSITORY / "tests/stored"
