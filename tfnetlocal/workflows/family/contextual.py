"""`sweep` and `bracket` for a family of scenarios: locating where it becomes contextual."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from inspect import signature

from tfnetlocal.certificates.contextuality.prover import certify_scenario
from tfnetlocal.certificates.verifier import Certificate
from tfnetlocal.contextuality.check import CheckResult, ContextualityVerdict, check_scenario
from tfnetlocal.contextuality.scenario import Scenario
from tfnetlocal.core.choices import EFFORTS
from tfnetlocal.core.context import RunContext, capture_interrupt
from tfnetlocal.core.errors import InputError, require_choice
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.storage.json_files import PathLike
from tfnetlocal.networks.behavior import Origin
from tfnetlocal.workflows.family.bisection import (
    BisectionOptions,
    ThresholdInterval,
    bisect_threshold,
    create_predicate_update,
)
from tfnetlocal.workflows.family.contextual_result import (
    CheckedPoint,
    ThresholdResult,
    find_violation_changes,
)
from tfnetlocal.workflows.family.family import (
    ParameterFamily,
    ParameterValues,
    require_unreserved_names,
)
from tfnetlocal.workflows.family.store import PointStore, open_point_store

# The default tolerance, as a fraction of the range. An exact check is cheap, so it is finer than
# that of fits.
_RELATIVE_TOLERANCES = {"quick": 1e-6, "normal": 1e-7, "deep": 1e-8}
_BRACKET_STEP_COUNT = 10
# If the end of a side has no certificate, this many grid points on that side are tried.
_MAX_FALLBACK_POINT_COUNT = 3


def reject_search_options(function: Callable[..., object], /, **options: object) -> None:
    """Raise `InputError` if any of `options` differs from its default in `function`."""
    parameters = signature(function).parameters
    names = [name for name, value in options.items() if value != parameters[name].default]
    if names:
        raise InputError(
            f"{function.__name__} tests a contextuality scenario exactly, in this process and "
            f"with no search for models, so it cannot use {', '.join(names)}. Omit "
            f"{'that option' if len(names) == 1 else 'those options'}."
        )


def sweep_scenarios(
    family: ParameterFamily[Scenario],
    output_directory: PathLike | None,
    tolerance: float | None,
    context: RunContext,
) -> ThresholdResult:
    """Check every point of `family`, and bisect the first change along a curve.

    An `output_directory` that holds some or all of the same points is updated.
    """
    search = _ScenarioThresholdSearch(family, tolerance, context)
    with open_point_store(output_directory, search.result) as store:
        try:
            return search.check_grid(sorted(family.targets))
        finally:
            _update_stored_result(store, search.result)


def bracket_scenarios(
    family: ParameterFamily[Scenario], tolerance: float | None, context: RunContext
) -> ThresholdResult:
    """Like `sweep_scenarios`, on a uniform grid between the two points of `family`."""
    (start,), (stop,) = sorted(family.targets)
    step_count = _BRACKET_STEP_COUNT
    inner_values = [start + (stop - start) * step / step_count for step in range(1, step_count)]
    search = _ScenarioThresholdSearch(family, tolerance, context)
    return search.check_grid([(value,) for value in (start, *inner_values, stop)])


def _update_stored_result(store: PointStore[ThresholdResult], result: ThresholdResult) -> None:
    """Save `result` if it repeats the stored checks, and is complete or has more of them."""
    stored_points = store.stored_result.checked
    if not result.complete and len(result.checked) <= len(stored_points):
        return
    repeated_points = result.checked
    if not store.stored_result.complete:
        repeated_points = repeated_points[: len(stored_points)]
    if repeated_points != stored_points:
        raise InputError(
            f"{store.directory} holds another sweep, with different points: choose a new directory."
        )
    store.save_with_fallback(result)


class _ScenarioThresholdSearch:
    """Updates `result` after each step, so that an interrupt or a timeout loses nothing."""

    def __init__(
        self, family: ParameterFamily[Scenario], tolerance: float | None, context: RunContext
    ) -> None:
        if tolerance is not None and not tolerance > 0:
            raise InputError(f"tolerance must be positive, but is {tolerance}.")
        require_choice("effort", context.effort, EFFORTS)
        if len(family.axes) > 1 and (tolerance is not None or context.effort != "normal"):
            raise InputError(
                "A map has no threshold to locate, so it cannot use tolerance or effort. Omit them."
            )
        require_unreserved_names(family.axes, ("verdict", "fraction"), "a column of the results")
        self._family = family
        self._context = context
        values = next(iter(family.axes.values()))
        default_tolerance = _RELATIVE_TOLERANCES[context.effort] * (max(values) - min(values))
        self._tolerance = tolerance or default_tolerance
        self._check_results: dict[ParameterValues, CheckResult] = {}
        self.result = _create_empty_result(family)

    def check_grid(self, grid_values: list[ParameterValues]) -> ThresholdResult:
        """Check each point, and locate the threshold of a curve, until the deadline."""
        try:
            with capture_interrupt(lambda: self.result):
                for completed_count, values in enumerate(grid_values):
                    self._context.progress(completed_count / len(grid_values), "testing")
                    points = (*self.result.checked, self._check_point(values))
                    self.result = replace(self.result, checked=points)
                if len(self._family.axes) == 1:
                    self._locate_threshold()
                self.result = replace(self.result, complete=True)
        except SolverError:
            if not self._context.deadline.is_expired:
                raise
        return self.result

    def _check_point(self, values: ParameterValues) -> CheckedPoint:
        if values not in self._check_results:
            if self._context.deadline.is_expired:
                raise SolverError("The time limit passed.")
            scenario = self._family.targets.get(values) or self._family.build_target(values)
            self._check_results[values] = check_scenario(scenario, self._context.deadline)
        check_result = self._check_results[values]
        return CheckedPoint(values, check_result.verdict, check_result.fraction)

    def _locate_threshold(self) -> None:
        points = self.result.checked
        change_indices = find_violation_changes(points)
        self.result = replace(self.result, changes=len(change_indices))
        if not change_indices:
            return
        # Order both sides by increasing distance from the first change. They end at the second.
        stop_index = change_indices[1] + 1 if len(change_indices) > 1 else None
        lower_side = points[change_indices[0] :: -1]
        upper_side = points[change_indices[0] + 1 : stop_index]
        is_lower_side_violating = bool(lower_side[0].fraction)
        violating_side = lower_side if is_lower_side_violating else upper_side
        nonviolating_side = upper_side if is_lower_side_violating else lower_side

        violating_point, nonviolating_point = self._bisect_points(
            violating_side[0], nonviolating_side[0], lambda point: point.fraction > 0
        )
        last_noncontextual = self._find_nearest_value(
            "noncontextual", (nonviolating_point, *nonviolating_side)
        )
        first_contextual = self._find_nearest_value(
            "contextual", (violating_point, *violating_side)
        )
        threshold = (violating_point.values[0] + nonviolating_point.values[0]) / 2
        self.result = replace(
            self.result,
            threshold=None if first_contextual is None else threshold,
            last_noncontextual=last_noncontextual,
            first_contextual=first_contextual,
        )
        if self._check_results[nonviolating_point.values].scenario.precision.is_sampled:
            self._add_note(
                "The tables are a finite sample, which cannot show that its source is "
                "noncontextual. Their sampling error also applies to any threshold."
            )
        if first_contextual is None:
            self._add_note(
                "There is no threshold: the tables' errors could explain the violation after the "
                "first change."
            )
        else:
            self._certify_side("contextual", first_contextual, violating_side)
        if last_noncontextual is not None:
            self._certify_side("noncontextual", last_noncontextual, nonviolating_side)

    def _add_note(self, note: str) -> None:
        self.result = replace(self.result, notes=(*self.result.notes, note))

    def _certify_side(
        self, verdict: ContextualityVerdict, end_value: float, side: Sequence[CheckedPoint]
    ) -> None:
        """Add a certificate of `verdict` at `end_value`, or as near to it on `side` as possible."""

        @cache
        def certify_point(point: CheckedPoint) -> Certificate | None:
            if point.verdict != verdict:
                return None
            label = self.result.format_label(point.values[0])
            check_result = self._check_results[point.values]
            return certify_scenario(check_result, label, self._context.deadline)

        def has_certificate(point: CheckedPoint) -> bool:
            return certify_point(point) is not None

        end_point = self._check_point((end_value,))
        fallback_points = [point for point in side if point.verdict == verdict]
        candidates = [end_point, *fallback_points[:_MAX_FALLBACK_POINT_COUNT]]
        start_point = next(filter(has_certificate, candidates), None)
        if start_point is None:
            self._add_note(f"No certificate of the verdict {verdict} was found.")
            return
        certified_point, _ = self._bisect_points(start_point, end_point, has_certificate)
        if certificate := certify_point(certified_point):
            self.result = self.result.add_certificate(certified_point.values[0], certificate)

    def _find_nearest_value(
        self, verdict: ContextualityVerdict, side: Sequence[CheckedPoint]
    ) -> float | None:
        """The value with this `verdict` that is nearest to the first point of `side`."""

        def has_verdict(point: CheckedPoint) -> bool:
            return point.verdict == verdict

        start_point = next(filter(has_verdict, side), None)
        if start_point is None:
            return None
        nearest_point, _ = self._bisect_points(start_point, side[0], has_verdict)
        return nearest_point.values[0]

    def _bisect_points(
        self,
        accepted_point: CheckedPoint,
        rejected_point: CheckedPoint,
        predicate: Callable[[CheckedPoint], bool],
    ) -> tuple[CheckedPoint, CheckedPoint]:
        """Two points within the tolerance of each other, of which the first meets `predicate`."""

        def classify_value(value: float) -> bool | None:
            try:
                return predicate(self._check_point((value,)))
            except InputError:
                # The family may be defined only on its grid.
                return None

        interval = bisect_threshold(
            ThresholdInterval(accepted_point.values[0], rejected_point.values[0]),
            create_predicate_update(classify_value),
            lambda current: current.width <= self._tolerance,
            BisectionOptions(use_short_decimals=False),
        )
        return self._check_point((interval.accepted,)), self._check_point((interval.rejected,))


def _create_empty_result(family: ParameterFamily[Scenario]) -> ThresholdResult:
    origins = [target.origin for target in family.targets.values()]
    noise = dict.fromkeys(description for origin in origins for description in origin.noise)
    target_name = "scenario" if origins[0].name == Origin.name else origins[0].name
    if family.fixed_parameters:
        assignments = (f"{name}={value}" for name, value in family.fixed_parameters.items())
        target_name += f" ({', '.join(assignments)})"
    return ThresholdResult(target_name, tuple(family.axes), tuple(noise))
