import csv
import json

import numpy as np
import pytest

import tfnetlocal as nl
from tests.paths import REPOSITORY, STORED
from tfnetlocal.contextuality.cycle import list_moment_names

KCBS_MODEL = REPOSITORY / "saved_models/kcbs"


def write_input(directory, text, name="rows.csv"):
    (directory / name).write_text(text)
    return directory / name


def test_local_model_predictions_agree_between_run_and_export(cli, tmp_path):
    local_model = nl.LocalModel.random(nl.builtin_network("triangle"), 2, seed=0)
    run_directory = nl.FitResult(local_model.behavior(), local_model).save(tmp_path / "run")
    assert cli.run_json("export", run_directory, "--to", tmp_path / "m")["path"] == str(
        tmp_path / "m/1"
    )
    request_body = {"instances": [{"alpha": 0, "beta": 1, "gamma": 0.0}]}
    for model_path, input_path in (
        (run_directory, write_input(tmp_path, "Gamma;Beta;Alpha\n0,0;1;0\n")),
        (tmp_path / "m", write_input(tmp_path, json.dumps(request_body), "rows.json")),
    ):
        (row,) = cli.run_json("predict", model_path, input_path)["rows"]
        np.testing.assert_allclose(row["A"], local_model.responses["A"][1, 0], atol=1e-6)
        np.testing.assert_allclose(row["C"], local_model.responses["C"][0, 1], atol=1e-6)


def test_classifier_predictions_include_the_exact_result(cli, tmp_path):
    quantum_row = ",".join(["0.106"] * 5 + ["-0.789"] * 5)
    text = f"{','.join(list_moment_names(5))}\n{quantum_row}\n{'0,' * 9}0\n"
    contextual, noncontextual = cli.run_json("predict", KCBS_MODEL, write_input(tmp_path, text))[
        "rows"
    ]
    assert (contextual["exact_contextual"], noncontextual["exact_contextual"]) == (True, False)
    assert contextual["probability"] > 0.95 > 0.05 > noncontextual["probability"]
    assert contextual["violation"] == pytest.approx(0.945)
    invalid_path = write_input(tmp_path, text + quantum_row.replace("0.106", "0.5"))
    assert "Row 3 (line 4) is not a behaviour" in cli.get_refusal(
        "predict", KCBS_MODEL, invalid_path
    )
    assert "5-cycle" in cli.get_refusal(
        "predict", KCBS_MODEL, write_input(tmp_path, "0,0,0,0,0,0\n")
    )


def test_measured_counts_outside_the_training_domain_are_marked(cli, tmp_path):
    counts_by_run = {"clean": "100,450,450,0", "=disturbed": "20,700,260,20"}
    rows = (
        f"{run},{index},{(index + 1) % 5},{counts}\n"
        for run, counts in counts_by_run.items()
        for index in range(5)
    )
    input_path = write_input(tmp_path, "run,first,second,n_pp,n_pm,n_mp,n_mm\n" + "".join(rows))
    clean, disturbed = cli.run_json(
        "predict", KCBS_MODEL, input_path, "--out", tmp_path / "out.csv"
    )["rows"]
    assert (clean["outside_domain"], disturbed["outside_domain"]) == (False, True)
    assert (clean["exact_contextual"], disturbed["exact_contextual"]) == (True, False)
    assert clean["probability"] > 0.5 > disturbed["probability"]
    output_rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["run"] for row in output_rows] == ["clean", "'=disturbed"]


def test_precision_option_applies_to_the_exact_result_for_rows(cli, tmp_path):
    """The violation of 0.05 is below 5 × `precision` for 0.02, and above it for 0.005."""
    input_path = write_input(
        tmp_path, f"{','.join(list_moment_names(5))}\n{'0,' * 5}{','.join(['-0.6100'] * 5)}\n"
    )
    for precision, expected in (("0.005", True), ("0.02", False)):
        (row,) = cli.run_json("predict", KCBS_MODEL, input_path, "--precision", precision)["rows"]
        assert row["exact_contextual"] is expected
    input_path = write_input(tmp_path, "0,0,0\n")
    triangle_model = KCBS_MODEL.with_name("triangle")
    assert "is for probabilities" in cli.get_refusal(
        "predict", triangle_model, input_path, "--precision", "0.1"
    )


def test_header_with_unknown_columns_is_rejected(cli, tmp_path):
    input_path = write_input(tmp_path, "triple,mean,pair\n0,0,0.9\n")
    assert "e1, e2, e3" in cli.get_refusal("predict", KCBS_MODEL.with_name("triangle"), input_path)


def test_sources_without_a_single_model_are_rejected(cli, tmp_path):
    sweep_directory = STORED / "0.1.0/sweep"
    input_path = write_input(tmp_path, "0\n")
    assert "one point's model" in cli.get_refusal("export", sweep_directory, "--to", tmp_path / "m")
    assert "one point's model" in cli.get_refusal("predict", sweep_directory, input_path)
    assert "does not exist" in cli.get_refusal("predict", tmp_path / "m", input_path)
    write_input(tmp_path, "truncated", "saved_model.pb")
    assert "must hold a SavedModel" in cli.get_refusal("predict", tmp_path, input_path)
