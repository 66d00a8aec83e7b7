import keras
import numpy as np
import pytest
import tensorflow as tf

import tfnetlocal as nl
from tfnetlocal.networks.contraction import build_contraction, get_factor_labels


@pytest.mark.parametrize("name", ["triangle", "star-4", "ring-10", "bell-5"])
def test_many_parties_contract_correctly_without_transposes_that_stall_xla(name):
    network = nl.builtin_network(name)
    model = nl.LocalModel.random(network, 2, seed=0)
    source_axes = {
        source: len(network.shape) + index for index, source in enumerate(network.sources)
    }
    operands = [
        part
        for factor, labels in zip(model.factors, get_factor_labels(network), strict=True)
        for part in (factor, [source_axes.get(label, label) for label in labels])
    ]
    expected = np.einsum(*operands, range(len(network.shape)), optimize="greedy")

    contract = tf.function(
        lambda factors: build_contraction(network, model.symbols)(factors, keras.ops)
    )
    factors = list(map(tf.constant, model.factors))
    operations = contract.get_concrete_function(factors).graph.get_operations()

    np.testing.assert_allclose(model.probabilities(), expected, atol=1e-15)
    np.testing.assert_allclose(contract(factors), expected, atol=1e-15)
    assert max(op.outputs[0].shape.rank for op in operations if op.type == "Transpose") <= 4
