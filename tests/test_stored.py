"""What a release stored opens whole in every later one. Never regenerate `stored/`."""

import json

import keras
import numpy as np
import pytest

import tfnetlocal as nl
import tfnetlocal.layers
from tests.paths import STORED

RELEASE_2 = STORED / "0.2.0"
HEADER_KEYS = {"format", "kind", "version"}


def find_stored(pattern):
    paths = sorted(STORED.glob(pattern))
    assert paths, pattern
    return [pytest.param(path, id=str(path.relative_to(STORED))) for path in paths]


def assert_contains(actual, expected, path="record"):
    """Every value of `expected` is in `actual`, which may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=1e-6), path
    else:
        assert actual == expected, path


@pytest.mark.parametrize("file", find_stored("0.1.0/*/result.json"))
def test_a_format_1_run_gives_back_its_figures(file):
    record, result = json.loads(file.read_text()), nl.load(file.parent)
    figures = {key: value for key, value in record.items() if isinstance(value, float)}
    if record["kind"] == "sweep":  # These were the residuals of a curve fit, not error bars.
        del figures["threshold_error"], figures["angle_error_degrees"]
    assert len(figures) > 1
    assert {key: result.to_json()[key] for key in figures} == pytest.approx(figures, abs=1e-6)


@pytest.mark.parametrize("file", find_stored("0.2.0/*/result.json"))
def test_a_format_2_run_is_saved_again_with_its_whole_record(file, tmp_path):
    record = json.loads(file.read_text())
    nl.load(file.parent).save(tmp_path / "copy")
    copied_record = json.loads((tmp_path / "copy/result.json").read_text())
    assert_contains(copied_record, {key: record[key] for key in record.keys() - HEADER_KEYS})


@pytest.mark.parametrize("file", find_stored("*/*classifier/result.json"))
def test_a_stored_classifier_predicts_as_it_did(file):
    result = nl.load(file.parent)
    prediction = result.predict(result.test.rows)
    np.testing.assert_allclose(prediction.probability, result.prediction.probability, atol=1e-5)


@pytest.mark.parametrize("directory", find_stored("*/mlp"))
def test_stored_perceptrons_give_their_stored_tables(directory):
    result = nl.load(directory)
    first = result.model({source: np.zeros(1) for source in result.target.network.sources})
    np.testing.assert_allclose(first["A"][0], result.local_model.responses["A"][0, 0], atol=1e-5)


@pytest.mark.parametrize(
    "file", [*find_stored("0.1.0/inflation.json"), *find_stored("*/certificates/*.json")]
)
def test_a_stored_certificate_verifies(file):
    assert nl.verify(file).verdict == json.loads(file.read_text())["verdict"]


@pytest.mark.parametrize(
    ("name", "violating_target", "local_target"),
    [
        ("inequality", nl.catalog.chsh(), nl.catalog.chsh(0.7)),
        ("quadratic", nl.catalog.ghz(0.5), nl.catalog.ghz(0.3)),
    ],
    ids=["inequality", "quadratic"],
)
def test_a_stored_witness_separates_its_targets(name, violating_target, local_target):
    witness = nl.Witness.load(RELEASE_2 / f"witnesses/{name}.json")
    assert witness(violating_target) > witness.bound >= witness(local_target)


@pytest.mark.parametrize("run", ["fit", "mlp"])
@pytest.mark.parametrize("model_kind", ["trial", "trainable"])
def test_a_stored_keras_file_has_the_distance_of_its_run(run, model_kind):
    result = nl.load(RELEASE_2 / run)
    model = keras.saving.load_model(RELEASE_2 / f"keras/{run}-{model_kind}.keras")
    assert nl.from_keras(model, result.target).distance == pytest.approx(result.distance, abs=1e-5)


def test_a_stored_export_responds_as_its_run():
    result = nl.load(RELEASE_2 / "fit")
    rng = np.random.default_rng(0)
    inputs = {source: rng.random(20, np.float32) for source in result.target.network.sources}
    outputs = nl.load_model(RELEASE_2 / "exports/fit")(inputs)
    np.testing.assert_allclose(outputs["A"], result.model(inputs)["A"], atol=1e-6)


def test_a_stored_region_predicts_as_it_did():
    prediction = nl.load(RELEASE_2 / "region").predict([[0.55, 0.85], [0.75, 0.95], [0.95, 0.99]])
    np.testing.assert_allclose(prediction.probability, [0, 0.167283, 0.999692], atol=1e-5)
