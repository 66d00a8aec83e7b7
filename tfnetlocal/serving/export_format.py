"""The layout of an export: its signatures, its record, and its directory of numbered versions."""

from pathlib import Path

from tfnetlocal.core.storage.run_directory import RECORD_FILE_NAME, open_run
from tfnetlocal.core.types import JsonObject

GRAPH_FILE = "saved_model.pb"
EXTRA_ASSETS_DIRECTORY = "assets.extra"
DEFAULT_SIGNATURE = "serving_default"
# Like `DEFAULT_SIGNATURE`, but an invalid row gets NaN outputs and a message in
# `ROW_ERROR_OUTPUT`, and does not fail the other rows.
PER_ROW_SIGNATURE = "per_row"
ROW_ERROR_OUTPUT = "row_error"
# Returns the exported record as JSON, since TF Serving does not serve `EXTRA_ASSETS_DIRECTORY`.
RECORD_SIGNATURE = "describe"
RECORD_INPUT = "index"
RECORD_OUTPUT = "record"
DIAGNOSTIC_KEYS = ("converged", "max_rhat", "min_ess")
# The only keys of a run's record that are exported. None may contain data or a file name.
EXPORTED_KEYS = (*DIAGNOSTIC_KEYS, "caveat", "distance", "accuracy", "nll", "ece")


def list_versions(directory: Path) -> dict[int, Path]:
    """The entries that TF Serving treats as versions of a model: those with numeric names."""
    if not directory.is_dir():
        return {}
    return {int(entry.name): entry for entry in directory.iterdir() if entry.name.isdecimal()}


def find_saved_model(directory: Path) -> Path | None:
    """`directory` if it is a SavedModel, or else its latest version if that is one."""
    candidates = [directory]
    if versions := list_versions(directory):
        candidates.append(versions[max(versions)])
    return next((path for path in candidates if (path / GRAPH_FILE).is_file()), None)


def read_exported_record(saved_model_directory: Path) -> JsonObject:
    """The record exported with a SavedModel; empty if there is none."""
    assets_directory = saved_model_directory / EXTRA_ASSETS_DIRECTORY
    if not (assets_directory / RECORD_FILE_NAME).is_file():
        return {}
    with open_run(assets_directory) as record:
        return dict(record)
