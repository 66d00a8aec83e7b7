"""Loading a maximum checks every claim in its record against its other files."""

import errno
import json
import shutil
from pathlib import Path

import pytest

import tfnetlocal as nl
from tests.paths import STORED
from tfnetlocal.workflows.maximize.formula import parse_formula

BELL = nl.builtin_network("bell")
RELEASE_2 = STORED / "0.2.0"


def edit_record(directory, **changes):
    path = directory / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(params=["maximum", "maximum-on-triangle", "quantum-maximum"])
def run_directory(request, tmp_path):
    return shutil.copytree(RELEASE_2 / request.param, tmp_path / "run")


@pytest.mark.parametrize("key", ["value", "upper_bound", "classical_bound", "tight"])
def test_edited_value_is_rejected(run_directory, key):
    result = nl.load(run_directory)
    assert not result.unchecked
    edit_record(run_directory, **{key: not result.tight if key == "tight" else 0.05})
    with pytest.raises(nl.InputError, match=f"damaged.*{key}"):
        nl.load(run_directory)


def test_missing_file_is_rejected(run_directory):
    for path in sorted(run_directory.glob("*.json")):
        content = path.read_bytes()
        path.unlink()
        with pytest.raises(nl.InputError):
            nl.load(run_directory)
        path.write_bytes(content)


@pytest.mark.parametrize("name", ["i3322", "E00 + E11", "p(0,0,0)", "my_function"])
def test_an_edited_name_is_unchecked(run_directory, name):
    edit_record(run_directory, expression=name)
    result = nl.load(run_directory)
    assert result.to_json()["unchecked"] == ["expression"] and "unchecked" in str(result)
    assert parse_formula(result.parsed_formula, result.network, {}).is_equivalent(result.expression)


def test_a_value_without_steps_is_unchecked(tmp_path):
    directory = shutil.copytree(RELEASE_2 / "maximum", tmp_path / "run")
    for name in ("expression.json", "certificate.json"):
        (directory / name).unlink()
    edit_record(directory, value=4, upper_bound=None, classical_bound=None, tight=False)
    result = nl.load(directory)
    assert result.unchecked == ("expression", "value") and "4, unchecked" in str(result)


def test_a_formula_that_was_misread_is_not_given_the_stored_value(tmp_path):
    stored = nl.load(RELEASE_2 / "maximum-of-misread-formula")
    for result in (stored, nl.load(stored.save(tmp_path / "copy"))):
        assert result.unchecked == ("expression",)
        assert result.value == nl.maximize(result.parsed_formula, BELL).value == 5
    assert nl.maximize(stored.name, BELL).value == 3


def test_a_formula_with_parameters_is_checked(tmp_path):
    original = nl.maximize("w E00 + v |E11|", BELL, parameters={"w": "1/3", "v": 1e-12})
    directory = original.save(tmp_path / "run")
    assert nl.load(directory).to_json() == original.to_json()
    edit_record(directory, expression=original.name.replace("1/3", "1/4"))
    assert nl.load(directory).unchecked == ("expression",)
    edit_record(directory, expression=original.name, parsed_formula="<A0 B0>")
    with pytest.raises(nl.InputError, match="parsed_formula"):
        nl.load(directory)


def test_failed_writes_save_the_certificate_and_run_to_fallback_paths(cli, tmp_path, monkeypatch):
    replace_path = Path.replace

    def replace_unless_full(path, destination):
        if "full" in Path(destination).parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace_path(path, destination)

    monkeypatch.setattr(Path, "replace", replace_unless_full)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    options = ("--certificate", tmp_path / "full/value.json", "--out", tmp_path / "full/run")
    result = cli.run("maximize", "chsh", *options, "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["value"] == 2
    (certificate,) = tmp_path.glob("*rescued*/value.json")
    (run,) = tmp_path.glob("*rescued*/run")
    assert str(certificate) in result.stderr and str(run) in result.stderr
    assert nl.verify(certificate).valid and nl.load(run).value == 2
