import numpy as np
import pytest

from tfnetlocal import Network, builtin_network
from tfnetlocal.certificates.verifier.bell import compute_local_bound
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.networks.strategy_oracle import StrategyOracle

BELL = builtin_network("bell")


def assert_attains_verifier_bound(network, scores):
    strategy = StrategyOracle(network).find_best_strategy(scores.ravel(), Deadline())
    value = scores.ravel() @ strategy.build_table_matrix().astype(np.int64)
    assert value.item() == compute_local_bound(network, scores)


@pytest.mark.parametrize("density", [0, 0.1, 1])
@pytest.mark.parametrize("seed", range(12))
def test_best_strategy_attains_the_verifier_bound(seed, density, random_network):
    network = random_network(seed)
    rng = np.random.default_rng(seed)
    scores = rng.integers(-9, 10, network.shape) * (rng.random(network.shape) < density)
    assert_attains_verifier_bound(network, scores)


@pytest.mark.parametrize(
    "network",
    [
        BELL.resized(2, 18),
        builtin_network("bell-4").resized({"A": 3}, {"B": 3}),
        Network({"source": ["A"]}, 3, {"A": 2}),
    ],
    ids=["many-settings", "four-parties", "one-party"],
)
def test_best_strategy_is_exact_for_large_integers(network):
    scores = 2**44 + np.random.default_rng(0).integers(-9, 10, network.shape)
    assert_attains_verifier_bound(network, scores)


def test_expired_deadline_raises_unsolved():
    with pytest.raises(SolverError, match="time limit"):
        StrategyOracle(BELL).find_best_strategy(np.arange(BELL.size), Deadline().create_child(0))
