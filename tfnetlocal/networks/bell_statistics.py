"""The p-value of counts on a network with one source, for both `fit` and `check_contextuality`."""

from tfnetlocal.core.context import RunContext
from tfnetlocal.networks.behavior import Behavior
from tfnetlocal.networks.constraint_statistics import build_no_signaling_hypotheses, build_sample
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.strategy_oracle import StrategyOracle, has_vertex_oracle
from tfnetlocal.stats.polytope import PolytopeTestResult, run_polytope_test

# Above this size, one step of the test takes too long to respect a time limit.
MAX_POLYTOPE_ENTRIES = 1024


def can_run_bell_test(network: Network) -> bool:
    return has_vertex_oracle(network) and network.size <= MAX_POLYTOPE_ENTRIES


def run_bell_test(target: Behavior, context: RunContext) -> PolytopeTestResult:
    """Test the counts of `target` against the local polytope.

    Raises:
        SolverError: If the deadline passes before there is a p-value.
    """
    network = target.network
    return run_polytope_test(
        build_sample(network, target.require_counts()),
        StrategyOracle(network),
        build_no_signaling_hypotheses(network),
        target.constraint_p_values.signalling,
        context,
    )
