"""L-BFGS in float64 on a quantum model's roots, for objectives that are not sums of squares.

Their curvature comes from the model and not from the table, so the Jacobian does not capture it.
"""

from dataclasses import dataclass, replace

import numpy as np

from tfnetlocal.core.operators import ComplexArray
from tfnetlocal.core.types import FloatArray
from tfnetlocal.networks.contraction import unflatten_like
from tfnetlocal.search.objective import Objective
from tfnetlocal.search.optimizers import StopCallback, StoppingCriterion
from tfnetlocal.search.quantum.layout import OperatorFactor, conjugate_transpose, to_operators
from tfnetlocal.search.quantum.model import QuantumModel


@dataclass(frozen=True)
class _LbfgsTuning:
    # Replaces the criterion's window, since L-BFGS makes less progress in a step.
    window_size: int = 16
    history_size: int = 20


_TUNING = _LbfgsTuning()


def minimize_lbfgs(
    model: QuantumModel,
    objective: Objective,
    criterion: StoppingCriterion,
    should_stop: StopCallback,
) -> QuantumModel:
    """A model of the same layout that is at least as good as `model`."""
    from scipy.optimize import minimize

    criterion = replace(criterion, window_size=_TUNING.window_size)
    layout = model.layout
    initial_roots = model.compute_roots()
    best_model = model
    best_value = objective(model.probabilities())
    history = [best_value]

    def compute_value_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        nonlocal best_model, best_value
        raw_roots = unflatten_like(parameters.view(np.complex128), initial_roots)
        normalizers = list(map(_compute_normalizer, layout.factors, raw_roots, strict=True))
        roots: list[ComplexArray] = list(map(np.matmul, raw_roots, normalizers, strict=True))
        operators = list(map(to_operators, roots))
        coordinates = layout.to_coordinates(operators)
        table = layout.contraction(coordinates).clip(0)
        value = objective(table)
        if value < best_value:
            best_model = QuantumModel(layout, operators)
            best_value = value

        table_gradient = objective.compute_derivatives(table)[0].reshape(1, -1)
        operator_gradients = layout.compute_vjp(coordinates, table_gradient)
        gradients = []
        for index, factor in enumerate(layout.factors):
            gradient = operator_gradients[index][0]
            multiplier = _mirror_upper_triangle(factor.sum_operators(operators[index] @ gradient))
            root_gradient = 2 * roots[index] @ (gradient - multiplier)
            gradients.append(root_gradient @ conjugate_transpose(normalizers[index]))
        return value, np.concatenate(gradients, axis=None).view(np.float64)

    def check_stopping(_: FloatArray) -> None:
        history.append(best_value)
        if criterion.is_stalled(history, objective.scale) or should_stop(best_value):
            raise StopIteration

    minimize(
        compute_value_and_gradient,
        np.concatenate(initial_roots, axis=None).view(np.float64),
        jac=True,
        method="L-BFGS-B",
        callback=check_stopping,
        options={
            "maxiter": criterion.max_steps,
            "maxcor": _TUNING.history_size,
            "ftol": 0,
            "gtol": 0,
        },
    )
    return best_model


def _compute_normalizer(factor: OperatorFactor, roots: ComplexArray) -> ComplexArray:
    """U⁻¹, where ΣX†X = U†U for the `roots` X and a triangular U. Then X U⁻¹ is normalized."""
    lower = np.linalg.cholesky(factor.sum_operators(to_operators(roots)))
    return conjugate_transpose(np.asarray(np.linalg.inv(lower), np.complex128))


def _mirror_upper_triangle(matrices: ComplexArray) -> ComplexArray:
    """The Hermitian matrices with these upper triangles, as in the derivative of a QR."""
    upper = np.triu(matrices) - np.eye(matrices.shape[-1]) * matrices / 2
    return np.asarray(upper + conjugate_transpose(upper))
