import numpy as np
import pytest

from tfnetlocal import LocalModel, Network, builtin_network
from tfnetlocal.networks.canonical import canonicalize_model


def split_and_shuffle_symbols(model, rng):
    """An equivalent model with each symbol split in three, one negligible, in random order."""
    for source, count in zip(model.network.sources, model.symbols, strict=True):
        copies = rng.permutation(3 * count)
        model = model.merge_symbols(source, (copies % count)[:, None].tolist())
        fractions = np.array([0.3, 0.7, 1e-18])[copies // count]
        weights = model.weights | {source: 3 * model.weights[source] * fractions}
        model = LocalModel(model.network, [*weights.values(), *model.responses.values()])
    return model


@pytest.mark.parametrize("seed", range(20))
def test_equivalent_models_have_the_same_canonical_form(seed, random_network):
    model = LocalModel.random(random_network(seed), 3, seed=seed)
    result = canonicalize_model(split_and_shuffle_symbols(model, np.random.default_rng(seed)))
    assert result.symbols == model.symbols
    np.testing.assert_allclose(result.probabilities(), model.probabilities(), atol=1e-15)
    for factor, expected in zip(result.factors, canonicalize_model(model).factors, strict=True):
        np.testing.assert_allclose(factor, expected, atol=1e-15)


def test_parties_with_the_same_strategy_get_the_same_table():
    rng = np.random.default_rng(0)
    response = np.eye(4)[rng.integers(4, size=(5, 5))]
    model = LocalModel(builtin_network("triangle"), [rng.dirichlet([1] * 5)] * 3 + [response] * 3)
    a, b, c = canonicalize_model(split_and_shuffle_symbols(model, rng)).responses.values()
    np.testing.assert_allclose(a, b, atol=1e-15)
    np.testing.assert_allclose(a, c, atol=1e-15)


def test_pruning_drops_symbols_and_outputs_relative_to_the_largest_entry():
    response = np.array([[0.999, 0.001], [0.5, 0.5], [0.2, 0.8]])
    network = Network({"shared": ["A", "B"]}, outputs=2)
    model = LocalModel(network, [np.array([0.6, 0.001, 0.399]), response, response]).prune(0.01)
    np.testing.assert_allclose(model.weights["shared"], np.array([0.6, 0.399]) / 0.999)
    np.testing.assert_allclose(model.responses["B"], [[1, 0], [0.2, 0.8]])
