"""Certificates of nonlocality: a Bell inequality, and its local bound."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.certificates.verifier.claim import Claim, Conclusion, find_radius_limit
from tfnetlocal.certificates.verifier.fields import BellInequalityFields, parse_fields
from tfnetlocal.certificates.verifier.numbers import (
    ExactArray,
    raise_if_canceled,
    read_integers,
    require,
)
from tfnetlocal.networks.network import Network

_ScoreArray = NDArray[np.signedinteger]

_MAX_ENTRIES_IN_MEMORY = 1 << 26
_MAX_ADDITIONS = 1 << 38
# Partial strategies are extended in batches of about this many numbers, which fit a cache.
_BATCH_ENTRIES = 1 << 17
_TOO_LARGE = "The inequality is too large to check."


def read_bell_inequality(network: Network, data: object) -> tuple[ExactArray, int]:
    """The integer coefficients and the stated bound, which is not yet checked."""
    fields = parse_fields(data, BellInequalityFields)
    coefficients = read_integers("The coefficients", fields.coefficients, network.shape)
    return coefficients, read_integers("The bound", fields.bound, ()).item()


def check_inequality(claim: Claim, data: object) -> Conclusion:
    """Every table of the claim exceeds the maximum over the deterministic strategies."""
    coefficients, stated_bound = read_bell_inequality(claim.network, data)
    is_positive = coefficients > 0

    def compute_min_value(radius: Fraction) -> Fraction:
        low, high, denominator = claim.compute_bounds(radius)
        return Fraction((coefficients * np.where(is_positive, low, high)).sum(), denominator)

    min_value = compute_min_value(claim.radius)
    require(min_value > stated_bound, "The target does not violate the inequality.")
    bound = compute_local_bound(claim.network, coefficients)
    require(
        stated_bound == bound, f"The local bound of the inequality is {bound}, not {stated_bound}."
    )
    return Conclusion(
        f"It violates a Bell inequality: no local model exceeds {bound}, and the target "
        f"exceeds that by {float(min_value - bound):.4g}.",
        find_radius_limit(lambda radius: compute_min_value(radius) > bound, claim.radius),
    )


def compute_local_bound(network: Network, coefficients: ExactArray | _ScoreArray) -> int:
    """The largest value of Σ coefficients · p over the deterministic strategies, exactly.

    The coefficients are integers in the table's shape. The party with the most strategies plays
    its best response, the next is searched by branch and bound, and the others are enumerated.

    Raises:
        VerificationError: If that is too much work.
    """
    absolute_sum = int(np.abs(coefficients.astype(object)).sum())
    require(absolute_sum < 2**61, _TOO_LARGE)
    if not absolute_sum:
        return 0
    dtype = np.int32 if absolute_sum < 2**29 else np.int64
    scores = _arrange_by_context(network, coefficients.astype(dtype))
    while scores.ndim > 5:
        # Fold the first party's strategies into the leading axis.
        partial_sums = np.zeros_like(scores[:, 0, :1])
        for context_scores in scores.swapaxes(0, 1):
            require(partial_sums.size * scores.shape[2] <= _MAX_ENTRIES_IN_MEMORY, _TOO_LARGE)
            extended_sums = partial_sums[:, :, None] + context_scores[:, None]
            partial_sums = extended_sums.reshape(len(scores), -1, *partial_sums.shape[2:])
        scores = partial_sums.reshape(-1, *partial_sums.shape[2:])
    return _maximize_two_party_score(scores)


class _PartyAxes(NamedTuple):
    """A party's axis sizes, and its context and output at each nonzero coefficient."""

    context_count: int
    output_count: int
    contexts: NDArray[np.intp]
    outputs: NDArray[np.intp]


def _arrange_by_context(network: Network, coefficients: _ScoreArray) -> _ScoreArray:
    """The coefficients with axes [1, context, output, context, output, ...], party by party.

    A context is a setting with the parents' outputs; those that no coefficient uses are left out.
    The parties with the most strategies come last, and there are at least two.
    """
    entries = np.nonzero(coefficients)
    parties = []
    for party in network.parties:
        *input_axes, output_axis = network.get_table_axes(party)
        outputs = entries[output_axis]
        contexts = np.zeros_like(outputs)
        for axis in input_axes:
            contexts = contexts * network.shape[axis] + entries[axis]
        used_contexts, contexts = np.unique(contexts, return_inverse=True)
        parties.append(
            _PartyAxes(len(used_contexts), network.shape[output_axis], contexts, outputs)
        )
    if len(parties) == 1:
        zeros = np.zeros_like(entries[0])
        parties.append(_PartyAxes(1, 1, zeros, zeros))
    parties.sort(key=lambda axes: axes.output_count**axes.context_count)
    shape = [size for axes in parties for size in (axes.context_count, axes.output_count)]
    require(math.prod(shape) <= _MAX_ENTRIES_IN_MEMORY, _TOO_LARGE)
    scores = np.zeros(shape, coefficients.dtype)
    index = tuple(indices for axes in parties for indices in (axes.contexts, axes.outputs))
    scores[index] = coefficients[entries]
    return scores[None]


def _maximize_two_party_score(scores: _ScoreArray) -> int:
    """The largest Σ scores[case, x, a(x), y, b(y)] over the cases and the functions a and b.

    With a(x) fixed for the first contexts, b's best response to those, plus the maximum over the
    other contexts alone, bounds every completion. So those suffixes are solved first
    (Diviánszky, Bene and Vértesi, arXiv:1707.04719).
    """
    case_count, context_count, output_count = scores.shape[:3]
    terms = np.ascontiguousarray(scores.transpose(1, 4, 3, 2, 0))  # [x, b, y, a, case]
    width = math.prod(terms.shape[1:3])
    batch_size = max(1, _BATCH_ENTRIES // (width * output_count))
    suffix_maxima = {context_count: 0}
    addition_count = 0
    for first_context in reversed(range(context_count)):
        best_score = -math.inf
        stack = [(first_context, np.arange(case_count), np.zeros_like(terms[0, :, :, 0]))]
        while stack:
            raise_if_canceled()
            x, cases, prefix_sums = stack.pop()
            new_terms = terms[x].take(cases, -1) if case_count > 1 else terms[x]
            sums = (prefix_sums[:, :, None] + new_terms).reshape(*prefix_sums.shape[:2], -1)
            addition_count += sums.size
            require(addition_count <= _MAX_ADDITIONS, _TOO_LARGE)
            bounds = sums.max(0).sum(0, dtype=sums.dtype) + suffix_maxima[x + 1]
            if x + 1 == context_count:
                best_score = max(best_score, int(bounds.max()))
                continue
            branches = np.flatnonzero(bounds > best_score)
            if len(branches) > batch_size:
                branches = branches[np.argsort(bounds[branches])]
            for start in range(0, len(branches), batch_size):
                batch = branches[start : start + batch_size]
                stack.append((x + 1, cases[batch % len(cases)], sums.take(batch, -1)))
        suffix_maxima[first_context] = int(best_score)
    return suffix_maxima[0]
