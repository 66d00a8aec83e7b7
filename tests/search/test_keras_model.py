import keras
import numpy as np
import pytest

from tfnetlocal import Network
from tfnetlocal.search.keras.ports import PortNames
from tfnetlocal.search.local.neural import Perceptron
from tfnetlocal.workflows.fit.keras_models import keras_model

METHODS = ["table", Perceptron(2, 5, "relu")]


def build_random_model(network, method, rng):
    model = keras_model(network, method, symbols=3)
    model.set_weights([rng.normal(size=variable.shape) for variable in model.weights])
    return model


def sample_inputs(network, rng, count):
    ports = PortNames.from_network(network)
    inputs = {name: rng.random(count, np.float32) for name in ports.sources.values()}
    for names, sizes in (
        (ports.settings, network.settings),
        (ports.parent_outputs, network.outputs),
    ):
        inputs |= {n: rng.integers(sizes[p], size=count, dtype="int32") for p, n in names.items()}
    return inputs


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(5))
def test_each_response_depends_on_exactly_its_inputs(seed, method, random_network):
    rng = np.random.default_rng(seed)
    network = random_network(seed)
    model = build_random_model(network, method, rng).build_sampler()
    inputs = sample_inputs(network, rng, 300)
    other_inputs = sample_inputs(network, rng, 300)
    before = model(inputs)
    for name in inputs:
        after = model(inputs | {name: other_inputs[name]})
        for party in network.parties:
            party_inputs = [*network.sources_of(party), f"{party}_setting"]
            party_inputs += [f"{parent}_output" for parent in network.parents.get(party, ())]
            assert np.array_equal(before[party], after[party]) == (name not in party_inputs)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_sampler_average_equals_the_contraction(seed, method, random_network):
    rng = np.random.default_rng(seed)
    network = random_network(seed)
    model = build_random_model(network, method, rng)
    table = model.to_local_model().probabilities()
    np.testing.assert_allclose(model.table(), table, atol=1e-6)
    entry = np.unravel_index(table.argmax(), table.shape)
    outputs = dict(zip(network.parties, entry, strict=False))
    fixed = {f"{party}_output": value for party, value in outputs.items()}
    fixed |= zip((f"{p}_setting" for p in network.settings), entry[len(outputs) :], strict=True)
    inputs = {
        name: np.full_like(values, fixed[name]) if name in fixed else values
        for name, values in sample_inputs(network, rng, 40_000).items()
    }
    responses = model.build_sampler()(inputs)
    products = np.prod([responses[p][:, value] for p, value in outputs.items()], 0, float)
    assert products.mean() == pytest.approx(table[entry], abs=5 * products.std() / 200 + 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_sampler_round_trips_through_a_keras_file(method, random_network, tmp_path):
    rng = np.random.default_rng(0)
    network = random_network(1)
    model = build_random_model(network, method, rng).build_sampler()
    inputs = sample_inputs(network, rng, 5)
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(inputs)["A"], model(inputs)["A"]
    )


def test_ports_are_numbered_if_a_name_is_not_an_identifier():
    network = Network({"λ/1": ["Alice B", "Bob"]}, outputs=2, settings={"Bob": 2})
    outputs = keras_model(network).build_sampler()(
        {"source0": np.ones(1), "party1_setting": np.ones(1, "int32")}
    )
    assert set(outputs) == {"party0", "party1"}
