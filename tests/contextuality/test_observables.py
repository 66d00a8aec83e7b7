import numpy as np
import pytest
import qutip

from tfnetlocal.contextuality.born import born_scenario
from tfnetlocal.contextuality.catalog import kcbs, yu_oh
from tfnetlocal.contextuality.check import check_scenario
from tfnetlocal.contextuality.scenario import Scenario
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.operators import basis, observable
from tfnetlocal.networks import catalog
from tfnetlocal.workflows.contextuality import check_contextuality

X = np.array([[0, 1], [1, 0]])
Z = np.diag([1, -1])
IDENTITY = np.eye(2)
BELL_PAIR = np.array([1, 0, 0, 1]) / 2**0.5
CHSH = {
    "A0": np.kron(Z, IDENTITY),
    "A1": np.kron(X, IDENTITY),
    "B0": np.kron(IDENTITY, Z + X) / 2**0.5,
    "B1": np.kron(IDENTITY, Z - X) / 2**0.5,
}


def test_commuting_observables_form_the_contexts_and_reach_tsirelsons_bound():
    result = check_scenario(born_scenario(BELL_PAIR, CHSH, visibility=0.9))
    assert len(result.scenario.contexts) == 4
    assert result.inequality.value == pytest.approx(0.9 * 8**0.5)
    assert "ρ becomes" in str(result)
    assert check_contextuality(catalog.chsh()).inequality.value == pytest.approx(8**0.5)


def test_kcbs_tolerates_more_noise_in_its_state_than_in_its_tables():
    threshold = (2 - 5 / 3) / (5**0.5 - 5 / 3)
    assert not check_scenario(kcbs(state_visibility=threshold - 1e-6)).contextual
    assert check_scenario(kcbs(state_visibility=threshold + 1e-6)).contextual


def test_noise_descriptions_use_the_names_of_all_observables():
    scenario = Scenario([("AB", np.full((2, 2), 1 / 4)), ("BC", np.full((2, 3), 1 / 6))])
    noisy = scenario.with_noise(efficiency=0.9, detection=0.8)
    efficiency_line, binary_line, ternary_line = noisy.origin.noise
    assert noisy.outcomes == {"A": 3, "B": 3, "C": 4}
    assert "each observable" in efficiency_line
    assert "A and B detects" in binary_line and binary_line.endswith("extra output 2")
    assert "C detects" in ternary_line and ternary_line.endswith("extra output 3")


def test_yu_oh_gives_25_thirds():
    total = 0.0
    means = {}
    for context in yu_oh().contexts:
        total -= (context.probabilities * [[1, -1], [-1, 1]]).sum() / 2
        means |= {name: context.compute_marginal([name]) @ [1, -1] for name in context.observables}
    assert total + sum(means.values()) == pytest.approx(25 / 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((BELL_PAIR, CHSH, [("A0", "A1")]), "must commute"),
        ((BELL_PAIR, CHSH, [("A0", "b0")]), "Unknown observable"),
        ((BELL_PAIR, {"A": Z}), "4 dimensions"),
        (([1, 0], {"A": basis(kets=IDENTITY), "B": [[0, 1], [0, 0]]}), "Observable B.*Hermitian"),
    ],
)
def test_invalid_observables_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        born_scenario(*arguments)


PLUS, MINUS = ((qutip.basis(2, 0) + sign * qutip.basis(2, 1)).unit() for sign in (1, -1))


@pytest.mark.parametrize(
    "measurement",
    [
        [PLUS, MINUS],
        [PLUS.dag(), MINUS.dag()],
        [PLUS.proj(), MINUS.proj()],
        [PLUS.full().ravel(), MINUS.full().ravel()],
        qutip.sigmax(),
    ],
)
def test_a_list_of_kets_is_a_basis(measurement):
    for state, expected in [(qutip.basis(2, 0), [0.5, 0.5]), (MINUS, [0, 1])]:
        (context,) = born_scenario(state, {"X": measurement}).contexts
        np.testing.assert_allclose(context.probabilities, expected, atol=1e-12)


@pytest.mark.parametrize("convert", [lambda operator: operator, observable])
def test_qutip_dims_must_agree(convert):
    state = qutip.basis([2, 3], [1, 0])
    first = convert(qutip.tensor(qutip.sigmaz(), qutip.qeye(3)))
    reversed_first = convert(qutip.tensor(qutip.qeye(3), qutip.sigmaz()))
    assert born_scenario(state, {"A": first}).contexts[0].probabilities.tolist() == [0, 1]
    with pytest.raises(InputError, match=r"state .* \[2, 3\], but Observable A has \[3, 2\]"):
        born_scenario(state, {"A": reversed_first})
    with pytest.raises(InputError, match=r"Observable A .* but Observable B"):
        born_scenario(state.full(), {"A": first, "B": reversed_first})
