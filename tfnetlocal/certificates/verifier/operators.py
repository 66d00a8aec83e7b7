"""Polynomials in the operators of projective measurements, averaged over a group.

A letter (v, k) is basis function k of variable v's output. If v has 2ⁿ outputs, that function is
(−1)^(the bits that k and the output share). Otherwise it is 1 at output k − 1, and 0 elsewhere.
Every product of letters has a norm of at most 1. Only the real parts of means are used, so a
product equals its adjoint.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.certificates.verifier.fields import PositiveOperatorFields
from tfnetlocal.certificates.verifier.numbers import (
    FRACTION_OPERATIONS,
    ExactArray,
    raise_if_canceled,
    read_fractions,
    read_integers,
    require,
    require_work,
)

MAX_OPERATOR_VARIABLES = 512
# The work of `expand_function`, for each value and each output of each variable.
EXPANSION_OPERATIONS = 1000
_MAX_LETTERS = 2048
_MAX_ROWS = 1 << 14
_MAX_ROW_LENGTH = 24
_MAX_GROUP_ORDER = 1 << 14
_MAX_EVENTS = 1 << 13
_MAX_JOINT_OUTPUTS = 1 << 17
_MAX_MONOMIALS = 1 << 20
_MAX_TABLE_ENTRIES = 1 << 27
_MAX_IMAGES = 1 << 31
_MAX_INT64_PRODUCTS = 1 << 35
_MAX_UNBOUNDED_PRODUCTS = 1 << 26
# A step is one comparison of two letters, or this many operations on array elements.
_MAX_STEPS = 1 << 30
_ELEMENTS_PER_STEP = 16
_TOO_LARGE = "The moment matrix is too large to check."

type Letter = tuple[int, int]
type Monomial = tuple[Letter, ...]
type Polynomial = dict[Monomial, Fraction]
type VariableImages = Sequence[tuple[int, Sequence[int]]]
"""For each variable, its image and the image of each of its outputs."""
type _LetterImages = dict[Letter, tuple[Letter, int]]


def evaluate_basis(size: int, k: int, output: int) -> int:
    if size & (size - 1):
        return int(k in (0, output + 1))
    return -1 if (k & output).bit_count() % 2 else 1


def add_polynomials(polynomials: Iterable[Polynomial]) -> Polynomial:
    totals: Polynomial = defaultdict(Fraction)
    for polynomial in polynomials:
        for monomial, coefficient in polynomial.items():
            totals[monomial] += coefficient
    return totals


class OperatorSystem:
    """Variables, which of them commute, and symmetries whose mean every polynomial is taken over.

    Args:
        parties: A label for each variable; those with different labels must commute.
        do_commute: For two different variables of one party.
        symmetries: Each must preserve `sizes`, `do_commute` and which variables share a party.
        allows_conflicts: Whether variables that do not commute can be multiplied at all.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        parties: Sequence[int],
        do_commute: Callable[[int, int], bool],
        symmetries: Sequence[VariableImages],
        *,
        allows_conflicts: bool,
    ) -> None:
        require(len(sizes) <= MAX_OPERATOR_VARIABLES and sum(sizes) <= _MAX_LETTERS, _TOO_LARGE)
        self.sizes = sizes
        self._step_count = 0
        self._parties = parties
        self._allows_conflicts = allows_conflicts
        self._commuting = [
            {
                v
                for v in range(len(sizes))
                if v != u and (parties[u] != parties[v] or do_commute(u, v))
            }
            for u in range(len(sizes))
        ]
        self._letters = [(v, k) for v, size in enumerate(sizes) for k in range(1, size)]
        self._bases = {
            size: np.array(
                [[evaluate_basis(size, k, a) for a in range(size)] for k in range(size)], np.int8
            )
            for size in set(sizes)
        }
        self._generators: list[_LetterImages] = []
        self._products: list[tuple[int, int]] = []
        self._generate_group(map(self._map_letters, symmetries))

    def expand_function(self, variables: Sequence[int], values: ExactArray) -> Polynomial:
        """The function of commuting `variables` that has these `values`, with an axis for each."""
        is_joint = all(v in self._commuting[u] for u, v in itertools.combinations(variables, 2))
        require(is_joint, "The variables of an event must be distinct, and commute.")
        for variable in variables:
            size = self.sizes[variable]
            if size & (size - 1):
                coefficients = [values[-1], *(value - values[-1] for value in values[:-1])]
            else:
                coefficients = [
                    sum(evaluate_basis(size, k, a) * values[a] for a in range(size))
                    * Fraction(1, size)
                    for k in range(size)
                ]
            values = np.moveaxis(np.array(coefficients, object), 0, -1)
        return {
            tuple(sorted(x for x in zip(variables, choice, strict=True) if x[1])): value
            for choice, value in zip(np.ndindex(values.shape), values.ravel().tolist(), strict=True)
            if value
        }

    def expand_positive_operator(self, fields: PositiveOperatorFields) -> list[Polynomial]:
        """Terms whose sum has a non-negative mean over the group, in every state."""
        require(len(fields.events) <= _MAX_EVENTS, f"It must have at most {_MAX_EVENTS} events.")
        polynomials = [self._expand_squares(fields)]
        variables = set(range(len(self.sizes)))
        output_count = 0
        for event in fields.events:
            raise_if_canceled()
            require(
                len(variables.intersection(event.variables)) == len(event.variables),
                f"The variables of an event must be distinct indices below {len(variables)}.",
            )
            shape = tuple(self.sizes[variable] for variable in event.variables)
            output_count += math.prod(shape) * max(1, sum(shape) // 32)
            require(output_count <= _MAX_JOINT_OUTPUTS, "The events are too many to check.")
            weights = read_fractions("The weights", event.weights, (math.prod(shape),))
            is_valid = all(weight >= 0 and weight.denominator == 1 for weight in weights)
            require(is_valid, "The weights of events must be non-negative integers.")
            polynomials.append(self.expand_function(event.variables, weights.reshape(shape)))
        return polynomials

    def bound_mean(
        self, objective: Sequence[Polynomial], fields: PositiveOperatorFields, scale: Fraction
    ) -> Fraction:
        """An upper bound on the mean of the sum of `objective`, over the group, in every state.

        It is that of the sum with the positive operator divided by `scale`, term by term.
        """
        require(scale > 0, "The scale must be positive.")
        values = [value for part in objective for value in part.values()]
        bit_length = max((value.numerator.bit_length() for value in values), default=0)
        bit_length += scale.numerator.bit_length() + scale.denominator.bit_length()
        require_work("The inequality", FRACTION_OPERATIONS * len(values), bit_length, bit_length)
        scaled = [{key: scale * value for key, value in part.items()} for part in objective]
        total = self.average_polynomials([*scaled, *self.expand_positive_operator(fields)])
        return (total.pop((), Fraction(0)) + sum(map(abs, total.values()))) / scale

    def average_polynomials(self, polynomials: Iterable[Polynomial]) -> Polynomial:
        """A polynomial with the mean of their sum over the group, and one monomial per orbit."""
        totals = add_polynomials(polynomials)
        monomials = list(totals)
        result: Polynomial = defaultdict(Fraction)
        representatives: dict[int, tuple[Monomial, int]] = {}
        for monomial, key, sign in zip(monomials, *self.find_orbit_keys(monomials), strict=True):
            if sign:
                representative, representative_sign = representatives.setdefault(
                    key, (monomial, sign)
                )
                result[representative] += sign * representative_sign * totals[monomial]
        return result

    def multiply_letters(self, letters: Sequence[Letter]) -> Monomial | None:
        """The normal form of a product, which equal products share; None if it is zero."""
        self._reserve_steps((len(letters) + 4) ** 2)
        product: list[Letter] = []
        for variable, k in letters:
            index = len(product)
            while index and product[index - 1][0] in self._commuting[variable]:
                index -= 1
            if not index or product[index - 1][0] != variable:
                product.append((variable, k))
                continue
            size = self.sizes[variable]
            other_k = product[index - 1][1]
            if size & (size - 1) and k != other_k:
                return None
            if not size & (size - 1):
                product[index - 1 : index] = [(variable, k ^ other_k)] if k != other_k else []
        # Insertion sort, in which a letter passes only those that it commutes with.
        ordered: list[Letter] = []
        for letter in product:
            index = len(ordered)
            while index and ordered[index - 1][0] in self._commuting[letter[0]]:
                index -= 1
            while index < len(ordered) and ordered[index] < letter:
                index += 1
            ordered.insert(index, letter)
        return tuple(ordered)

    def _reserve_steps(self, step_count: int) -> None:
        """Call this before work that the limits on single sizes do not keep short."""
        self._step_count += step_count
        require(self._step_count <= _MAX_STEPS, _TOO_LARGE)

    def _map_letters(self, images: VariableImages) -> _LetterImages:
        raise_if_canceled()
        letter_images = {}
        for variable, (image, outputs) in enumerate(images):
            basis = self._bases[self.sizes[variable]]
            self._reserve_steps(basis.size // _ELEMENTS_PER_STEP)
            signed_letters = {
                (sign * values).tobytes(): ((image, k), sign)
                for k, values in enumerate(basis[1:].take(outputs, 1), 1)
                for sign in (1, -1)
            }
            for k, values in enumerate(basis[1:], 1):
                require(
                    values.tobytes() in signed_letters,
                    "A symmetry must map each letter to a letter, up to its sign.",
                )
                letter_images[variable, k] = signed_letters[values.tobytes()]
        return letter_images

    def _generate_group(self, candidates: Iterable[_LetterImages]) -> None:
        """Set `_generators` to the `candidates` that enlarge the group, and `_products` to every
        element but the identity, as an earlier element followed by a generator."""
        points = {x: i for i, x in enumerate(itertools.product(self._letters, (1, -1)))}
        permutations = []
        elements = [np.arange(len(points), dtype=np.int16)]
        visited = {elements[0].tobytes()}
        for images in candidates:
            signed_images = [points[images[x][0], sign * images[x][1]] for x, sign in points]
            candidate = np.array(signed_images, np.int16)
            if candidate.tobytes() in visited:
                continue
            self._generators.append(images)
            permutations.append(candidate)
            for index, element in enumerate(elements):
                raise_if_canceled()
                require(len(elements) <= _MAX_GROUP_ORDER, "The group is too large to check.")
                for generator, permutation in enumerate(permutations):
                    if (product := permutation[element]).tobytes() not in visited:
                        visited.add(product.tobytes())
                        elements.append(product)
                        self._products.append((index, generator))

    def _act_on_monomials(
        self, monomials: list[Monomial]
    ) -> tuple[NDArray[np.int32], NDArray[np.int8]]:
        """[element, monomial]: each image's index and sign. Appends images to `monomials`."""
        index_of = {monomial: index for index, monomial in enumerate(monomials)}
        generator_images: list[list[tuple[int, int]]] = [[] for _ in self._generators]
        order = len(self._products) + 1
        for monomial in monomials:
            raise_if_canceled()
            require(len(monomials) <= min(_MAX_MONOMIALS, _MAX_TABLE_ENTRIES // order), _TOO_LARGE)
            for letter_images, images in zip(self._generators, generator_images, strict=True):
                image = self.multiply_letters([letter_images[letter][0] for letter in monomial])
                assert image is not None
                if index_of.setdefault(image, len(monomials)) == len(monomials):
                    monomials.append(image)
                sign = math.prod(letter_images[letter][1] for letter in monomial)
                images.append((index_of[image], sign))
        tables = [np.array(images).T for images in generator_images]
        indices = np.tile(np.arange(len(monomials), dtype=np.int32), (order, 1))
        signs = np.ones(indices.shape, np.int8)
        for element, (earlier, generator) in enumerate(self._products, 1):
            indices[element], generator_signs = tables[generator][:, indices[earlier]]
            signs[element] = generator_signs * signs[earlier]
        return indices, signs

    def _expand_squares(self, fields: PositiveOperatorFields) -> Polynomial:
        """Σ (vector · rows)† (vector · rows), with each product replaced by one of its images."""
        require(0 < len(fields.rows) <= _MAX_ROWS, f"It must have from 1 to {_MAX_ROWS} rows.")
        letters = set(self._letters)
        for row in fields.rows:
            require(len(row) <= _MAX_ROW_LENGTH and letters >= set(row), "A row is malformed.")
            require(
                self.multiply_letters(row) == tuple(row), "A row is not a product in normal form."
            )
        rows = [tuple(row) for row in fields.rows]
        require(
            self._allows_conflicts or rows == [()],
            "With a no-signalling source, only events can be used, and no moment matrix.",
        )
        indices, signs = self._act_on_monomials(rows)
        is_closed = len(rows) == len(fields.rows) == len(set(rows))
        require(is_closed, "The symmetries must permute the rows, which must be distinct.")
        factor = read_integers("The vectors", fields.vectors, (len(fields.vectors), len(rows))).T
        product_count = len(rows) * factor.size
        if np.square(factor).sum(1).max() < 1 << 63:
            require(product_count <= _MAX_INT64_PRODUCTS, _TOO_LARGE)
            factor = np.ascontiguousarray(factor, np.int64)
        else:
            require(product_count <= _MAX_UNBOUNDED_PRODUCTS, _TOO_LARGE)

        first_rows = indices.min(0)
        require(len(set(first_rows)) * len(rows) <= _MAX_TABLE_ENTRIES >> 4, _TOO_LARGE)
        polynomial: Polynomial = defaultdict(Fraction)
        for first_row in np.unique(first_rows).tolist():
            # Move each row of the orbit onto the first; then each column, as far as that allows.
            totals = np.zeros(len(rows), object)
            for index in np.flatnonzero(first_rows == first_row):
                raise_if_canceled()
                element = indices[:, index].argmin()
                entry_signs = (signs[element] * signs[element, index]).astype(np.int64)
                entries = factor @ factor[index] * entry_signs
                totals[indices[element]] += entries.astype(object)
            stabilizer = np.flatnonzero(indices[:, first_row] == first_row)
            self._reserve_steps(len(stabilizer) * len(rows) // _ELEMENTS_PER_STEP)
            elements = stabilizer[indices[stabilizer].argmin(0)]
            columns = np.arange(len(rows))
            column_signs = signs[elements, columns] * signs[elements, first_row]
            merged = np.zeros(len(rows), object)
            np.add.at(merged, indices[elements, columns], totals * column_signs.astype(object))
            for column in np.flatnonzero(merged):
                product = self.multiply_letters(rows[first_row][::-1] + rows[column])
                if product is not None:
                    polynomial[product] += merged[column]
            require(len(polynomial) <= _MAX_MONOMIALS, _TOO_LARGE)
        return polynomial

    def find_orbit_keys(self, monomials: Sequence[Monomial]) -> tuple[list[int], list[int]]:
        """For each monomial, a key of its least image or adjoint's image, and that image's sign.

        The sign is 0 if the image occurs with both, so that the mean over the group is zero.
        """
        parties = sorted(set(self._parties))
        index_of: dict[Monomial, int] = {(): 0}
        columns = []
        for monomial in (*monomials, *(monomial[::-1] for monomial in monomials)):
            raise_if_canceled()
            for party in parties:
                word = self.multiply_letters([x for x in monomial if self._parties[x[0]] == party])
                assert word is not None
                columns.append(index_of.setdefault(word, len(index_of)))
        words = list(index_of)
        indices, signs = self._act_on_monomials(words)
        require(len(indices) * len(columns) <= _MAX_IMAGES, _TOO_LARGE)
        # A key has a digit for each party: 0 for the empty word, and else the word's rank.
        codes = np.zeros(len(words), np.int64)
        stride = 1
        for party in parties:
            members = [
                i for i, word in enumerate(words) if word and self._parties[word[0][0]] == party
            ]
            require(stride * (len(members) + 1) < 1 << 62, _TOO_LARGE)
            codes[members] = stride * np.arange(1, len(members) + 1)
            stride *= len(members) + 1
        party_words = np.array(columns, np.intp).reshape(-1, len(parties)).T.copy()
        min_keys = np.full((2, party_words.shape[1]), stride)
        for element_indices, element_signs in zip(indices, signs, strict=True):
            raise_if_canceled()
            keys = codes[element_indices][party_words].sum(0)
            is_negative = element_signs[party_words].prod(0) < 0
            min_keys = np.minimum(min_keys, np.where([~is_negative, is_negative], keys, stride))
        positive, negative = min_keys.reshape(2, 2, -1).min(1)
        return np.minimum(positive, negative).tolist(), np.sign(negative - positive).tolist()
