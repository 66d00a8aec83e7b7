"""The dispatch on the file type, and the converters that share it."""

import json

import numpy as np
import pytest
from scipy.stats import chi2_contingency

import tfnetlocal as nl
from tfnetlocal.io.context_data import read_classifier_input, read_contexts
from tfnetlocal.io.formats import sources
from tfnetlocal.io.model_inputs import read_model_inputs
from tfnetlocal.io.tables.order import run_g_test
from tfnetlocal.io.targets import resolve_family, resolve_target

from .encoders import encode_npy, format_table

COUNTS = np.random.default_rng(0).integers(50, 100, (2, 3, 2, 2))
CONTEXTS = {"contexts": [{"observables": ["A", "B"], "table": [4, 1, 1, 4]}]}


@pytest.mark.parametrize("data", [CONTEXTS, {"counts": np.full((2, 2, 2, 2), 9).tolist()}])
def test_a_json_file_is_decoded_once(write_file, monkeypatch, data):
    path = str(write_file(json.dumps(data), "data.json"))
    decoded_paths = []

    def record_read(file, *args, **kwargs):
        decoded_paths.append(file)
        return json.loads(file.read_text())

    monkeypatch.setattr(sources, "read_json", record_read)
    resolve_family(path, [], "bell")
    read_contexts(path)
    assert len(decoded_paths) == 2


def test_outputs_named_first_and_second_are_not_read_as_contexts(write_file):
    path = str(write_file(format_table("first,second,x,y,count", COUNTS, "012")))
    network = {"sources": {"s": ["First", "Second"]}, "outputs": 2, "settings": 2}
    network_path = str(write_file(json.dumps(network), "network.json"))
    assert resolve_target(path, {}, network_path).counts.tolist() == COUNTS.tolist()
    assert resolve_target(path, {}, "bell", axes="a,b,x,y").counts.tolist() == COUNTS.tolist()


def test_the_g_statistic_matches_scipy():
    tables = [COUNTS.sum(1)[:, x, :] for x in range(2)] + [COUNTS.sum(0)[..., y] for y in range(2)]
    results = [chi2_contingency(table, correction=False, lambda_=0) for table in tables]
    expected = sum(result.statistic for result in results) / sum(result.dof for result in results)
    behavior = nl.Behavior.from_counts(COUNTS, nl.builtin_network("bell").resized({"B": 3}))
    assert run_g_test(behavior).statistic == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("inputs.csv", "x,lambda\n0,0.25\n1,0.5\n"),
        ("columns.json", '{"inputs": {"lambda_": [0.25, 0.5], "x": [0, 1]}}'),
        ("rows.json", '{"instances": [{"lambda_": 0.25, "x": 0}, {"lambda_": 0.5, "x": 1}]}'),
    ],
)
def test_model_inputs_are_read_by_name(write_file, name, content):
    inputs = read_model_inputs(write_file(content, name), ["lambda_", "x"])
    assert {key: list(values) for key, values in inputs.items()} == {
        "lambda_": [0.25, 0.5],
        "x": [0, 1],
    }


def test_model_inputs_without_names_are_rejected(write_file):
    for path in (write_file("[0.5]", "inputs.json"), write_file(encode_npy([0.5]), "inputs.npy")):
        with pytest.raises(nl.InputError, match="the inputs u, v"):
            read_model_inputs(path, ["u", "v"])


@pytest.mark.parametrize(("has_column_names", "message"), [(True, "Rename"), (False, "Export")])
def test_an_unknown_header_is_not_read_by_position(write_file, has_column_names, message):
    path = write_file("left,right\n0.5,0.25\n")
    with pytest.raises(nl.InputError, match=message):
        read_classifier_input(path, nl.RowsTask(("u", "v")), has_column_names=has_column_names)
