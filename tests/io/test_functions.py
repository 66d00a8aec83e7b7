"""FILE.py:FUNCTION as a target."""

import json
import subprocess
from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.io.targets import resolve_target

SOURCE = """
from fractions import Fraction
import numpy as np
import tfnetlocal as nl
print("loading")

def build_tilted(theta, copies=1, basis="Z", flip=False):
    assert type(copies) is int and basis in "XZ"
    table = np.zeros((2, 2, 2))
    table[0, 0, 0], table[1, 1, 1] = np.cos(theta) ** 2, np.sin(theta) ** 2
    return table[::-1, ::-1, ::-1] if flip else table

def build_mixture(p: Fraction = Fraction(1, 2)):
    return [p, 0, 0, 0, 0, 0, 0, 1 - p]

def get_chsh():
    return nl.catalog.chsh()

def build_settings_first():
    return nl.catalog.chsh().probabilities.transpose(2, 3, 0, 1)

def raise_error():
    return 1 / 0

def return_none():
    pass

if __name__ == "__main__":
    raise SystemExit("not as a script")
"""


@pytest.fixture
def resolve_function(write_file):
    path = write_file(SOURCE, "user_model.py")
    return lambda name, network=None, axes=None, **arguments: resolve_target(
        f"{path}{name}", arguments, network, axes=axes
    )


def test_parameters_are_converted_to_the_types_in_the_signature(resolve_function, capsys):
    behavior = resolve_function(":build_tilted", theta="0.3", copies="2", basis="X", flip="true")
    assert behavior.probabilities[1, 1, 1] == pytest.approx(np.cos(0.3) ** 2)
    assert behavior.origin.parameters == {"theta": "3/10", "copies": "2"}
    assert resolve_function(":build_mixture", p="1/3").exact[1, 1, 1] == Fraction(2, 3)
    assert capsys.readouterr().out == ""


def test_other_parameters_add_noise(resolve_function):
    assert resolve_function(":build_mixture", visibility="1/2").exact[0, 0, 0] == Fraction(5, 16)


def test_the_origin_names_the_function_and_not_the_catalog_entry(resolve_function):
    origin = resolve_function(":get_chsh").origin
    assert (origin.name, origin.catalog) == ("user_model.py:get_chsh", False)
    assert (
        resolve_function(":build_settings_first", "bell", "x,y,a,b").distance(nl.catalog.chsh())
        < 1e-14
    )


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("", {}, "which function"),
        (":build_tilt", {}, "Did you mean 'build_tilted'"),
        (":build_tilted", {}, "-p theta=VALUE"),
        (":build_mixture", {"q": "1"}, "choose from p, visibility"),
        (":raise_error", {}, "line 23: ZeroDivisionError"),
        (":return_none", {}, "must return a Behavior"),
        (":get_chsh", {"network": "triangle"}, "not the network triangle"),
        (":build_settings_first", {"network": "bell"}, "--axes x,y,a,b"),
    ],
)
def test_errors_name_the_cause(resolve_function, name, arguments, message):
    with pytest.raises(nl.InputError, match=message):
        resolve_function(name, **arguments)


POOL_SOURCE = """
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
print("loading")

@dataclass
class Entry:
    probability: float

def compute_entry(index):
    print("computing")
    return Entry((index + 1) / 36)

def build_table(method="spawn"):
    with ProcessPoolExecutor(1, get_context(method)) as pool:
        return [entry.probability for entry in pool.map(compute_entry, range(8))]
"""


@pytest.mark.parametrize(
    ("method", "filename", "last_line"),
    [
        ("forkserver", "random.py", ""),
        ("spawn", "my model.v2.py", ""),
        ("spawn", "top_level_pool.py", "TABLE = build_table()"),
    ],
)
def test_a_function_may_use_a_process_pool(cli, write_file, method, filename, last_line):
    path = write_file(POOL_SOURCE + last_line, filename)
    command = [cli.executable, "target", f"{path}:build_table", "-p", f"method={method}", "--json"]
    stdout = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    probabilities = np.ravel(json.loads(stdout)["probabilities"])
    np.testing.assert_allclose(probabilities, np.arange(1, 9) / 36)
