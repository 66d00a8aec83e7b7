"""The faces of a family's domain, on which one of its probabilities vanishes.

Nonlocality depends on the orders of magnitude of small probabilities, so the local region meets
these faces in cusps: it contains every deterministic point, but no neighborhood of one. A network
on the parameters alone cannot resolve a cusp, and uniform points never fall into one.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from tfnetlocal.contextuality.tasks.base import Features, RowsTask
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.types import BoolArray, FloatArray, IntArray, Tensor
from tfnetlocal.networks.behavior import Behavior
from tfnetlocal.workflows.family.family import ParameterFamily

# Exceeds the error of a height that is computed in float32, or from rounded parameters.
HEIGHT_TOLERANCE = 2e-5
# Features are linear in a height below this value, and logarithmic above it. Stored posteriors
# depend on it.
_HEIGHT_RESOLUTION = 1e-4


@dataclass(frozen=True)
class _FaceTuning:
    # The polynomial that is fitted to the tables.
    max_degree: int = 12
    max_term_count: int = 128
    min_table_count: int = 64
    max_attempt_count: int = 20_000
    max_residual: float = 1e-7
    # The selection of its entries as faces.
    max_face_count: int = 16
    max_coefficient_sum: float = 100
    search_position_count: int = 4096
    # The projection of positions onto the faces.
    newton_step_count: int = 8
    difference_step: float = 1e-6


_TUNING = _FaceTuning()


class FamilyTask(RowsTask, frozen=True, tag="family"):
    """A family's parameters, with those probabilities that reach 0 within their ranges.

    Attributes:
        exponents: [terms, parameters], of monomials in the parameters scaled to [−1, 1].
        faces: [faces, terms], the coefficients of each such probability. Its value, scaled to a
            maximum of 1, is a row's height above that face.
    """

    exponents: tuple[tuple[int, ...], ...] = ()
    faces: tuple[tuple[float, ...], ...] = ()

    def compute_heights(self, rows: Tensor, xp: ModuleType = np) -> Tensor:
        """[rows, faces]: the height of each row above each face."""
        exponents = np.array(self.exponents, np.float32).reshape(-1, len(self.names))
        faces = np.array(self.faces, np.float32).reshape(len(self.faces), len(exponents))
        return _evaluate_monomials(super().encode(rows, "raw"), exponents, xp) @ faces.T

    def encode(self, rows: Tensor, features: Features, xp: ModuleType = np) -> Tensor:
        parameters = super().encode(rows, features, xp)
        if not self.faces:
            return parameters
        heights = xp.maximum(self.compute_heights(rows, xp), 0)
        magnitudes = xp.arcsinh(heights / _HEIGHT_RESOLUTION) / math.asinh(1 / _HEIGHT_RESOLUTION)
        return xp.concatenate([parameters, 2 * magnitudes - 1], axis=1)

    def is_undefined(self, rows: Tensor, xp: ModuleType = np) -> Tensor:
        if not self.faces:
            return super().is_undefined(rows, xp)
        return xp.any(self.compute_heights(rows, xp) < -HEIGHT_TOLERANCE, axis=1)

    def strip_training_data(self) -> RowsTask:
        return RowsTask(self.names, self.ranges)

    def scale_positions(self, positions: FloatArray) -> FloatArray:
        """The rows at `positions` in the unit cube."""
        low, high = np.array(self.ranges).T
        rows: FloatArray = low + positions * (high - low)
        return rows

    def is_corner(self, positions: FloatArray) -> BoolArray:
        """Whether each position is a corner of the box, or lies on a face for each parameter."""
        is_box_corner = np.isin(positions, (0, 1)).all(1)
        is_on_face = self.compute_heights(self.scale_positions(positions)) < HEIGHT_TOLERANCE
        is_corner: BoolArray = is_box_corner | (is_on_face.sum(1) >= len(self.names))
        return is_corner

    def sample_boundary(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Positions on the faces, edges and corners of the box and of the domain, and near them.

        Gauss–Newton steps move each position to heights, 0 or log-uniform, above a few faces.
        Positions that end outside the domain are included.
        """
        dimension = len(self.names)
        positions = _sample_closed_cube(count, dimension, rng)
        if not self.faces:
            return positions
        ranks = rng.random((count, len(self.faces))).argsort(1)
        is_active = ranks < rng.integers(dimension + 1, size=(count, 1))
        target_heights = _HEIGHT_RESOLUTION ** rng.random(ranks.shape)
        target_heights *= rng.integers(2, size=ranks.shape)
        step_size = _TUNING.difference_step
        for _ in range(_TUNING.newton_step_count):
            heights = self.compute_heights(self.scale_positions(positions))
            shifted_heights = [
                self.compute_heights(self.scale_positions(positions + shift))
                for shift in step_size * np.eye(dimension)
            ]
            jacobians = (np.stack(shifted_heights, 2) - heights[..., None]) / step_size
            inverses = np.linalg.pinv(jacobians * is_active[..., None], rcond=1e-6)
            steps = np.einsum("rpf,rf->rp", inverses, target_heights - heights)
            positions = (positions + steps).clip(0, 1)
        return positions


def create_rows_task(ranges: Mapping[str, list[float]]) -> RowsTask:
    """The task whose columns are the parameters in `ranges`."""
    return RowsTask(tuple(ranges), tuple((low, high) for low, high in ranges.values()))


def find_faces(family: ParameterFamily[Behavior], deadline: Deadline) -> FamilyTask:
    """The family's task, with faces if a polynomial in the parameters reproduces its tables."""
    task = create_rows_task(family.axes)
    rng = np.random.default_rng(0)
    polynomial = _fit_polynomial(family, rng, deadline)
    if polynomial is None:
        return FamilyTask(task.names, task.ranges)
    exponents, coefficients = polynomial
    positions = _sample_closed_cube(_TUNING.search_position_count, len(task.names), rng)
    monomials = _evaluate_monomials(2 * positions - 1, exponents)
    # Adding 0 turns −0.0 into 0.0.
    _, distinct_indices = np.unique(coefficients.round(9) + 0, return_index=True, axis=0)
    excluded_fractions = {}
    for entry_coefficients in coefficients[distinct_indices]:
        values = monomials @ entry_coefficients
        if values.max() > _HEIGHT_RESOLUTION and values.min() < _HEIGHT_RESOLUTION * values.max():
            face = entry_coefficients / values.max()
            if np.abs(face).sum() <= _TUNING.max_coefficient_sum:
                excluded_fractions[tuple((face.round(8) + 0).tolist())] = np.mean(values < 0)
    # Prefer the faces that exclude most of the box.
    faces = sorted(excluded_fractions, key=lambda face: -excluded_fractions[face])
    return FamilyTask(
        task.names,
        task.ranges,
        tuple(map(tuple, exponents.tolist())),
        tuple(faces[: _TUNING.max_face_count]),
    )


def _fit_polynomial(
    family: ParameterFamily[Behavior], rng: np.random.Generator, deadline: Deadline
) -> tuple[IntArray, FloatArray] | None:
    """Exponents [terms, parameters] and coefficients [entries, terms], of the lowest degree."""
    dimension = len(family.axes)
    sample_stream = _sample_tables(family, rng, deadline)
    samples: list[tuple[FloatArray, FloatArray]] = []
    for degree in range(1, _TUNING.max_degree + 1):
        term_count = math.comb(dimension + degree, degree)
        if term_count > _TUNING.max_term_count:
            break
        table_count = max(2 * term_count, _TUNING.min_table_count)
        samples += itertools.islice(sample_stream, table_count - len(samples))
        if len(samples) < table_count or len({table.shape for _, table in samples}) > 1:
            break
        powers = itertools.product(range(degree + 1), repeat=dimension)
        exponents = np.array([power for power in powers if sum(power) <= degree])
        monomials = _evaluate_monomials(np.array([inputs for inputs, _ in samples]), exponents)
        tables = np.array([table.ravel() for _, table in samples])
        coefficients = np.linalg.lstsq(monomials, tables)[0]
        if np.abs(monomials @ coefficients - tables).max() <= _TUNING.max_residual:
            return exponents, coefficients.T
    return None


def _sample_tables(
    family: ParameterFamily[Behavior], rng: np.random.Generator, deadline: Deadline
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Uniform points of the domain, scaled to [−1, 1], with their tables."""
    task = create_rows_task(family.axes)
    for _ in range(_TUNING.max_attempt_count):
        if deadline.is_expired:
            return
        values = family.scale_position(rng.random(len(family.axes)))
        target = family.find_target(values)
        if target is not None:
            yield task.encode(np.array(values), "raw"), target.probabilities


def _sample_closed_cube(count: int, dimension: int, rng: np.random.Generator) -> FloatArray:
    """Positions of which each coordinate is 0 or 1 with probability 1/3."""
    return rng.uniform(-0.25, 1.25, (count, dimension)).clip(0, 1)


def _evaluate_monomials(inputs: Tensor, exponents: Tensor, xp: ModuleType = np) -> Tensor:
    return xp.prod(xp.power(inputs[:, None, :], exponents), axis=2)
