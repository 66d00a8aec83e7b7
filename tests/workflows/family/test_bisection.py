import math

import pytest

from tfnetlocal.workflows.family.bisection import (
    BisectionOptions,
    ThresholdInterval,
    bisect_threshold,
    create_predicate_update,
)


def never_stop(interval):
    return False


@pytest.mark.parametrize("use_short_decimals", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_bisection_ends_at_float_resolution_in_either_direction(sign, use_short_decimals):
    update = create_predicate_update(lambda value: abs(value) < math.pi)
    options = BisectionOptions(use_short_decimals=use_short_decimals)
    interval = bisect_threshold(ThresholdInterval(0, 4 * sign), update, never_stop, options)
    assert abs(interval.accepted) < math.pi <= abs(interval.rejected)
    assert interval.width <= 2 * math.ulp(math.pi)


def test_undefined_predicate_returns_current_interval():
    update = create_predicate_update({2: True}.get)
    interval = bisect_threshold(ThresholdInterval(0, 4), update, never_stop, BisectionOptions())
    assert interval == (2, 4)


def test_values_are_rounded_and_step_count_is_limited():
    evaluated_values = []

    def record_values(interval, values):
        evaluated_values.append(values)
        return ThresholdInterval(*values)

    options = BisectionOptions(values_per_step=2, max_step_count=2)
    bisect_threshold(ThresholdInterval(0, 1), record_values, never_stop, options)
    assert evaluated_values == [[0.3, 0.7], [0.43, 0.57]]
