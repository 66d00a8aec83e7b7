from dataclasses import replace

import numpy as np
import pytest

from tfnetlocal import Behavior, LocalModel, builtin_network, catalog
from tfnetlocal.search.local import polish, starts
from tfnetlocal.search.local.jacobian import compute_jacobian_blocks, precondition_gradient
from tfnetlocal.search.local.polish import polish_local_model
from tfnetlocal.search.losses import LOSSES, Euclidean, KullbackLeibler, estimate_entry_noise
from tfnetlocal.search.optimizers import StoppingCriterion
from tfnetlocal.search.symmetry import ModelSymmetry, sample_table_symmetries


@pytest.mark.parametrize("seed", range(12))
def test_jacobian_matches_finite_differences(seed, random_network):
    rng = np.random.default_rng(seed)
    model = LocalModel.random(random_network(seed), 3, seed=seed)
    table = model.probabilities().ravel()
    blocks = compute_jacobian_blocks(model)
    for index, (block, factor) in enumerate(zip(blocks, model.factors, strict=True)):
        tangent = rng.normal(size=factor.shape)
        dual = rng.normal(size=table.size)
        factors = [f + tangent if i == index else f for i, f in enumerate(model.factors)]
        difference = LocalModel(model.network, factors).probabilities().ravel() - table
        np.testing.assert_allclose(block.compute_jvp(tangent), difference, atol=1e-12)
        assert np.sum(block.compute_vjp(dual) * tangent) == pytest.approx(dual @ difference)
        np.testing.assert_allclose(
            block.to_dense_transpose() @ dual, block.compute_vjp(dual).ravel(), atol=1e-12
        )
        gram = np.zeros((table.size, table.size))
        block.add_gram(gram, factor)
        step = precondition_gradient(block.compute_vjp(dual), factor)
        np.testing.assert_allclose(gram @ dual, block.compute_jvp(step), atol=1e-12)
        np.testing.assert_allclose(step.sum(-1), 0, atol=1e-12)
        rows = block.factorize_gram(factor, np.full(table.size, 1e20), np.inf)
        np.testing.assert_allclose(rows.T @ rows, gram, atol=1e-12)


def test_gram_factor_has_rows_only_for_random_distributions():
    model = LocalModel.random(builtin_network("triangle").resized(4), 5, seed=0)
    response = np.eye(4)[model.factors[-1].argmax(-1)]
    response[0, 0] = [0.5, 0.2, 0.3, 0]
    preconditioner = 1e6 * (response + 1e-18)
    block = compute_jacobian_blocks(model)[-1]
    gram = np.zeros((64, 64))
    block.add_gram(gram, preconditioner)
    rows = block.factorize_gram(preconditioner, np.ones(64), 3)
    np.testing.assert_allclose(rows.T @ rows, gram, atol=1e-9)
    assert block.factorize_gram(preconditioner, np.ones(64), 2) is None


@pytest.mark.parametrize("name", LOSSES)
def test_low_rank_step_equals_the_dense_step(name, monkeypatch):
    network = builtin_network("triangle").resized(4)
    loss = LOSSES[name](catalog.elegant().probabilities)
    weights = [np.full(6, 1 / 6)] * 3
    responses = np.eye(4)[np.random.default_rng(0).integers(4, size=(3, 6, 6))]
    responses[:, 0, 0] = 1 / 4
    start = LocalModel(network, [*weights, *responses])
    criterion = StoppingCriterion(3, 1e-8)
    with monkeypatch.context() as patch:
        patch.setattr("tfnetlocal.search.local.jacobian._ResponseBlock.add_gram", None)
        low_rank = polish_local_model(start, loss, criterion).probabilities()
    monkeypatch.setattr(polish, "_TUNING", replace(polish._TUNING, max_rank_fraction=0))
    dense = polish_local_model(start, loss, criterion).probabilities()
    np.testing.assert_allclose(low_rank, dense, atol=1e-6)
    assert loss(dense) < loss(start.probabilities())


@pytest.mark.parametrize("name", LOSSES)
def test_loss_gradient_matches_finite_differences(name):
    rng = np.random.default_rng(0)
    loss = LOSSES[name](rng.dirichlet(np.ones(5)), rng.random(5))
    table = rng.dirichlet(np.ones(5))
    expected = [(loss(table + 1e-7 * e) - loss(table - 1e-7 * e)) / 2e-7 for e in np.eye(5)]
    np.testing.assert_allclose(loss.compute_derivatives(table)[0], expected, rtol=1e-5)


def test_kl_matches_its_definition():
    target = np.array([0.5, 0.5, 0])
    table = np.array([0.2, 0.3, 0.5])
    assert KullbackLeibler(target)(table) == pytest.approx(0.5 * np.log(2.5) + 0.5 * np.log(5 / 3))


@pytest.mark.parametrize(("name", "symbols"), [("bilocal", 4), ("ring-4", 2)])
def test_iterative_step_equals_the_dual_and_primal_direct_steps(name, symbols, monkeypatch):
    network = builtin_network(name).resized(2 if name == "bilocal" else 3)
    loss = KullbackLeibler(LocalModel.random(network, 3, seed=0).probabilities())
    start = LocalModel.random(network, symbols, seed=1)
    assert (sum(f.size for f in start.factors) < network.size) == (name == "ring-4")
    criterion = StoppingCriterion(3, 1e-8)
    monkeypatch.setattr("tfnetlocal.search.local.jacobian._NEGLIGIBLE_SQUARED_NORM", 0)
    direct = polish_local_model(start, loss, criterion).probabilities()
    monkeypatch.setattr("tfnetlocal.search.local.polish.MAX_DIRECT_UNKNOWNS", 0)
    iterative = polish_local_model(start, loss, criterion).probabilities()
    np.testing.assert_allclose(iterative, direct, atol=1e-5)
    assert loss(direct) < loss(start.probabilities())


@pytest.mark.parametrize("seed", range(8))
def test_splitting_symbols_keeps_the_distribution(seed, random_network):
    model = LocalModel.random(random_network(seed), 3, seed=seed)
    resized_model = starts.resize_model(
        model, (7,) * len(model.symbols), np.random.default_rng(seed)
    )
    assert set(resized_model.symbols) == {7}
    np.testing.assert_allclose(resized_model.probabilities(), model.probabilities())


@pytest.mark.parametrize(
    "target", [catalog.elegant(), catalog.renou(), catalog.swapping()], ids=str
)
def test_symmetric_starts_share_the_targets_symmetry(target):
    rng = np.random.default_rng(0)
    network = target.network
    symmetries = sample_table_symmetries(network, target.probabilities, rng)
    assert symmetries
    for seed, symmetry in enumerate(symmetries):
        amplitudes = starts.sample_amplitudes(network, (7,) * len(network.sources), rng)
        start = ModelSymmetry(network, symmetry, seed).symmetrize_factors(amplitudes)
        for table in (
            target.probabilities,
            starts.decode_amplitudes(network, start).probabilities(),
        ):
            image = table.transpose(symmetry.axes)[np.ix_(*symmetry.values)]
            np.testing.assert_allclose(image, table, atol=1e-12)


def test_a_random_table_has_no_symmetry():
    model = LocalModel.random(builtin_network("triangle"), 3, seed=0)
    assert not sample_table_symmetries(
        model.network, model.probabilities(), np.random.default_rng(0)
    )


def test_symmetries_are_found_within_the_noise_of_counts():
    rng = np.random.default_rng(0)
    target = catalog.elegant(0.835)
    counts = rng.multinomial(10**6, target.probabilities.ravel())
    sampled = Behavior.from_counts(counts, target.network)
    assert not Euclidean(sampled.probabilities).sample_symmetries(target.network, rng)
    noisy_loss = Euclidean(sampled.probabilities, noise=estimate_entry_noise(sampled))
    symmetries = noisy_loss.sample_symmetries(target.network, rng)
    assert symmetries
    for symmetry in symmetries:
        image = target.probabilities.transpose(symmetry.axes)[np.ix_(*symmetry.values)]
        np.testing.assert_allclose(image, target.probabilities, atol=1e-12)


def test_sampled_symmetries_cover_the_group_and_favor_pure_party_permutations():
    target = catalog.elegant()
    rng = np.random.default_rng(0)
    symmetries = [
        symmetry
        for _ in range(80)
        for symmetry in sample_table_symmetries(target.network, target.probabilities, rng)
    ]
    elements = {(s.axes, *map(tuple, s.values)) for s in symmetries}
    # S₃ × S₄ has 144 elements: the identity, 12 of order 12, and 131 of order 2 to 6.
    assert 125 < len(elements) <= 131
    fixes_outputs = [np.array_equal(s.values[0], np.arange(4)) for s in symmetries]
    assert np.mean(fixes_outputs) == pytest.approx(0.5, abs=0.05)


def test_sources_with_different_symbol_counts_are_not_symmetrized():
    target = catalog.ghz()
    rng = np.random.default_rng(0)
    amplitudes = starts.sample_amplitudes(target.network, (3, 4, 5), rng)
    for symmetry in sample_table_symmetries(target.network, target.probabilities, rng):
        result = ModelSymmetry(target.network, symmetry, 0).symmetrize_factors(amplitudes)
        assert [x.shape for x in result] == [x.shape for x in amplitudes]
