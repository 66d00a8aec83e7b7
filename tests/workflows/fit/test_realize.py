import numpy as np
import pytest
from scipy.stats import unitary_group

import tfnetlocal as nl
from tfnetlocal import Interrupted, basis, realize

BELL = nl.builtin_network("bell")


@pytest.fixture(scope="module")
def werner_result():
    return realize(nl.catalog.chsh(0.9), 2)


def sample_quantum_behavior(network, rng):
    """Random pure qubit pairs and random bases, built independently of the model's code."""
    states = {source: unitary_group.rvs(4, random_state=rng)[0] for source in network.sources}
    measurements = {}
    for party in network.parties:
        *context_shape, output_count = network.get_classical_axes(party).values()
        bases = [
            unitary_group.rvs(output_count, random_state=rng) for _ in np.ndindex(*context_shape)
        ]
        measurements[party] = basis(
            kets=np.reshape(bases, (*context_shape, output_count, output_count))
        )
    return nl.born(network, states=states, measurements=measurements)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "network", [BELL, nl.builtin_network("triangle"), nl.catalog.swapping().network]
)
def test_random_quantum_models_are_recovered(network, seed):
    target = sample_quantum_behavior(network, np.random.default_rng(seed))
    result = realize(target, 2, effort="quick")
    assert result.verdict == "quantum-match"
    recomputed_behavior = nl.born(network, states=result.states, measurements=result.measurements)
    assert recomputed_behavior.distance(target) < 1e-9


def test_pr_box_distance_equals_its_distance_to_the_tsirelson_bound():
    a, b, x, y = np.indices(BELL.shape)
    result = realize(nl.Behavior((a ^ b == x * y) / 2, BELL), 2, effort="quick")
    assert result.verdict == "no-match"
    assert result.distance == pytest.approx(1 - 0.5**0.5, abs=1e-7)


def test_one_quantum_source_gives_fritzs_distribution():
    result = realize(nl.catalog.fritz(0.9), {"gamma": 2}, symbols=4, effort="quick")
    assert result.verdict == "quantum-match"
    assert result.to_json()["symbols"] == {"alpha": 4, "beta": 4}
    assert list(result.figures()) == ["realize", "spectra"]


def test_a_run_is_saved_loaded_continued_and_exported(werner_result, tmp_path):
    loaded = nl.load(werner_result.save(tmp_path / "run"))
    assert loaded.to_json() == werner_result.to_json()
    assert realize(nl.catalog.chsh(0.91), 2, start=loaded).verdict == "quantum-match"
    predictor = nl.load_model(nl.export(tmp_path / "run", tmp_path / "served"))
    input_names = ["A_output", "B_output", "A_setting", "B_setting"]
    outputs = predictor(dict(zip(input_names, np.indices(BELL.shape).reshape(4, -1), strict=True)))
    np.testing.assert_allclose(
        outputs["probability"], werner_result.target.probabilities.ravel(), 1e-5
    )


def test_quantum_match_is_never_accepted_as_local(cli, werner_result, tmp_path):
    run = werner_result.save(tmp_path / "run")
    assert "does not show that it is local" in str(werner_result)
    assert cli.run_json("realize", "chsh", "--dimension", 2)["verdict"] == "quantum-match"
    for command in ("prove", "fit"):
        assert "realize" in cli.get_refusal(command, "chsh", "-p", "visibility=0.9", "--start", run)
    for model in (werner_result, werner_result.quantum_model, werner_result.model):
        for use_as_local_model in (
            lambda model: nl.certify(model, werner_result.target),
            lambda model: nl.prove(werner_result.target, start=model),
            lambda model: nl.fit(werner_result.target, start=model),
        ):
            with pytest.raises(nl.InputError):
                use_as_local_model(model)


def test_interrupt_keeps_the_best_model():
    def raise_interrupt(fraction, status):
        raise KeyboardInterrupt

    with pytest.raises(Interrupted) as exception_info:
        realize(nl.catalog.chsh(), 2, progress=raise_interrupt)
    assert exception_info.value.result.interrupted


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("", "needs a dimension"),
        ("--dimension alfa=2", "Did you mean 'alpha'"),
        ("--dimension 2 --dimension alpha=3", "SOURCE=D once"),
        ("--dimension 2.5", "integer"),
        ("--dimension 1", "from 2 to"),
        ("--dimension 7", "at most 36"),
        ("--dimension alpha=2 --symbols 0", "at least 1"),
        ("--dimension alpha=2 --symbols 5000", "too large"),
    ],
)
def test_invalid_sizes_are_rejected(cli, options, expected_message):
    assert expected_message in cli.get_refusal("realize", "w", *options.split())
