import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tfnetlocal as nl
from tests.paths import REPOSITORY
from tfnetlocal.workflows.fit.settings import FitSettings


@pytest.fixture(scope="session")
def saved_models_directory():
    return REPOSITORY / "saved_models"


@pytest.fixture(scope="session")
def create_untrained_fit():
    """Creates the result of a fit from random tables or perceptrons, with no search."""

    def create_fit(network, perceptron=None):
        if perceptron is None:
            tables = nl.LocalModel.random(network, 3, seed=0, concentration=0.3)
            return nl.FitResult(tables.behavior(), tables)
        method = replace(perceptron, symbols=3).resolve_sizes(network)
        model = method.decode_weights(
            network, method.sample_initial_weights(network, np.random.default_rng(0))
        )
        return nl.FitResult(model.behavior(), model, FitSettings.from_method(method))

    return create_fit


@pytest.fixture(scope="session")
def read_signature_def():
    """Reads a signature from a SavedModel's file."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    def read_signature(directory, name="serving_default"):
        (graph,) = SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs
        assert graph.meta_info_def.tags == ["serve"]
        assert name in graph.signature_def
        return graph.signature_def[name]

    return read_signature


@pytest.fixture(scope="session")
def run_cc_loader(read_signature_def):
    """Runs {key: (directory, inputs)} through TensorFlow's C++ loader, in one subprocess."""
    if sys.platform != "linux":
        pytest.skip("the C++ loader is opened by its Linux file names")

    def create_job(directory, inputs, signature_name="serving_default"):
        signature = read_signature_def(directory, signature_name)
        assert set(signature.inputs) == set(inputs)
        feeds = {
            signature.inputs[name].name: {"dtype": values.dtype.name, "values": values.tolist()}
            for name, values in inputs.items()
        }
        fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
        fetches.pop("row_error", None)  # the loader's wrapper reads only floats
        return {"directory": str(directory), "feeds": feeds, "fetches": fetches}

    def run_cases(cases):
        command = [sys.executable, str(Path(__file__).with_name("cc_loader.py"))]
        jobs = json.dumps([create_job(*case) for case in cases.values()])
        process = subprocess.run(command, input=jobs, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr
        return dict(zip(cases, json.loads(process.stdout), strict=True))

    return run_cases
