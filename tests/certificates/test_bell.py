from fractions import Fraction

import numpy as np
import pytest

from tfnetlocal import Behavior, LocalModel, Network, born, builtin_network, catalog, observable
from tfnetlocal.certificates.exact_model.rounding import compute_exact_table, round_distributions
from tfnetlocal.certificates.prover import prove

BELL = builtin_network("bell")
INSTRUMENTAL = builtin_network("instrumental")


@pytest.mark.parametrize(
    ("name", "parameters", "local_visibility", "nonlocal_visibility"),
    [
        ("chsh", {}, "0.70710678", "0.70710679"),
        ("mermin", {}, "1/2", "0.500000000001"),
        ("cglmp", {"d": 3}, "0.696151", "0.696153"),
        ("cglmp", {"d": 4}, "0.690549", "0.690551"),
        ("cglmp", {"d": 6}, "0.68", "0.69"),
    ],
)
def test_published_thresholds(name, parameters, local_visibility, nonlocal_visibility):
    assert (
        prove(catalog.target(name, {**parameters, "visibility": local_visibility})).verdict
        == "local"
    )
    proof = prove(catalog.target(name, {**parameters, "visibility": nonlocal_visibility}))
    assert proof.verdict == "nonlocal"
    assert f"visibility={nonlocal_visibility})" in str(proof)


def test_instrumental_threshold_is_one_third():
    table = np.zeros((2, 2, 2), object)
    table[0, 0, 0] = table[0, 1, 1] = Fraction(1)
    add_noise = Behavior(table, INSTRUMENTAL).with_noise
    assert prove(add_noise("1/3")).verdict == "local"
    assert prove(add_noise("0.33334")).verdict == "nonlocal"


def test_chsh_target_gives_the_chsh_inequality():
    proof = prove(catalog.chsh(0.71))
    a, b, x, y = np.indices(BELL.shape)
    assert np.array_equal(proof.certificate["coefficients"], (-1) ** (a + b + x * y))
    assert proof.inequality == "⟨A0 B0⟩ +⟨A0 B1⟩ +⟨A1 B0⟩ -⟨A1 B1⟩ ≤ 2"


def test_catalog_target_just_outside_is_not_rounded_into_the_local_set():
    assert Fraction(str(2**-0.5)) ** 2 > Fraction(1, 2)
    assert prove(catalog.chsh(2**-0.5)).verdict == "undecided"


def test_bb84_and_product_states_from_the_born_rule_are_local():
    z_or_x = observable([np.diag([1, -1]), np.array([[0, 1], [1, 0]])])
    for ket in ([1, 0, 0, 1], [1, 0, 0, 0], np.kron([1, 0], [0.3, 0.9])):
        table = born(BELL, states=np.array(ket) / np.linalg.norm(ket), measurements=z_or_x)
        assert table.probabilities.min() < 1e-15
        assert prove(table).verdict == "local"


@pytest.mark.parametrize(
    "network",
    [
        BELL.resized(3, {"A": 3, "B": 2}),
        INSTRUMENTAL,
        builtin_network("bell-3"),
        Network({"pair": ["A", "B"], "all": ["A", "B", "C"]}, 2, settings={"A": 2, "B": 2}),
    ],
)
def test_random_local_models_are_proved_local(network):
    for seed in range(3):
        model = LocalModel.random(network, 3, seed=seed)
        assert prove(model.behavior()).verdict == "local"
        sparse_model = LocalModel.random(network, 3, seed=seed, concentration=0.05)
        table = compute_exact_table(
            network, [round_distributions(factor, 10) for factor in sparse_model.factors]
        )
        proof = prove(Behavior(table, network))
        assert (proof.verdict, proof.certificate["target"]["radius"]) == ("local", "0")


def test_short_decimal_floats_are_read_as_exact_rationals():
    a, b, _, _ = np.indices(BELL.shape)
    proof = prove(Behavior((a == b) * np.where(a, 0.1, 0.9), BELL))
    assert (proof.verdict, proof.verification.claim.radius) == ("local", 0)
    assert proof.verification.claim.table[1, 1, 0, 0] == Fraction(1, 10)
