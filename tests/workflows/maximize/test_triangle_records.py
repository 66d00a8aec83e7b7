from fractions import Fraction

import numpy as np
import pytest

import tfnetlocal as nl
from tests.paths import REPOSITORY

CERTIFICATE_DIRECTORY = REPOSITORY / "benchmarks/certificates"


@pytest.mark.parametrize(
    ("w", "value", "bound"), [("5.211", 0.3390097, 0.376443), ("9.849", 0.3323449, 0.3757)]
)
def test_the_triangle_records_hold_by_the_papers_definition(w, value, bound):
    result = nl.load(CERTIFICATE_DIRECTORY / f"all-equal-{w}")
    assert result.upper_bound == pytest.approx(bound) and result.upper_bound < 25 / 64
    convert_to_fractions = np.vectorize(Fraction, otypes=[object])
    certificate = result.certificate
    factors = [
        convert_to_fractions(certificate["weights"][source])
        for source in ("alpha", "beta", "gamma")
    ]
    factors += [convert_to_fractions(certificate["responses"][party]["table"]) for party in "ABC"]
    p = np.einsum("i,j,k,jka,kib,ijc->abc", *factors, optimize=True)
    distinct_counts = np.array([len({*index}) for index in np.ndindex(p.shape)]).reshape(p.shape)
    groups = [p[distinct_counts == count] for count in (1, 2, 3)]
    delta = sum(((group - group.mean()) ** 2).sum() for group in groups)
    exact_value = p[distinct_counts == 1].sum() - Fraction(w) * delta
    assert exact_value > value and result.value == pytest.approx(float(exact_value), abs=1e-15)
