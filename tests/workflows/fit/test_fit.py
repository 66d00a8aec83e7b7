import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.search import descent
from tfnetlocal.search.keras.layers import Lookup
from tfnetlocal.search.losses import Euclidean
from tfnetlocal.search.method import SearchProblem
from tfnetlocal.search.population import DescentStart
from tfnetlocal.search.tracker import SearchTracker

TRIANGLE = nl.builtin_network("triangle")


@pytest.fixture(scope="module")
def elegant_fit():
    return nl.fit(nl.catalog.elegant(), effort="quick")


def recompute_distance(directory):
    model = json.loads((directory / "model.json").read_text())
    target = json.loads((directory / "result.json").read_text())["target"]["probabilities"]
    tables = [response["table"] for response in model["responses"].values()]
    weights = model["weights"].values()
    probabilities = np.einsum("i,j,k,jka,kib,ijc->abc", *weights, *tables, optimize=True)
    return np.linalg.norm(probabilities - target)


def assert_sampled_table_matches(result):
    rng = np.random.default_rng(0)
    sample_count = 200_000
    responses = result.model({source: rng.random(sample_count) for source in TRIANGLE.sources})
    factors = [np.float64(responses[party]) for party in "ABC"]
    sampled_table = np.einsum("na,nb,nc->abc", *factors) / sample_count
    assert np.linalg.norm(sampled_table - result.behavior.probabilities) < 2 / sample_count**0.5


def test_elegant_distance_is_below_the_best_published_one(elegant_fit):
    assert 0.01 < elegant_fit.distance < 0.04834
    assert elegant_fit.verdict == "no-match"


def test_distance_matches_saved_model_and_keras_model(elegant_fit, tmp_path):
    elegant_fit.save(tmp_path / "run")
    assert recompute_distance(tmp_path / "run") == pytest.approx(elegant_fit.distance, abs=1e-12)
    loaded = nl.load(tmp_path / "run")
    assert loaded.to_json() == elegant_fit.to_json()
    assert_sampled_table_matches(loaded)


@pytest.mark.parametrize("method", ["mlp", "monte-carlo"])
def test_perceptron_methods_train_and_save_the_reported_distance(method, tmp_path):
    target = nl.catalog.fritz()
    result = nl.fit(target, method=method, effort="quick")
    assert 0.049 < result.distance < 0.75 * np.linalg.norm(target.probabilities - 1 / 64)
    result.save(tmp_path / "run")
    assert recompute_distance(tmp_path / "run") == pytest.approx(result.distance, abs=1e-12)
    assert_sampled_table_matches(nl.load(tmp_path / "run"))
    if method == "monte-carlo":
        assert 1e-4 < result.sampling_error < 1 / 600_000**0.5
        assert abs(result.sampled_distance - result.distance) < 3 * result.sampling_error


@pytest.mark.parametrize("visibility", [0.7072, 0.8, 1])
def test_chsh_distance_is_exact(visibility):
    expected_distance = (visibility - 0.5**0.5) * 0.5**0.5
    assert nl.fit(nl.catalog.chsh(visibility)).distance == pytest.approx(
        expected_distance, abs=1e-11
    )


@pytest.mark.parametrize("target", [nl.catalog.fritz(0.71), nl.catalog.ghz(0.45)], ids=str)
def test_nonlocal_targets_never_match(target):
    assert nl.fit(target, effort="quick").distance > 1e-4


@pytest.mark.parametrize("target", [nl.catalog.fritz(0.7), nl.catalog.ghz(0.362)], ids=str)
def test_local_targets_near_the_boundary_match(target):
    assert nl.fit(target).verdict == "match"


@pytest.mark.parametrize(
    "name", ["triangle", "bell", "bilocal", "instrumental", "ring-4", "star-3"]
)
def test_random_local_models_are_matched(name):
    true_model = nl.LocalModel.random(nl.builtin_network(name), 3, seed=5, concentration=0.5)
    assert nl.fit(true_model.behavior()).verdict == "match"


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_are_matched(seed, random_network):
    true_model = nl.LocalModel.random(random_network(seed), 2, seed=seed)
    assert nl.fit(true_model.behavior(), seed=seed).verdict == "match"


def test_each_loss_minimizes_its_metric():
    target = nl.catalog.w()
    euclidean, kl = (nl.fit(target, loss=loss, effort="quick") for loss in ("euclidean", "kl"))
    support_mask = target.probabilities > 0
    assert euclidean.distance < kl.distance
    assert (
        kl.behavior.probabilities[support_mask].prod()
        > euclidean.behavior.probabilities[support_mask].prod()
    )


def test_seed_determines_the_model(elegant_fit):
    repeated = nl.fit(elegant_fit.target, effort="quick")
    assert repeated.local_model.to_json() == elegant_fit.local_model.to_json()
    first, other = (nl.fit(nl.catalog.ghz(0.2), seed=seed).local_model for seed in (0, 1))
    assert first.to_json() != other.to_json()


def test_descent_is_traced_once_and_skipped_after_an_early_match(monkeypatch):
    trace_calls = []
    run_steps = descent._CompiledDescent._run_steps

    def record_trace(*arguments):
        trace_calls.append(arguments)
        return run_steps(*arguments)

    monkeypatch.setattr(descent._CompiledDescent, "_run_steps", record_trace)
    nl.fit(nl.catalog.ghz(0.1), symbols=7)
    assert not trace_calls
    nl.fit(nl.catalog.w(), symbols=7, effort="quick")
    nl.sweep(nl.catalog.ghz, visibility=[0.5, 0.7, 0.9], symbols=7, effort="quick")
    assert len(trace_calls) == 1


def test_the_default_search_calls_the_response_layers(monkeypatch):
    """If the layers' outputs are uniform for all weights, descents must not change them."""
    target = nl.catalog.w()
    descents = []
    run_descent = descent.run_descent
    original_call = Lookup.call

    def record_descent(method, problem, start):
        descents.append((start.weights[-1], run_descent(method, problem, start)))
        return descents[-1][1]

    monkeypatch.setattr(descent, "run_descent", record_descent)
    monkeypatch.setattr(Lookup, "call", lambda self, inputs: 0 * original_call(self, inputs) + 0.5)
    # An earlier fit of this size may have cached its compiled descent.
    descent._compile_descent.cache_clear()
    descent._build_cached_model.cache_clear()
    try:
        nl.fit(target, symbols=3, effort="quick")
    finally:
        descent._compile_descent.cache_clear()
        descent._build_cached_model.cache_clear()
    assert descents
    for initial_weights, (*_, final_weights) in descents:
        np.testing.assert_allclose(
            final_weights / np.abs(final_weights).max(),
            initial_weights / np.abs(initial_weights).max(),
            1e-3,
        )


def test_descent_stops_when_the_tracker_is_finished(monkeypatch):
    call_counter = iter(range(10**6))
    monkeypatch.setattr(
        SearchTracker, "is_finished", property(lambda self: next(call_counter) > 20)
    )
    monkeypatch.setattr(descent, "_SECONDS_PER_CALL", 1e-3)
    problem = SearchProblem(
        TRIANGLE, Euclidean(np.zeros(TRIANGLE.shape)), "quick", "map", (), None, SearchTracker()
    )
    method = nl.Tables().resolve_sizes(TRIANGLE)
    start = DescentStart(
        method.sample_initial_weights(TRIANGLE, np.random.default_rng(0)), 0.1, step_count=10**7
    )
    assert not np.allclose(descent.run_descent(method, problem, start)[-1], start.weights[-1])


def test_a_large_table_is_matched():
    true_model = nl.LocalModel.random(nl.builtin_network("ring-9").resized(2), 2, seed=0)
    assert nl.fit(true_model.behavior(), symbols=3).verdict == "match"


def test_method_can_continue_from_an_unpickled_model():
    method = nl.MonteCarlo(2, 4, symbols=3).resolve_sizes(TRIANGLE)
    model = method.decode_weights(
        TRIANGLE, method.sample_initial_weights(TRIANGLE, np.random.default_rng(0))
    )
    assert method.can_continue(pickle.loads(pickle.dumps(model)))
    assert not replace(method, width=5).can_continue(model)


@pytest.mark.parametrize("digits", [3, 4, 6])
def test_rounded_local_table_matches_despite_signaling_from_rounding(digits):
    table = nl.LocalModel.random(nl.builtin_network("bell"), 4, seed=digits).behavior()
    result = nl.fit(nl.Behavior(table.probabilities.round(digits), table.network))
    assert (result.verdict, result.within_precision) == ("match", True)
    assert 1e-9 < result.distance < 4 * 10**-digits
    assert "rounding left" in str(result)


def test_table_rounded_across_the_boundary_is_within_precision():
    chsh = nl.catalog.chsh(0.7072)
    table = chsh.probabilities.round(4)
    table[..., 0, 0] = [[0.3751, 0.1249], [0.1249, 0.3751]]
    result = nl.fit(nl.Behavior(table, chsh.network))
    assert (result.verdict, result.within_precision) == ("no-match", True)
    assert "within the table's precision" in str(result)
    assert not nl.fit(chsh).within_precision


def test_signaling_is_not_reported_as_nonlocality():
    signaling_table = np.einsum("ay,b,x->abxy", np.eye(2), [0.5, 0.5], [1, 1])
    result = nl.fit(nl.Behavior(signaling_table, nl.builtin_network("bell")))
    assert (result.verdict, result.to_json()["breach"]) == ("no-match", "signalling")
    assert "not evidence of nonlocality" in str(result)


@pytest.mark.parametrize("statistics", [True, False])
def test_counts_match_despite_sampling_noise_but_not_with_signaling(statistics):
    bell = nl.builtin_network("bell")
    noisy_counts = np.random.default_rng(0).poisson(250, bell.shape)
    signaling_table = noisy_counts + np.einsum(
        "ay,b,x->abxy", np.eye(2, dtype=int), [500, 500], [1, 1]
    )
    for counts, verdict in ((noisy_counts, "match"), (signaling_table, "no-match")):
        target = nl.Behavior.from_counts(counts, bell)
        assert nl.fit(target, effort="quick", statistics=statistics).verdict == verdict


def test_deep_continues_from_a_result_until_its_time_limit(elegant_fit):
    continued = nl.fit(elegant_fit.target, effort="deep", start=elegant_fit, time_limit=0.5, seed=3)
    assert continued.distance <= elegant_fit.distance + 1e-12


def test_interrupt_propagates_with_the_best_model():
    statuses = []

    def interrupt_third_report(fraction, status):
        statuses.append(status)
        if len(statuses) == 3:
            raise KeyboardInterrupt

    with pytest.raises(nl.FitInterrupted) as exception_info:
        nl.fit(nl.catalog.elegant(), progress=interrupt_third_report)
    assert exception_info.value.result.interrupted
    assert statuses[-1] == f"distance {exception_info.value.result.distance:.6g}"


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"method": "tabel"}, "Did you mean 'table'"),
        ({"effort": "hard"}, "Unknown effort"),
        ({"loss": "l1"}, "Unknown loss"),
        ({"seed": -1}, "seed"),
        ({"symbols": 5000}, "too large for memory"),
        ({"time_limit": 0}, "positive"),
        ({"method": nl.Tables((2, 3))}, "one for each"),
        ({"method": "mlp", "start": nl.LocalModel.random(TRIANGLE, 2, seed=0)}, "its own fit"),
        ({"start": "run"}, "must be a fit"),
        ({"perceptron": nl.Perceptron()}, "need the method"),
        ({"start": nl.LocalModel.random(TRIANGLE.resized(2), 2, seed=0)}, "must be on"),
    ],
)
def test_invalid_options_are_rejected(options, expected_message):
    with pytest.raises(nl.InputError, match=expected_message):
        nl.fit(nl.catalog.elegant(), **options)


def test_network_too_large_for_memory_is_rejected():
    network = nl.builtin_network("star-10").resized(2)
    with pytest.raises(nl.InputError, match="too large for memory"):
        nl.fit(nl.Behavior(np.full(network.shape, 2.0**-11), network))
