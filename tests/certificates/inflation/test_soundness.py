"""No local table is refuted, whatever the prover or a certificate's author does."""

import copy
import itertools
from dataclasses import asdict
from fractions import Fraction

import numpy as np
import pytest

from tfnetlocal import Behavior, LocalModel, Network, builtin_network, catalog, verify
from tfnetlocal.certificates.claims import build_claim
from tfnetlocal.certificates.exact_model.rounding import compute_exact_table, round_distributions
from tfnetlocal.certificates.inflation import plan
from tfnetlocal.certificates.inflation.inflated import InflatedNetwork
from tfnetlocal.certificates.verifier import (
    VerificationError,
    check_quadratic_bound,
    compute_min_mean_score,
    score_assignments,
)
from tfnetlocal.certificates.verifier.fields import SquareFields, SymmetryFields
from tfnetlocal.certificates.verifier.inflated import ScoredInflation
from tfnetlocal.certificates.verifier.squares import subtract_squares
from tfnetlocal.certificates.verifier.symmetries import NetworkSymmetry
from tfnetlocal.networks.symmetry import find_relabelings

TRIANGLE = builtin_network("triangle").resized(2)
CHAIN = {"left": ["A", "B"], "right": ["B", "C"]}
INFLATIONS = [
    (TRIANGLE, (2, 2, 2)),
    (TRIANGLE, (1, 2, 3)),
    (TRIANGLE.resized({"A": 3}), (2, 1, 2)),
    (builtin_network("ring-4"), (2, 1, 2, 1)),
    (builtin_network("bilocal"), (1, 2)),
    (Network(CHAIN, 2, parents={"A": ["B"], "C": ["B"]}), (1, 2)),
    (Network(CHAIN, 2, settings={"C": 2}, parents={"A": ["C"]}), (2, 1)),
    (Network({"pair": ["A", "B"]}, dict.fromkeys("ABC", 2), parents={"C": ["B"]}), (3,)),
]


def build_rational_model(network, seed, concentration):
    model = LocalModel.random(network, 2, seed=seed, concentration=concentration)
    factors = [round_distributions(factor, 12) for factor in model.factors]
    return factors, Behavior(compute_exact_table(network, factors), network)


def compute_inflated_distribution(inflation, factors):
    """The inflated model, summed directly over the symbols of every copy."""
    network = inflation.network
    model = LocalModel(network, [factor.astype(float) for factor in factors])
    source_copies = [
        (source, n) for source, count in inflation.copies.items() for n in range(count)
    ]
    distribution = 0
    for values in itertools.product(range(2), repeat=len(source_copies)):
        symbol = dict(zip(source_copies, values, strict=True))
        joint = np.prod([model.weights[source][value] for (source, _), value in symbol.items()])
        for party, copy_indices, context in inflation.variables:
            input_symbols = [
                symbol[pair] for pair in zip(network.sources_of(party), copy_indices, strict=True)
            ]
            joint = np.multiply.outer(joint, model.responses[party][(*input_symbols, *context)])
        distribution += joint
    return distribution


@pytest.mark.parametrize(("network", "copy_counts"), INFLATIONS)
def test_random_local_models_are_not_refuted(find_refutation, monkeypatch, network, copy_counts):
    """A low concentration gives nearly deterministic models, on the boundary."""
    monkeypatch.setattr(plan.InflationPlan, "compute_step_limit", lambda *_: 60)
    for seed, concentration in [(0, 0.02), (1, 0.1), (2, 0.5)]:
        target = build_rational_model(network, seed, concentration)[1]
        assert find_refutation(target, copy_counts) is None
    float_table = LocalModel.random(network, 3, seed=3, concentration=0.05).probabilities()
    for table in (float_table, float_table.round(3)):
        assert find_refutation(Behavior(table, network), copy_counts) is None


@pytest.mark.parametrize(("network", "copy_counts"), INFLATIONS)
def test_arbitrary_multipliers_and_squares_have_nonpositive_mean(network, copy_counts):
    factors, target = build_rational_model(network, seed=1, concentration=0.7)
    copies = dict(zip(network.sources, copy_counts, strict=True))
    rng = np.random.default_rng(0)
    inflated = InflatedNetwork(network, copies)
    distribution = compute_inflated_distribution(ScoredInflation(network, copies), factors)
    for split in inflated.generate_splits():
        sizes = (*network.outputs.items(), *network.settings.items())
        shape = (
            *(n for party, n in sizes if party in split.parties),
            inflated.count_values(split.rest_variables),
        )
        multipliers = rng.integers(-(10**9), 10**9, shape).tolist()
        data = {
            "copies": copies,
            "splits": [{"sources": split.sources, "multipliers": multipliers}],
        }
        scores = score_assignments(build_claim(target), data)[0].scores
        assert scores.std() > 1e6
        assert -2 < (distribution * scores).sum() < 1e-3
    for step, shared, left, _ in inflated.generate_squares():
        # The matrix of the means of all products must be positive semidefinite.
        def compute_mean(vector, step=step, shared=shared):
            inflation = ScoredInflation(network, copies)
            square = SquareFields(step, [0] * len(shared), [vector.tolist()])
            subtract_squares(inflation, [square])
            return -(distribution * inflation.scores).sum()

        unit_vectors = np.eye(inflated.count_values(left), dtype=int)[:12]
        gram = [
            [compute_mean(u + v) - compute_mean(u - v) for u in unit_vectors] for v in unit_vectors
        ]
        assert np.linalg.eigvalsh(gram)[0] > -1e-12


@pytest.mark.parametrize(
    ("network", "copy_counts"),
    [
        (Network(CHAIN, 2, settings={"A": 2, "C": 2}), (1, 1)),
        (Network(CHAIN, 2, settings={"B": 2}, parents={"A": ["B"], "C": ["B"]}), (1, 1)),
        (TRIANGLE, (1, 1, 2)),
    ],
)
def test_relabeled_assignment_produces_relabeled_entries(network, copy_counts):
    inflation = ScoredInflation(network, dict(zip(network.sources, copy_counts, strict=True)))
    event_entries = [
        np.ravel_multi_index(e, network.shape) for e in inflation.generate_events(network.parties)
    ]
    event_entries = np.stack(
        [np.broadcast_to(entry, inflation.shape) for entry in event_entries], -1
    )
    for relabeling in find_relabelings(network, np.ones(network.shape), 0):
        symmetry = NetworkSymmetry(network, SymmetryFields(**asdict(relabeling)))
        assert np.array_equal(
            symmetry.compute_entry_permutation(), relabeling.get_entry_permutation(network)
        )
        if any(inflation.copies[s] != inflation.copies[t] for s, t in symmetry.sources.items()):
            continue
        images = [symmetry.map_variable(inflation, variable) for variable in inflation.variables]
        for values in np.ndindex(inflation.shape):
            mapped_values = {
                image: new[value] for (image, new), value in zip(images, values, strict=True)
            }
            mapped_entries = event_entries[tuple(map(mapped_values.get, inflation.variables))]
            assert set(mapped_entries) == set(
                symmetry.compute_entry_permutation()[event_entries[values]]
            )


def test_mean_score_covers_all_permutations_without_overflow():
    inflation = ScoredInflation(Network({"s": ["A"]}, 3), {"s": 4})
    inflation.scores[:] = np.random.default_rng(0).integers(-(2**62), 2**62, inflation.shape)
    orders = itertools.permutations(range(4))
    total = sum(inflation.scores.astype(object).transpose(order) for order in orders)
    assert compute_min_mean_score(inflation, []) == Fraction(total.min(), 24)


@pytest.fixture(scope="module")
def valid_certificates(find_refutation):
    return [
        find_refutation(catalog.ghz(0.38), (2, 2, 2)),
        find_refutation(catalog.ghz(0.45), (2, 2, 2), True),
    ]


@pytest.fixture(params=["inflation", "quadratic"])
def data(request, valid_certificates):
    (original,) = (
        candidate for candidate in valid_certificates if candidate["method"] == request.param
    )
    assert verify(original)
    return copy.deepcopy(original)


def get_rejection_reason(data):
    verification = verify(data)
    assert not verification.valid
    return verification.reason


def test_tampered_factor_is_rejected(data):
    assert get_rejection_reason(data | {"squares": []})
    vector = data["squares"][0]["vectors"][0]
    vector[0] += 10**6
    assert "do not" in get_rejection_reason(data)
    vector[0] = 2**40
    assert "too large" in get_rejection_reason(data)
    vector[0] = 0.5
    assert "integers" in get_rejection_reason(data)


def test_tampered_square_is_rejected(data):
    square = next(square for square in data["squares"] if square["shared"])
    square["shared"][0] = -1
    assert "must be an output" in get_rejection_reason(data)
    square["step"]["alpha"] = 2
    assert "at most half" in get_rejection_reason(data)


def test_tampered_multiplier_or_bound_is_rejected(data):
    if data["method"] == "quadratic":
        assert "do not prove" in get_rejection_reason(
            data | {"bound": str(Fraction(data["bound"]) - 1)}
        )
        assert "does not violate" in get_rejection_reason(data | {"bound": "1000000"})
        assert "positive" in get_rejection_reason(data | {"scale": -data["scale"]})
    else:
        data["splits"][0]["multipliers"][0][0][0][0] -= 10**9
        assert "do not contradict" in get_rejection_reason(data)


def test_tampered_symmetry_is_rejected(data):
    assert "do not" in get_rejection_reason(data | {"symmetries": []})
    symmetry = data["symmetries"][0]
    symmetry["outputs"]["A"][0].reverse()
    assert "not one of" in get_rejection_reason(data)
    symmetry["outputs"]["A"] = [[0, 0]]
    assert "must permute" in get_rejection_reason(data)
    symmetry["sources"] = {"alpha": "beta", "beta": "alpha", "gamma": "gamma"}
    symmetry["parties"] = {party: party for party in "ABC"}
    assert "preserve the causal structure" in get_rejection_reason(data)


def test_certificate_is_rejected_for_local_table(data):
    assert get_rejection_reason(data | {"target": build_claim(catalog.ghz(0.362)).to_json()})
    data["target"]["radius"] = "4/100"
    assert get_rejection_reason(data)


def test_quadratic_bound_requires_a_source_for_each_party():
    """Its two copies are one variable: p(0) p(1) would seem to be 0, where it can be 1/4."""
    network = Network({"s": ["A"]}, {"A": 1, "B": 2}, parents={"B": ["A"]})
    false_inequality = {
        "coefficients": [["0", "1"], ["0", "0"]],
        "bound": "0",
        "scale": 1,
        "squares": [],
    }
    with pytest.raises(VerificationError, match="must have a source"):
        check_quadratic_bound(network, false_inequality | {"copies": {"s": 2}})
