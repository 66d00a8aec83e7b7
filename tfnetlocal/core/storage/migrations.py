"""Upgrades a stored run's record to the current format, once, when it is opened.

`format` keeps its stored value, since a sweep or bracket of format 1 also needs its points or
certificates to be upgraded. Format 3 only adds keys to format 2, all of which have defaults.
"""

import math

import numpy as np

from tfnetlocal.core.precision import COUNTS, EXACT, FLOAT64, Precision
from tfnetlocal.core.types import JsonObject

_ASSUMPTIONS = "independent, identical trials"
_SIGNIFICANCE_LEVEL = 0.05


def migrate_record(record: JsonObject) -> JsonObject:
    """The content of a `result.json` of any released format, with the current keys."""
    if record["format"] == 1 and record["kind"] == "fit":
        target = record["target"]
        precision = _infer_target_precision(target)
        record = record | {"target": target | {"precision": precision.to_json()}}
        if "p_value" in record:
            record = _migrate_statistics(record)
    return record


def _infer_target_precision(target: JsonObject) -> Precision:
    """Format 1 stored no precision, and held a file's decimals as fractions."""
    if target["measured"]:
        return COUNTS
    if target["catalog"]:
        return EXACT if "exact" in target else FLOAT64
    table = np.array(target["probabilities"], np.float64)
    joint_output_count = math.prod(target["network"]["outputs"].values())
    return Precision.from_values(table).infer_from_contexts(
        list(table.reshape(joint_output_count, -1).T)
    )


def _migrate_statistics(record: JsonObject) -> JsonObject:
    """Format 1 stored a `p_value` even if it depended on the search or on an estimate."""
    migrated = record | {"assumptions": _ASSUMPTIONS, "search_p_value": None}
    if record["signalling_allowance"]:
        migrated["p_value_method"] = "approximate: it takes the signalling at its estimated size"
    if record["assumptions"] != _ASSUMPTIONS and record["p_value"] < _SIGNIFICANCE_LEVEL:
        migrated["search_p_value"] = record["p_value"]
        migrated["p_value"] = None
        migrated["p_value_method"] = (
            "no model found explains the counts, but the search may have missed one"
        )
    return migrated
