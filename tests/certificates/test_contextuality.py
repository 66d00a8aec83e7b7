import copy
import itertools
from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tfnetlocal.certificates.contextuality.prover import certify_scenario
from tfnetlocal.certificates.verifier.contextuality import compute_assignment_bound
from tfnetlocal.certificates.verifier.numbers import VerificationError
from tfnetlocal.contextuality.catalog import kcbs, peres_mermin, pr_box
from tfnetlocal.contextuality.check import check_scenario
from tfnetlocal.core.context import Deadline


def create_certificate(scenario):
    return certify_scenario(check_scenario(scenario), "mine", Deadline())


def build_cycle(tables, **options):
    count = len(tables)
    return nl.Scenario((((i, (i + 1) % count), tables[i]) for i in range(count)), **options)


def replace_target(certificate, **changes):
    return certificate | {"target": certificate["target"] | changes}


def test_pr_box_robustness_radius_is_its_violation_over_16():
    certificate = create_certificate(pr_box(0.75))
    verification = nl.verify(certificate)
    assert (verification.verdict, verification.robustness_radius) == ("contextual", 0.062)
    assert str(verification).splitlines()[0].endswith("even with an error of 0.062 in each entry")
    assert nl.verify(replace_target(certificate, radius="62/1000"))
    assert not nl.verify(replace_target(certificate, radius="1/16"))
    assert nl.verify(certificate, target=pr_box(0.75).with_precision(0.06))
    assert not nl.verify(certificate, target=pr_box(0.75).with_precision(0.07))


@pytest.mark.parametrize("seed", range(20))
def test_a_disturbed_cycle_gets_the_verdict_of_the_closed_form(seed):
    """Kujala, Dzhafarov and Larsson's criterion, on exact tables with unequal marginals."""
    rng = np.random.default_rng(seed)
    length = 3 + seed % 3
    signs = np.array([1] * (length - 1) + [-1])
    concentration = np.where(signs[:, None] * np.array([1, -1, -1, 1]) > 0, 30, 1 + seed // 2)
    counts = np.array([rng.multinomial(1000, rng.dirichlet(row)) for row in concentration])
    correlators = counts @ [1, -1, -1, 1]
    first_marginals = counts @ [1, 1, -1, -1]
    second_marginals = counts @ [1, -1, 1, -1]
    odd_signs = [s for s in itertools.product((1, -1), repeat=length) if np.prod(s) < 0]
    disturbance = np.abs(np.roll(first_marginals, -1) - second_marginals).sum()
    violation = max(odd_signs @ correlators) - disturbance
    expected = "contextual" if violation > 1000 * (length - 2) else "noncontextual"
    scenario = build_cycle(counts.astype(object) * Fraction(1, 1000))
    verification = nl.verify(create_certificate(scenario), target=scenario)
    assert verification.verdict == expected
    assert (verification.claim.flat_table * 1000).tolist() == counts.ravel().tolist()


@pytest.mark.parametrize("seed", range(5))
def test_no_inequality_is_accepted_for_a_box_around_a_noncontextual_table(seed):
    """The claim's center is shifted from a table on the facet, which its radius still covers."""
    rng = np.random.default_rng(seed)
    for contextual, boundary in ((pr_box(), pr_box(0.5)), (peres_mermin(), peres_mermin("2/3"))):
        certificate = create_certificate(contextual)
        radius = Fraction(1, 100)
        tables = []
        for outer, inner in zip(contextual.contexts, boundary.contexts, strict=True):
            table = np.vectorize(lambda p: Fraction(p).limit_denominator(99))(inner.probabilities)
            shift = np.where(outer.probabilities > 0.01, radius, -radius)
            if seed:
                shift = rng.permutation(shift.ravel()).reshape(shift.shape)
            tables.append((table + shift).astype(str).tolist())
        modified = replace_target(certificate, probabilities=tables, radius=str(radius))
        assert "does not violate" in nl.verify(modified).reason


def test_table_on_a_facet_has_an_exact_mixture():
    correlated = np.array([3, 1, 1, 3], object)
    anticorrelated = np.array([1, 3, 3, 1], object)
    scenario = build_cycle(
        np.array([correlated, correlated, correlated, anticorrelated]) * Fraction(1, 8)
    )
    verification = nl.verify(create_certificate(scenario), target=scenario)
    assert verification.verdict == "noncontextual"
    assert set(verification.claim.flat_table) == {Fraction(1, 8), Fraction(3, 8)}


@pytest.mark.parametrize(("visibility", "verdict"), [(0.6, "noncontextual"), (0.7, "contextual")])
def test_rounded_peres_mermin_square_is_certified_within_its_precision(visibility, verdict):
    contexts = peres_mermin(visibility, efficiency=0.9973).contexts
    scenario = nl.Scenario((c.observables, c.probabilities.round(4)) for c in contexts)
    assert nl.verify(create_certificate(scenario), target=scenario).verdict == verdict


def test_modified_inequality_is_rejected():
    certificate = create_certificate(kcbs())
    assert certificate["format"] == 3
    assert "bound is 3" in nl.verify(certificate | {"bound": 2}).reason
    assert "cannot prove" in nl.verify(certificate | {"verdict": "noncontextual"}).reason
    assert (
        "does not violate"
        in nl.verify(certificate | {"target": create_certificate(kcbs(0.7))["target"]}).reason
    )
    assert not nl.verify(certificate, target=kcbs(0.9))
    assert not nl.verify(certificate, target=nl.catalog.chsh())


def test_disturbance_alone_is_not_contextuality():
    """These deterministic tables reach 4 in the PR box's inequality."""
    tables = [[["1", "0"], ["0", "0"]]] * 3 + [[["0", "1"], ["0", "0"]]]
    modified = replace_target(create_certificate(pr_box()), probabilities=tables, radius="0")
    assert "does not violate" in nl.verify(modified).reason


def test_modified_mixture_is_rejected():
    certificate = create_certificate(kcbs(0.7))
    first, second, *others = map(Fraction, certificate["weights"])
    shift = Fraction(1, 10**40)
    weights = list(map(str, (first + shift, second - shift, *others)))
    assert "misses the target" in nl.verify(certificate | {"weights": weights}).reason
    assert "radius must be 0" in nl.verify(replace_target(certificate, radius="1/2")).reason
    assert not nl.verify(certificate, target=kcbs(0.7001))


def test_context_dependent_assignments_are_rejected():
    assignments = [[0, 0, 0, 0, 0, 0, 0, 1], [1, 1, 1, 1, 1, 1, 1, 0]]
    modified = create_certificate(pr_box(0.1)) | {
        "weights": ["1/2", "1/2"],
        "assignments": assignments,
    }
    tables = [[["1/2", "0"], ["0", "1/2"]]] * 3 + [[["0", "1/2"], ["1/2", "0"]]]
    assert "must agree" in nl.verify(replace_target(modified, probabilities=tables)).reason


@pytest.mark.parametrize("visibility", [0.7, 1])
def test_malformed_content_is_rejected_without_a_crash(visibility):
    original = create_certificate(kcbs(visibility))
    paths = [(key,) for key in original] + [("target", key) for key in original["target"]]
    for *parents, key in paths:
        for invalid_value in (None, [[]], {"a": 1}, 10**30, 0.5, "9" * 5000):
            certificate = copy.deepcopy(original)
            section = certificate["target"] if parents else certificate
            section[key] = invalid_value
            assert not nl.verify(certificate), (key, invalid_value)


@pytest.mark.parametrize("seed", range(5))
def test_variable_elimination_agrees_with_enumeration(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(zip("fbdace", rng.integers(2, 4, 6).tolist(), strict=True))
    contexts = [tuple(rng.choice(list(sizes), 3, replace=False).tolist()) for _ in range(5)]
    tables = [rng.integers(-9, 10, [sizes[name] for name in names]) for names in contexts]
    assignments = (dict(zip(sizes, a, strict=True)) for a in np.ndindex(*sizes.values()))
    expected = max(
        sum(table[*map(a.get, names)] for names, table in zip(contexts, tables, strict=True))
        for a in assignments
    )
    assert compute_assignment_bound(contexts, tables) == expected


def test_a_long_cycle_is_refuted_without_enumeration():
    scenario = nl.Scenario.from_moments([0] * 100 + [1] * 99 + [-1])
    assert nl.verify(create_certificate(scenario), target=scenario).verdict == "contextual"


def test_assignment_bound_above_the_size_limit_is_rejected():
    names = list(map(str, range(30)))
    contexts = list(itertools.combinations(names, 2))
    with pytest.raises(VerificationError, match="too large"):
        compute_assignment_bound(contexts, [np.eye(2, dtype=int)] * len(contexts))
