"""Networks in which one source feeds every party.

A linear program decides the small ones. With too many strategies to enumerate, inequalities come
from projections of subtables.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from types import EllipsisType
from typing import TypedDict

import numpy as np
from scipy import sparse

from tfnetlocal.certificates.claims import LocalityGoal
from tfnetlocal.certificates.verifier import Claim
from tfnetlocal.core.choices import Effort
from tfnetlocal.core.context import Deadline, RunContext
from tfnetlocal.core.linear_program import solve_linear_program
from tfnetlocal.core.polytope import (
    BoundaryCrossing,
    VertexMixture,
    find_boundary_crossing,
    project_euclidean,
    round_inequality,
)
from tfnetlocal.core.types import FloatArray, IndexArray, IntArray
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.strategies import Strategies, count_strategies, get_response_shapes
from tfnetlocal.search.local.coordinates import NoSignalingBasis
from tfnetlocal.search.local.polytope import (
    COLUMN_GENERATION_TUNING,
    MAX_BASIS_DIMENSION,
    ProjectionIterate,
    iterate_projection,
)

_MAX_STRATEGIES = 1 << 18
_MAX_ENTRIES = 1 << 12
_MAX_SMALL_NONZEROS = 1 << 18
_MAX_DENSE_ENTRIES = 1 << 20
# The limit on the joint strategies, of all parties but one, that the verifier must search.
_MAX_VERIFIED_STRATEGIES: dict[Effort, int] = {"quick": 1 << 24, "normal": 1 << 28, "deep": 1 << 36}


@dataclass(frozen=True)
class _BellTuning:
    # Within this distance of the boundary the solver cannot resolve the side, so both are tried.
    boundary_tolerance: float = 1e-7
    max_simple_denominator: int = 1000
    coarse_scale: int = 10**6
    fine_scale: int = 10**12
    min_weight: float = 1e-15
    # A residual is rounded to an inequality once its margin is this fraction of its norm.
    sufficient_margin: float = 0.2
    converged_margin: float = 0.99
    scales: tuple[int, ...] = (1, 2, 3, 5, 10, 30, 100, 10**3, 10**4, 10**6)
    # The local search that estimates an inequality's bound.
    bound_random_starts: int = 4000
    bound_sweeps: int = 8
    # The fraction of each party's settings that one reduction of the subtable keeps.
    retained_settings_fraction: float = 0.8
    # A table too large to match is fitted for only this many rounds, to rank its settings.
    ranking_rounds: int = 6


_TUNING = _BellTuning()


class BellEvidence(TypedDict):
    """The Bell inequality of a certificate. `coefficients` is nested like the table."""

    coefficients: list[object]
    bound: int


def is_within_limits(network: Network) -> bool:
    """Whether `BellProgram` can enumerate the strategies of `network`."""
    return count_strategies(network) <= _MAX_STRATEGIES and network.size <= _MAX_ENTRIES


def is_small(network: Network) -> bool:
    """Whether enumerating all strategies takes about a second at most."""
    nonzero_count = count_strategies(network) * math.prod(network.settings.values())
    return is_within_limits(network) and nonzero_count <= _MAX_SMALL_NONZEROS


class BellProgram:
    """Intersects the ray from the uniform table through the goal with the polytope's boundary."""

    FAILURE_MESSAGE = "the target is within rounding of the local set's boundary"

    def __init__(self, claim: Claim, goal: LocalityGoal, deadline: Deadline) -> None:
        self._claim = claim
        self._goal = goal
        self._deadline = deadline
        network = claim.network
        self._strategies = Strategies.enumerate_all(network)
        self._vertex_matrix = self._strategies.build_table_matrix()
        # The strategies in which each party has at most one nonzero output span all the others.
        nonzero_counts = [
            np.count_nonzero(outputs, 1) for outputs in self._strategies.split_by_party()
        ]
        self._spanning_indices = np.flatnonzero(np.max(nonzero_counts, 0) <= 1)
        self._uniform = np.full(network.size, 1 / math.prod(network.outputs.values()))
        offsets = self._vertex_matrix[:, self._spanning_indices].toarray() - self._uniform[:, None]
        singular_vectors, singular_values, _ = np.linalg.svd(offsets, full_matrices=False)
        self._basis: FloatArray = singular_vectors[:, singular_values > 1e-9]
        self._target = self._uniform + self._project_onto_span(goal.table.ravel() - self._uniform)
        self._crossing = self._find_crossing(self._uniform, max_step=2)

    def propose_inequalities(self) -> Iterator[BellEvidence]:
        """Yield the facet that the ray crosses, then the inequality with the largest margin."""
        facet = self._crossing.normal
        if self._crossing.step > 1 + _TUNING.boundary_tolerance or not np.any(facet):
            return
        # Of the forms that agree on all no-signaling tables, the projection is the correlator form.
        yield from self._round_to_integers(self._project_onto_span(facet))
        if self._claim.radius > _TUNING.boundary_tolerance:
            coefficients = self._maximize_margin()
            if np.any(coefficients):
                yield from self._round_to_integers(coefficients)

    def find_mixture(self) -> VertexMixture[Strategies] | None:
        """Return a sparse mixture of strategies that matches the goal, if there is one."""
        if self._crossing.step < 1 - _TUNING.boundary_tolerance:
            return None
        if self._goal.is_region:
            # Positive weights on a spanning set allow corrections toward every table of the region.
            center = self._vertex_matrix[:, self._spanning_indices].mean(1)
            step, weights, _ = self._find_crossing(center, max_step=2)
            weights[self._spanning_indices] += max(step - 1, 0) / len(self._spanning_indices)
        else:
            if math.prod(self._vertex_matrix.shape) <= _MAX_DENSE_ENTRIES:
                weights = np.ones(len(self._strategies))
            else:
                weights = self._find_crossing(self._uniform, max_step=1).weights
            # Least squares reaches machine precision, and finds weights that HiGHS rounds to 0.
            columns = weights > 0
            vertices = self._vertex_matrix[:, columns].toarray().T
            weights[columns] = project_euclidean(vertices, self._goal.table.ravel())
        support = weights > _TUNING.min_weight
        return VertexMixture(self._strategies[support], weights[support] / weights[support].sum())

    def _round_to_integers(self, coefficients: FloatArray) -> Iterator[BellEvidence]:
        """Yield small integers first, if the ratios of `coefficients` are simple fractions."""
        denominators = [
            Fraction(ratio).limit_denominator(_TUNING.max_simple_denominator).denominator
            for ratio in coefficients / np.abs(coefficients).max()
        ]
        for scale in (min(math.lcm(*denominators), _TUNING.coarse_scale), _TUNING.fine_scale):
            integers = round_inequality(coefficients, scale)
            yield BellEvidence(
                coefficients=integers.reshape(self._claim.network.shape).tolist(),
                bound=int((integers @ self._vertex_matrix.astype(np.int64)).max()),
            )

    def _find_crossing(self, start: FloatArray, max_step: float) -> BoundaryCrossing:
        return find_boundary_crossing(
            self._vertex_matrix, start, self._target, max_step=max_step, deadline=self._deadline
        )

    def _maximize_margin(self) -> FloatArray:
        """Return the dual solution for the L∞ distance from the claim's table to the polytope."""
        entry_count, strategy_count = self._vertex_matrix.shape
        table = self._claim.table.astype(float).ravel()
        ones = np.ones((entry_count, 1))
        matrix = sparse.block_array([[self._vertex_matrix, -ones], [-self._vertex_matrix, -ones]])
        solution = solve_linear_program(
            np.append(np.zeros(strategy_count), 1),
            inequalities=(matrix, np.append(table, -table)),
            equalities=(np.append(np.ones(strategy_count), 0)[None], [1]),
            deadline=self._deadline,
        )
        return solution.inequality_duals[:entry_count] - solution.inequality_duals[entry_count:]

    def _project_onto_span(self, direction: FloatArray) -> FloatArray:
        """Project onto the directions within the polytope's affine hull."""
        projection: FloatArray = self._basis @ (self._basis.T @ direction)
        return projection


class LargeBellProver:
    """Projects the goal onto the local polytope, until a mixture matches or an inequality fails."""

    FAILURE_MESSAGE = "neither a model nor a violated inequality was found"

    def __init__(self, claim: Claim, goal: LocalityGoal, context: RunContext) -> None:
        self._claim = claim
        self._goal = goal
        self._context = context
        self._full_table_mixture: VertexMixture[Strategies] | None = None

    def propose_inequalities(self) -> Iterator[BellEvidence]:
        """Yield candidates, each with the best value that local search finds as its bound.

        While the exact bound would take too long, the settings of least residual are dropped.
        """
        network = self._claim.network
        yield from _propose_chsh_inequality(network, self._goal.table)
        settings = [np.arange(shape.context_count) for shape in get_response_shapes(network)]
        while not self._context.deadline.is_expired:
            subtable = _Subtable(network, settings)
            iterate = self._project_subtable(subtable)
            if self._full_table_mixture is None:
                self._full_table_mixture = iterate.mixture
            if iterate.is_match:
                return
            if subtable.verified_strategy_count <= _MAX_VERIFIED_STRATEGIES[self._context.effort]:
                yield from self._round_to_integers(subtable, iterate)
                return
            settings = subtable.select_settings(iterate.residual)

    def find_mixture(self) -> VertexMixture[Strategies] | None:
        """Return the closest mixture to the full table that `propose_inequalities` found."""
        return self._full_table_mixture

    def _project_subtable(self, subtable: _Subtable) -> ProjectionIterate:
        """Iterate until the residual separates the claim from the polytope, or rounds run out."""
        basis = subtable.basis
        max_rounds = _TUNING.ranking_rounds
        if basis.dimension <= MAX_BASIS_DIMENSION:
            max_rounds = COLUMN_GENERATION_TUNING.max_rounds[self._context.effort]
        radius = float(self._claim.radius)
        iterates = iterate_projection(
            basis,
            self._goal.table[subtable.index],
            self._context.rng,
            lambda: self._context.deadline.is_expired,
        )
        for iterate in itertools.islice(iterates, max_rounds):
            norm = max(iterate.distance, COLUMN_GENERATION_TUNING.match_distance)
            # An error of `radius` in each entry reduces the margin by at most this.
            margin_error = radius * np.abs(basis.to_table(iterate.residual)).sum() / norm
            sufficient_margin = _TUNING.sufficient_margin * norm + margin_error
            if iterate.margin > min(sufficient_margin, _TUNING.converged_margin * norm):
                break
        return iterate

    def _round_to_integers(
        self, subtable: _Subtable, iterate: ProjectionIterate
    ) -> Iterator[BellEvidence]:
        """Yield the roundings of the residual that the goal violates, smallest integers first."""
        if iterate.margin <= 0:
            return
        basis = subtable.basis
        direction = basis.to_table(iterate.residual)
        for scale in _TUNING.scales:
            integers = round_inequality(direction, scale)
            starts = iterate.mixture.vertices + Strategies.sample_uniform(
                basis.network, _TUNING.bound_random_starts, self._context.rng
            )
            *_, (_, values) = basis.iterate_best_responses(
                starts, basis.to_coordinates(integers), _TUNING.bound_sweeps
            )
            coefficients = np.zeros(self._claim.network.shape, np.int64)
            coefficients[subtable.index] = integers.reshape(coefficients[subtable.index].shape)
            yield from _propose_if_violated(self._goal.table, coefficients, round(values.max()))


class _Subtable:
    """The restriction of a table to a subset of each party's `settings`.

    Attributes:
        index: Selects the subtable's entries from the full table.
        verified_strategy_count: The number of joint strategies that the verifier would search.
    """

    def __init__(self, network: Network, settings: Sequence[IndexArray]) -> None:
        self._settings = settings
        party_settings = dict(zip(network.parties, settings, strict=True))
        grid = np.ix_(*(party_settings[party] for party in network.settings))
        self.index: tuple[EllipsisType | IndexArray, ...] = (..., *grid)
        setting_counts = {party: len(indices) for party, indices in party_settings.items()}
        subnetwork = network.resized({}, setting_counts)
        self.basis = NoSignalingBasis(subnetwork)
        strategy_counts = [shape.strategy_count for shape in get_response_shapes(subnetwork)]
        self.verified_strategy_count = math.prod(strategy_counts) // max(strategy_counts)

    def select_settings(self, residual: FloatArray) -> list[IndexArray]:
        """Return fewer settings for each party: those on which `residual` is largest."""
        squares = (self.basis.to_table(residual) ** 2).reshape(-1, *map(len, self._settings))
        selected = []
        for axis, settings in enumerate(self._settings, 1):
            squared_norms = np.moveaxis(squares, axis, 0).reshape(len(settings), -1).sum(1)
            count = max(1, int(_TUNING.retained_settings_fraction * len(settings)))
            selected.append(settings[np.sort(np.argsort(-squared_norms)[:count])])
        return selected


def _propose_chsh_inequality(network: Network, table: FloatArray) -> Iterator[BellEvidence]:
    """Yield the most violated CHSH inequality over two parties' one-versus-rest observables."""
    if len(network.parties) != 2 or len(network.settings) != 2:
        return
    shape_a, shape_b = get_response_shapes(network)
    signs_a = 2 * np.eye(shape_a.output_count, dtype=int) - 1
    signs_b = 2 * np.eye(shape_b.output_count, dtype=int) - 1
    correlators = np.einsum("ia,abxy,jb->xiyj", signs_a, table, signs_b, optimize=True)
    rows = correlators.reshape(math.prod(shape_a), math.prod(shape_b))
    chsh_values = [np.abs(row + rows).max(1) + np.abs(row - rows).max(1) for row in rows]
    first_row, second_row = np.unravel_index(np.argmax(chsh_values), (len(rows), len(rows)))
    coefficients = np.zeros(network.shape, np.int64)
    for sign in (1, -1):
        combination = rows[first_row] + sign * rows[second_row]
        column = np.abs(combination).argmax()
        y, b = divmod(column, shape_b.output_count)
        for row, row_sign in ((first_row, 1), (second_row, sign)):
            x, a = divmod(row, shape_a.output_count)
            weight = row_sign if combination[column] > 0 else -row_sign
            coefficients[..., x, y] += weight * np.outer(signs_a[a], signs_b[b])
    yield from _propose_if_violated(table, coefficients, 2)


def _propose_if_violated(
    table: FloatArray, coefficients: IntArray, bound: int
) -> Iterator[BellEvidence]:
    if np.sum(coefficients * table) > bound:
        yield BellEvidence(coefficients=coefficients.tolist(), bound=bound)
