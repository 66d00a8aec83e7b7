"""Orthonormal coordinates of a Bell test's no-signaling tables, and best responses in them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tfnetlocal.core.types import FloatArray, IndexArray, IntArray
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.strategies import Strategies, get_response_shapes


class NoSignalingBasis:
    """A basis in which a deterministic strategy is the outer product of a vector for each party.

    The network must have two or more parties, none of which has a parent.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._response_shapes = get_response_shapes(network)
        self._party_bases = []  # for each party, [setting and output, coordinate]
        for setting_count, output_count in self._response_shapes:
            row_count = setting_count * output_count
            contrasts = np.linalg.svd(np.ones((1, output_count)))[2][1:].T
            constant = np.full((row_count, 1), row_count**-0.5)
            basis = np.hstack([constant, np.kron(np.eye(setting_count), contrasts)])
            self._party_bases.append(basis)
        self._shape = [basis.shape[1] for basis in self._party_bases]
        self.dimension = math.prod(self._shape)

    def to_coordinates(self, table: FloatArray | IntArray) -> FloatArray:
        """Return the coordinates of the no-signaling part of `table`."""
        setting_counts, output_counts = zip(*self._response_shapes, strict=True)
        party_count = len(setting_counts)
        # Each party's setting axis, followed by its output axis.
        axes = np.arange(2 * party_count).reshape(2, party_count)[::-1].T.ravel()
        array = np.asarray(table, float).reshape(*output_counts, *setting_counts).transpose(axes)
        for basis in self._party_bases:
            array = array.reshape(len(basis), -1).T @ basis
        return array.ravel()

    def to_table(self, coordinates: FloatArray) -> FloatArray:
        array = coordinates
        for basis in self._party_bases:
            array = array.reshape(basis.shape[1], -1).T @ basis.T
        array = array.reshape(np.ravel(self._response_shapes))
        axes = np.arange(array.ndim)
        return array.transpose(*axes[1::2], *axes[::2]).reshape(self.network.shape)

    def factorize_strategies(self, strategies: Strategies) -> tuple[FloatArray, FloatArray]:
        """Return two matrices whose row-wise outer products are the strategies' coordinates."""
        *first_vectors, last_vectors = self._encode_parties(strategies)
        return compute_row_products(first_vectors), last_vectors

    def iterate_best_responses(
        self, strategies: Strategies, direction: FloatArray, sweep_count: int
    ) -> Iterator[tuple[Strategies, FloatArray]]:
        """Increase coordinates · `direction` by letting each party in turn play its best response.

        Yields the strategies and their values after each update. This is a local search for
        networks too large for `StrategyOracle`, and need not reach the maximum.
        """
        outputs = strategies.split_by_party()
        vectors = self._encode_parties(strategies)
        for _ in range(sweep_count):
            for index, basis in enumerate(self._party_bases):
                party_last = np.moveaxis(direction.reshape(self._shape), index, -1)
                other_vectors = compute_row_products(vectors[:index] + vectors[index + 1 :])
                gradients = other_vectors @ party_last.reshape(-1, self._shape[index])
                scores = (gradients @ basis.T).reshape(-1, *self._response_shapes[index])
                outputs[index] = scores.argmax(2)
                vectors[index] = self._encode_outputs(index, outputs[index])
                values = (gradients * vectors[index]).sum(1)
                yield Strategies(self.network, np.hstack(outputs)), values

    def _encode_parties(self, strategies: Strategies) -> list[FloatArray]:
        party_outputs = strategies.split_by_party()
        return [self._encode_outputs(index, outputs) for index, outputs in enumerate(party_outputs)]

    def _encode_outputs(self, party_index: int, outputs: IndexArray) -> FloatArray:
        """Return one party's vectors [strategy, coordinate] for `outputs` [strategy, setting]."""
        one_hot = np.eye(self._response_shapes[party_index].output_count)[outputs]
        vectors: FloatArray = one_hot.reshape(len(outputs), -1) @ self._party_bases[party_index]
        return vectors


def compute_row_products(matrices: Sequence[FloatArray]) -> FloatArray:
    """Return the flattened outer product of corresponding rows (the Khatri–Rao product)."""
    product = matrices[0]
    for matrix in matrices[1:]:
        product = (product[:, :, None] * matrix[:, None]).reshape(len(product), -1)
    return product
