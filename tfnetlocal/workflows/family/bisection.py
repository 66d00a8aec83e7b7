"""Locating a threshold by repeatedly subdividing an interval that contains it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class ThresholdInterval(NamedTuple):
    """Two parameter values, in either order, of which only `accepted` has some property."""

    accepted: float
    rejected: float

    @property
    def width(self) -> float:
        return abs(self.rejected - self.accepted)


type IntervalUpdate = Callable[[ThresholdInterval, list[float]], ThresholdInterval | None]
"""Evaluates values inside an interval, and returns the next interval, or None to stop."""


@dataclass(frozen=True)
class BisectionOptions:
    """How an interval is subdivided.

    Attributes:
        values_per_step: The number of equidistant values, which may be evaluated in parallel.
        use_short_decimals: Whether to round them to two digits of the interval's width.
    """

    values_per_step: int = 1
    use_short_decimals: bool = True
    max_step_count: float = math.inf


def bisect_threshold(
    interval: ThresholdInterval,
    update_interval: IntervalUpdate,
    should_stop: Callable[[ThresholdInterval], bool],
    options: BisectionOptions,
) -> ThresholdInterval:
    """Narrow `interval` until `should_stop` holds or no float lies between its ends.

    >>> update = create_predicate_update(lambda value: value**2 < 2)
    >>> start, options = ThresholdInterval(1, 2), BisectionOptions()
    >>> bisect_threshold(start, update, lambda interval: interval.width < 0.02, options)
    ThresholdInterval(accepted=1.41, rejected=1.425)
    """
    step_count = 0
    while step_count < options.max_step_count and not should_stop(interval):
        values = _subdivide_interval(interval, options)
        next_interval = update_interval(interval, values) if values else None
        if next_interval is None:
            break
        interval = next_interval
        step_count += 1
    return interval


def create_predicate_update(predicate: Callable[[float], bool | None]) -> IntervalUpdate:
    """The update for one value per step. `predicate` returns None where it is undefined."""

    def update_interval(
        interval: ThresholdInterval, values: list[float]
    ) -> ThresholdInterval | None:
        (midpoint,) = values
        is_accepted = predicate(midpoint)
        if is_accepted is None:
            return None
        if is_accepted:
            return ThresholdInterval(midpoint, interval.rejected)
        return ThresholdInterval(interval.accepted, midpoint)

    return update_interval


def _subdivide_interval(interval: ThresholdInterval, options: BisectionOptions) -> list[float]:
    part_count = options.values_per_step + 1
    values = [
        ((part_count - index) * interval.accepted + index * interval.rejected) / part_count
        for index in range(1, part_count)
    ]
    if options.use_short_decimals:
        decimal_count = 1 - math.floor(math.log10(interval.width))
        values = [round(value, decimal_count) for value in values]
    return [value for value in values if value not in interval]
