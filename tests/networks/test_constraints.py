import json
from fractions import Fraction

import numpy as np
import pytest

from tfnetlocal import Behavior, InputError, LocalModel, Network, Precision, builtin_network
from tfnetlocal.networks.constraints import find_largest_violation

CHAIN = Network({"s": ["A", "B"], "t": ["B", "C"]}, outputs=2)
TABLE = np.random.default_rng(0).dirichlet(np.ones(8))


@pytest.mark.parametrize(
    ("values", "kind", "radius"),
    [
        (["1/3", "2/3", "0"], "exact", 0),
        ([0.0, 1.0], "exact", 0),
        (["0.5", "0.5"], "decimals", 5e-3),
        (["0.5000", "0.5000"], "decimals", 5e-5),
        (["0.5897", "0.41", "0.0003"], "decimals", 5e-5),
        (["0.9999", "1.234e-05"], "decimals", 5e-5),
        (TABLE.round(10), "decimals", 5e-11),
        ([f"{x:.18e}" for x in TABLE.round(4)], "decimals", 5e-5),
        ((100 * TABLE).round(2) / 100, "decimals", 5e-5),
        (TABLE.round(4).astype(np.float32).astype(float), "decimals", 5e-5),
        (TABLE, "float64", 2e-13),
        (TABLE.astype(np.float32), "float32", 2e-7),
        (TABLE.astype(np.float32).astype(float), "float32", 2e-7),
        (TABLE.astype(np.float32).astype(str), "float32", 2e-7),
        ([f"{x:.18e}" for x in TABLE.astype(np.float32)], "float32", 2e-7),
        ([f"{x:.12f}" for x in TABLE.astype(np.float32)], "float32", 2e-7),
    ],
)
def test_precision_is_read_from_the_digits(values, kind, radius):
    precision = Precision.from_values(values)
    assert (precision.kind, float(precision.radius)) == (kind, radius)


@pytest.mark.parametrize("seed", range(30))
def test_a_rounded_local_table_keeps_the_true_one_within_its_radius(seed, random_network):
    network = random_network(seed)
    true_table = LocalModel.random(network, 2, seed=seed, concentration=0.2).probabilities()
    for stored_table in [
        true_table.astype(np.float32),
        true_table,
        *(true_table.round(digits) for digits in (3, 4, 7, 9, 12)),
    ]:
        target = Behavior(stored_table, network)
        assert np.abs(target.probabilities - true_table).max() <= target.precision.radius
        assert target.breach is None
        valid_table = target.nearest_valid
        assert (
            valid_table.min() >= 0 and find_largest_violation(network, valid_table, 1e-13) is None
        )
        assert np.abs(valid_table - target.probabilities).max() <= 2 * target.precision.radius
        stored = Behavior.from_json(json.loads(json.dumps(target.to_json())))
        assert stored.precision == target.precision


@pytest.mark.parametrize("seed", range(30))
def test_few_counts_have_a_valid_table_near_them(seed, random_network):
    network = random_network(seed)
    rng = np.random.default_rng(seed)
    true_table = LocalModel.random(network, 2, seed=seed, concentration=0.2).probabilities()
    valid_table = Behavior.from_counts(rng.poisson(100 * true_table), network).nearest_valid
    assert valid_table.min() >= 0 and find_largest_violation(network, valid_table, 1e-13) is None
    assert np.abs(valid_table - true_table).max() < 0.3


def test_an_exact_table_may_not_correlate_unconnected_parties_at_all():
    a, _, c = np.indices((2, 2, 2))
    table = (1 + Fraction(1, 10**20) * ((-1) ** (a + c)).astype(object)) / 8
    assert Behavior(table, CHAIN).breach.kind == "dependence"
    assert Behavior(table, builtin_network("triangle").resized(2)).breach is None


def test_signaling_beyond_rounding_is_a_violation_and_stays_in_the_table():
    table = np.full((2, 2, 2, 2), 0.25)
    table[0, :, 1, 0] = 0.2513, 0.2487
    target = Behavior(table, builtin_network("bell"))
    assert (target.breach.kind, target.breach.first) == ("signalling", {"A"})
    np.testing.assert_array_equal(target.nearest_valid, table)


def test_exact_decimals_must_sum_to_one():
    network = Network({"s": ["A"]}, outputs=3)
    assert Behavior([0.1, 0.2, 0.7], network, exact=True).exact[2] == Fraction(7, 10)
    assert Behavior([0.333] * 3, network).precision.radius < 1e-3
    with pytest.raises(InputError, match="Exact probabilities must sum to 1"):
        Behavior([0.333] * 3, network, exact=True)
