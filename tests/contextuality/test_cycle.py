import itertools

import numpy as np
import pytest
from scipy.stats import ks_2samp

from tfnetlocal.contextuality import cycle
from tfnetlocal.contextuality.cycle import canonicalize_moments
from tfnetlocal.contextuality.tasks.datasets import Dataset, cycle_data, rhombus_data
from tfnetlocal.core.errors import InputError


def enumerate_orbit(row):
    """Every image of a behavior, by brute force."""
    n = len(row) // 2
    edges = {frozenset((i, (i + 1) % n)): row[n + i] for i in range(n)}
    images = []
    for shift, direction in itertools.product(range(n), (1, -1)):
        order = [(shift + direction * i) % n for i in range(n + 1)]
        correlators = [edges[frozenset(pair)] for pair in itertools.pairwise(order)]
        for flips in itertools.product((1, -1), repeat=n):
            images.append(np.r_[row[order[:n]] * flips, np.roll(flips, -1) * flips * correlators])
    return np.array(images)


@pytest.mark.parametrize("n", [3, 4, 5, 8, 12])
def test_tables_and_labels_agree_with_their_definitions(n):
    data = cycle_data(n, 200, seed=n)
    tables = cycle.to_tables(data.rows)
    assert tables.min() >= 0
    np.testing.assert_allclose(tables.sum(-1), 1)
    np.testing.assert_allclose(tables[..., 0] + tables[..., 1], (1 + data.rows[:, :n]) / 2)
    np.testing.assert_allclose(cycle.from_tables(tables), data.rows, atol=1e-14)
    odd_signs = np.array(
        [signs for signs in itertools.product((1, -1), repeat=n) if np.prod(signs) < 0]
    )
    max_values = (data.rows[:, n:] @ odd_signs.T).max(1)
    np.testing.assert_allclose(cycle.compute_violation(data.rows), max_values - (n - 2), atol=1e-13)
    assert (data.labels == (max_values > n - 2)).all()
    assert data.labels.sum() == 100


@pytest.mark.parametrize("n", [3, 4])
def test_samplers_match_rejection_from_the_cube(n):
    cube = np.random.default_rng(0).uniform(-1, 1, (1_000_000, 2 * n))
    valid = cube[(cycle.to_tables(cube) >= 0).all((1, 2))]
    contextual = cycle.is_contextual(valid)
    data = cycle_data(n, 20_000)
    for label in (False, True):
        sampled = data.rows[data.labels == label]
        reference = valid[contextual == label]
        for statistic in (
            cycle.compute_violation,
            lambda rows: rows[:, 0],
            lambda rows: rows[:, -1],
            lambda rows: np.abs(rows[:, 0] * rows[:, 1]),
            lambda rows: cycle.to_tables(rows).min((1, 2)),
        ):
            assert ks_2samp(statistic(sampled), statistic(reference)).pvalue > 1e-4
    contextual_fraction = cycle_data(n, 20_000, balanced=False).labels.mean()
    assert contextual_fraction == pytest.approx(contextual.mean(), abs=0.01)


@pytest.mark.parametrize("n", [3, 4, 5, 6])
def test_canonical_form_is_one_member_of_the_orbit_even_with_ties_and_zeros(n):
    rng = np.random.default_rng(n)
    tied_rows = rng.choice([-0.5, -0.25, 0, 0.25, 0.5], (30, 2 * n))
    for row in np.vstack([cycle_data(n, 6).rows, tied_rows]):
        images = enumerate_orbit(row)
        forms = canonicalize_moments(images)
        assert (forms == forms[0]).all()
        assert (images == forms[0]).all(1).any()


def test_biased_rhombus_divides_the_density_of_one_quadrant_by_50():
    data = rhombus_data(200_000, bias=50)
    assert (data.rows < 0).all(1).mean() == pytest.approx(1 / 151, rel=0.1)
    assert data.labels.mean() == pytest.approx(0.5, abs=0.01)
    assert (data.labels == (np.abs(data.rows).sum(1) > 1)).all()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 0, np.nan, 0, 0, 0], "m2 must lie in"),
        ([0, 0, 0, 0, 1.5, 0], "c1 must lie in"),
        ([0.9, 0.9, 0, -0.9, 0, 0], "m0, m1 and c0 give the outcome -- a probability of -0.425"),
    ],
)
def test_error_names_the_invalid_row(row, message):
    with pytest.raises(InputError, match=f"Row 2 is not a behaviou?r: {message}"):
        cycle.require_moments([[0] * 6, row])


def test_behavior_rounded_to_three_decimals_is_valid():
    assert cycle.is_valid(cycle_data(7, 5000).rows.round(3)).all()


def test_split_is_stratified_and_disjoint():
    data = cycle_data(4, 100)
    training, test = data.split(np.random.default_rng(0))
    assert (len(training), len(test), test.labels.sum()) == (80, 20, 10)
    assert {*training.rows[:, 0], *test.rows[:, 0]} == {*data.rows[:, 0]}
    with pytest.raises(InputError, match="0 with label 1"):
        Dataset(data.rows, np.zeros(100)).split(np.random.default_rng(0))
