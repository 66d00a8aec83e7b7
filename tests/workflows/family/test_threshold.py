import numpy as np
import pytest

from tfnetlocal.workflows.family.threshold import DistanceCurve

VALUES = np.linspace(0, 1, 21)
NORMAL = np.array([np.sin(np.radians(35)), np.cos(np.radians(35))])


def estimate_threshold(distances, direction=1):
    """A straight family of speed 5, at 35° to a flat boundary with the normal `NORMAL`."""
    targets = np.outer(direction * VALUES, [5, 0])
    return DistanceCurve(
        VALUES, targets, targets - np.outer(distances, NORMAL)
    ).estimate_threshold()


@pytest.mark.parametrize("direction", [1, -1])
def test_flat_boundary_is_recovered_in_either_direction(direction):
    estimate = estimate_threshold(
        5 * NORMAL[0] * np.maximum(direction * (VALUES - 0.42), 0), direction
    )
    assert (estimate.threshold, estimate.angle_degrees) == pytest.approx((0.42, 35), abs=1e-5)
    assert estimate.last_match == pytest.approx(0.4 if direction > 0 else 0.45)
    assert estimate.residual < 1e-6


@pytest.mark.parametrize("power", [0, 0.5, 2, 4])
def test_threshold_precedes_first_miss_for_any_curvature(power):
    estimate = estimate_threshold((VALUES > 0.42) * np.abs(VALUES - 0.42) ** power)
    assert 0.4 - 1e-8 < estimate.threshold < 0.45


@pytest.mark.parametrize(
    ("distances", "expected_shape"),
    [
        (0 * VALUES, "never-lifts-off"),
        (VALUES + 0.1, "never-matches"),
        (np.abs(np.sin(2 * np.pi * VALUES)), "irregular"),
        (np.abs(np.sin(5.5 * VALUES)), "irregular"),
    ],
)
def test_other_shapes_give_no_threshold(distances, expected_shape):
    estimate = estimate_threshold(distances)
    assert (estimate.shape, estimate.threshold, estimate.angle_degrees) == (
        expected_shape,
        None,
        None,
    )
