import pytest

import tfnetlocal as nl


def create_dense_method(activation):
    import keras

    def make_layer(output_count):
        hidden_layer = keras.layers.Dense(4, activation)
        return keras.Sequential([hidden_layer, keras.layers.Dense(output_count, "softmax")])

    return nl.CustomLayer(make_layer, symbols=3)


def test_sweep_resumes_only_with_same_layer(tmp_path):
    options = {"visibility": [0.9], "effort": "quick", "out": tmp_path}
    first_result = nl.sweep(nl.catalog.ghz, method=create_dense_method("tanh"), **options)
    resumed_result = nl.sweep(nl.catalog.ghz, method=create_dense_method("tanh"), **options)
    assert resumed_result.seconds == first_result.seconds
    with pytest.raises(nl.InputError, match="differs in its layer"):
        nl.sweep(nl.catalog.ghz, method=create_dense_method("relu"), **options)
