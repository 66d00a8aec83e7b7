import numpy as np
import pytest

from tfnetlocal import InputError, Network, born, builtin_network, catalog
from tfnetlocal.core.operators import basis, observable

PAIR = Network({"s": ["A", "B"]}, outputs=2)
BELL_PAIR = np.array([1, 0, 0, 1]) / 2**0.5


def sample_state(rng, dimension):
    matrix = rng.normal(size=(dimension, dimension)) + 1j * rng.normal(size=(dimension, dimension))
    return matrix @ matrix.conj().T / np.sum(abs(matrix) ** 2)


def sample_povm(rng, dimension, outputs):
    matrix = rng.normal(size=(outputs * dimension, dimension)) + 1j * rng.normal(
        size=(outputs * dimension, dimension)
    )
    kraus = np.linalg.qr(matrix)[0].reshape(outputs, dimension, dimension)
    return kraus.conj().swapaxes(1, 2) @ kraus


@pytest.mark.parametrize("seed", range(3))
def test_chain_with_setting_and_parent_equals_the_full_trace(seed):
    rng = np.random.default_rng(seed)
    network = Network(
        {"left": ["A", "B"], "right": ["B", "C"]}, {"A": 2, "B": 3, "C": 2}, {"A": 3}, {"C": ["B"]}
    )
    left = sample_state(rng, 6)
    right = sample_state(rng, 4)
    alice = [sample_povm(rng, 2, 2) for _ in range(3)]
    bob = sample_povm(rng, 6, 3)
    charlie = [sample_povm(rng, 2, 2) for _ in range(3)]
    behavior = born(
        network,
        states={"left": left, "right": right},
        measurements={"A": alice, "B": bob, "C": charlie},
        dimensions={"left": [2, 3]},
        visibility={"left": 0.7},
        efficiency={"B": 0.9},
    )
    state = np.kron(0.7 * left + 0.3 * np.eye(6) / 6, right)
    for (a, b, c, x), probability in np.ndenumerate(behavior.probabilities):
        effect = np.kron(np.kron(alice[x][a], 0.9 * bob[b] + 0.1 * np.eye(6) / 3), charlie[b][c])
        assert probability == pytest.approx(np.trace(state @ effect).real)


@pytest.mark.parametrize(
    ("states", "measurements", "message"),
    [
        (np.diag([1.5, -0.5, 0, 0]), np.eye(2), "positive"),
        (np.triu(np.ones((4, 4))) / 4, np.eye(2), "Hermitian"),
        ([1, 0, 0, 1], np.eye(2), "normalized"),
        ([1, 0, 0], np.eye(2), "dimensions"),
        ([np.nan, 0, 0, 1], np.eye(2), "finite"),
        (BELL_PAIR, [np.diag([1, 0]), np.diag([0, 0.9])], "incomplete"),
        (BELL_PAIR, np.eye(3), "shape"),
        (BELL_PAIR, {"A": np.eye(2)}, "B has none"),
    ],
)
def test_unphysical_operators_raise_input_error(states, measurements, message):
    with pytest.raises(InputError, match=message):
        born(PAIR, states=states, measurements=measurements)


def test_exact_recognizes_roots_and_gives_fractions():
    u = (25 / 34) ** 0.5
    v = (9 / 34) ** 0.5
    kets = basis(kets=[[0, 1, 0, 0], [0, 0, 1, 0], [u, 0, 0, v], [v, 0, 0, -u]])
    behavior = born(builtin_network("triangle"), states=BELL_PAIR, measurements=kets, exact=True)
    assert np.all(behavior.exact == catalog.renou("25/34").exact)
    hadamard = observable(np.array([[1, 1], [1, -1]]) / 2**0.5)
    correlated = born(PAIR, states=BELL_PAIR, measurements=hadamard, exact=True)
    assert correlated.exact.tolist() == [[0.5, 0], [0, 0.5]]
    with pytest.raises(InputError, match="short fraction"):
        born(PAIR, states=[np.cos(1), 0, 0, np.sin(1)], measurements=hadamard, exact=True)


def test_operators_rounded_to_nine_digits_limit_the_precision():
    reference = born(PAIR, states=[np.cos(1), 0, 0, np.sin(1)], measurements=np.eye(2))
    rounded = born(PAIR, states=np.round([np.cos(1), 0, 0, np.sin(1)], 9), measurements=np.eye(2))
    assert reference.precision.radius < 1e-12
    assert (
        np.abs(rounded.probabilities - reference.probabilities).max()
        < rounded.precision.radius
        < 1e-8
    )
