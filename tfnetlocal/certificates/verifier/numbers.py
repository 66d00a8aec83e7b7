"""Parses a certificate's exact numbers, within limits on size, work and time."""

import decimal
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.core.errors import InputError

ExactArray = NDArray[np.object_]
"""Holds `Fraction`s or unbounded integers."""
Int64Array = NDArray[np.int64]

# Python refuses to read an integer of more than 4,300 digits.
MAX_DIGITS = 4000
MAX_SURDS = 64
MAX_DENOMINATOR_BITS = 1 << 15
MAX_BITS_IN_MEMORY = 2 * 10**9
# Work is counted in products of machine words. A Python operation has a fixed cost besides.
MAX_WORK = 5 * 10**10
_OPERATION_WORK = 50
_WORD_BITS = 64
# A sum of two fractions, with its reduction, costs about this many products.
FRACTION_OPERATIONS = 20
_ROOT_SCALE = 10**50
_FRACTION = re.compile(rf"-?[0-9]{{1,{MAX_DIGITS}}}(/[1-9][0-9]{{0,{MAX_DIGITS - 1}}})?")
_SHOULD_CANCEL = ContextVar[Callable[[], bool]]("should_cancel", default=lambda: False)


class VerificationError(Exception):
    """A certificate does not prove what it claims. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise VerificationError(reason)


def require_work(subject: str, product_count: int, left_bits: int, right_bits: int) -> None:
    """Call this before `product_count` products of integers of these lengths."""
    word_products = (1 + left_bits // _WORD_BITS) * (1 + right_bits // _WORD_BITS)
    work = product_count * (_OPERATION_WORK + word_products)
    require(work <= MAX_WORK, f"{subject} is too large to check.")


@contextmanager
def reject_malformed_data() -> Iterator[None]:
    """Within the block, errors from missing or ill-typed content become `VerificationError`."""
    try:
        yield
    except InputError as error:
        raise VerificationError(str(error)) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise VerificationError(f"It is malformed ({error!r:.200}).") from None


def format_lower_bound(value: Fraction, digit_count: int) -> str:
    """`value` rounded down to `digit_count` significant digits."""
    context = decimal.Context(digit_count, decimal.ROUND_FLOOR)
    return f"{float(context.divide(value.numerator, value.denominator)):.{digit_count}g}"


def get_bit_length(integers: ExactArray) -> int:
    """The bit length of the largest magnitude among `integers`."""
    return int(np.abs(integers).max(initial=0)).bit_length()


def read_fractions(label: str, nested: object, shape: tuple[int, ...]) -> ExactArray:
    """Parse nested lists of strings such as "41/50". `label` names them in messages."""
    entries = _flatten_lists(label, nested, shape)
    literals = [entry for entry in entries if isinstance(entry, str) and _FRACTION.fullmatch(entry)]
    require(
        len(literals) == len(entries),
        f'{label} must hold fractions like "41/50", of at most {MAX_DIGITS} digits.',
    )
    values = {literal: Fraction(literal) for literal in set(literals)}
    return np.array([values[literal] for literal in literals], object).reshape(shape)


def read_integers(label: str, nested: object, shape: tuple[int, ...]) -> ExactArray:
    """Parse nested lists of integers. They stay Python integers, which do not overflow."""
    entries = _flatten_lists(label, nested, shape)
    is_valid = all(type(entry) is int and abs(entry) <= 2**53 for entry in entries)
    require(is_valid, f"{label} must hold integers of at most 2^53.")
    return np.array(entries, object).reshape(shape)


def _flatten_lists(label: str, nested: object, shape: tuple[int, ...]) -> list[object]:
    entries = [nested]
    for size in shape:
        rows = [row for row in entries if isinstance(row, list) and len(row) == size]
        require(len(rows) == len(entries), f"{label} must have shape {shape}.")
        entries = [entry for row in rows for entry in row]
    return entries


def to_common_denominator(values: ExactArray) -> tuple[ExactArray, int]:
    """Integer numerators, and their common denominator."""
    flat_values = values.ravel().tolist()
    common = 1
    for denominator in {value.denominator for value in flat_values}:
        common = math.lcm(common, denominator)
        require(common.bit_length() <= MAX_DENOMINATOR_BITS, "The fractions are too long to check.")
    require(values.size * common.bit_length() <= MAX_BITS_IN_MEMORY, "Too many long fractions.")
    numerators = [value.numerator * (common // value.denominator) for value in flat_values]
    return np.array(numerators, object).reshape(values.shape), common


def require_distributions(label: str, values: ExactArray, axes: tuple[int, ...]) -> None:
    numerators, denominator = to_common_denominator(values)
    require(np.all(numerators >= 0), f"{label} must not be negative.")
    require(np.all(numerators.sum(axes) == denominator), f"{label} must sum to exactly 1.")


def read_surds(
    label: str, tables: Mapping[str, object], shape: tuple[int, ...]
) -> dict[int, ExactArray]:
    """Parse a table for each integer radicand n. Together they mean Σ √n · tables[n]."""
    require(len(tables) <= MAX_SURDS, f"{label} must have at most {MAX_SURDS} square roots.")
    has_integer_keys = all(re.fullmatch(f"[1-9][0-9]{{0,{MAX_DIGITS - 1}}}", key) for key in tables)
    require(has_integer_keys, f"{label} must have positive integers as keys.")
    return {int(key): read_fractions(label, table, shape) for key, table in tables.items()}


def compute_surd_bounds(surds: Mapping[int, ExactArray]) -> tuple[ExactArray, ExactArray]:
    """Rational tables just below and just above Σ √n · surds[n]."""
    # Each sum has the product of the terms' denominators, at worst, and is reduced by a gcd.
    bit_length = sum(
        max(value.denominator for value in table.flat).bit_length() for table in surds.values()
    )
    entry_count = sum(table.size for table in surds.values())
    require_work("The sum of surds", FRACTION_OPERATIONS * entry_count, bit_length, bit_length)
    low: ExactArray = np.zeros((), object)
    high: ExactArray = np.zeros((), object)
    for radicand, table in surds.items():
        root_low = Fraction(math.isqrt(radicand * _ROOT_SCALE**2), _ROOT_SCALE)
        root_high = root_low if root_low**2 == radicand else root_low + Fraction(1, _ROOT_SCALE)
        low = low + np.minimum(root_low * table, root_high * table)
        high = high + np.maximum(root_low * table, root_high * table)
    return low, high


@contextmanager
def cancel_checks_when(should_cancel: Callable[[], bool]) -> Iterator[None]:
    """Within the block, checks raise `VerificationError` soon after `should_cancel()` is true.

    Canceling can only reject a certificate.
    """
    token = _SHOULD_CANCEL.set(should_cancel)
    try:
        yield
    finally:
        _SHOULD_CANCEL.reset(token)


def raise_if_canceled() -> None:
    require(not _SHOULD_CANCEL.get()(), "The check ran out of time.")
