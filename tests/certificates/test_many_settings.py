from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.certificates.bell import _MAX_VERIFIED_STRATEGIES
from tfnetlocal.networks.strategies import Strategies
from tfnetlocal.search.engine import search_best_model
from tfnetlocal.search.local.coordinates import NoSignalingBasis, compute_row_products
from tfnetlocal.search.local.polytope import ColumnGeneration
from tfnetlocal.search.losses import Euclidean

BELL = nl.builtin_network("bell")
SIGNS = np.array([[1, -1], [-1, 1]])[:, :, None, None]


def build_unbiased_behavior(correlators):
    network = BELL.resized(2, dict(zip("AB", correlators.shape, strict=True)))
    return nl.Behavior((1 + SIGNS * correlators) / 4, network)


def compute_werner_correlators(settings, visibility):
    directions = np.random.default_rng(0).normal(size=(settings, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return -visibility * directions @ directions.T


def test_basis_preserves_inner_products():
    network = nl.builtin_network("bell-3").resized({"A": 3}, {"A": 2, "C": 3})
    basis = NoSignalingBasis(network)
    strategies = Strategies.sample_uniform(network, 5, np.random.default_rng(0))
    tables = strategies.build_table_matrix().toarray().T
    rows = compute_row_products(basis.factorize_strategies(strategies))
    assert np.allclose(tables @ tables.T, rows @ rows.T)
    assert np.allclose(basis.to_coordinates(tables[0]), rows[0])
    assert np.allclose(basis.to_table(rows[0]).ravel(), tables[0])


def test_werner_states_are_local_below_grothendiecks_bound():
    assert (
        nl.prove(build_unbiased_behavior(compute_werner_correlators(12, 0.68))).verdict == "local"
    )
    hundredths = np.rint(100 * compute_werner_correlators(12, 0.66)).astype(int).astype(object)
    exact = build_unbiased_behavior(hundredths * Fraction(1, 100))
    assert np.all(nl.prove(exact).verification.claim.table == exact.exact)


@pytest.mark.parametrize("settings", [12, 40])
def test_violated_chsh_subtable_is_found(settings):
    correlators = compute_werner_correlators(settings, 0.3)
    correlators[np.ix_([3, 7], [1, 10])] = 0.5001 * np.array([[1, -1], [1, 1]])
    certificate = nl.prove(build_unbiased_behavior(correlators)).certificate
    assert (certificate["bound"], np.count_nonzero(certificate["coefficients"])) == (2, 16)


@pytest.mark.parametrize("max_strategies", [1 << 24, 1 << 6], ids=["full-table", "subtable"])
def test_violation_without_a_chsh_violation_is_found(max_strategies, monkeypatch):
    """Gisin's AS4 inequality has the local bound 6, which this block exceeds."""
    as4 = np.array([[1, 1, 1, 1], [1, 1, 1, -1], [1, 1, -2, 0], [1, -1, 0, 0]])
    block = np.array([[4, 4, 4, 4], [4, 4, 4, -4], [4, 4, -7, 0], [4, -4, 0, 0]]) * Fraction(1, 10)
    assert np.sum(as4 * block) > 6
    assert max(np.abs(a + b).max() + np.abs(a - b).max() for a in block for b in block) < 2
    correlators = np.full((10, 10), Fraction(0))
    correlators[2:6, 5:9] = block
    monkeypatch.setitem(_MAX_VERIFIED_STRATEGIES, "normal", max_strategies)
    certificate = nl.prove(build_unbiased_behavior(correlators)).certificate
    assert certificate["verdict"] == "nonlocal"
    assert 2 ** np.any(certificate["coefficients"], (0, 1, 3)).sum() <= max_strategies


def test_three_parties_with_many_settings():
    network = nl.builtin_network("bell-3").resized(2, 5)
    local = nl.LocalModel.random(network, 4, seed=0).behavior()
    assert nl.prove(local).verdict == "local"
    a, b, c, x, y, z = np.indices(network.shape)
    ghz = (1 + 0.55 * (-1) ** (a + b + c) * np.cos(np.pi / 5 * (x + y + z))) / 8
    assert nl.prove(nl.Behavior(ghz, network)).verdict == "nonlocal"


def test_the_fit_reaches_the_known_distance():
    """A CHSH block among uncorrelated settings is as far from the local set as the block alone."""
    correlators = np.zeros((10, 10))
    correlators[:2, :2] = np.array([[1, 1], [1, -1]]) / 2**0.5
    target = build_unbiased_behavior(correlators)
    loss = Euclidean(target.probabilities)
    result = search_best_model(
        target.network, loss, ColumnGeneration(), rng=np.random.default_rng(0)
    )
    assert result.distance == pytest.approx((1 - 2**-0.5) / 2**0.5, rel=1e-4)
