"""`prove` and `verify` with `source_kinds` and `full_network`."""

import json
from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal import catalog
from tfnetlocal.certificates.attempt import ProofAttempt
from tfnetlocal.certificates.claims import build_claim, build_network_certificate
from tfnetlocal.certificates.moments.evidence import prove_linear_bound
from tfnetlocal.core.context import RunContext

BELL = nl.builtin_network("bell")
BILOCAL = nl.builtin_network("bilocal")
INDICES = np.indices(BELL.shape)
CHSH_SIGNS = ((-1) ** (INDICES[0] + INDICES[1] + INDICES[2] * INDICES[3])).astype(object)


def build_pr_box(visibility=1):
    return nl.Behavior((1 + Fraction(str(visibility)) * CHSH_SIGNS) / 4, BELL)


def build_box_with_coin():
    table = build_pr_box().exact[:, :, None, :, :, None] / 2
    return nl.Behavior(np.broadcast_to(table, BILOCAL.shape), BILOCAL)


def run_cheap_steps(target, **options):
    """Every step of `prove` but the fits."""
    attempt = ProofAttempt(target, **options)
    attempt.try_box_models()
    for inflation in attempt.plan_inflations("quick"):
        if inflation.step.estimated_seconds < 0.5:
            attempt.run_inflation(inflation, {}, find_witness=False)
    return attempt.build_proof()


def test_pr_box_is_incompatible_with_a_quantum_source_above_tsirelson():
    proof = nl.prove(build_pr_box(0.7072), source_kinds="quantum")
    first_line = str(proof).splitlines()[0]
    assert first_line.startswith("Proved incompatible with a quantum source")
    assert f"an error of {proof.robustness_radius} in each entry" in first_line
    assert 0 < proof.robustness_radius < (0.7072 - 2**-0.5) / 4
    assert proof.to_json()["source_kinds"] == {"shared": "quantum"}
    assert "local" not in json.dumps([str(proof), proof.to_json()["reason"], proof.tried])
    assert not nl.verify(proof.certificate | {"verdict": "nonlocal"})
    assert not nl.verify(proof.certificate, target=build_pr_box(0.707))


def test_quantum_match_is_only_evidence():
    proof = nl.prove(build_pr_box(0.7), source_kinds="quantum", effort="quick")
    assert (proof.verdict, proof.certificate) == ("undecided", None)
    assert proof.to_json()["quantum_distance"] < 1e-9
    assert "evidence, not proof" in str(proof)
    assert "nonlocal" not in str(proof)


def test_local_model_is_compatible_with_every_kind():
    proof = nl.prove(build_pr_box(0.5), source_kinds="quantum")
    verification = nl.verify(proof.certificate, target=proof.target)
    assert (proof.verdict, verification.verdict, proof.distance) == ("compatible", "compatible", 0)
    assert verification.source_kinds == {"shared": "quantum"}


def test_classical_kinds_change_nothing():
    reports = [
        nl.prove(build_pr_box(), **options).to_json() | {"seconds": 0}
        for options in ({}, {"source_kinds": "classical"})
    ]
    assert reports[0] == reports[1]
    assert "source_kinds" not in reports[0]


def test_refutation_must_cover_the_precision():
    digits = build_pr_box(0.72).probabilities.round(2)
    exact_proof = nl.prove(nl.Behavior(digits, BELL, exact=True), source_kinds="quantum")
    assert exact_proof.verdict == "incompatible"
    rounded = nl.Behavior(digits, BELL)
    assert "does not cover" in nl.verify(exact_proof.certificate, target=rounded).reason
    assert nl.verify(exact_proof.certificate, target=rounded.with_precision(1e-4))
    proof = nl.prove(rounded, source_kinds="quantum")
    assert proof.verdict == "undecided"
    assert "as written are incompatible" in proof.advice


@pytest.mark.parametrize("seed", range(3))
def test_valid_bell_tables_have_a_no_signaling_model(seed):
    noise = nl.LocalModel.random(BELL, 3, seed=seed).probabilities()
    mixture = 0.9 * build_pr_box().probabilities + 0.1 * noise
    three_outputs = catalog.cglmp(3)
    hardy_like = np.zeros(BELL.shape)
    hardy_like[0, 0] = 1
    hardy_like = hardy_like / np.pi + (1 - 1 / np.pi) * build_pr_box().probabilities
    for target in (
        build_pr_box(),
        three_outputs,
        nl.Behavior(three_outputs.probabilities, three_outputs.network),
        nl.Behavior(mixture.round(3 + seed), BELL),
        nl.Behavior(hardy_like.round(3 + seed), BELL),
    ):
        proof = nl.prove(target, source_kinds="no-signalling")
        assert (proof.verdict, proof.certificate["method"]) == ("compatible", "boxes")
        assert not nl.verify(proof.certificate | {"source_kinds": {"shared": "quantum"}})


def test_samples_are_never_compatible_and_counts_get_no_verdict():
    rng = np.random.default_rng(0)
    contexts = build_pr_box("5/7").probabilities.reshape(4, 4).T
    counts = rng.multinomial(997, contexts).T.reshape(BELL.shape)
    frequencies = nl.Behavior(counts / 997, BELL)
    assert frequencies.precision.is_sampled
    certificate = nl.prove(build_pr_box("5/7"), source_kinds="no-signalling").certificate
    for target in (frequencies, nl.Behavior.from_counts(counts, BELL)):
        assert nl.prove(target, source_kinds="no-signalling").verdict == "undecided"
        assert not nl.verify(certificate, target=target)
    pr_counts = nl.Behavior.from_counts((build_pr_box().exact * 10**6).astype(int), BELL)
    assert nl.prove(pr_counts, source_kinds="quantum").verdict == "undecided"


@pytest.mark.parametrize(
    "groups", [[["A", "B", "C"]], [["A", "B"], ["C"]], [["A", "B"], ["B", "C"]], [["A", "B"]]]
)
def test_box_certificate_of_an_impossible_table_is_rejected(groups):
    claim = build_claim(catalog.ghz())
    kinds = dict.fromkeys(claim.network.sources, "no-signalling")
    evidence = {"source_kinds": kinds, "groups": groups}
    assert not nl.verify(build_network_certificate(claim, "boxes", evidence))


def test_violated_constraint_is_incompatible_with_every_kind():
    a, b, x, _ = INDICES
    signaling = nl.Behavior(((a == 0) & (b == x)).astype(int), BELL)
    dependent = nl.Behavior(catalog.ghz().exact, BILOCAL.resized(2, 1))
    for target, options, expected_text in (
        (signaling, {"source_kinds": "quantum"}, "setting of A changes the probabilities of B"),
        (dependent, {"full_network": True}, "A and C have no common cause"),
    ):
        proof = nl.prove(target, **options)
        assert str(proof).startswith("Proved incompatible with sources of every kind")
        assert expected_text in str(proof)
        assert nl.verify(proof.certificate, target=target)
        assert not nl.verify(proof.certificate, target=target.with_precision(0.3))
        assert not nl.verify(proof.certificate | {"second": ["A"]})
        assert nl.prove(target).verdict == "undecided"


def test_allowed_influence_is_not_a_violated_constraint():
    a, b, x = np.indices((2, 2, 2))
    relay = nl.Behavior(((a == x) & (b == a)).astype(int), nl.builtin_network("instrumental"))
    for constraint in ("signalling", "dependence"):
        evidence = {"constraint": constraint, "first": ["A"], "second": ["B"]}
        evidence["source_kinds"] = {"shared": "quantum"}
        assert not nl.verify(
            build_network_certificate(build_claim(relay), "causal-constraint", evidence)
        )


def test_quantum_bound_verifies_as_a_witness():
    bound = prove_linear_bound(
        BELL, {"shared": "quantum"}, CHSH_SIGNS * Fraction(1), RunContext(), 8**0.5
    )
    verification = nl.verify(bound.certificate)
    assert "with a quantum source exceeds 2.828427" in str(verification)
    assert verification.to_json()["source_kinds"] == {"shared": "quantum"}
    assert nl.verify(bound.certificate, target=build_pr_box(0.71)).verdict == "incompatible"
    assert not nl.verify(bound.certificate, target=catalog.chsh())


@pytest.mark.parametrize(
    ("build_target", "below", "above"),
    [(catalog.elegant_swapping, 0.8944, 0.8945), (catalog.star, 0.8819, 0.882)],
)
def test_full_network_thresholds(build_target, below, above):
    proof = run_cheap_steps(build_target(above), full_network=True)
    assert nl.verify(proof.certificate, target=proof.target).verdict == "full-network-nonlocal"
    attempt = ProofAttempt(build_target(below), full_network=True)
    sources = tuple(proof.target.network.sources)
    for inflation in attempt.plan_inflations("quick")[: len(sources)]:
        attempt.run_inflation(inflation, {})
    assert attempt.build_proof().unrefuted_sources == sources


def test_full_network_witnesses_hold_for_models_with_a_classical_source():
    target = catalog.star()
    proof = nl.prove(target, full_network=True)
    assert list(proof.witnesses) == list(proof.to_json()["witnesses"]) == ["ad", "bd", "cd"]
    for source, witness in proof.witnesses.items():
        assert witness(target) > witness.bound
        assert f"A classical {source} implies" in str(proof)
        # Full dephasing makes a source classical.
        assert witness(catalog.star(**{f"dephasing_{source}": 1})) <= witness.bound
        assert witness(catalog.star(**{f"visibility_{source}": "1/3"})) <= witness.bound
    rng = np.random.default_rng(0)
    for outputs in rng.integers(2, size=(20, 4, 2)):
        table = np.zeros(target.network.shape)
        for x, y, z in np.ndindex(2, 2, 2):
            table[*outputs[range(4), [x, y, z, 0]], x, y, z] = 1
        assert witness(table) <= witness.bound


def test_box_with_a_coin_is_nonlocal_but_not_fully():
    target = build_box_with_coin()
    proof = nl.prove(target, full_network=True)
    assert (proof.verdict, proof.to_json()["classical_source"]) == ("compatible", "right")
    assert "right classical" in str(proof).splitlines()[0]
    assert nl.prove(target, source_kinds={"right": "no-signalling"}).verdict == "incompatible"


def test_undecided_full_network_names_the_source_that_may_be_classical():
    table = build_box_with_coin().exact
    # With a small probability B copies a bit that it shares with C, so the table is no product.
    mixture = table / 2
    mixture[0, 0, 0] += Fraction(1, 4)
    mixture[0, 1, 1] += Fraction(1, 4)
    mixture = (9 * table + mixture) / 10
    attempt = ProofAttempt(nl.Behavior(mixture, BILOCAL), full_network=True)
    for inflation in attempt.plan_inflations("quick")[:2]:
        attempt.run_inflation(inflation, {}, find_witness=False)
    proof = attempt.build_proof()
    assert (proof.verdict, proof.unrefuted_sources) == ("undecided", ("right",))
    assert "right is classical was not excluded" in str(proof)


def test_invalid_options_are_rejected():
    with pytest.raises(nl.InputError, match="several sources"):
        nl.prove(catalog.chsh(), full_network=True)
    with pytest.raises(nl.InputError, match="must be omitted"):
        nl.prove(catalog.ghz(), source_kinds="quantum", full_network=True)
    with pytest.raises(nl.InputError, match="source kind"):
        nl.prove(catalog.ghz(), source_kinds="magic")


def test_cheap_relaxation_precedes_tensorflow(cli):
    imports = cli.list_imports("prove", "w", "--source-kind", "quantum")
    assert "tensorflow" not in imports
