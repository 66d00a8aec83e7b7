import json
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from tfnetlocal import Behavior, InputError, LocalModel, Network, builtin_network, catalog, fit
from tfnetlocal.certificates.exact_model.rounding import compute_exact_table, round_distributions
from tfnetlocal.certificates.prover import certify, prove

to_fractions = np.vectorize(Fraction, otypes=[object])
NETWORKS = [
    builtin_network("triangle").resized(3),
    builtin_network("triangle").resized(2, 2),
    builtin_network("bilocal"),
    builtin_network("ring-4"),
    builtin_network("star-3"),
]
NETWORK_WITH_PARENTS = Network({"left": ["A", "B"], "right": ["B", "C"]}, 2, {"A": 2}, {"B": ["A"]})


def compute_triangle_table(certificate, signed=False):
    """The certificate's table, computed independently of the package."""
    weights = [to_fractions(certificate["weights"][name]) for name in ("alpha", "beta", "gamma")]
    tables = [to_fractions(certificate["responses"][party]["table"]) for party in "ABC"]
    assert signed or all((t >= 0).all() and np.all(t.sum(-1) == 1) for t in weights + tables)
    a, b, c = (t * w[:, None, None] for t, w in zip(tables, weights[1:] + weights[:1], strict=True))
    return np.einsum("jaib,ijc->abc", np.einsum("jka,kib->jaib", a, b), c)


def test_elegant_is_reproduced_exactly_by_a_short_certificate():
    proof = prove(catalog.elegant(visibility=0.5))
    v = Fraction(1, 2)
    expected_by_distinct_count = {
        1: 4 + 9 * v + 9 * v**2 + 3 * v**3,
        2: 4 + v - 3 * v**2 - v**3,
        3: 4 - 3 * v + 3 * v**2 + v**3,
    }
    for outputs, probability in np.ndenumerate(compute_triangle_table(proof.certificate)):
        assert 256 * probability == expected_by_distinct_count[len(set(outputs))]
    assert (proof.verdict, proof.distance) == ("local", 0)
    assert len(json.dumps(proof.certificate)) < 100_000


def test_w_is_local_above_its_published_bound():
    table = compute_triangle_table(prove(catalog.w(0.6)).certificate)
    for outputs, probability in np.ndenumerate(table):
        assert probability == Fraction(1, 20) + Fraction(1, 5) * (sum(outputs) == 1)


@pytest.mark.parametrize("network", [*NETWORKS, NETWORK_WITH_PARENTS], ids=str)
def test_random_rational_models_are_completed_exactly(network):
    for seed in range(2):
        model = LocalModel.random(network, 6, seed=seed)
        table = compute_exact_table(
            network, [round_distributions(factor, 1000) for factor in model.factors]
        )
        proof = certify(model, Behavior(table, network))
        assert (proof.verdict, proof.verification.claim.radius) == ("local", 0)


@pytest.mark.parametrize("network", [*NETWORKS, NETWORK_WITH_PARENTS], ids=str)
def test_float_table_gets_an_exact_model_within_its_precision(network):
    model = LocalModel.random(network, 4, seed=0, concentration=0.05)
    proof = certify(model, model.behavior())
    assert (proof.verdict, proof.verification.claim.radius) == ("local", 0)
    assert np.abs(proof.verification.claim.table - model.probabilities()).max() < 2e-13


def test_noisy_renou_is_local_and_its_enclosure_contains_a_known_entry():
    proof = prove(catalog.renou(visibility=0.7))
    assert proof.verdict == "local"
    claim = proof.verification.claim
    visibility = Fraction(7, 10)
    # Outputs 0 and 1 project on |01⟩ and |10⟩, so only each pair's bits matter.
    mismatch_probability = (1 - visibility) / 4
    assert abs(claim.table[0, 0, 0] - mismatch_probability**3) < claim.radius / 100


@pytest.mark.parametrize("weights", [("1/4", 0), (0, "1/2"), (0.2, 0.8)])
def test_rational_targets_with_zeros_are_completed(weights):
    target = catalog.symmetric(*weights)
    assert np.any(target.exact == 0)
    certificate = certify(fit(target, effort="quick").local_model, target).certificate
    error = np.abs(compute_triangle_table(certificate) - target.exact).max()
    assert error <= (1e-13 if "moves" in certificate else 0)


def test_fritz_has_a_model_with_zeros_and_square_roots():
    target = catalog.fritz("0.7")
    certificate = certify(fit(target, effort="quick").local_model, target).certificate
    party = "ABC"[certificate["irrational"]["factor"] - 3]
    rational = compute_triangle_table(certificate, signed=True)
    certificate["responses"][party]["table"] = certificate["irrational"]["surds"]["2"]
    surd_part = compute_triangle_table(certificate, signed=True)
    for result_a, x, result_b, y in np.ndindex(2, 2, 2, 2):
        entry = 2 * result_a + x, 2 * result_b + y, 2 * x + y
        sign = (-1) ** (result_a + result_b + x * y)
        assert (rational[entry], surd_part[entry]) == (Fraction(1, 16), -sign * Fraction(7, 320))
    assert np.count_nonzero(rational) == np.count_nonzero(surd_part) == 16


def test_a_model_cannot_certify_a_nonlocal_target():
    proof = certify(fit(catalog.ghz(0.3)).local_model, catalog.ghz(0.42))
    assert (proof.verdict, proof.certificate) == ("undecided", None)


def test_start_must_be_a_local_model_of_the_same_network():
    target = catalog.ghz()
    stub = SimpleNamespace(network=target.network, probabilities=lambda: target.probabilities)
    for model in (LocalModel.random(NETWORKS[0], 2, seed=0), stub):
        with pytest.raises(InputError, match="must be a LocalModel on"):
            certify(model, target)
        with pytest.raises(InputError, match="must be a LocalModel on"):
            prove(target, start=model)
