"""Exact maximization of a linear function over a network's deterministic strategies."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tfnetlocal.core.context import Deadline
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.types import FloatArray, IndexArray, IntArray
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.strategies import (
    ResponseShape,
    Strategies,
    find_common_source,
    get_response_shapes,
)

# The limit on the number of enumerated strategies times the number of table entries.
_MAX_ENUMERATED_ENTRIES = 1 << 24
_MAX_SCORE_ENTRIES = 1 << 26
# The limit on the sum of the scores' magnitudes, which keeps all partial sums within int64.
_MAX_TOTAL_SCORE = 2**61
# Branch and bound extends nodes in batches of about this many numbers, which fit a cache.
_BATCH_ENTRIES = 1 << 17


class _PartyIndexing(NamedTuple):
    """One party's context and output at each entry of the flat table."""

    party: str
    shape: ResponseShape
    contexts: IndexArray
    outputs: IndexArray


def has_vertex_oracle(network: Network) -> bool:
    """Whether the local tables form a polytope that is small enough for `find_best_vertices`."""
    strategy_counts = [shape.strategy_count for shape in get_response_shapes(network)]
    enumerated_count = math.prod(strategy_counts) // max(strategy_counts)
    is_small = enumerated_count * network.size <= _MAX_ENUMERATED_ENTRIES
    return is_small and find_common_source(network) is not None


class StrategyOracle:
    """The `VertexOracle` of a network.

    The party with the most strategies plays its best response, so only the others are searched.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        axis_indices = np.indices(network.shape).reshape(-1, network.size)
        self._parties = []
        for party, shape in zip(network.parties, get_response_shapes(network), strict=True):
            indices = tuple(axis_indices[list(network.get_table_axes(party))])
            sizes = tuple(network.get_classical_axes(party).values())
            contexts, outputs = np.divmod(np.ravel_multi_index(indices, sizes), shape.output_count)
            self._parties.append(_PartyIndexing(party, shape, contexts, outputs))
        self._parties.sort(key=lambda indexing: indexing.shape.strategy_count)

    def find_best_vertices(self, scores: FloatArray) -> FloatArray:
        """Return [vertices, entries]: the best tables, at most one for each enumerated strategy.

        It is fast for repeated calls, and requires `has_vertex_oracle`.
        """
        responder = self._parties[-1]
        gains = self._support_matrix @ (scores[:, None] * self._response_matrix)
        gains = gains.reshape(-1, *responder.shape)
        best_indices = np.argsort(-gains.max(2).sum(1))[: max(len(scores) // 4, 1)]
        responses = gains[best_indices].argmax(2)
        is_response = responses[:, responder.contexts] == responder.outputs
        vertices: FloatArray = self._support_matrix[best_indices] * is_response
        return vertices

    def find_best_strategy(self, scores: IntArray, deadline: Deadline) -> Strategies:
        """Return one strategy that maximizes `scores @ table`, in exact integer arithmetic.

        The last two parties are solved by branch and bound, and any others are enumerated.

        Raises:
            SolverError: If the problem is too large or the `deadline` passes.
        """
        total_score = np.abs(scores).sum(dtype=float)
        if total_score > _MAX_TOTAL_SCORE:
            raise SolverError(
                f"The sum of |scores| must be at most 2**61, but is {total_score:.3g}."
            )
        # Contexts whose scores are all zero are omitted from the search, and get output 0.
        entries = np.flatnonzero(scores) if total_score else np.zeros(1, np.intp)
        active_contexts = {
            indexing.party: np.unique(indexing.contexts[entries]) for indexing in self._parties
        }
        parties = sorted(
            self._parties,
            key=lambda indexing: (
                indexing.shape.output_count ** len(active_contexts[indexing.party])
            ),
        )
        shape: list[int] = []
        indices: list[IndexArray] = []
        for indexing in parties:
            contexts = active_contexts[indexing.party]
            shape += [len(contexts), indexing.shape.output_count]
            indices += [
                contexts.searchsorted(indexing.contexts[entries]),
                indexing.outputs[entries],
            ]
        _require_score_size(math.prod(shape))
        tensor = np.zeros(shape, np.int64)
        tensor[tuple(indices)] = scores[entries]

        responses = _maximize_score_tensor(tensor, deadline)
        outputs = {}
        for indexing, response in zip(parties, responses, strict=True):
            outputs[indexing.party] = np.zeros(indexing.shape.context_count, np.intp)
            outputs[indexing.party][active_contexts[indexing.party]] = response
        row = np.concatenate([outputs[party] for party in self._network.parties])
        return Strategies(self._network, row[None])

    @cached_property
    def _support_matrix(self) -> FloatArray:
        """[joint strategies of all parties but the last, entries]: 1 where they are consistent."""
        entry_count = self._network.size
        support = np.ones((1, entry_count), bool)
        for indexing in self._parties[:-1]:
            responses = _enumerate_responses(indexing.shape)
            is_consistent = responses[:, indexing.contexts] == indexing.outputs
            support = (support[:, None] & is_consistent).reshape(-1, entry_count)
        return support.astype(float)

    @cached_property
    def _response_matrix(self) -> FloatArray:
        """[entries, (context, output) pairs of the last party]: the one-hot pair of each entry."""
        _, shape, contexts, outputs = self._parties[-1]
        one_hot: FloatArray = np.eye(math.prod(shape))[contexts * shape.output_count + outputs]
        return one_hot


def _enumerate_responses(shape: ResponseShape) -> IndexArray:
    """Return [strategy, context]: all of one party's maps from context to output."""
    strides = shape.output_count ** np.arange(shape.context_count)
    responses: IndexArray = np.arange(shape.strategy_count)[:, None] // strides % shape.output_count
    return responses


def _require_score_size(entry_count: int) -> None:
    if entry_count > _MAX_SCORE_ENTRIES:
        raise SolverError(f"The search needs more than {_MAX_SCORE_ENTRIES:,} scores in memory.")


def _maximize_score_tensor(scores: IntArray, deadline: Deadline) -> list[IndexArray]:
    """Return each party's optimal outputs, for `scores` [context, output, context, output, ...]."""
    if scores.ndim == 2:
        return [scores.argmax(1)]
    # Axis 0 indexes the cases: the joint strategies of the parties enumerated so far.
    scores = scores[None]
    enumerated_responses = []
    while scores.ndim > 5:
        shape = ResponseShape(*scores.shape[1:3])
        _require_score_size(scores.size // math.prod(shape) * shape.strategy_count)
        responses = _enumerate_responses(shape)
        enumerated_responses.append(responses)
        totals = scores[:, 0, responses[:, 0]]
        for context in range(1, shape.context_count):
            totals += scores[:, context, responses[:, context]]
        scores = totals.reshape(-1, *scores.shape[3:])
    case, outputs = _run_branch_and_bound(scores, deadline)
    best_response = scores[case, np.arange(len(outputs)), outputs].sum(0).argmax(1)
    party_outputs = [outputs, best_response]
    for responses in reversed(enumerated_responses):
        case, index = divmod(case, len(responses))
        party_outputs.insert(0, responses[index])
    return party_outputs


def _run_branch_and_bound(scores: IntArray, deadline: Deadline) -> tuple[int, IndexArray]:
    """Return the case and the map a that maximize Σ scores[case, x, a(x), y, b(y)] over all b.

    A node fixes a(x) on a range of contexts. Its upper bound is b's best response to that range
    plus the maximum over the later contexts alone, so those suffixes are solved first (Diviánszky,
    Bene and Vértesi, arXiv:1707.04719). The verifier has its own implementation, on purpose.
    """
    case_count, context_count, output_count = scores.shape[:3]
    terms = np.ascontiguousarray(scores.transpose(1, 4, 0, 2, 3))  # [x, b, case, a, y]
    batch_size = max(1, _BATCH_ENTRIES // math.prod(scores.shape[2:]))
    suffix_maxima = np.full(context_count + 1, np.iinfo(np.int64).min)
    suffix_maxima[-1] = 0
    best_path = np.empty(0, np.intp)
    for first_context in reversed(range(context_count)):
        # A node is a path (its case, then its outputs) and its partial sums [b, node, y].
        stack = [(np.arange(case_count)[:, None], np.zeros_like(terms[0, :, :, 0]))]
        while stack:
            if deadline.is_expired:
                raise SolverError("The time limit passed.")
            paths, sums = stack.pop()
            context = first_context + paths.shape[1] - 1
            sums = sums[:, :, None] + terms[context].take(paths[:, 0], 1)
            sums = sums.reshape(len(sums), -1, sums.shape[-1])
            bounds = sums.max(0).sum(1) + suffix_maxima[context + 1]
            survivors = np.flatnonzero(bounds > suffix_maxima[first_context])
            if not len(survivors):
                continue
            # The highest bounds go on top of the stack.
            survivors = survivors[np.argsort(bounds[survivors], kind="stable")]
            parents, outputs = np.divmod(survivors, output_count)
            paths = np.column_stack([paths[parents], outputs])
            if context + 1 == context_count:
                best_index = bounds[survivors].argmax()
                suffix_maxima[first_context] = bounds[survivors[best_index]]
                best_path = paths[best_index]
                continue
            for start in range(0, len(survivors), batch_size):
                batch = slice(start, start + batch_size)
                stack.append((paths[batch], sums.take(survivors[batch], 1)))
    return int(best_path[0]), best_path[1:]
