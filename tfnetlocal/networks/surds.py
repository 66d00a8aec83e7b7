"""Exact sums of square roots, on FLINT's rationals, and rigorous bounds on tables of them.

An exact number here is an `fmpq`, a `Surd` or, where neither can represent it, one of Arb's balls.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
from flint import arb, fmpq, fmpz, fmpz_mat

from tfnetlocal.core.errors import InputError
from tfnetlocal.core.exact import RealArray
from tfnetlocal.core.types import FractionArray
from tfnetlocal.networks.network import Network

type ExactNumber = fmpq | Surd | arb

ROOT_BITS = 128
# Bounds the time spent on factoring. An undetected square factor leaves a value correct, though
# perhaps not recognized as rational.
_MAX_FACTOR_BITS = 32

# The numbers that `recognize_float` accepts. About 1 float in 10,000 matches by chance.
_RECOGNITION_TOLERANCE = 2e-15
_MAX_DENOMINATOR = 10**5
_MAX_DYADIC_DENOMINATOR = 1 << 40
_MAX_POLYNOMIAL_COEFFICIENT = 2000


class Surd:
    """An irrational Σ q√n, stored as {n: q} with square-free n and rational q.

    Roots of distinct square-free numbers are linearly independent over the rationals, so a sum
    is rational, or zero, only if its terms show it. Arithmetic then returns an `fmpq`.
    """

    __slots__ = ("terms",)

    def __init__(self, terms: dict[int, fmpq]) -> None:
        self.terms = terms

    def __add__(self, other: ExactNumber) -> ExactNumber:
        if isinstance(other, np.ndarray):
            return NotImplemented
        if not other:
            return self
        total = dict(self.terms)
        for radicand, coefficient in _get_terms(other).items():
            total[radicand] = total.get(radicand, 0) + coefficient
        return _simplify_terms(total)

    def __mul__(self, other: ExactNumber) -> ExactNumber:
        if isinstance(other, np.ndarray):
            return NotImplemented
        if not other:
            return fmpq(0)
        if not isinstance(other, Surd):
            return Surd({radicand: value * other for radicand, value in self.terms.items()})
        product: dict[int, fmpq] = {}
        for left_radicand, left_coefficient in self.terms.items():
            for right_radicand, right_coefficient in other.terms.items():
                common_factor = math.gcd(left_radicand, right_radicand)
                radicand = left_radicand * right_radicand // common_factor**2
                coefficient = left_coefficient * right_coefficient * common_factor
                product[radicand] = product.get(radicand, 0) + coefficient
        return _simplify_terms(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> ExactNumber:
        return self * -1

    def __sub__(self, other: ExactNumber) -> ExactNumber:
        return self + -other

    def __rsub__(self, other: ExactNumber) -> ExactNumber:
        return -self + other

    def __truediv__(self, divisor: int) -> ExactNumber:
        return self * fmpq(1, divisor)


def _get_terms(number: ExactNumber) -> dict[int, fmpq]:
    return number.terms if isinstance(number, Surd) else {1: fmpq(number)}


def _simplify_terms(terms: dict[int, fmpq]) -> ExactNumber:
    """Drop zero terms, and return an `fmpq` if the rest is rational."""
    terms = {radicand: coefficient for radicand, coefficient in terms.items() if coefficient}
    return Surd(terms) if terms.keys() - {1} else terms.get(1, fmpq(0))


def to_fmpq(number: Fraction) -> fmpq:
    return fmpq(number.numerator, number.denominator)


def _to_fraction(number: fmpq) -> Fraction:
    return Fraction(int(number.p), int(number.q))


def compute_square_root(number: Fraction) -> ExactNumber:
    """√number, exactly.

    >>> compute_square_root(Fraction(25, 34)) * compute_square_root(Fraction(9, 34))
    15/34
    """
    if not number:
        return fmpq(0)
    root = fmpq(1, number.denominator)
    for part in (number.numerator, number.denominator):
        for factor, power in fmpz(part).factor_smooth(_MAX_FACTOR_BITS):
            root *= factor ** (power // 2)
            if power % 2:
                root *= factor.isqrt() if factor.is_square() else Surd({int(factor): fmpq(1)})
    return root


def to_exact_array(array: RealArray) -> FractionArray:
    """Convert each int or float in `array` to an exact number, with `recognize_float`."""
    cells = array.ravel().tolist()
    numbers = [recognize_float(cell) if isinstance(cell, float | int) else cell for cell in cells]
    return np.array(numbers, object).reshape(array.shape)


@lru_cache(maxsize=4096)
def recognize_float(value: float) -> ExactNumber:
    """Find the short fraction, or a + b√n, of which `value` is the rounding.

    >>> recognize_float(0.6)
    3/5
    >>> 4 * recognize_float(np.cos(np.pi / 8) ** 2) - compute_square_root(Fraction(2))
    2
    """
    binary_value = Fraction(value)
    short_fraction = binary_value.limit_denominator(_MAX_DENOMINATOR)
    if abs(short_fraction - binary_value) <= _RECOGNITION_TOLERANCE:
        return to_fmpq(short_fraction)
    if binary_value.denominator <= _MAX_DYADIC_DENOMINATOR:
        return to_fmpq(binary_value)
    # Lattice reduction finds small integers with c + bx + ax² ≈ 0.
    powers = [round(value**power / _RECOGNITION_TOLERANCE) for power in range(3)]
    lattice = fmpz_mat(np.column_stack([np.eye(3, dtype=int), powers]).tolist())
    c, b, a, _ = map(int, lattice.lll().tolist()[0])
    discriminant = b * b - 4 * a * c
    if a and max(map(abs, (a, b, c))) <= _MAX_POLYNOMIAL_COEFFICIENT and discriminant > 0:
        for sign in (1, -1):
            root = (sign * compute_square_root(Fraction(discriminant)) - b) / (2 * a)
            center, _ = _compute_interval(root)
            if abs(center - binary_value) <= _RECOGNITION_TOLERANCE:
                return root
    raise InputError(
        "With exact=True each entry of the density matrices and effects must be a short fraction "
        f"or of the form a + b√n, but one is {value!r}."
    )


@dataclass(frozen=True, eq=False)
class Enclosure:
    """Rigorous bounds on a table: each true entry is within `radius` of that of `center`.

    Attributes:
        center: Exact wherever the entry is rational, and so 0 at a true zero.
        radius: 0 for a rational table.
        surds: The table exactly, as Σ √n · surds[n], if it has that form.
    """

    network: Network
    center: FractionArray
    radius: Fraction
    surds: dict[int, FractionArray] | None

    @classmethod
    def from_table(cls, table: FractionArray, network: Network) -> Enclosure:
        def to_table(entries: Iterable[Fraction]) -> FractionArray:
            return np.array(list(entries), object).reshape(network.shape)

        cells = table.ravel().tolist()
        centers, radii = zip(*map(_compute_interval, cells), strict=True)
        if any(isinstance(cell, arb) for cell in cells):
            return cls(network, to_table(centers), max(radii), None)
        cell_terms = list(map(_get_terms, cells))
        radicands = sorted({radicand for terms in cell_terms for radicand in terms})
        surds = {
            radicand: to_table(_to_fraction(terms.get(radicand, fmpq(0))) for terms in cell_terms)
            for radicand in radicands
        }
        return cls(network, to_table(centers), max(radii), surds)


def _compute_interval(number: ExactNumber) -> tuple[Fraction, Fraction]:
    """The center and radius of an interval that contains `number`."""
    if isinstance(number, arb):
        return _to_fraction(number.mid().fmpq()), _to_fraction(number.rad().fmpq())
    if not isinstance(number, Surd):
        return _to_fraction(fmpq(number)), Fraction(0)
    scale = 1 << ROOT_BITS
    terms = number.terms.items()
    center = sum(coefficient * math.isqrt(radicand * scale**2) for radicand, coefficient in terms)
    radius = sum(abs(coefficient) for radicand, coefficient in terms if radicand > 1)
    return _to_fraction(center / scale), _to_fraction(radius / scale)
