import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.core import devices
from tfnetlocal.core.threads import open_thread_pool
from tfnetlocal.search import descent, population
from tfnetlocal.search.losses import Euclidean, KullbackLeibler
from tfnetlocal.search.method import SearchProblem
from tfnetlocal.search.tracker import SearchTracker

BILOCAL = nl.catalog.swapping().network


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(descent, "MAX_BATCH_SIZE", 4)


@pytest.fixture
def use_cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(devices, "_has_gpu", lambda: True)
    monkeypatch.setattr(devices, "GPU", devices.CPU)
    monkeypatch.setattr(population, "_TUNING", replace(population._TUNING, gpu_width=1))


def create_problem(visibility, loss=Euclidean):
    objective = loss(nl.catalog.swapping(visibility).probabilities)
    rng = np.random.default_rng(0)
    return SearchProblem(BILOCAL, objective, "quick", "curve", (), rng, SearchTracker())


def sample_starts(method, problem, count):
    sample_start = method.list_start_samplers(problem)[0]
    return [
        replace(sample_start(problem.rng), step_count=4 + 3 * index, learning_rate=0.02)
        for index in range(count)
    ]


@pytest.mark.parametrize(
    ("method", "loss"),
    [
        (nl.Tables(4), Euclidean),
        (nl.Perceptron(1, 4, symbols=3), KullbackLeibler),
        (nl.Quantum(2), Euclidean),
    ],
    ids=["table", "mlp", "quantum"],
)
def test_the_batched_executor_agrees_with_the_threaded_one(method, loss):
    problem = create_problem(0.9, loss)
    method = method.resolve_sizes(BILOCAL)
    starts = sample_starts(method, problem, 6)
    results = descent.run_batched_descents(method, problem, starts, devices.CPU)
    for start, weights in zip(starts, results, strict=True):
        initial, expected, actual = (
            method.decode_weights(BILOCAL, arrays).probabilities()
            for arrays in (start.weights, descent.run_descent(method, problem, start), weights)
        )
        assert np.abs(actual - expected).max() < 0.02 * np.abs(expected - initial).max()


def test_a_descent_does_not_depend_on_the_searches_that_share_its_batch():
    method = nl.Tables(4).resolve_sizes(BILOCAL)
    problems = [create_problem(visibility) for visibility in np.linspace(0.5, 1, 8)]
    starts = sample_starts(method, problems[0], 1)

    def run_search(problem):
        (weights,) = descent.run_batched_descents(method, problem, starts, devices.CPU)
        return np.concatenate(weights, axis=None)

    with ThreadPoolExecutor(8) as pool:
        shared_results = list(pool.map(run_search, problems))
    np.testing.assert_array_equal(shared_results, list(map(run_search, problems)))
    assert not np.allclose(shared_results[0], shared_results[-1])


def test_a_batched_sweep_finds_the_exact_threshold(use_cpu_as_gpu, monkeypatch):
    monkeypatch.setattr(descent, "run_descent", None)
    result = nl.sweep(
        nl.catalog.swapping, visibility=[0.6, 0.8, 0.9, 1], symbols=4, tolerance=0.02, device="gpu"
    )
    assert 0.5**0.5 - 0.02 <= result.last_match <= 0.5**0.5


def test_auto_takes_a_gpu_only_where_it_is_faster(use_cpu_as_gpu):
    choices = {}
    for device in ("auto", "cpu", "gpu"):
        with devices.request_device(device), open_thread_pool() as pool:
            gpus = pool.map(population.choose_search_gpu, ["normal", "deep"])
            choices[device] = list(map(bool, gpus))
    assert choices == {"auto": [False, True], "cpu": [False, False], "gpu": [True, True]}


def test_a_missing_gpu_is_refused(cli, monkeypatch):
    monkeypatch.setattr(devices, "_has_gpu", lambda: False)
    assert "sees no GPU" in cli.get_refusal("fit", "chsh", "--device", "gpu")
    assert nl.fit(nl.catalog.chsh(0.5)).verdict == "match"
    with pytest.raises(nl.InputError, match="device"):
        nl.fit(nl.catalog.chsh(), device="tpu")


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_searches_run_on_jax_without_tensorflow():
    code = """
import sys
sys.modules["tensorflow"] = None
import tfnetlocal as nl
from tfnetlocal.search import descent, population
print(nl.fit(nl.catalog.swapping(), effort="quick").distance)
population.choose_search_gpu = lambda effort, role: "cpu:0"
descent.MAX_BATCH_SIZE = 32
print(nl.maximize("chsh", dimensions=2, effort="quick").value)
try:
    nl.train_classifier(4, samples=40)
except nl.RunError as error:
    print(error)
"""
    distance, value, message = run_python(code, KERAS_BACKEND="jax").splitlines()
    assert float(distance) == pytest.approx(2**-2.5, abs=1e-6)
    assert float(value) == pytest.approx(8**0.5)
    assert "need TensorFlow" in message


def test_the_backend_option_selects_jax(cli, tmp_path):
    def run_command(*arguments):
        command = [cli.executable, *map(str, arguments), "--backend", "jax", "--json"]
        return subprocess.run(command, capture_output=True, text=True)

    fit = run_command("fit", "swapping", "--effort", "quick", "--out", tmp_path / "run")
    assert json.loads(fit.stdout)["distance"] == pytest.approx(2**-2.5, abs=1e-6)
    export = run_command("export", tmp_path / "run", "--to", tmp_path / "model")
    assert export.returncode == 1
    assert "omit --backend" in export.stderr


def test_a_users_model_and_hmc_follow_the_default_device():
    code = """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras
import tfnetlocal as nl
from tfnetlocal import layers
from tfnetlocal.bayes.hmc import WeightSampler
from tfnetlocal.bayes.recipe import RECIPES
target = nl.catalog.ghz(0.3)
with tf.device("CPU:1"):
    model = nl.keras_model(target.network, symbols=3)
    model.compile(keras.optimizers.Adam(0.02), layers.distance, jit_compile=True)
    model.fit(model.dataset(target), steps_per_epoch=2, shuffle=False, verbose=0)
    sampler = WeightSampler(next(iter(RECIPES.values())), 4, 8)
print(*{weight.value.device[-5:] for weight in model.weights}, sampler._signs.device[-5:])
"""
    assert run_python(code).split() == ["CPU:1", "CPU:1"]
