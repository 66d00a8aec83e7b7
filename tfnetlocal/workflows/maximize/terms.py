"""Symbolic numbers, which record exactly the operations applied to the entries of a table.

Variable 0 is the number 1, the next ones are the table's entries in row-major order, and each
later one is the result of a `Step`. A `Term` is a linear combination of variables.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.certificates.verifier import RationalInterval, VerificationError, enclose_operation
from tfnetlocal.core.errors import InputError

Operation = Literal["multiply", "max", "power", "log", "exp"]
LinearForm = tuple[tuple[int, Fraction], ...]
"""Pairs of a variable and its coefficient, sorted by variable."""
TermArray = NDArray[np.object_]
type TermValue = Term | TermArray
"""The value of a subformula. It is an array only within an event: one term for each output."""
type IntegerValue = int | NDArray[np.object_]
"""A `TermValue` of integer constants, converted to Python integers."""

# A sum of coefficients below 10**MAX_EXPONENT stays within float64, and the verifier's range.
MAX_EXPONENT = 250
MAX_DENOMINATOR_DIGITS = 1000
NUMBER_LIMIT_MESSAGE = (
    f"The expression holds a number that is too large: the limit is 1e{MAX_EXPONENT}. "
    "Rescale the expression."
)
_MAX_NUMBER = 10**MAX_EXPONENT
_MAX_DENOMINATOR = 10**MAX_DENOMINATOR_DIGITS
_MAX_SIMPLE_DENOMINATOR = 1000
_MAX_CHAIN_LENGTH = 16


@dataclass(frozen=True)
class WorkCosts:
    """The cost model of expanding a formula, in operations on short fractions.

    Attributes:
        irrational_operation: A root or logarithm of a constant, computed to 50 digits.
        mean: A probability or correlator, in addition to its cost for the table's entries.
    """

    syntax_node: int = 4
    rational_operation: int = 20
    irrational_operation: int = 1000
    mean: int = 30
    bits_per_unit: int = 128
    copies_per_unit: int = 64
    entries_per_unit: int = 64


WORK_COSTS = WorkCosts()


class Step(NamedTuple):
    """An operation on linear forms. The second argument of a power is its constant exponent."""

    operation: Operation
    arguments: tuple[LinearForm, ...]


class Tape:
    """The steps recorded so far on a table of `entry_count` entries, each with its variable.

    `count_work` receives each operation's cost, in the units of `WorkCosts`, and may raise.
    """

    def __init__(
        self, entry_count: int, count_work: Callable[[int], None] = lambda cost: None
    ) -> None:
        self.entry_count = entry_count
        self.count_work = count_work
        self.steps: dict[Step, int] = {}

    def convert_to_term(self, value: object) -> Term:
        """A float is read as the short decimal or fraction that rounds to it."""
        if isinstance(value, Term):
            return value
        return Term(self, {0: self.check_coefficient(convert_to_fraction(value))})

    def check_coefficient(self, value: Fraction) -> Fraction:
        """Return `value`, if its magnitude and its denominator are within the limits."""
        numerator, denominator = value.as_integer_ratio()
        if denominator >= _MAX_DENOMINATOR:
            raise InputError(
                "The expression holds a fraction that is too long: the limit is a denominator of "
                f"{MAX_DENOMINATOR_DIGITS:,} digits. Round its coefficients to decimals."
            )
        if abs(numerator) > _MAX_NUMBER and abs(value) > _MAX_NUMBER:
            raise InputError(NUMBER_LIMIT_MESSAGE)
        self.count_work(2 + denominator.bit_length() // WORK_COSTS.bits_per_unit)
        return value

    def sum_entries(self, indices: Iterable[int], coefficient: Fraction = Fraction(1)) -> Term:
        """`coefficient` times the sum of the table's entries at the flat `indices`."""
        return Term(self, {1 + index: coefficient for index in indices})

    def sum_terms(self, terms: Iterable[Term]) -> Term:
        coefficients: dict[int, Fraction] = {}
        for term in terms:
            if not coefficients:
                coefficients = dict(term.coefficients)
                self.count_work(len(coefficients) // WORK_COSTS.copies_per_unit)
                continue
            for variable, coefficient in term.coefficients.items():
                previous = coefficients.get(variable)
                coefficients[variable] = self.check_coefficient(
                    coefficient if previous is None else previous + coefficient
                )
        return Term(self, coefficients)

    def record_step(self, operation: Operation, *arguments: Term) -> Term:
        """Record `operation`, or fold it now if all its `arguments` are constant."""
        constants = [value for term in arguments if (value := term.constant) is not None]
        if len(constants) == len(arguments):
            return self._fold_constants(operation, constants)
        self.count_work(sum(len(term.coefficients) for term in arguments))
        step = Step(operation, tuple(term.form for term in arguments))
        variable = self.steps.setdefault(step, 1 + self.entry_count + len(self.steps))
        return Term(self, {variable: Fraction(1)})

    def _fold_constants(self, operation: Operation, constants: Sequence[Fraction]) -> Term:
        """An irrational result is computed to 50 digits."""
        if operation == "max" or (operation == "power" and constants[1].denominator == 1):
            self.count_work(WORK_COSTS.rational_operation)
        else:
            self.count_work(WORK_COSTS.irrational_operation)
        intervals = [RationalInterval(value, value) for value in constants]
        try:
            return self.convert_to_term(enclose_operation(operation, intervals).low)
        except VerificationError as error:
            is_too_large = "too large" in str(error)
            raise InputError(NUMBER_LIMIT_MESSAGE if is_too_large else str(error)) from None


def _make_operator(method: Callable[[Term, Term], Term]) -> Callable[[Term, object], Term]:
    """Wrap `method` so that it also takes plain numbers, and defers to NumPy for arrays."""

    def apply_operator(self: Term, other: object) -> Any:  # A Term, or NotImplemented.
        if isinstance(other, Term | Real):
            return method(self, self.tape.convert_to_term(other))
        return NotImplemented

    return apply_operator


class Term:
    """Has the operators of a number, and the methods that NumPy's functions call on objects."""

    def __init__(self, tape: Tape, coefficients: Mapping[int, Fraction]) -> None:
        self.tape = tape
        self.coefficients = coefficients

    @property
    def form(self) -> LinearForm:
        return tuple(sorted(pair for pair in self.coefficients.items() if pair[1]))

    @property
    def constant(self) -> Fraction | None:
        """The value, if it does not depend on the table."""
        if any(variable and value for variable, value in self.coefficients.items()):
            return None
        return self.coefficients.get(0, Fraction(0))

    def _scale(self, factor: Fraction) -> Term:
        coefficients = {
            variable: self.tape.check_coefficient(factor * coefficient)
            for variable, coefficient in self.coefficients.items()
        }
        return Term(self.tape, coefficients)

    def _multiply(self, other: Term) -> Term:
        if (factor := other.constant) is not None:
            return self._scale(factor)
        if (factor := self.constant) is not None:
            return other._scale(factor)
        if self.form == other.form:
            return self._raise_to(self.tape.convert_to_term(2))
        return self.tape.record_step("multiply", self, other)

    def _raise_to(self, exponent: Term) -> Term:
        if exponent.constant is None:
            return exponent._multiply(self.log()).exp()
        if exponent.constant == 0:
            return self.tape.convert_to_term(1)
        if exponent.constant == 1:
            return self
        return self.tape.record_step("power", self, exponent)

    def _divide(self, other: Term) -> Term:
        return self._multiply(other._raise_to(self.tape.convert_to_term(-1)))

    __add__ = __radd__ = _make_operator(lambda self, other: self.tape.sum_terms([self, other]))
    __sub__ = _make_operator(lambda self, other: self.tape.sum_terms([self, -other]))
    __rsub__ = _make_operator(lambda self, other: self.tape.sum_terms([other, -self]))
    __mul__ = __rmul__ = _make_operator(_multiply)
    __truediv__ = _make_operator(_divide)
    __rtruediv__ = _make_operator(lambda self, other: other._divide(self))
    __pow__ = _make_operator(_raise_to)
    __rpow__ = _make_operator(lambda self, other: other._raise_to(self))

    def __neg__(self) -> Term:
        return self._scale(Fraction(-1))

    def __pos__(self) -> Term:
        return self

    def __abs__(self) -> Term:
        return self.maximum(-self)

    def maximum(self, other: Term) -> Term:
        return self.tape.record_step("max", self, other)

    def minimum(self, other: Term) -> Term:
        return -(-self).maximum(-other)

    def sqrt(self) -> Term:
        return self._raise_to(self.tape.convert_to_term(Fraction(1, 2)))

    def log(self) -> Term:
        return self.tape.record_step("log", self)

    def log2(self) -> Term:
        return self.log()._divide(self.tape.convert_to_term(2).log())

    def exp(self) -> Term:
        return self.tape.record_step("exp", self)

    def _reject_comparison(self, *_: object) -> NoReturn:
        raise TypeError("the table's entries cannot be compared; use tf.maximum or tf.where")

    # Python's defaults for these would silently select one branch of the traced function.
    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _reject_comparison


def reduce_terms(
    binary_fn: Callable[[Term, Term], Term], operands: Sequence[TermValue]
) -> TermValue:
    """Reduce terms, or arrays of them elementwise, in chains of at most `_MAX_CHAIN_LENGTH`."""
    if len(operands) > _MAX_CHAIN_LENGTH:
        middle = len(operands) // 2
        halves = operands[:middle], operands[middle:]
        operands = [reduce_terms(binary_fn, half) for half in halves]
    elementwise_fn: Callable[..., TermValue] = np.frompyfunc(binary_fn, 2, 1)
    return functools.reduce(elementwise_fn, operands)


def convert_to_fraction(value: Any) -> Fraction:
    """For a float, a small fraction that rounds to it, or else the shortest decimal."""
    if isinstance(value, Fraction):
        return value
    if isinstance(value, Integral):
        return Fraction(int(value))
    if not np.isfinite(value):
        raise InputError(f"The numbers in an expression must be finite, but one is {value}.")
    decimal = Fraction(str(value))
    simple_fraction = decimal.limit_denominator(_MAX_SIMPLE_DENOMINATOR)
    return simple_fraction if type(value)(float(simple_fraction)) == value else decimal
