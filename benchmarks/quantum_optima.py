"""Expressions whose quantum optimum attracts few descents, and a see-saw to compare with."""

import numpy as np

from tfnetlocal.core.operators import ComplexArray
from tfnetlocal.core.types import FloatArray

# Classical models give 0. Fritz's model, in which two sources act as classical bits, gives more.
WAGON_WHEEL = (
    "Q00=p(c=0); Q01=p(c=1); Q10=p(c=2); Q11=p(c=3); "
    "-(p(a=2,b=0)+p(a=2,b=1)+p(a=3,b=0)+p(a=3,b=1)) + p(2,0,2)+p(2,1,2)+p(3,0,2)+p(3,1,2) - "
    "(p(a=0,b=2)+p(a=0,b=3)+p(a=1,b=2)+p(a=1,b=3))*Q10 - Q00*Q11 - Q01*(p(2,1,2)+p(3,0,2)) + "
    "Q00*(p(2,3,3)+p(3,2,3)) + Q10*(p(0,2,1)+p(1,3,1)) + Q11*(p(0,0,0)+p(1,1,0))"
)
# Each party has a setting with a certain output.
DEGENERATE_QUBITS = (
    "- p_B(0|1) - p_B(0|3) - p(00|00) - p(00|01) - p(00|02) + p(00|03) - p(00|10) + p(00|11) "
    "- p(00|12) - p_A(0|2) - p(00|20) + p(00|22) + p(00|23) - p_A(0|3) + p(00|30) + p(00|31) "
    "+ p(00|33)"
)
# Qubits give less.
QUTRITS = (
    "- p_B(0|1) - p_B(0|2) - p(00|00) - p(00|01) + p(00|02) - p(00|03) - p_A(0|1) - p(00|10) "
    "- p(00|11) + p(00|12) + p(00|13) - p_A(0|2) + p(00|20) + p(00|21) + p(00|22) - p(00|30) "
    "+ p(00|31)"
)

# The name, the formula, the network, the dimension and the best known value.
HARD_EXPRESSIONS = [
    ("wagon wheel", WAGON_WHEEL, "triangle", 2, (2**0.5 - 1) / 16),
    ("degenerate qubits", DEGENERATE_QUBITS, "bell", 2, 27**0.5 / 4 - 1),
    ("qutrits", QUTRITS, "bell", 3, 0.2878683),
]


def run_seesaw(
    coefficients: FloatArray,
    dimension: int,
    rng: np.random.Generator,
    start_count: int = 200,
    sweep_count: int = 80,
) -> float:
    """The best value of a plain see-saw for `coefficients` [a, b, x, y], with two outputs and as
    many settings for A as for B. It shares no code with the search."""
    setting_count = coefficients.shape[-1]
    matrix = coefficients.transpose(0, 2, 1, 3).reshape(2 * setting_count, -1)
    shape = (start_count, 2, setting_count, dimension, dimension)

    def choose_effects(gradients: ComplexArray) -> ComplexArray:
        eigenvalues, eigenvectors = np.linalg.eigh(gradients[:, 0] - gradients[:, 1])
        projectors = (eigenvectors * (eigenvalues > 0)[..., None, :]) @ eigenvectors.conj().mT
        effects = np.stack([projectors, np.eye(dimension) - projectors], axis=1)
        return effects.reshape(start_count, 2 * setting_count, -1)

    gaussians = rng.normal(size=(2, *shape, 2)) @ [1, 1j]
    effects_a, effects_b = map(choose_effects, gaussians + gaussians.conj().mT)
    for _ in range(sweep_count):
        operators = (effects_a.mT @ matrix @ effects_b).reshape(-1, *[dimension] * 4)
        operators = operators.swapaxes(2, 3).reshape(start_count, dimension**2, -1)
        values, kets = np.linalg.eigh(operators)
        states = kets[..., -1].reshape(-1, 1, 1, dimension, dimension)
        weighted_b = (matrix @ effects_b).reshape(shape)
        effects_a = choose_effects(states @ weighted_b.mT @ states.conj().mT)
        weighted_a = (matrix.T @ effects_a).reshape(shape)
        effects_b = choose_effects(states.mT @ weighted_a.mT @ states.conj())
    return float(values.max())
