"""The n-cycle: observables B₀ … Bₙ₋₁ = ±1, measured in neighboring pairs.

Its tables are fixed by a row of 2n moments: the means ⟨Bᵢ⟩, then the correlators ⟨BᵢBᵢ₊₁⟩.
Functions with an `xp` argument also run on tensors, given `keras.ops` in place of NumPy.
"""

from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfnetlocal.core.context import capture_interrupt
from tfnetlocal.core.errors import InputError, require_integer
from tfnetlocal.core.types import BoolArray, FloatArray, IntArray, Tensor

MIN_CYCLE_LENGTH = 3
MAX_CYCLE_LENGTH = 12
# The largest negative part of a probability when moments are rounded to three decimals.
_ROUNDING_TOLERANCE = 4e-4
# A violation this small is floating-point noise.
ZERO_TOLERANCE = 1e-9
# The first outcome, the second and their product, for the outcomes ++, +−, −+, −−.
_OUTCOME_SIGNS = np.array([[1.0, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
_MAX_BLOCK_ENTRIES = 1 << 17
_SAMPLE_BLOCK_SIZE = 1 << 14


def require_cycle_length(n: object) -> int:
    return require_integer("The length of the cycle", n, MIN_CYCLE_LENGTH, MAX_CYCLE_LENGTH)


def list_moment_names(n: int) -> list[str]:
    return [f"{kind}{i}" for kind in "mc" for i in range(n)]


def to_tables(moments: Tensor, xp: ModuleType = np) -> Tensor:
    """Convert moments [..., 2n] to probabilities [..., n, 4] of ++, +−, −+, −− in each context.

    >>> to_tables(np.array([0, 0, 0, 1, 1, -1]))[2]
    array([0. , 0.5, 0.5, 0. ])
    """
    means, correlators = xp.split(moments, 2, axis=-1)
    next_means = xp.roll(means, -1, axis=-1)
    columns = [
        1 + a * means + b * next_means + c * correlators for a, b, c in _OUTCOME_SIGNS.T.tolist()
    ]
    return xp.stack(columns, axis=-1) / 4


def from_tables(tables: ArrayLike) -> FloatArray:
    """Convert probabilities [..., n, 4] to moments [..., 2n], averaging each mean's contexts."""
    first, second, correlators = np.moveaxis(np.asarray(tables, float) @ _OUTCOME_SIGNS.T, -1, 0)
    return np.concatenate([(first + np.roll(second, 1, axis=-1)) / 2, correlators], axis=-1)


def find_odd_signs(correlators: FloatArray) -> FloatArray:
    """The signs γᵢ, an odd number of them negative, that maximize Σ γᵢ⟨BᵢBᵢ₊₁⟩."""
    signs = np.where(correlators < 0, -1.0, 1.0)
    is_smallest = np.abs(correlators).argmin(-1, keepdims=True) == np.arange(signs.shape[-1])
    return np.where(is_smallest & (signs.prod(-1, keepdims=True) > 0), -signs, signs)


def compute_violation(moments: ArrayLike) -> FloatArray:
    """max Σ γᵢ⟨BᵢBᵢ₊₁⟩ − (n − 2), positive exactly for contextual rows.

    Araújo, Quintino, Budroni, Terra Cunha and Cabello, Phys. Rev. A 88, 022118 (2013).

    >>> float(compute_violation([0, 0, 0, 0, 1, 1, 1, -1]))  # the PR box
    2.0
    """
    _, correlators = np.split(np.asarray(moments, float), 2, axis=-1)
    left_side: FloatArray = (find_odd_signs(correlators) * correlators).sum(-1)
    bound: int = correlators.shape[-1] - 2
    return left_side - bound


def is_contextual(moments: ArrayLike) -> BoolArray:
    return compute_violation(moments) > ZERO_TOLERANCE


def is_in_range(rows: Tensor, xp: ModuleType = np) -> Tensor:
    """Whether each row's entries all lie in [−1, 1], to single precision. NaN does not."""
    return xp.all(xp.abs(rows) <= 1 + 1e-6, axis=-1)


def is_valid(rows: Tensor, xp: ModuleType = np) -> Tensor:
    """Whether each row's probabilities are non-negative, up to `_ROUNDING_TOLERANCE`."""
    is_non_negative = xp.all(to_tables(rows, xp) >= -_ROUNDING_TOLERANCE, axis=(-2, -1))
    return xp.logical_and(is_in_range(rows, xp), is_non_negative)


def to_row_matrix(rows: ArrayLike) -> FloatArray:
    """Convert one row or many to a matrix."""
    try:
        matrix = np.atleast_2d(np.asarray(rows, float))
    except (TypeError, ValueError) as error:
        raise InputError(f"The rows must hold numbers, but: {error}.") from None
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"The rows must form a matrix, but have shape {matrix.shape}.")
    return matrix


def require_moments(rows: ArrayLike, lines: IntArray | None = None) -> FloatArray:
    """Validate `rows` as moments [rows, 2n]. Errors cite `lines`, the rows' line numbers."""
    matrix = to_row_matrix(rows)
    n, remainder = divmod(matrix.shape[1], 2)
    if remainder or n < MIN_CYCLE_LENGTH:
        raise InputError(
            f"A row must have n means and n correlators, with n at least {MIN_CYCLE_LENGTH}, "
            f"but has {matrix.shape[1]} numbers."
        )
    blocks = np.array_split(matrix, 1 + matrix.size // _MAX_BLOCK_ENTRIES)
    with np.errstate(invalid="ignore", over="ignore"):
        valid_mask = np.concatenate([is_valid(block) for block in blocks])
    if not valid_mask.all():
        index = int(valid_mask.argmin())
        line = "" if lines is None else f" (line {lines[index]})"
        reason = _explain_invalid_row(matrix[index])
        raise InputError(f"Row {index + 1}{line} is not a behaviour: {reason}.")
    return matrix


def _explain_invalid_row(row: FloatArray) -> str:
    n = len(row) // 2
    for name, value in zip(list_moment_names(n), row, strict=True):
        if not is_in_range(np.array([value])):
            return f"{name} must lie in [-1, 1], but is {value:g}"
    tables = to_tables(row)
    index, outcome_index = divmod(int(tables.argmin()), 4)
    outcome = ("++", "+-", "-+", "--")[outcome_index]
    return (
        f"m{index}, m{(index + 1) % n} and c{index} give the outcome {outcome} a probability of "
        f"{tables.min():.3g}"
    )


def list_dihedral_permutations(n: int) -> NDArray[np.int32]:
    """The 2n rotations and reflections, each as a permutation of a behavior's 2n columns."""
    shifted = np.add.outer(np.arange(n), np.arange(n)) % n
    rotations = np.hstack([shifted, n + shifted])
    reflections = np.hstack([-shifted % n, n + (-shifted - 1) % n])
    return np.vstack([rotations, reflections]).astype(np.int32)


def canonicalize_moments(behaviors: Tensor, xp: ModuleType = np) -> Tensor:
    """Map each row of `behaviors` [rows, 2n] to the representative of its orbit.

    The 2ⁿ·2n symmetries are the rotations, reflections and flips of outcomes.
    The correlator of least magnitude comes last and the others are non-negative. Ties are broken
    lexicographically. The flips are solved for, so only 2n images are compared.

    >>> canonicalize_moments(np.array([[0.1, 0.0, 0.2, -0.3, 0.5, -0.6]])).round(1) + 0
    array([[ 0.1, -0.2,  0. ,  0.6,  0.5,  0.3]])
    """
    n = behaviors.shape[-1] // 2
    images = _canonicalize_signs(xp.take(behaviors, list_dihedral_permutations(n), axis=1), xp)
    key = -xp.abs(images[..., -1])
    is_candidate = key == xp.max(key, axis=1, keepdims=True)
    for column in [*range(n, 2 * n), *range(n)]:
        key = xp.where(is_candidate, images[..., column], -np.inf)
        is_candidate = key == xp.max(key, axis=1, keepdims=True)
    return xp.max(xp.where(is_candidate[..., None], images, -np.inf), axis=1)


def _canonicalize_signs(behaviors: Tensor, xp: ModuleType) -> Tensor:
    """Flip outcomes along the open chain B₀ … Bₙ₋₁ so that its correlators are non-negative."""
    means, correlators = xp.split(behaviors, 2, axis=-1)
    chain_correlators = correlators[..., :-1]
    last_correlator = correlators[..., -1:]
    incoming = xp.concatenate([xp.ones_like(last_correlator), chain_correlators], axis=-1)
    ones = xp.ones_like(incoming)
    flips = xp.cumprod(xp.where(incoming < 0, -ones, ones), axis=-1)
    means = means * flips
    # Zero correlators split the chain into components. Each can flip independently, and is flipped
    # so that its first nonzero mean is positive: with weights 2⁻ⁱ, that mean dominates the sum.
    component = xp.cumsum(ones - xp.abs(xp.sign(incoming)), axis=-1)
    weighted_signs = xp.sign(means) * 0.5 ** np.arange(means.shape[-1], dtype=np.float32)
    is_same_component = component[..., None] == component[..., None, :]
    sign_sums = xp.sum(xp.where(is_same_component, weighted_signs[..., None, :], 0.0), axis=-1)
    means = xp.where(sign_sums < 0, -means, means)
    return xp.concatenate(
        [means, xp.abs(chain_correlators), last_correlator * flips[..., -1:]], axis=-1
    )


def sample_moments(
    n: int, sample_count: int, rng: np.random.Generator, *, balanced: bool
) -> tuple[FloatArray, BoolArray]:
    """Rows [sample_count, 2n] in random order, and whether each is contextual.

    If `balanced`, half are contextual and each half is uniform; otherwise the rows are uniform
    over all valid moments.

    Raises:
        Interrupted: With the rows and labels so far.
    """
    rows = np.empty((sample_count, 2 * n))
    labels = rng.permutation(sample_count) < sample_count // 2
    start = 0

    def get_completed_rows() -> tuple[FloatArray, BoolArray] | None:
        return (rows[:start], labels[:start]) if start else None

    with capture_interrupt(get_completed_rows):
        for start in range(0, sample_count, _SAMPLE_BLOCK_SIZE):
            block = rows[start : start + _SAMPLE_BLOCK_SIZE]
            block_labels = labels[start : start + _SAMPLE_BLOCK_SIZE]
            if balanced:
                contextual_count = int(block_labels.sum())
                block[block_labels] = _sample_contextual(n, contextual_count, rng)
                block[~block_labels] = _sample_uniform(
                    n, len(block) - contextual_count, rng, only_noncontextual=True
                )
            else:
                block[:] = _sample_uniform(n, len(block), rng, only_noncontextual=False)
            block_labels[:] = is_contextual(block)
    return rows, labels


def _sample_contextual(n: int, count: int, rng: np.random.Generator) -> FloatArray:
    """The region beyond a facet is a simplex: 2n deterministic vertices and one PR-type box.

    Sample beyond c₀ + … + cₙ₋₂ − cₙ₋₁ ≤ n − 2, then flip outcomes to reach any facet.
    """
    outcomes = np.where(np.tri(n, dtype=bool), 1.0, -1.0)
    pr_box = np.r_[np.zeros(n), np.ones(n - 1), -1]
    vertices = np.vstack([_compute_moments(np.vstack([outcomes, -outcomes])), pr_box])
    points = rng.dirichlet(np.ones(len(vertices)), count) @ vertices
    signs = rng.choice(np.array([-1.0, 1.0]), (count, n))
    flipped_points: FloatArray = points * _compute_moments(signs)
    return flipped_points


def _compute_moments(outcomes: FloatArray) -> FloatArray:
    """The means and correlators of deterministic `outcomes` ±1."""
    return np.hstack([outcomes, outcomes * np.roll(outcomes, -1, axis=1)])


def _sample_uniform(
    n: int, count: int, rng: np.random.Generator, *, only_noncontextual: bool
) -> FloatArray:
    """Uniform moments: the means first, then each correlator within its interval.

    With tᵢ = 1 − |⟨Bᵢ⟩|, the intervals have lengths 2·min(tᵢ, tᵢ₊₁), so the means have density
    ∝ Π min(tᵢ, tᵢ₊₁) ≤ Π tᵢ. Rejection from Π tᵢ accepts about 0.81ⁿ of the proposals.
    """
    accepted_rows = np.empty((0, 2 * n))
    while len(accepted_rows) < count:
        slack = np.sqrt(rng.random((4 * count, n)))
        volume = np.minimum(slack, np.roll(slack, -1, axis=1)).prod(1)
        slack = slack[rng.random(len(slack)) * slack.prod(1) < volume]
        means = (1 - slack) * rng.choice([-1.0, 1.0], slack.shape)
        next_means = np.roll(means, -1, axis=1)
        low = np.abs(means + next_means) - 1
        high = 1 - np.abs(means - next_means)
        rows = np.hstack([means, low + (high - low) * rng.random(low.shape)])
        if only_noncontextual:
            rows = rows[~is_contextual(rows)]
        accepted_rows = np.vstack([accepted_rows, rows])
    return accepted_rows[:count]
