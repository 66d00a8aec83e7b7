"""Extreme expressions give a result, or an error that states the limit."""

import pytest

import tfnetlocal as nl
from tfnetlocal.workflows.maximize import arithmetic

BELL = nl.builtin_network("bell")


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("1e300*1e300 E00", "1e250"),
        ("1e999999999 E00", "1e250"),
        ("a=1e200; b=a*a; c=b*b; c E00", "1e250"),
        ("a=1e-200; b=a*a; c=b*b; d=c*c; d E00", "1,000 digits"),
        ("1e-400 E00", "1e-250"),
        ("sum_{k=1..12000} E00/k", "1,000 digits"),
        ("I = E00; sum_{k=0..40000} abs(I+k)", "4,096 nonlinear steps"),
        ("sum_{k=1..200} E00^k", "limit is 48"),
        ("E00^100000000", "10,000"),
        ("exp(1000 E00)", "1e300"),
        ("(1e200 E00)(1e200 E11)", "1e300"),
    ],
)
def test_error_states_the_limit(text, limit):
    with pytest.raises(nl.InputError, match=limit):
        nl.maximize(text, BELL)


def test_expansion_stops_at_the_time_limit_and_at_the_work_limit(monkeypatch):
    text = "sum_{k=1..40000} k E00"
    monkeypatch.setattr(arithmetic, "_DEADLINE_CHECK_INTERVAL", 1000)
    with pytest.raises(nl.InputError, match="time limit"):
        nl.maximize(text, BELL, time_limit=1e-6)
    monkeypatch.setattr(arithmetic, "_MAX_WORK", 5000)
    with pytest.raises(nl.InputError, match="5,000 operations"):
        nl.maximize(text, BELL)


@pytest.mark.parametrize("scale", [1e-200, 1e-40, 1e240])
def test_a_linear_maximum_scales_exactly(scale):
    result = nl.maximize(f"{scale} (E00 + E01 + E10 - E11)", BELL)
    assert result.value == 2 * scale and result.tight and nl.verify(result.certificate).valid


def test_a_maximum_of_many_terms_is_within_the_depth_limit():
    terms = ", ".join(f"{k} p(00|00) - {k * k}/100" for k in range(100))
    assert nl.maximize(f"max({terms})", BELL).upper_bound == 25


def test_a_small_quadratic_expression_keeps_its_value():
    result = nl.maximize("1e-40 p(00|00) p(11|00)", BELL, effort="quick")
    assert result.value / 1e-40 == pytest.approx(0.25)


def test_a_quantum_search_exceeds_the_range_of_float32():
    result = nl.maximize("1e40 (E00 + E01 + E10 - E11)", BELL, dimensions=2, effort="quick")
    assert result.value == pytest.approx(8**0.5 * 1e40)
