"""Verdicts follow from how well a table is known."""

from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.certificates.attempt import ProofAttempt
from tfnetlocal.certificates.claims import build_model_table_certificate
from tfnetlocal.certificates.exact_model.rounding import round_distributions
from tfnetlocal.networks.strategies import Strategies

BELL = nl.builtin_network("bell")
TRIANGLE = nl.builtin_network("triangle").resized(2)
CHAIN = nl.Network({"left": ["A", "B"], "right": ["B", "C"]}, 2)
ONE_SOURCE_NETWORKS = [BELL, BELL.resized(3), nl.builtin_network("instrumental")]
ROUNDINGS = [*(lambda p, digits=digits: p.round(digits) for digits in range(2, 13)), np.float32]


def build_chsh_table(visibility):
    a, b, x, y = np.indices(BELL.shape)
    return (1 + visibility * (-1) ** (a + b + x * y)) / 4


def build_model_on_facet(network, seed):
    """A mixture of the strategies that reach the bound of an inequality that PR boxes violate."""
    rng = np.random.default_rng(seed)
    strategies = Strategies.enumerate_all(network)
    a, b, *settings = np.indices(network.shape)
    if network.parents:
        coefficients = (b == settings[0]) * (a == 0)
    else:
        coefficients = (a - b) % network.shape[0] == settings[0] * settings[1]
    values = coefficients.ravel() @ strategies.build_table_matrix()
    optimal_strategies = strategies[values == values.max()]
    return optimal_strategies.build_model(rng.dirichlet(np.full(len(optimal_strategies), 0.7)))


def is_refuted(target):
    attempt = ProofAttempt(target)
    for step in attempt.plan_inflations("quick", copies=2):
        attempt.run_inflation(step, {}, find_witness=False)
    return attempt.build_proof().verdict == "nonlocal"


@pytest.mark.parametrize("network", ONE_SOURCE_NETWORKS, ids=str)
def test_rounded_table_on_a_facet_is_never_nonlocal(network):
    verdicts = set()
    for seed, rounding in enumerate(ROUNDINGS):
        table = rounding(build_model_on_facet(network, seed).probabilities())
        verdicts.add(nl.prove(nl.Behavior(table, network)).verdict)
    assert verdicts == {"local", "undecided"}


@pytest.mark.parametrize("network", [TRIANGLE, CHAIN, nl.builtin_network("bilocal")], ids=str)
def test_rounded_deterministic_model_is_never_refuted(network):
    for seed, rounding in enumerate(ROUNDINGS[:: -6 if network.settings else -3]):
        model = nl.LocalModel.random(network, 2, seed=seed)
        deterministic_responses = [
            np.eye(2)[response.argmax(-1)] for response in model.responses.values()
        ]
        table = nl.LocalModel(
            network, [*model.weights.values(), *deterministic_responses]
        ).probabilities()
        target = nl.Behavior(rounding(table), network)
        assert target.breach is None
        assert not is_refuted(target)


def test_no_target_is_covered_by_certificates_of_both_verdicts():
    rng = np.random.default_rng(0)
    targets = []
    center = build_model_on_facet(BELL, 0).probabilities()
    for digits in (2, 3, 5, 9, 12):
        for shift in rng.uniform(-4, 12, 5) * 10.0**-digits:
            table = (1 - abs(shift)) * center + abs(shift) * build_chsh_table(shift > 0)
            targets += [nl.Behavior(table.round(digits), BELL), nl.Behavior(table, BELL)]
    targets += [nl.Behavior(t.exact, BELL) for t in targets if t.exact is not None]
    proofs = [nl.prove(target) for target in targets]
    certificates = [proof.certificate for proof in proofs if proof.certificate]
    outcomes = []
    for target in targets:
        nearby_certificates = [
            certificate
            for certificate in certificates
            if np.allclose(
                np.vectorize(lambda x: float(Fraction(x)))(certificate["target"]["probabilities"]),
                target.probabilities,
                0,
                4 * float(target.precision.radius) + 1e-15,
            )
        ]
        outcomes.append(
            {nl.verify(certificate, target=target).verdict for certificate in nearby_certificates}
            - {None}
        )
    assert {"local", "nonlocal"} not in outcomes
    assert all(verdicts in outcomes for verdicts in ({"local"}, {"nonlocal"}, set()))


def test_table_nonlocal_only_as_written_requires_exact():
    table = build_chsh_table(0.5004).round(4)
    proof = nl.prove(nl.Behavior(table, BELL))
    assert proof.verdict == "nonlocal"
    table = build_chsh_table(0.5).round(4)
    table[..., 0, 0] += 1e-4 * np.array([[1, -1], [-1, 1]])
    rounded_table = nl.Behavior(table.round(4), BELL, exact=False)
    exact = nl.Behavior(table.round(4), BELL, exact=True)
    proof = nl.prove(rounded_table)
    assert proof.verdict == "undecided"
    assert "--exact" in str(proof)
    certificate = nl.prove(exact).certificate
    assert nl.verify(certificate, target=exact).verdict == "nonlocal"
    assert "--exact" in nl.verify(certificate, target=rounded_table).reason
    # A local table lies within the precision, but it is not the one that was written.
    local = nl.prove(nl.Behavior(build_chsh_table(0.5), BELL)).certificate
    coarse = nl.Behavior(table.round(4), BELL, precision=nl.Precision.from_values(["0.12"]))
    assert nl.verify(local).verdict == "local"
    assert not nl.verify(local, target=coarse)


@pytest.mark.parametrize("rounding", [lambda p: p.round(4), np.float32], ids=["digits", "float32"])
def test_constraint_violation_from_rounding_is_tolerated(rounding):
    noise = nl.LocalModel.random(BELL, 3, seed=0).probabilities()
    for noise_fraction, verdict in ((0.1, "nonlocal"), (0.6, "local")):
        target = nl.Behavior(
            rounding((1 - noise_fraction) * build_chsh_table(0.7) + noise_fraction * noise), BELL
        )
        proof = nl.prove(target)
        assert proof.verdict == verdict
        assert ("nearest valid" in str(proof)) == (verdict == "local")
        difference = np.abs(proof.verification.claim.table - target.probabilities).max()
        assert difference <= target.precision.radius


def test_two_decimals_suffice_for_a_large_violation():
    for target in (nl.catalog.chsh(), nl.catalog.ghz(), nl.catalog.w()):
        rounded_target = nl.Behavior(target.probabilities.round(2), target.network)
        assert rounded_target.precision.radius >= Fraction(1, 200)
        assert nl.prove(rounded_target, effort="quick").verdict == "nonlocal"


def test_dependence_without_a_common_source_is_undecided():
    a, _, c = np.indices(CHAIN.shape)
    target = nl.Behavior((1 + Fraction(1, 10**5) * (-1) ** (a + c).astype(object)) / 8, CHAIN)
    model = nl.fit(nl.Behavior(np.full(8, 1 / 8), CHAIN), effort="quick").local_model
    for proof in (nl.prove(target), nl.certify(model, target)):
        assert proof.verdict == "undecided"
        assert "share no source" in str(proof)
    factors = [round_distributions(factor, 10**12) for factor in model.factors]
    certificate = build_model_table_certificate(CHAIN, factors, "uniform")
    assert not nl.verify(certificate, target=target)
    certificate["target"]["probabilities"] = target.exact.astype(str).tolist()
    assert "share no source" in nl.verify(certificate).reason
    with pytest.raises(nl.InputError, match="share no source"):
        nl.bracket(target, visibility=(0, 1))


def test_dependence_beyond_rounding_error_is_undecided():
    """Each constraint holds within its tolerance, yet no valid table is within the precision."""
    a, _, c = np.indices(CHAIN.shape)
    target = nl.Behavior(((1 + 0.0016 * (-1) ** (a + c)) / 8).round(4), CHAIN)
    proof = nl.prove(target)
    assert proof.verdict == "undecided"
    assert "share no source" in str(proof)
