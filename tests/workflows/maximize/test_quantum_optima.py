import pytest

import tfnetlocal as nl
from benchmarks.quantum_optima import HARD_EXPRESSIONS


@pytest.mark.parametrize("case", HARD_EXPRESSIONS, ids=lambda case: case[0])
def test_default_effort_reaches_optima_that_attract_few_descents(case):
    _, formula, network_name, dimension, optimum = case
    network = nl.builtin_network(network_name)
    result = nl.maximize(formula, network, dimensions=dimension, bound=False)
    assert result.value == pytest.approx(optimum, abs=1e-7)
