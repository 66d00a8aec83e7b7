import json
import string

import numpy as np
import pytest

from tfnetlocal import Behavior, InputError, LocalModel, Network, builtin_network, catalog
from tfnetlocal.networks.behavior import require_behavior

BINARY_TRIANGLE = builtin_network("triangle").resized(2)


def test_triangle_parties_order_their_sources_cyclically():
    orders = [BINARY_TRIANGLE.sources_of(party) for party in "ABC"]
    assert orders == [("beta", "gamma"), ("gamma", "alpha"), ("alpha", "beta")]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"parents": {"A": ["B"], "B": ["A"]}}, "no cycle"),
        ({"parents": {"A": ["A"]}}, "no cycle"),
        ({"sources": {"s": ["A", "Z"]}}, "Unknown party 'Z'"),
        ({"sources": {"s": "AB"}}, "list of parties"),
        ({"sources": {"s": ["A"]}}, "'B' must receive"),
        ({"sources": {"A": ["A", "B"]}}, "names both"),
        ({"outputs": {"A": 2, "B": 0}}, "whole number"),
        ({"outputs": {"A": 10**6, "B": 10**6}}, "too large"),
        ({"setings": {}}, "Did you mean 'settings'"),
    ],
)
def test_invalid_networks_raise_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        Network.from_json({"sources": {"s": ["A", "B"]}, "outputs": {"A": 2, "B": 2}} | overrides)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([0.1] * 8, "sum to 0.8"),
        ([-0.1, 0.35, *[0.125] * 6], "non-negative"),
        ([np.nan] * 8, "finite"),
        ([0.25] * 4, "shape"),
        (["a"] * 8, "real numbers"),
    ],
)
def test_invalid_tables_raise_input_error(table, message):
    with pytest.raises(InputError, match=message):
        Behavior(table, BINARY_TRIANGLE)


def test_require_behavior_names_the_received_type():
    with pytest.raises(InputError, match="target must be a Behavior, but is a list"):
        require_behavior([0.125] * 8)


def test_the_error_names_a_setting_without_trials():
    counts = np.ones((2, 2, 2, 2), int)
    counts[..., 1, 0] = 0
    with pytest.raises(InputError, match="A=1, B=0"):
        Behavior.from_counts(counts, builtin_network("bell"))


@pytest.mark.parametrize(
    "behavior", [catalog.renou(), catalog.w(0.3), Behavior.from_counts(range(8), BINARY_TRIANGLE)]
)
def test_behaviors_round_trip_through_json(behavior):
    restored = Behavior.from_json(json.loads(json.dumps(behavior.to_json())))
    assert (restored.network, restored.origin) == (behavior.network, behavior.origin)
    for name in ("probabilities", "exact", "counts"):
        np.testing.assert_array_equal(getattr(restored, name), getattr(behavior, name))


@pytest.mark.parametrize("seed", range(25))
def test_contraction_equals_numpy_einsum_on_random_networks(seed, random_network):
    network = random_network(seed)
    model = LocalModel.random(network, 3, seed=seed)
    letters = dict(zip([*network.sources, *network.parties], string.ascii_lowercase, strict=False))
    terms = [letters[source] for source in network.sources]
    for party in network.parties:
        axis_letters = {**letters, "output": letters[party], "setting": letters[party].upper()}
        terms.append("".join(axis_letters[axis] for axis in network.get_response_axes(party)))
    result = [letters[party] for party in network.parties] + [
        letters[party].upper() for party in network.settings
    ]
    expected = np.einsum(f"{','.join(terms)}->{''.join(result)}", *model.factors)
    np.testing.assert_allclose(model.probabilities(), expected, atol=1e-15)
