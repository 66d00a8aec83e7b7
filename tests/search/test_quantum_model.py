import keras
import numpy as np
import pytest
import tensorflow as tf

import tfnetlocal.layers  # noqa: F401
from tfnetlocal import InputError, born, builtin_network
from tfnetlocal.search.descent import run_descent
from tfnetlocal.search.keras.quantum_layers import to_keras_model
from tfnetlocal.search.method import SearchProblem
from tfnetlocal.search.optimizers import StoppingCriterion
from tfnetlocal.search.population import DescentStart
from tfnetlocal.search.quantum import starts
from tfnetlocal.search.quantum.method import Quantum
from tfnetlocal.search.quantum.model import QuantumModel
from tfnetlocal.search.quantum.quasi_newton import minimize_lbfgs
from tfnetlocal.search.tracker import SearchTracker
from tfnetlocal.workflows.maximize.objective import ExpressionObjective
from tfnetlocal.workflows.maximize.reading import read_expression


def sample_hybrid_model(network, seed):
    rng = np.random.default_rng(seed)
    sources = rng.permutation(list(network.sources))[: 1 + seed % 2]
    layout = Quantum(dict.fromkeys(sources.tolist(), 2), symbols=3).get_layout(network)
    sample_model = starts.sample_biased_model if seed % 3 else starts.sample_balanced_model
    return sample_model(layout, rng)


@pytest.mark.parametrize("seed", range(10))
def test_born_rule_keras_model_and_json_give_the_same_table(random_network, seed):
    model = sample_hybrid_model(random_network(seed), seed)
    table = model.probabilities()
    behavior = born(model.network, states=model.states, measurements=model.measurements)
    np.testing.assert_allclose(behavior.probabilities, table, atol=1e-13)
    stored = QuantumModel.from_json(model.to_json(), model.network)
    np.testing.assert_array_equal(stored.probabilities(), table)

    network_model = to_keras_model(model)
    np.testing.assert_allclose(network_model.table(), table, atol=1e-5)
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=weight.shape) for weight in network_model.weights]
    network_model.set_weights(weights)
    decoded = QuantumModel.from_keras_weights(model.layout, weights)
    np.testing.assert_allclose(network_model.table(), decoded.probabilities(), atol=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_projective_starts_are_projective(random_network, seed):
    layout = sample_hybrid_model(random_network(seed), seed).layout
    weights = starts.sample_projective_weights(layout, np.random.default_rng(seed))
    model = QuantumModel.from_keras_weights(layout, weights)
    for operators in model.operators:
        if operators.shape[-1] > 1:
            np.testing.assert_allclose(operators @ operators, operators, atol=1e-12)


def test_a_descent_keeps_the_ranks_of_a_projective_start():
    expression, _ = read_expression("p(00|00) + p(00|11)", builtin_network("bell"), {})
    method = Quantum(2)
    rng = np.random.default_rng(0)
    objective = ExpressionObjective(expression)
    problem = SearchProblem(
        expression.network, objective, "quick", "alone", [], rng, SearchTracker()
    )
    weights = starts.sample_projective_weights(method.get_layout(expression.network), rng)
    weights = run_descent(method, problem, DescentStart(weights, [0, 0.1, 0.1], step_count=300))
    # A deterministic model would give 2.
    table = method.decode_weights(expression.network, weights).probabilities()
    assert expression(table) == pytest.approx(1, abs=1e-4)


# With two qutrits, the hub's matrices are too wide for the elementwise operations.
@pytest.mark.parametrize("dimension", [2, 3])
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_keras_gradient_matches_finite_differences(dimension, is_hybrid):
    network = builtin_network("bilocal")
    dimensions = {next(iter(network.sources)): dimension} if is_hybrid else dimension
    rng = np.random.default_rng(0)
    model = starts.sample_balanced_model(Quantum(dimensions, 3).get_layout(network), rng)
    network_model = to_keras_model(model)
    weights = [rng.normal(size=w.shape) for w in network_model.weights]
    directions = [rng.normal(size=w.shape) for w in network_model.weights]
    coefficients = rng.normal(size=model.network.shape)
    network_model.set_weights(weights)
    with tf.GradientTape() as tape:
        value = tf.reduce_sum(network_model.table() * coefficients)
    gradients = tape.gradient(value, network_model.weights)

    def evaluate_at(step):
        shifted = [w + step * d for w, d in zip(weights, directions, strict=True)]
        table = QuantumModel.from_keras_weights(model.layout, shifted).probabilities()
        return np.sum(table * coefficients)

    derivative = sum(np.sum(g * d) for g, d in zip(gradients, directions, strict=True))
    expected = (evaluate_at(1e-6) - evaluate_at(-1e-6)) / 2e-6
    assert derivative == pytest.approx(expected, rel=1e-3)


def test_model_round_trips_through_a_keras_file(tmp_path):
    model = sample_hybrid_model(builtin_network("bilocal"), 0)
    to_keras_model(model).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.table(), model.probabilities(), atol=1e-5)


def test_a_stored_model_must_be_physical():
    model = sample_hybrid_model(builtin_network("bell"), 0)
    data = model.to_json()
    data["operators"]["shared"]["real"] = np.diag([1.5, -0.5, 0, 0]).tolist()
    with pytest.raises(InputError, match="positive"):
        QuantumModel.from_json(data, model.network)


@pytest.mark.parametrize(("name", "optimum"), [("chsh", 8**0.5), ("bilocal", 2**0.5)])
def test_lbfgs_reaches_known_quantum_optima(name, optimum):
    expression, _ = read_expression(name, None, {})
    start = starts.sample_balanced_model(
        Quantum(2).get_layout(expression.network), np.random.default_rng(0)
    )
    best = minimize_lbfgs(
        start, ExpressionObjective(expression), StoppingCriterion(500, 0), lambda _: False
    )
    assert expression(best.probabilities()) == pytest.approx(optimum, abs=1e-11)
