"""The matrices that are positive semidefinite in every inflation, block-diagonalized by symmetry.

For each square, and each value of its shared variables, q(left, right) is a mean of products of a
vector with itself (Razborov, J. Symbolic Logic 72, 1239). The matrix commutes with the symmetries
that fix that value, so it decomposes into small blocks, many of them equal (Gatermann and Parrilo,
J. Pure Appl. Algebra 192, 95). Of equal blocks, only one is stored.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfnetlocal.certificates.inflation.config import SOLVER_CONFIG
from tfnetlocal.certificates.inflation.group import AssignmentOrbits, check_deadline
from tfnetlocal.certificates.inflation.inflated import InflationSquare
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.types import FloatArray, IndexArray


class MomentMatrix(NamedTuple):
    """One square, for one value of its shared variables.

    Attributes:
        shared_index: The joint index of that value.
        orbit_size: The number of values in its orbit.
        permutations: The permutations of the rows that leave the matrix unchanged.
        marginal_map: The map from the unknowns to the first row in each orbit of the rows.
        bases: For each block, its rows as combinations of the matrix's, and its multiplicity.
    """

    square: InflationSquare
    shared_index: int
    orbit_size: int
    permutations: IndexArray
    marginal_map: sparse.csr_array
    bases: list[tuple[sparse.csc_array, int]]


class SemidefiniteBlocks:
    """The map from the unknowns to the blocks' lower triangles, and the cone that they lie in."""

    def __init__(
        self, orbits: AssignmentOrbits, squares: Sequence[InflationSquare], deadline: Deadline
    ) -> None:
        self._inflated = orbits.inflated
        self._unknown_count = len(orbits)
        self.matrices: list[MomentMatrix] = []
        rng = np.random.default_rng(0)
        reductions = [sparse.csr_array((0, 0))]
        diagonal_indices = [np.zeros((2, 0), np.intp)]
        offset = 0
        for square in squares:
            for matrix in _generate_matrices(orbits, square, rng):
                check_deadline(deadline)
                self.matrices.append(matrix)
                reduction, matrix_diagonal_indices = self._reduce_matrix(matrix)
                reductions.append(reduction)
                diagonal_indices.append(offset + matrix_diagonal_indices)
                offset += reduction.shape[1]
        marginal_maps = [sparse.csr_array((0, len(orbits)))]
        marginal_maps += [matrix.marginal_map for matrix in self.matrices]
        self._marginal_map = sparse.vstack(marginal_maps, format="csr")
        self._reduction = sparse.block_diag(reductions, format="csr")
        self._diagonal_indices = np.hstack(diagonal_indices)
        sizes = [basis.shape[1] for matrix in self.matrices for basis, _ in matrix.bases]
        starts = np.cumsum([0, *(size * (size + 1) // 2 for size in sizes)])[:-1]
        self._triangles = {size: _index_lower_triangle(size) for size in sizes}
        # For each size, the indices of its blocks' entries: NumPy then takes them in one call.
        self._entry_indices = {
            size: starts[np.equal(sizes, size), None] + np.arange(len(lower_indices))
            for size, (lower_indices, _) in self._triangles.items()
        }
        self._is_large = sum(size**3 for size in sizes) >= SOLVER_CONFIG.min_parallel_work
        self.identity = np.concatenate([[], *(self._triangles[size][1] == 1 for size in sizes)])

    def apply(self, unknowns: FloatArray) -> FloatArray:
        entries: FloatArray = self._reduction @ (self._marginal_map @ unknowns)
        return entries

    def apply_adjoint(self, entries: FloatArray) -> FloatArray:
        unknowns: FloatArray = self._marginal_map.T @ (self._reduction.T @ entries)
        return unknowns

    def estimate_densities(self, unknowns: FloatArray) -> FloatArray:
        """For each entry, the geometric mean of its row's and its column's diagonal densities."""
        means: FloatArray = np.sqrt((self._marginal_map @ unknowns)[self._diagonal_indices].prod(0))
        return means

    def project_onto_cone(self, entries: FloatArray, pool: Executor) -> FloatArray:
        """The nearest blocks that are positive semidefinite. Large ones are computed in `pool`."""

        def project_blocks(size: int) -> FloatArray:
            lower_indices, weights = self._triangles[size]
            factors = self._factor_positive_parts(size, entries[self._entry_indices[size]])
            blocks = (factors @ factors.mT).reshape(len(factors), -1)
            return np.asarray(blocks[:, lower_indices] * weights)

        projection = np.empty_like(entries)
        sizes = sorted(self._entry_indices, reverse=True)
        map_sizes = pool.map if self._is_large else map
        for size, triangles in zip(sizes, map_sizes(project_blocks, sizes), strict=True):
            projection[self._entry_indices[size]] = triangles
        return projection

    def compute_factors(self, entries: FloatArray) -> list[FloatArray]:
        """For each matrix, a factor L with its longest columns first, such that
        `compute_factor_gradient` equals `apply_adjoint` of the positive part of `entries`.

        Products of different blocks' rows vanish in the mean over the symmetries, so the blocks
        can share L's columns.
        """
        factors = []
        start = 0
        for matrix in self.matrices:
            row_count = matrix.permutations.shape[1]
            factor = np.zeros((row_count, max(basis.shape[1] for basis, _ in matrix.bases)))
            for basis, multiplicity in matrix.bases:
                size = basis.shape[1]
                end = start + size * (size + 1) // 2
                block_factor = self._factor_positive_parts(size, entries[None, start:end])[
                    0, :, ::-1
                ]
                factor[:, : block_factor.shape[1]] += basis @ block_factor * multiplicity**0.25
                start = end
            shared_count = self._inflated.count_values(matrix.square.shared)
            orbit_fraction = self._compute_orbit_fraction(matrix)
            factors.append(factor * math.sqrt(row_count * shared_count * math.sqrt(orbit_fraction)))
        return factors

    def compute_factor_gradient(self, factors: Sequence[FloatArray]) -> FloatArray:
        """The gradient of the mean of (LLᵀ)[left, right], each at its own shared value only."""
        gradient = np.zeros(self._unknown_count)
        for matrix, factor in zip(self.matrices, factors, strict=True):
            representatives, orbit_sizes = np.unique(matrix.permutations.min(0), return_counts=True)
            rows = sum(
                factor[permutation[representatives]] @ factor[permutation].T
                for permutation in matrix.permutations
            )
            value_count = self._inflated.count_values(matrix.square.shared) * len(factor) ** 2
            total = matrix.marginal_map.T @ np.ravel(rows * orbit_sizes[:, None])
            gradient += total / (value_count * len(matrix.permutations))
        return gradient

    def _compute_orbit_fraction(self, matrix: MomentMatrix) -> float:
        return matrix.orbit_size / self._inflated.count_values(matrix.square.shared)

    def _reduce_matrix(self, matrix: MomentMatrix) -> tuple[sparse.csr_array, IndexArray]:
        """The map from the representative rows of `matrix` to its blocks' triangles, and for each
        of their entries the indices of the diagonal entries of its row and of its column."""
        row_count = matrix.permutations.shape[1]
        representatives, row_orbits = np.unique(matrix.permutations.min(0), return_inverse=True)
        reductions = []
        diagonal_indices = []
        for basis, multiplicity in matrix.bases:
            column_orbits = row_orbits[basis.indices[basis.indptr[:-1]]]
            weight = math.sqrt(self._compute_orbit_fraction(matrix) * multiplicity) / row_count
            reduction = _build_block_reduction(
                basis, column_orbits, matrix.permutations, representatives, row_orbits
            )
            reductions.append(weight * reduction)
            indices = column_orbits * row_count + representatives[column_orbits]
            diagonal_indices.append(indices[np.array(np.tril_indices(len(column_orbits)))])
        return sparse.vstack(reductions, format="csr"), np.hstack(diagonal_indices)

    def _factor_positive_parts(self, size: int, triangles: FloatArray) -> FloatArray:
        """For each block, the eigenvectors of its positive part, times their eigenvalues' roots."""
        lower_indices, weights = self._triangles[size]
        blocks = np.zeros((len(triangles), size * size))
        blocks[:, lower_indices] = triangles / weights
        eigenvalues, eigenvectors = np.linalg.eigh(blocks.reshape(-1, size, size))
        start = size - (eigenvalues > 0).sum(1).max()
        factors: FloatArray = eigenvectors[..., start:] * np.sqrt(
            eigenvalues[:, None, start:].clip(0)
        )
        return factors


def _index_lower_triangle(size: int) -> tuple[IndexArray, FloatArray]:
    """The flat indices of a lower triangle, and weights that give it the whole matrix's norm."""
    rows, columns = np.tril_indices(size)
    return rows * size + columns, np.where(rows == columns, 1, math.sqrt(2))


def _generate_matrices(
    orbits: AssignmentOrbits, square: InflationSquare, rng: np.random.Generator
) -> Iterator[MomentMatrix]:
    _, shared, left, right = square
    group = orbits.group.find_stabilizer(shared, left, right)
    size = orbits.inflated.count_values(left)
    random_unknowns = (1 + rng.random(len(orbits))) * orbits.sqrt_weights
    all_permutations, permutation_indices = np.unique(
        group.compute_images(left), axis=0, return_inverse=True
    )
    for shared_index, orbit_size in zip(*group.find_orbits(shared), strict=True):
        shared_indices = np.array([shared_index])
        fixes_value = group.compute_images(shared, shared_indices)[:, 0] == shared_index
        permutations = all_permutations[np.unique(permutation_indices[fixes_value])]
        representatives = np.unique(permutations.min(0))
        marginal_map = orbits.build_marginal_map(
            (shared, shared_indices), (left, representatives), (right, None)
        )
        if not marginal_map.nnz:
            continue
        # The matrix of random unknowns shows which rows are zero, and which blocks are equal.
        sample = np.empty((size, size))
        rows = (marginal_map @ random_unknowns).reshape(-1, size)
        for permutation in permutations:
            sample[np.ix_(permutation[representatives], permutation)] = rows
        if bases := _find_block_bases(permutations, sample, rng):
            yield MomentMatrix(
                square, int(shared_index), int(orbit_size), permutations, marginal_map, bases
            )


def find_eigenspaces(
    permutations: IndexArray, rng: np.random.Generator, signs: IndexArray | int = 1
) -> list[sparse.csc_array]:
    """The eigenspaces of a random symmetric sum of `permutations`, whose entries have `signs`.

    Every matrix that commutes with the permutations maps each eigenspace to itself. Each vector
    lies within one orbit of the rows, so the bases are sparse.
    """
    weights = np.broadcast_to(rng.normal(size=(len(permutations), 1)) * signs, permutations.shape)
    row_representatives = permutations.min(0)
    rows_by_orbit = np.argsort(row_representatives, kind="stable")
    eigenvalues = []
    eigenvectors = []
    for representative in np.unique(row_representatives):
        rows = np.flatnonzero(row_representatives == representative)
        random_sum = np.zeros((len(rows),) * 2)
        images = np.searchsorted(rows, permutations[:, rows])
        np.add.at(random_sum, (images, np.arange(len(rows))), weights[:, rows])
        values, vectors = np.linalg.eigh(random_sum + random_sum.T)
        eigenvalues += values.tolist()
        eigenvectors.append(sparse.csr_array(vectors))
    basis = sparse.block_diag(eigenvectors, "csr")[np.argsort(rows_by_orbit)].tocsc()
    order = np.argsort(eigenvalues)
    is_new = np.diff(np.take(eigenvalues, order)) > SOLVER_CONFIG.eigenvalue_tolerance
    return [basis[:, columns] for columns in np.split(order, 1 + np.flatnonzero(is_new))]


def _find_block_bases(
    permutations: IndexArray, sample: FloatArray, rng: np.random.Generator
) -> list[tuple[sparse.csc_array, int]]:
    """One eigenspace for each distinct block of `sample`, without its zero rows."""
    tolerance = SOLVER_CONFIG.eigenvalue_tolerance
    distinct_blocks: list[tuple[sparse.csc_array, float, int]] = []
    for eigenspace in find_eigenspaces(permutations, rng):
        first_rows = eigenspace.indices[eigenspace.indptr[:-1]]
        basis = eigenspace[:, sample.diagonal()[first_rows] > 0]
        norm = float(np.linalg.norm(basis.T @ sample) / (np.linalg.norm(sample) or 1))
        for index, (other_basis, other_norm, multiplicity) in enumerate(distinct_blocks):
            if other_basis.shape == basis.shape and abs(norm - other_norm) < tolerance * other_norm:
                distinct_blocks[index] = (other_basis, other_norm, multiplicity + 1)
                break
        else:
            if norm > tolerance:
                distinct_blocks.append((basis, norm, 1))
    return [(basis, multiplicity) for basis, _, multiplicity in distinct_blocks]


def _build_block_reduction(
    basis: sparse.csc_array,
    column_orbits: IndexArray,
    permutations: IndexArray,
    representatives: IndexArray,
    row_orbits: IndexArray,
) -> sparse.csr_array:
    """The map from the representative rows of a matrix M to the triangle of UᵀMU, for the basis U.

    (UᵀMU)[a, b] = Σⱼ M[i, j] · Σₕ U[h·i, a] U[h·j, b] / (the number of permutations h that fix
    i), where i represents the orbit that contains the support of column a.
    """
    size, block_size = basis.shape
    dense_basis = basis.toarray()
    support_columns, support_rows = np.nonzero(column_orbits[:, None] == row_orbits)
    column_representatives = representatives[column_orbits]
    images = permutations[:, column_representatives]
    stabilizer_orders = (images == column_representatives).sum(0)
    weights = dense_basis[images, np.arange(block_size)] / stabilizer_orders
    products = weights.T @ dense_basis[permutations[:, support_rows], support_columns]
    is_lower = support_columns <= np.arange(block_size)[:, None]
    rows, support_indices = np.nonzero(is_lower & (np.abs(products) > 1e-13))
    columns = support_columns[support_indices]
    entries = products[rows, support_indices] * np.where(rows == columns, 1, math.sqrt(2))
    triangle_indices = rows * (rows + 1) // 2 + columns
    matrix_indices = column_orbits[rows] * size + support_rows[support_indices]
    shape = (block_size * (block_size + 1) // 2, len(representatives) * size)
    return sparse.csr_array((entries, (triangle_indices, matrix_indices)), shape)
