import os
import subprocess
import sys

import keras
import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal import layers
from tfnetlocal.workflows.fit.settings import FitSettings

ELEGANT = nl.catalog.elegant()


def estimate_exported_distance(directory, target):
    """Estimate the distance from the exported model alone, by sampling its sources."""
    rng = np.random.default_rng(0)
    sample_count = 400_000
    responses = nl.load_model(directory)(
        {source: rng.random(sample_count) for source in target.network.sources}
    )
    factors = [np.float64(responses[party]) for party in "ABC"]
    table = np.einsum("na,nb,nc->abc", *factors) / sample_count
    return np.linalg.norm(table - target.probabilities)


@pytest.fixture(scope="module")
def trained_model():
    model = nl.keras_model(ELEGANT.network)
    optimizer = keras.optimizers.Adam(0.05)
    model.compile(optimizer, layers.distance, jit_compile=True, steps_per_execution=100)
    model.fit(model.dataset(ELEGANT), steps_per_epoch=2000, shuffle=False, verbose=0)
    return model


def test_keras_training_approximates_the_elegant_distribution(trained_model):
    result = nl.from_keras(trained_model, ELEGANT)
    assert result.distance < 0.055
    np.testing.assert_allclose(trained_model.table(), result.behavior.probabilities, atol=1e-6)
    assert (
        nl.fit(ELEGANT, start=trained_model, goal=result.distance * 0.999).distance
        < result.distance
    )


def test_output_has_one_row_per_setting_combination():
    true_model = nl.LocalModel.random(
        nl.builtin_network("bell").resized({"A": 3}, {"A": 3, "B": 2}), 2, seed=0
    )
    model = nl.FitResult(true_model.behavior(), true_model).trainable_model()
    expected = true_model.probabilities()[:, :, 2, 0].ravel()
    np.testing.assert_allclose(model(np.array([2 * 2 + 0]))[0], expected, atol=1e-6)
    batches = model.dataset(true_model.behavior()).map(
        lambda inputs, targets: (model(inputs), targets)
    )
    assert layers.distance(*next(iter(batches))) < 1e-6


def test_mutating_result_model_does_not_change_export_or_run(trained_model, tmp_path):
    result = nl.from_keras(trained_model, ELEGANT)
    result.model.set_weights([np.ones_like(weight) for weight in result.model.get_weights()])
    with pytest.warns(UserWarning, match="from_keras"):
        export_directory = nl.export(result, tmp_path / "served")
        run_directory = result.save(tmp_path / "run")
    assert estimate_exported_distance(export_directory, ELEGANT) == pytest.approx(
        result.distance, abs=2e-3
    )
    assert nl.load(run_directory).distance == result.distance
    uniform_distance = np.linalg.norm(ELEGANT.probabilities - 1 / 64)
    assert nl.from_keras(result.model, ELEGANT).distance == pytest.approx(uniform_distance)


def test_export_rejects_mismatched_perceptron_weights(tmp_path):
    for seed in (0, 1):
        method = nl.Perceptron(1, 2).resolve_sizes(ELEGANT.network)
        weights = method.sample_initial_weights(ELEGANT.network, np.random.default_rng(seed))
        model = method.decode_weights(ELEGANT.network, weights)
        nl.FitResult(ELEGANT, model, FitSettings.from_method(method)).save(tmp_path / str(seed))
    (tmp_path / "1/perceptrons.npz").replace(tmp_path / "0/perceptrons.npz")
    with pytest.raises(nl.InputError, match="disagree"):
        nl.export(tmp_path / "0", tmp_path / "served")


def create_row_mixing_layer(output_count):
    dense = keras.layers.Dense(output_count, "softmax")
    return keras.Sequential([keras.layers.UnitNormalization(0), dense])


@pytest.mark.parametrize(
    ("create_layer", "expected_message"),
    [
        (keras.layers.Dense, "must give probabilities"),
        (lambda outputs: keras.layers.Dense(outputs + 1, "softmax"), "must give shape"),
        (create_row_mixing_layer, "that row alone"),
        (keras.layers.Dense(4, "softmax"), "must be a function"),
    ],
)
def test_invalid_response_layers_are_rejected(create_layer, expected_message):
    with pytest.raises(nl.InputError, match=expected_message):
        nl.fit(ELEGANT, method=nl.CustomLayer(create_layer))


def test_seed_determines_custom_layer_weights():
    method = nl.CustomLayer(lambda outputs: keras.layers.Dense(outputs, "softmax"))
    first, repeated, other = (
        nl.keras_model(ELEGANT.network, method, seed=seed).table() for seed in (0, 0, 1)
    )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_new_process_loads_keras_files_and_fits_with_float64_default(trained_model, tmp_path):
    trained_model.save(tmp_path / "tables.keras")
    perceptrons = nl.keras_model(ELEGANT.network, "mlp")
    perceptrons.save(tmp_path / "mlp.keras")
    (tmp_path / "keras.json").write_text('{"floatx": "float64", "backend": "tensorflow"}')
    code = f"""
import tfnetlocal.layers, keras, tfnetlocal as nl
for name in ("tables", "mlp"):
    print(float(keras.saving.load_model({str(tmp_path)!r} + f"/{{name}}.keras").table()[0, 1, 2]))
print(nl.fit(nl.catalog.w(), symbols=2, effort="quick").distance)
assert keras.config.floatx() == "float64"
"""
    process = run_python(code, KERAS_HOME=str(tmp_path), TFNETLOCAL_LEAN_KERAS="1")
    assert process.returncode == 0, process.stderr
    *entries, distance = map(float, process.stdout.split())
    assert entries == pytest.approx(
        [float(model.table()[0, 1, 2]) for model in (trained_model, perceptrons)]
    )
    assert 0.01 < distance < 0.4


def test_other_backend_error_names_the_environment_variable():
    process = run_python("import tfnetlocal.layers", KERAS_BACKEND="numpy")
    assert "KERAS_BACKEND=tensorflow" in process.stderr.splitlines()[-1]
