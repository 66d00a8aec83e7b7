"""Errors for ambiguous notation, each with an unambiguous spelling of both interpretations."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfnetlocal.core.errors import InputError
from tfnetlocal.workflows.maximize.events import EventMask
from tfnetlocal.workflows.maximize.syntax import (
    MANTISSA,
    SUM_RULES,
    Node,
    get_token_text,
    make_ambiguity_error,
)
from tfnetlocal.workflows.maximize.terms import IntegerValue, Term, TermValue

_MAX_QUOTED_LENGTH = 60
_ROOTS = ("sqrt", "√")
_NONLINEAR_RULES = ("modulo", "xor", "bitwise_xor", "function", "bars", "extremum")


class Operand(NamedTuple):
    """An operand of a sum or a product, and the grammar rule that joins it to the previous one.

    `value` is a `Term`; within an event, an array of constant terms.
    """

    rule: str
    node: Node
    value: TermValue

    @property
    def is_constant(self) -> bool:
        return not isinstance(self.value, Term) or self.value.constant is not None

    @property
    def is_sign(self) -> bool:
        """Whether multiplying by it and dividing by it are the same."""
        return isinstance(self.value, Term) and self.value.constant in (1, -1)


class AmbiguityChecker:
    """Checks the nodes of the syntax tree of `text`. Every method raises `InputError`."""

    def __init__(self, text: str) -> None:
        self._text = text
        # Such as 2E11, by the position of E. With a leading zero, as in 2E01, it is not a number.
        matches = re.finditer(rf"(?<![\w.])({MANTISSA})E([1-9][0-9]*|0\b)", text)
        self._exponent_matches = {match.end(1): match for match in matches}

    def get_source(self, first: Node, last: Node | None = None) -> str:
        """The text from node `first` to node `last`."""
        text = " ".join(self._text[first.meta.start_pos : (last or first).meta.end_pos].split())
        return text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:25]}…{text[-25:]}"

    def check_number(self, text: str, defined_names: Collection[str]) -> None:
        """Reject 2e-1 where e is defined, and 2e1 where e1 is."""
        match = re.fullmatch(rf"({MANTISSA})([eE][0-9]*)([-+][0-9]+)?", text)
        if match and match[2] in defined_names:
            exponent = text[len(match[1]) + 1 :]
            product = f"{match[1]}*{text[len(match[1]) :]}"
            raise make_ambiguity_error(text, product, f"{match[1]}*10^{exponent}")

    def check_definition(self, node: Node) -> None:
        """Reject w = 1E10."""
        if node.data == "juxtapose" and _strip_signs(node.children[0]).data == "number":
            self._check_exponent_notation(node.children[1])

    def _check_exponent_notation(self, node: Node) -> None:
        if match := self._exponent_matches.get(node.meta.start_pos):
            raise make_ambiguity_error(
                match[0], f"{match[1]}*E{match[2]}", f"{match[1]}e{match[2]}"
            )

    def check_sum(self, summands: Sequence[Operand]) -> None:
        """Reject a ⊕ b + 1, a + b % 2, and 2E11 as a summand where E11 has too few settings."""
        first = summands[0].node
        last = summands[-1].node
        if first.data == "xor":
            raise InputError(
                f"`{self.get_source(first, last)}` is ambiguous. Put parentheses "
                "around the operation that comes first."
            )
        if last.data == "modulo" and first.data != "modulo":
            dividend, modulus = last.children
            raise make_ambiguity_error(
                self.get_source(first, last),
                f"({self.get_source(first, dividend)}) % {self.get_source(modulus)}",
                f"{self.get_source(first, summands[-2].node)} "
                f"{'+' if summands[-1].rule == 'add' else '-'} ({self.get_source(last)})",
            )
        for summand in summands:
            word = get_token_text(_strip_signs(summand.node))
            if match := re.fullmatch(rf"{MANTISSA}(E[0-9]{{2,}})", word):
                raise InputError(
                    f"The correlator {match[1]} in `{word}` must have one digit for each setting "
                    f"of the network. For a number, write `{word.lower()}`."
                )

    def check_product(self, factors: Sequence[Operand]) -> None:
        """Reject a product in which the extent of a divisor, function or exponent is unclear."""
        if sum(not factor.is_constant for factor in factors) > 1:
            for factor in factors:
                self._check_exponent_notation(factor.node)
        self._check_nested_bars(factors)
        for index, (previous, factor) in enumerate(itertools.pairwise(factors), 1):
            if factor.rule == "divide":
                self._check_fractional_operand(previous, factor)
            if factor.rule == "juxtapose":
                self._check_juxtaposition(previous, factor)
            if factor.rule in ("divide", "modulo"):
                self._check_divisor(factors, index)

    def _check_divisor(self, factors: Sequence[Operand], index: int) -> None:
        """Reject 1/2√2 and E00/2 E11. In 1/2 E00, the fraction is a coefficient."""
        divisor = factors[index]
        for end in range(index + 1, len(factors)):
            factor = factors[end]
            if factor.rule != "juxtapose":
                return
            if divisor.rule == "divide" and factor.is_sign:
                continue
            is_coefficient = factors[index - 1].is_constant and divisor.is_constant
            if divisor.rule == "divide" and is_coefficient and not factor.is_constant:
                return
            symbol = "/" if divisor.rule == "divide" else "%"
            start = factors[0].node
            raise make_ambiguity_error(
                self.get_source(start, factor.node),
                f"{self.get_source(start, factors[index - 1].node)}{symbol}"
                f"({self.get_source(divisor.node, factor.node)})",
                f"({self.get_source(start, divisor.node)})*"
                f"{self.get_source(factors[index + 1].node, factor.node)}",
            )

    def _check_fractional_operand(self, dividend: Operand, divisor: Operand) -> None:
        """Reject x^1/2 and √1/2, where operator precedence gives a trivial power or root."""
        node = _strip_signs(dividend.node)
        if node.data not in ("raise_to", "function"):
            return
        operand = node.children[-1]
        if get_token_text(_strip_signs(operand)) == "1" and divisor.is_constant:
            raise self._make_extent_error(node, operand, divisor, "/")

    def _check_juxtaposition(self, previous: Operand, factor: Operand) -> None:
        """Reject √2w, log E00 E11 and 2^2k."""
        if factor.node.data == "number":
            raise InputError(f"An operator is missing before {get_token_text(factor.node)}.")
        node = _strip_signs(previous.node)
        if _has_bare_operand(node) and factor.node.data != "function":
            is_root = node.children[0] in _ROOTS
            if not (is_root and previous.is_constant and not factor.is_constant):
                raise self._make_extent_error(node, node.children[1], factor, "*")
        if node.data == "raise_to" and factor.node.data == "name" and factor.is_constant:
            exponent = node.children[2]
            is_adjacent = exponent.meta.end_pos == factor.node.meta.start_pos
            if is_adjacent and _strip_signs(exponent).data == "number":
                raise self._make_extent_error(node, exponent, factor, "*")

    def _make_extent_error(
        self, node: Node, operand: Node, following: Operand, symbol: str
    ) -> InputError:
        """For a `following` factor that may or may not belong to the last `operand` of `node`."""
        prefix = self._text[node.meta.start_pos : operand.meta.start_pos].strip()
        inner = self.get_source(operand)
        outer = self.get_source(following.node)
        return make_ambiguity_error(
            self.get_source(node, following.node),
            f"{prefix}({inner}{symbol}{outer})",
            f"{prefix}({inner}){symbol}{outer}",
        )

    def _check_nested_bars(self, factors: Sequence[Operand]) -> None:
        """Reject |a - 2|b| + c|, in which the inner bars may close or open."""
        indices = [index for index, factor in enumerate(factors) if _is_absolute_value(factor.node)]
        for start, end in itertools.pairwise(indices):
            if end > start + 1 and factors[start + 1].rule == factors[end].rule == "juxtapose":
                raise InputError(
                    f"`{self.get_source(factors[start].node, factors[end].node)}` is "
                    "ambiguous, since its bars may be nested. Write abs(…)."
                )

    def check_power(self, node: Node, base: TermValue, is_product_name: bool) -> None:
        """Reject log p(0)^2, and xy^2 where the name xy stands for a product."""
        base_node, symbol, exponent = node.children
        power = f"{symbol}{self.get_source(exponent)}"
        if is_product_name:
            word = get_token_text(base_node)
            last_only = f"{word[:-1]}*{word[-1]}{power}"
            raise make_ambiguity_error(self.get_source(node), f"({word}){power}", last_only)
        if _has_bare_operand(base_node):
            function, operand = base_node.children
            is_nonnegative = operand.data == "bars" or Operand("", operand, base).is_constant
            if not (function in _ROOTS and is_nonnegative):
                inner = self.get_source(operand)
                raise make_ambiguity_error(
                    self.get_source(node),
                    f"{function}({inner}{power})",
                    f"{function}({inner}){power}",
                )

    def make_caret_error(self, node: Node) -> InputError:
        base = self.get_source(node.children[0])
        exponent = self.get_source(node.children[2])
        return make_ambiguity_error(
            self.get_source(node), f"xor({base}, {exponent})", f"{base}**{exponent}"
        )

    def check_xor(self, node: Node, left: IntegerValue, right: IntegerValue) -> None:
        """Beyond bits, ⊕ is addition modulo the number of outputs, or bitwise."""
        if not all(np.isin(operand, (0, 1)).all() for operand in (left, right)):
            first, second = map(self.get_source, node.children)
            source = self.get_source(node)
            raise InputError(
                f"`{source}` is ambiguous for operands other than 0 and 1. "
                f"Write `({first} + {second}) % N` with a modulus N, or `xor({first}, {second})`."
            )

    def check_relation(
        self,
        node: Node,
        sides: Sequence[IntegerValue],
        output_counts: Sequence[int],
        modulus: IntegerValue | None,
    ) -> None:
        """Reject a comparison whose event differs between the common interpretations.

        Args:
            node: The relation.
            sides: The integer values of its sides.
            output_counts: The number of outputs of each party that it names.
            modulus: The divisor, if the last side is a remainder without parentheses.
        """
        side_nodes = node.children[::2]
        comparators = node.children[1::2]
        source = self.get_source(node)
        if len(sides) > 2 and set(comparators) == {"!="}:
            adjacent_mask = _compute_distinct_mask(itertools.pairwise(sides))
            pairs = itertools.combinations(range(len(sides)), 2)
            texts = list(map(self.get_source, side_nodes))
            distinct_pairs = [(sides[i], sides[j]) for i, j in pairs if texts[i] != texts[j]]
            if np.any(adjacent_mask != _compute_distinct_mask(distinct_pairs)):
                raise InputError(
                    f"`{source}` is ambiguous: it may mean that neighbors differ, or all sides. "
                    f"List each pair, as in `{texts[0]}!={texts[1]}, {texts[1]}!={texts[2]}`."
                )
        if len(sides) != 2 or comparators[0] == "==":
            return
        left, right = sides
        left_text, right_text = map(self.get_source, side_nodes)
        # Bell inequalities such as CGLMP write P(A = B + k) for equality modulo the output count.
        is_bipartite = len(output_counts) == 2 and output_counts[0] == output_counts[1]
        if modulus is None and is_bipartite and _is_plain_sum(node):
            modulus = output_counts[0]
            if any(np.ndim(side) == 0 and side >= modulus for side in sides):
                return
        if modulus is None or np.ndim(modulus):
            return
        if np.any((left == right) != ((left - right) % modulus == 0)):
            congruence = f"({left_text} - ({right_text})) % {modulus} {comparators[0]} 0"
            equality = f"{left_text} == {right_text}"
            if comparators[0] == "!=":
                equality = f"abs({left_text} - ({right_text})) != 0"
            raise make_ambiguity_error(source, congruence, equality)


def _compute_distinct_mask(pairs: Iterable[tuple[IntegerValue, IntegerValue]]) -> EventMask:
    mask: EventMask = True
    for left, right in pairs:
        mask = mask & (left != right)
    return mask


def _is_plain_sum(relation: Node) -> bool:
    """Whether a side adds or subtracts, and no side has a remainder, a function or ⊕."""
    rules = {str(node.data) for node in relation.iter_subtrees()}
    return not rules.isdisjoint(SUM_RULES) and rules.isdisjoint(_NONLINEAR_RULES)


def _strip_signs(node: Node) -> Node:
    while node.data in ("negate", "positive"):
        node = node.children[0]
    return node


def _is_absolute_value(node: Node) -> bool:
    node = _strip_signs(node)
    base = node.children[0] if node.data == "raise_to" else node
    return bool(base.data == "bars")


def _has_bare_operand(node: Node) -> bool:
    """Whether `node` applies a function to an operand without parentheses."""
    return node.data == "function" and node.children[1].data != "group"
