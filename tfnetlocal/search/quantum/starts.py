"""The initial models of a quantum search.

From mixed states and unsharp measurements a descent mostly converges to classical models, so every
initial model is nearly pure.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.core.operators import ComplexArray
from tfnetlocal.core.types import FloatArray
from tfnetlocal.search.quantum.layout import OperatorFactor, QuantumLayout, conjugate_transpose
from tfnetlocal.search.quantum.model import QuantumModel, encode_roots


@dataclass(frozen=True)
class _QuantumStartTuning:
    # The scale of a root's other rows, relative to those that make it pure or projective.
    impurity: float = 0.05
    unsharpness: float = 0.1
    # The smallest ratio of two Schmidt coefficients in a partly entangled state.
    min_schmidt_ratio: float = 0.3
    # Each degenerate model draws one probability that a measurement is deterministic.
    deterministic_probabilities: tuple[float, ...] = (0.0, 0.2, 0.4)
    # The standard deviation of the logarithm of the scale of an effect's root.
    bias: float = 2.0
    # Replaces the eigenvalues that sharpening drops, so that a POVM can always be normalized.
    min_eigenvalue: float = 1e-12


_TUNING = _QuantumStartTuning()


def sample_balanced_model(layout: QuantumLayout, rng: np.random.Generator) -> QuantumModel:
    """Maximally entangled states, measured in random bases divided evenly among the outputs.

    Most Bell inequalities have their optimum near such a model.
    """
    roots = [_sample_source_root(factor, rng) for factor in layout.source_factors]
    roots += [_sample_measurement_roots(factor, rng) for factor in layout.party_factors]
    return QuantumModel.from_roots(layout, roots)


def sample_degenerate_model(layout: QuantumLayout, rng: np.random.Generator) -> QuantumModel:
    """Partly entangled states, and some measurements that have one certain output.

    Descents from balanced models rarely reach optima that ignore the particle for some settings.
    """
    probability = rng.choice(_TUNING.deterministic_probabilities)
    roots = [
        _sample_source_root(factor, rng, min_schmidt_ratio=_TUNING.min_schmidt_ratio)
        for factor in layout.source_factors
    ]
    roots += [
        _sample_measurement_roots(factor, rng, probability) for factor in layout.party_factors
    ]
    return QuantumModel.from_roots(layout, roots)


def sample_projective_weights(layout: QuantumLayout, rng: np.random.Generator) -> list[FloatArray]:
    """Keras weights of a balanced model whose measurements stay projective, with the same ranks.

    With its sources frozen too, a descent cannot reach a deterministic model. It can still make a
    quantum source act as a classical one, by aligning the bases in which the parties measure it.
    A classical source starts as such a measured state: uniform over as many symbols as a particle
    has dimensions.
    """
    symbol_count = min(map(layout.get_size, layout.quantum_sources))
    roots = [
        _sample_source_root(factor, rng, impurity=0)
        if factor.particles
        else (np.arange(factor.axes[0]) < symbol_count).astype(np.complex128)
        for factor in layout.source_factors
    ]
    for party, factor in zip(layout.network.parties, layout.party_factors, strict=True):
        # Divide the outputs evenly over the symbols in use and the rows of the root together.
        source_count = len(layout.get_classical_sources(party))
        *context_shape, output_count = factor.axes[source_count:]
        block_shape = (*[symbol_count] * source_count, factor.dimension)
        outputs = _sample_row_outputs(context_shape, math.prod(block_shape), output_count, rng)
        blocks = np.reshape(outputs, (*context_shape, *block_shape))
        blocks = np.moveaxis(blocks, range(-1 - source_count, -1), range(source_count))
        row_outputs = blocks[
            np.ix_(*(np.arange(n) % symbol_count for n in factor.axes[:source_count]))
        ]
        # A party with no particle has no basis to rotate, so its response must be free to change.
        unsharpness = 0 if factor.particles else _TUNING.unsharpness
        roots.append(
            factor.normalize_roots(_sample_assigned_roots(factor, row_outputs, unsharpness, rng))
        )
    return encode_roots(layout, roots)


def sample_biased_model(layout: QuantumLayout, rng: np.random.Generator) -> QuantumModel:
    """Random pure states, and measurements that strongly favor some outputs.

    Parties without settings need these, so that their classical sources select the measurement.
    """
    roots = [_sample_gaussian_roots(factor, rng) for factor in layout.factors]
    source_count = len(layout.sizes)
    for index, (factor, root) in enumerate(zip(layout.factors, roots, strict=True)):
        if index >= source_count:
            root *= rng.lognormal(sigma=_TUNING.bias, size=(*factor.axes, 1, 1))
        elif factor.particles:
            root[1:] *= _TUNING.impurity
    return QuantumModel.from_roots(layout, roots)


def sharpen_model(model: QuantumModel) -> QuantumModel:
    """A nearby model with pure states and projective measurements: each state keeps its largest
    eigenvalue, and each POVM the d largest eigenvalues of all its effects."""
    roots = []
    for factor, operators in zip(model.layout.factors, model.operators, strict=True):
        eigenvalues, eigenvectors = np.linalg.eigh(operators)
        if factor.particles:
            pooled = eigenvalues.reshape(*factor.axes[:-1], -1)
            rank = factor.dimension if factor.axes else 1
            threshold = np.sort(pooled)[..., -rank, None]
            truncated = np.where(pooled >= threshold, pooled, _TUNING.min_eigenvalue)
            eigenvalues = truncated.reshape(eigenvalues.shape)
        roots.append(np.sqrt(eigenvalues.clip(0))[..., None] * conjugate_transpose(eigenvectors))
    return QuantumModel.from_roots(model.layout, roots)


def _sample_source_root(
    factor: OperatorFactor,
    rng: np.random.Generator,
    *,
    impurity: float = _TUNING.impurity,
    min_schmidt_ratio: float = 1,
) -> ComplexArray:
    """The root of a state near Σ cₖ|k…k⟩, or of random weights for a classical source."""
    root = _sample_gaussian_roots(factor, rng)
    if factor.particles:
        dimension = factor.particles[0]
        is_diagonal = np.ptp(np.indices(factor.particles), axis=0).ravel() == 0
        root *= impurity / dimension
        root[0] = 0
        root[0, is_diagonal] = rng.uniform(min_schmidt_ratio, 1, dimension)
    return root


def _sample_measurement_roots(
    factor: OperatorFactor, rng: np.random.Generator, deterministic_probability: float = 0
) -> ComplexArray:
    """The roots of measurements in random bases, each divided evenly among its outputs or, with
    `deterministic_probability`, assigned to one."""
    *input_shape, output_count = factor.axes
    row_outputs = _sample_row_outputs(input_shape, factor.dimension, output_count, rng)
    is_deterministic = rng.random((*input_shape, 1)) < deterministic_probability
    row_outputs = np.where(is_deterministic, row_outputs[..., :1], row_outputs)
    return _sample_assigned_roots(factor, row_outputs, _TUNING.unsharpness, rng)


def _sample_row_outputs(
    shape: Sequence[int], row_count: int, output_count: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Random outputs [*shape, row_count], whose counts along the last axis differ by at most 1."""
    outputs = rng.permuted(np.tile(np.arange(output_count), (*shape, 1)), axis=-1)
    return rng.permuted(outputs[..., np.arange(row_count) % output_count], axis=-1)


def _sample_assigned_roots(
    factor: OperatorFactor,
    row_outputs: NDArray[np.intp],
    unsharpness: float,
    rng: np.random.Generator,
) -> ComplexArray:
    """Gaussian roots, with each row scaled by `unsharpness` except for its output's root."""
    is_assigned = row_outputs[..., None, :] == np.arange(factor.axes[-1])[:, None]
    return _sample_gaussian_roots(factor, rng) * np.where(is_assigned, 1, unsharpness)[..., None]


def _sample_gaussian_roots(factor: OperatorFactor, rng: np.random.Generator) -> ComplexArray:
    return np.asarray(rng.normal(size=(*factor.shape, 2)) @ [1, 1j])
