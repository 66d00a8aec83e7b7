"""The value of an expression on a table, enclosed between two fractions.

Variable 0 is the number 1, the next ones are the table's entries in row-major order, and each step
adds one more. A step is an operation on linear forms, and a form lists [variable, coefficient].
"""

import decimal
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from tfnetlocal.certificates.verifier.claim import Claim
from tfnetlocal.certificates.verifier.fields import (
    ExpressionFields,
    ExpressionValueFields,
    LinearForm,
    parse_fields,
)
from tfnetlocal.certificates.verifier.numbers import (
    ExactArray,
    format_lower_bound,
    read_fractions,
    require,
)

_DIGITS = 50
_MAX_STEPS = 1 << 14
_MAX_BITS = 1 << 18
_MAX_ROOT_DEGREE = 64
_ESTIMATE_BITS = 40
_MAX_EXPONENT = 700
# Fractions with a larger denominator are rounded outward, so that they cannot grow step by step.
_MAX_DENOMINATOR = 10**300
_MAX_MAGNITUDE = 10**300
# Work is counted in terms of a linear form, each on fractions of the largest allowed length.
_MAX_WORK = 1 << 19
_STEP_WORK = 8
# A power or root of degree n takes about n² / _DEGREE_DIVISOR more, up to _MAX_POWER_WORK.
_DEGREE_DIVISOR = 4
_MAX_POWER_WORK = 1 << 10
_TOO_LARGE = "The expression holds a number that is too large."


class RationalInterval(NamedTuple):
    low: Fraction
    high: Fraction


def check_expression(claim: Claim, data: object) -> str:
    """The expression is at least its stated value on the claim's one table."""
    require(not claim.radius, "The value of an expression needs an exact table.")
    raw_value = parse_fields(data, ExpressionValueFields).value
    stated_value = read_fractions("The value", raw_value, ()).item()
    require(
        enclose_expression(data, claim.table).low >= stated_value,
        "The expression is below its stated value.",
    )
    return f"On it, the certificate's expression reaches {format_lower_bound(stated_value, 12)}."


def enclose_expression(expression: object, table: ExactArray) -> RationalInterval:
    """Bounds on the `result` of the `steps`; equal, unless a root, exp or log is irrational."""
    fields = parse_fields(expression, ExpressionFields)
    require(len(fields.steps) <= _MAX_STEPS, "The expression is too long to check.")
    work = len(fields.result) + sum(_estimate_work(*step) for step in fields.steps)
    require(
        work <= _MAX_WORK,
        f"The expression is too long to check: its terms, powers and roots need {work:,} units of "
        f"work, and the limit is {_MAX_WORK:,}.",
    )
    values = [_round_outward(value, value) for value in map(Fraction, (1, *table.flat))]
    for operation, forms in fields.steps:
        values.append(
            enclose_operation(operation, [_enclose_linear_form(form, values) for form in forms])
        )
    return _enclose_linear_form(fields.result, values)


def _estimate_work(operation: str, forms: Sequence[LinearForm]) -> int:
    work = _STEP_WORK + sum(map(len, forms))
    if operation != "power":
        return work
    exponent_form = forms[1]
    if len(exponent_form) != 1 or exponent_form[0][0] != 0:
        return work + _MAX_POWER_WORK
    power, degree = (
        read_fractions("A coefficient", exponent_form[0][1], ()).item().as_integer_ratio()
    )
    if degree > _MAX_ROOT_DEGREE:
        return work + _STEP_WORK
    return work + int(min(max(abs(power), degree) ** 2 // _DEGREE_DIVISOR, _MAX_POWER_WORK))


def enclose_operation(operation: str, arguments: Sequence[RationalInterval]) -> RationalInterval:
    """Bounds on one operation's result, for any numbers within its `arguments`."""
    operations: dict[str, Callable[..., RationalInterval]] = {
        "multiply": _enclose_product,
        "max": lambda x, y: RationalInterval(max(x.low, y.low), max(x.high, y.high)),
        "power": _enclose_power,
        "log": _enclose_log,
        "exp": _enclose_exp,
    }
    return _round_outward(*operations[operation](*arguments))


def _enclose_linear_form(form: LinearForm, values: Sequence[RationalInterval]) -> RationalInterval:
    coefficients = read_fractions("A coefficient", [text for _, text in form], (len(form),))
    total = RationalInterval(Fraction(0), Fraction(0))
    for (variable, _), coefficient in zip(form, coefficients, strict=True):
        require(0 <= variable < len(values), "A step must use only earlier variables.")
        low, high = sorted(coefficient * endpoint for endpoint in values[variable])
        total = _round_outward(total.low + low, total.high + high)
    return total


def _round_outward(low: Fraction, high: Fraction) -> RationalInterval:
    require(max(-low, high) < _MAX_MAGNITUDE, _TOO_LARGE)
    if max(low.denominator, high.denominator) <= _MAX_DENOMINATOR:
        return RationalInterval(low, high)
    unit = Fraction(1, _MAX_DENOMINATOR)
    return RationalInterval(math.floor(low / unit) * unit, math.ceil(high / unit) * unit)


def _enclose_product(x: RationalInterval, y: RationalInterval) -> RationalInterval:
    corners = [left * right for left in x for right in y]
    return RationalInterval(min(corners), max(corners))


def _enclose_power(base: RationalInterval, exponent: RationalInterval) -> RationalInterval:
    power, degree = exponent.low.as_integer_ratio()
    if exponent.low != exponent.high or degree > _MAX_ROOT_DEGREE:
        if base.high == base.low == 0 < exponent.low:
            return base
        return _enclose_exp(_enclose_product(exponent, _enclose_log(base)))
    if degree > 1:
        require(base.low >= 0, "The expression takes a root of a negative number.")
        base = RationalInterval(
            _enclose_root(base.low, degree).low, _enclose_root(base.high, degree).high
        )
    spans_zero = base.low <= 0 <= base.high
    require(power >= 0 or not spans_zero, "The expression divides by zero.")
    bit_length = max(
        max(abs(endpoint.numerator), endpoint.denominator).bit_length() - 1 for endpoint in base
    )
    require(bit_length * abs(power) <= _MAX_BITS, _TOO_LARGE)
    critical_points = [*base, Fraction(0)] if spans_zero else [*base]
    extremes = [point**power for point in critical_points]
    return RationalInterval(min(extremes), max(extremes))


def _enclose_root(value: Fraction, degree: int) -> RationalInterval:
    scale = value.denominator * 10**_DIGITS
    scaled_value = int(value * scale**degree)
    # Newton's method in integers, from above, ends on the floor of the root.
    root = _estimate_root(scaled_value, degree)
    while root**degree > scaled_value:
        root = ((degree - 1) * root + scaled_value // root ** (degree - 1)) // degree
    ceiling = root + 1 if root**degree < scaled_value else root
    return RationalInterval(Fraction(root, scale), Fraction(ceiling, scale))


def _estimate_root(value: int, degree: int) -> int:
    """An integer that is at least the root, and exceeds it by about 1 in 10⁹ or by 1."""
    shift = max(0, value.bit_length() // degree - _ESTIMATE_BITS)
    mantissa = 2 ** (math.log2(max(value, 1)) / degree - shift)
    root: int = math.ceil(mantissa * (1 + 1e-9)) << shift
    require(root**degree >= value, "The estimate of a root is too small.")
    return root


def _enclose_log(x: RationalInterval) -> RationalInterval:
    require(x.low > 0, "The expression takes the logarithm of a number that is not positive.")
    return _enclose_increasing(decimal.Context.ln, x)


def _enclose_exp(x: RationalInterval) -> RationalInterval:
    require(max(-x.low, x.high) <= _MAX_EXPONENT, _TOO_LARGE)
    return _enclose_increasing(decimal.Context.exp, x)


def _enclose_increasing(
    function: Callable[[decimal.Context, decimal.Decimal], decimal.Decimal], x: RationalInterval
) -> RationalInterval:
    """The decimal module rounds ln and exp correctly, so the next decimal outward is a bound."""
    bounds = []
    for endpoint, rounding in zip(x, (decimal.ROUND_FLOOR, decimal.ROUND_CEILING), strict=True):
        context = decimal.Context(_DIGITS, rounding)
        value = function(context, context.divide(endpoint.numerator, endpoint.denominator))
        if context.flags[decimal.Inexact] and value:
            if rounding == decimal.ROUND_FLOOR:
                value = context.next_minus(value)
            else:
                value = context.next_plus(value)
        bounds.append(Fraction(value))
    return RationalInterval(*bounds)
