import numpy as np
import pytest
import qutip

from tfnetlocal import InputError, Network, born, builtin_network, catalog
from tfnetlocal.core.operators import basis, observable, povm

BELL = builtin_network("bell")
BELL_PAIR = np.array([1, 0, 0, 1]) / 2**0.5
Z = np.diag([1.0, -1])
X = np.array([[0.0, 1], [1, 0]])
ALICE = [Z, X]
BOB = [(Z + X) / 2**0.5, (Z - X) / 2**0.5]


def compute_eigenvectors(matrix):
    return np.linalg.eigh(matrix)[1][:, ::-1]


@pytest.mark.parametrize(
    "convert",
    [
        observable,
        lambda matrices: [observable(matrix) for matrix in matrices],
        lambda matrices: [basis(columns=compute_eigenvectors(matrix)) for matrix in matrices],
        lambda matrices: basis(kets=[compute_eigenvectors(matrix).T for matrix in matrices]),
        lambda matrices: [
            povm([(np.eye(2) + matrix) / 2, (np.eye(2) - matrix) / 2]) for matrix in matrices
        ],
        lambda matrices: [list(compute_eigenvectors(matrix).T) for matrix in matrices],
        lambda matrices: [qutip.Qobj(matrix) for matrix in matrices],
        lambda matrices: [qutip.Qobj(matrix).eigenstates(sort="high")[1] for matrix in matrices],
        lambda matrices: [
            [(1 + qutip.Qobj(matrix)) / 2, (1 - qutip.Qobj(matrix)) / 2] for matrix in matrices
        ],
    ],
)
@pytest.mark.parametrize(
    "state", [BELL_PAIR, qutip.bell_state("00"), qutip.bell_state("00").proj()]
)
def test_every_input_form_of_the_chsh_measurements_reaches_tsirelsons_bound(convert, state):
    behavior = born(BELL, states=state, measurements={"A": convert(ALICE), "B": convert(BOB)})
    assert behavior.distance(catalog.chsh()) < 1e-14


@pytest.mark.parametrize(
    "matrices",
    [
        ALICE,
        BOB,
        np.array(ALICE).tolist(),
        [np.linalg.eigh(matrix)[1] for matrix in BOB],
        [np.eye(2), X],
    ],
)
def test_an_ambiguous_matrix_raises_input_error(matrices):
    with pytest.raises(InputError, match=r"ambiguous.*observable\(O\)"):
        born(BELL, states=BELL_PAIR, measurements=matrices)


def test_unambiguous_kets_are_accepted():
    angles = 2 * np.pi * np.arange(3) / 3
    trine = np.column_stack([np.cos(angles), np.sin(angles)]) * (2 / 3) ** 0.5
    network = Network({"s": ["A", "B"]}, {"A": 3, "B": 2})
    behavior = born(network, states=[1, 0, 0, 0], measurements={"A": trine, "B": Z})
    assert behavior.probabilities[:, 0] == pytest.approx([2 / 3, 1 / 6, 1 / 6])


def test_an_observable_has_one_output_for_each_eigenvalue():
    parity = observable(np.kron(X, X))
    np.testing.assert_allclose(parity[1], (np.eye(4) - np.kron(X, X)) / 2, atol=1e-15)
    assert observable(np.eye(2), eigenvalues=[-1, 1])[:, 0, 0].tolist() == [0, 1]
    with pytest.raises(InputError, match="exactly one"):
        observable(Z, eigenvalues=[0, 1])
    with pytest.raises(InputError, match="Hermitian"):
        observable([[0, 1], [0, 0]])


def test_qutip_states_carry_their_dimensions_and_bras_are_conjugated():
    network = Network({"s": ["A", "B"]}, {"A": 2, "B": 3})
    up = qutip.sigmay().eigenstates(sort="high")[1][0]
    measurements = {"A": qutip.sigmay(), "B": np.eye(3)}
    ket = qutip.tensor(up, qutip.basis(3, 2))
    for state in (ket, ket.dag()):
        behavior = born(network, states=state, measurements=measurements)
        assert behavior.probabilities[0, 2] == pytest.approx(1)


def test_qutip_kets_are_neither_an_observable_nor_columns():
    kets = list(qutip.sigmax().eigenstates()[1])
    with pytest.raises(InputError, match="made of kets"):
        observable(kets)
    with pytest.raises(InputError, match="made of kets"):
        basis(columns=kets)


def test_the_dims_of_a_qutip_state_must_agree_with_its_split():
    pair = Network({"source": ["A", "B"]}, {"A": 3, "B": 2})
    arguments = {"measurements": {"A": np.eye(3), "B": np.eye(2)}, "dimensions": {"source": (3, 2)}}
    for state in (qutip.basis([3, 2], [2, 0]), qutip.basis(6, 4)):
        assert born(pair, states=state, **arguments).probabilities[2, 0] == 1
    with pytest.raises(InputError, match=r"\[2, 3\], but its split .* \[3, 2\]"):
        born(pair, states=qutip.basis([2, 3], [0, 2]), **arguments)


@pytest.mark.parametrize("convert", [lambda operator: operator, observable])
def test_the_dims_of_a_qutip_measurement_must_agree_with_the_sources(convert):
    chain = Network({"left": ["A", "B"], "right": ["B", "C"]}, {"A": 2, "B": 2, "C": 3})
    states = {"left": qutip.basis([2, 2], [0, 1]), "right": qutip.basis([3, 3], [0, 0])}
    factors = [qutip.sigmaz(), qutip.qeye(3)]

    def compute_table(factors):
        measurements = {"A": np.eye(2), "B": convert(qutip.tensor(factors)), "C": np.eye(3)}
        return born(chain, states=states, measurements=measurements).probabilities

    assert compute_table(factors)[0, 1, 0] == 1
    with pytest.raises(InputError, match=r"of B .* \[3, 2\], but .* left, right, has \[2, 3\]"):
        compute_table(factors[::-1])


def test_the_effects_of_one_measurement_must_have_the_same_dims():
    first = qutip.basis([2, 3], [0, 0]).proj()
    second = qutip.qeye([3, 2]) - qutip.basis([3, 2], [0, 0]).proj()
    with pytest.raises(InputError, match="another of its parts"):
        povm([first, second])
