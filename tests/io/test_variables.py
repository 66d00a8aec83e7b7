"""Files of named arrays, and FILE:NAME."""

import doctest
import json
from pathlib import Path

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.io.context_data import read_contexts
from tfnetlocal.io.formats import paths
from tfnetlocal.io.tables import axes
from tfnetlocal.io.targets import resolve_target

from .encoders import encode_variables, format_table

A, B, X, Y = np.indices((2, 2, 2, 2))
COUNTS = 250 + 100 * (-1) ** (A + B + X * Y) + 20 * (-1) ** A
parametrize_suffix = pytest.mark.parametrize("suffix", [".npz", ".mat"])


@pytest.mark.parametrize("module", [axes, paths])
def test_docstring_examples(module):
    failure_count, example_count = doctest.testmod(module)
    assert example_count and not failure_count


@parametrize_suffix
@pytest.mark.parametrize(
    "variables",
    [
        {"arr_0": COUNTS},
        {"counts": COUNTS, "angles": np.arange(4.0), "sigma_x": np.eye(2)},
        {"data": COUNTS, "settings": [2, 2], "outputs": [2, 2], "n": [2, 2], "note": "run 7"},
        {"data": COUNTS, "metadata": {"day": 1}},
        {"count": COUNTS.ravel(), "y": Y.ravel(), "x": X.ravel()}
        | {"b": B.ravel(), "a": A.ravel()},
    ],
)
def test_the_table_is_found_among_other_variables(write_file, suffix, variables):
    path = write_file(encode_variables(suffix, **variables), f"run{suffix}")
    assert nl.read_behavior(path, "bell").counts.tolist() == COUNTS.tolist()
    assert read_contexts(path).trials == COUNTS.sum()


@parametrize_suffix
def test_vectors_named_like_axes_are_a_log(write_file, suffix):
    columns = {"a": A, "b": B, "x": X, "y": Y}
    trials = {name: np.repeat(column.ravel(), COUNTS.ravel()) for name, column in columns.items()}
    path = write_file(encode_variables(suffix, **trials), f"log{suffix}")
    assert nl.read_behavior(path, "bell").counts.tolist() == COUNTS.tolist()
    assert read_contexts(path).trials == COUNTS.sum()


@parametrize_suffix
def test_a_selector_selects_one_of_several_tables(write_file, suffix):
    path = write_file(encode_variables(suffix, first=COUNTS, second=2 * COUNTS), f"run{suffix}")
    with pytest.raises(nl.InputError, match="Name one: ") as error_info:
        nl.read_behavior(path, "bell")
    suggested_path = str(error_info.value).split("Name one: ")[1].removesuffix(".")
    assert nl.read_behavior(suggested_path, "bell").counts.tolist() == COUNTS.tolist()
    assert resolve_target(f"{path}:second", {}, "bell").counts.sum() == 2 * COUNTS.sum()
    assert read_contexts(Path(f"{path}:second")).trials == 2 * COUNTS.sum()
    with pytest.raises(nl.InputError, match="Did you mean 'second'"):
        nl.read_behavior(f"{path}:secnd", "bell")


def test_a_json_key_inherits_the_network_and_the_axes(write_file):
    table = COUNTS.transpose(2, 3, 0, 1).tolist()
    data = {"network": "bell", "axes": "x,y,a,b", "first": table, "second": {"counts": table}}
    path = write_file(json.dumps(data), "runs.json")
    for key in ("first", "second"):
        assert nl.read_behavior(f"{path}:{key}").counts.tolist() == COUNTS.tolist()


def test_an_existing_path_with_a_colon_has_no_selector(write_file):
    path = write_file(format_table("a,b,x,y,count", COUNTS), "run.npz:copy.csv")
    assert nl.read_behavior(path, "bell").counts.tolist() == COUNTS.tolist()


def test_a_pickled_variable_is_never_loaded(write_file):
    path = write_file(encode_variables(".npz", counts=np.array([{}, {}])), "run.npz")
    for target in (path, f"{path}:counts"):
        with pytest.raises(nl.InputError, match="pickles and other objects are not read"):
            nl.read_behavior(target)


def test_stated_sizes_select_an_axis_assignment_and_reject_others(write_file):
    counts = np.full((3, 3, 2, 2), 50)
    sizes = {"settings": [3, 3], "outputs": [2, 2]}
    path = write_file(encode_variables(".mat", data=counts.ravel(), **sizes), "run.mat")
    assert nl.read_behavior(path, "bell").network.shape == (2, 2, 3, 3)
    path = write_file(encode_variables(".mat", data=counts, **sizes), "run.mat")
    with pytest.raises(nl.InputError, match="--axes x=3,y=3,a=2,b=2"):
        nl.read_behavior(path, "bell")
    assert nl.read_behavior(path, "bell", axes="x=3,y=3,a=2,b=2").network.shape == (2, 2, 3, 3)
