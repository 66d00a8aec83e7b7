from dataclasses import replace

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.core.result import SearchEvidence
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.strategies import Strategies
from tfnetlocal.search.lineages import Lineage, ThompsonSampler, count_hits
from tfnetlocal.search.local import starts, tables
from tfnetlocal.search.tracker import SearchCandidate

TRIANGLE = nl.builtin_network("triangle")


def create_lineages(*values):
    return [Lineage(SearchCandidate(None, value, value, "")) for value in values]


@pytest.mark.parametrize("seed", range(3))
def test_elegant_reaches_its_best_known_distance_and_confirms_it(seed):
    result = nl.fit(nl.catalog.elegant(), seed=seed)
    assert result.distance == pytest.approx(0.0435411, abs=1e-7)
    assert 4 <= result.search.hit_count < result.search.start_count
    assert "another seed" not in str(result)


def test_an_unconfirmed_distance_says_so_and_keeps_its_counts_when_saved(monkeypatch, tmp_path):
    plans = tables._PLANS["alone"]
    monkeypatch.setitem(plans, "quick", replace(plans["quick"], restart_count=2, budget=2))
    result = nl.fit(nl.catalog.elegant(0.9), effort="quick")
    # The initial guess, and two restarts.
    assert result.search == SearchEvidence(start_count=3, hit_count=1)
    assert "another seed" in str(result)
    assert nl.load(result.save(tmp_path / "run")).search == result.search


def test_a_sweep_names_the_values_that_no_second_start_confirmed():
    result = nl.sweep(nl.catalog.chsh, visibility=[0.6, 0.7, 0.8, 0.9, 1], tolerance=0.2)
    assert result.unconfirmed_values == []
    *points, last_point = result.points
    fit = replace(last_point.fit, search=SearchEvidence(5, 1))
    result = replace(result, points=[*points, replace(last_point, fit=fit)])
    assert result.to_json()["unconfirmed_values"] == [1]
    assert "no second independent start" in str(result)


def test_hits_are_the_lineages_within_the_tolerance_of_the_best():
    assert count_hits(create_lineages(1, 1.0001, 1.001, 2), scale=0) == 2
    assert count_hits(create_lineages(-1, -0.9997, -0.99), scale=1) == 2


def test_a_tiny_gain_is_kept_but_counts_as_a_failure():
    lineage, *children = create_lineages(1, 0.9999, 2, 0.9)
    outcomes = [
        (lineage.submit_child(child.best, 0), lineage.best.value, lineage.failure_count)
        for child in children
    ]
    assert outcomes == [(False, 0.9999, 1), (False, 0.9999, 2), (True, 0.9, 0)]


def test_the_sampler_prefers_the_option_with_the_smallest_values():
    rng = np.random.default_rng(0)
    trials = [(rng.normal(-3 * (option == 2)), option) for option in range(4) for _ in range(20)]
    sampler = ThompsonSampler.from_values(4, trials)
    assert np.mean([sampler.choose_option(rng) == 2 for _ in range(200)]) > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_new_symbols_without_weight_leave_the_table_unchanged(seed, random_network):
    rng = np.random.default_rng(seed)
    model = LocalModel.random(random_network(seed), 3, seed=seed, concentration=0.2)
    model = LocalModel(
        model.network, [*(np.full(3, 1 / 3) for _ in model.symbols), *model.responses.values()]
    )
    split_model = starts.resize_model(model, (5,) * len(model.symbols), rng)
    for symbol_count in (3, 8):
        symbols = (symbol_count,) * len(model.symbols)
        amplitudes = starts.renew_symbols(
            split_model, symbols, rng, dropped_count=0, new_weight=0, noise=0
        )
        renewed_model = starts.decode_amplitudes(model.network, amplitudes)
        assert renewed_model.symbols == symbols
        np.testing.assert_allclose(renewed_model.probabilities(), model.probabilities(), atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_one_source_reaches_the_optimum_of_its_convex_problem_on_every_seed(seed):
    """Lost particles need a detection efficiency above 2(√2 − 1) = 0.828."""
    local_target, nonlocal_target = (
        nl.catalog.target("chsh", {"detection": value}) for value in (0.82, 0.85)
    )
    assert nl.fit(local_target, effort="quick", seed=seed).verdict == "match"
    table = nl.fit(nonlocal_target, effort="quick", seed=seed).behavior.probabilities
    residual = (nonlocal_target.probabilities - table).ravel()
    vertices = Strategies.enumerate_all(nonlocal_target.network).build_table_matrix()
    assert (residual @ vertices).max() - residual @ table.ravel() < 1e-3 * residual @ residual
