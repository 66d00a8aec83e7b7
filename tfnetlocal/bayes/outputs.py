"""A classifier's outputs for rows or for measured scenarios, together with the exact answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tfnetlocal.contextuality.check import CheckResult, check_scenario
from tfnetlocal.contextuality.p_values import compute_disturbance_p_value
from tfnetlocal.contextuality.scenario import Scenario
from tfnetlocal.contextuality.symmetry import build_event_permutation, find_isomorphism
from tfnetlocal.contextuality.tasks.base import Columns, CycleTask, RowsTask, TablesTask, Task
from tfnetlocal.contextuality.tasks.datasets import AnyTask, infer_task_from_width
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.precision import Precision
from tfnetlocal.core.types import Float32Array, FloatArray
from tfnetlocal.networks.behavior import Behavior

# Disturbance with a smaller p-value is significant.
_SIGNIFICANCE_LEVEL = 1e-3


def infer_served_task(record: Mapping[str, object] | None, input_name: str, width: int) -> Task:
    """The task of a served classifier: from its run's `record`, or else from its signature."""
    if record and record.get("definition"):
        task: Task = msgspec.convert(record["definition"], AnyTask)
        return task
    if input_name == CycleTask.input_name:
        return infer_task_from_width(width)
    return RowsTask.from_width(width)


def classify_data(
    predict_fn: Callable[[Float32Array], Columns],
    task: Task,
    data: Any,
    precision: Precision | None = None,
) -> Columns:
    """Return the model's outputs and the exact answers, as named columns.

    Args:
        predict_fn: The model, from float32 rows to its named outputs.
        data: Rows, a data frame, a `Scenario`, a Bell table, or several scenarios by name.
        precision: Overrides the precision of the entries, for the exact answer.
    """
    if precision is not None and precision.radius and not isinstance(task, TablesTask):
        raise InputError(f"precision is for probabilities, but the model is for the {task}.")
    if isinstance(data, Scenario | Behavior):
        scenario = data if isinstance(data, Scenario) else Scenario.from_bell(data)
        return _classify_scenarios(predict_fn, task, [scenario], precision)
    if isinstance(data, Mapping):
        if {type(value) for value in data.values()} == {Scenario}:
            columns = _classify_scenarios(predict_fn, task, list(data.values()), precision)
            return {"run": np.array(list(data))} | columns
        data = data.get(task.input_name, data)
    if set(task.columns) <= set(getattr(data, "columns", ())):  # a data frame
        data = data[list(task.columns)]
    outputs = predict_fn(task.validate_rows(data).astype(np.float32))
    return outputs | task.compute_exact_outputs(data, precision)


def _classify_scenarios(
    predict_fn: Callable[[Float32Array], Columns],
    task: Task,
    scenarios: list[Scenario],
    precision: Precision | None,
) -> Columns:
    measurements = []
    for scenario in scenarios:
        # Counts are already exact, and `with_precision` raises for them.
        if precision is not None and (precision.radius or not scenario.trials):
            scenario = scenario.with_precision(precision)
        measurements.append(convert_scenario_to_row(scenario, task))
    checks = [measurement.exact for measurement in measurements]
    return {
        **predict_fn(np.array([measurement.row for measurement in measurements], np.float32)),
        "exact_contextual": np.array([result.contextual for result in checks]),
        "violation": np.array([result.violation for result in checks]),
        "standard_error": np.array([result.standard_error for result in checks]),
        "p_value": np.array([result.p_value for result in checks]),
        "disturbance": np.array([result.disturbance for result in checks]),
        "outside_domain": np.array([measurement.outside_domain for measurement in measurements]),
    }


@dataclass(frozen=True, eq=False)
class MeasuredRow:
    """A measured scenario, projected onto a classifier's domain.

    Attributes:
        row: The nearest table without disturbance, mixed with enough uniform noise to subtract
            the allowance from the inequality's value and to leave no probability negative.
        exact: The result of the exact test on the measured scenario.
        outside_domain: Whether the disturbance exceeds sampling or rounding error, or that nearest
            table has a negative probability. Classifiers are trained on neither.
    """

    row: FloatArray
    exact: CheckResult
    outside_domain: bool


def convert_scenario_to_row(scenario: Scenario, task: Task) -> MeasuredRow:
    """The observables may have any names and order, if their contexts are those of the task."""
    hypergraph = scenario.hypergraph
    if not isinstance(task, TablesTask) or not (
        mapping := find_isomorphism(task.contexts, hypergraph)
    ):
        raise InputError(
            f"The model is for the {task}, but the data have other contexts: {scenario}. "
            "`context check` tests any scenario."
        )
    exact = check_scenario(scenario)
    entry_order = build_event_permutation(task.contexts, hypergraph, mapping)
    centered_value = float(exact.inequality.flat @ (scenario.flat - hypergraph.uniform))
    visibility = 1.0
    if exact.allowance:
        visibility -= exact.allowance / max(centered_value, exact.allowance)
    valid_table = hypergraph.project_on_constraints(scenario.flat, visibility)
    row = task.convert_table_to_row(valid_table[entry_order])
    if scenario.trials:
        is_disturbed = compute_disturbance_p_value(scenario) < _SIGNIFICANCE_LEVEL
    else:
        is_disturbed = exact.is_disturbed
    projected_row = task.convert_table_to_row(
        hypergraph.remove_disturbance(scenario.flat)[entry_order]
    )
    is_in_domain = task.accepts(projected_row[np.newaxis])[0]
    return MeasuredRow(row, exact, bool(is_disturbed or not is_in_domain))
