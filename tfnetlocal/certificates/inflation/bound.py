"""Quadratic inequalities for a network: a proved bound on one, or one that a target violates."""

import math
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfnetlocal.certificates.inflation.config import SCHEDULE_CONFIG, SOLVER_CONFIG
from tfnetlocal.certificates.inflation.plan import (
    InflationPlan,
    choose_step_limit,
    select_plans,
)
from tfnetlocal.certificates.inflation.program import InflationEvidence, InflationProgram
from tfnetlocal.certificates.inflation.refutation import InfeasibilityCertificate, InflationTarget
from tfnetlocal.certificates.inflation.solver import ConicProblem, generate_iterates
from tfnetlocal.certificates.inflation.witness import (
    CorrelatorBasis,
    build_witness_json,
    has_correlators,
)
from tfnetlocal.certificates.schema import WitnessJson
from tfnetlocal.certificates.verifier import VerificationError, check_witness_bound
from tfnetlocal.core.choices import Effort
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.errors import RunError
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.threads import open_thread_pool
from tfnetlocal.core.types import FloatArray, FractionArray
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.symmetry import Relabeling, find_relabelings

_MAX_TABLE_ENTRIES = 1 << 9
_MAX_COEFFICIENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 100, *(10**n for n in range(3, 10)))


class InflationBound(NamedTuple):
    """A bound, and the JSON of a `Witness` that proves it. The verifier has accepted it."""

    value: Fraction
    certificate: WitnessJson


def prove_upper_bound(
    network: Network,
    linear: FractionArray,
    quadratic: FractionArray | None,
    *,
    constant: Fraction | int = 0,
    effort: Effort = "normal",
    deadline: Deadline | None = None,
    attained_value: float = -math.inf,
) -> InflationBound | None:
    """A number that constant + linear · p + p · quadratic · p exceeds on no local table p.

    It maximizes the expression's mean over inflations with squares, from small to large, and
    rounds the multipliers to a proof. Reaching the deadline only weakens the bound.

    Args:
        attained_value: A value that a local model attains. The search stops at a bound this low.

    Returns:
        None if no inflation with two copies of each source is within `effort` and the deadline.
    """
    if not supports_product_constraints(network):
        return None
    deadline = deadline or Deadline()
    form = build_quadratic_form(network, linear, quadratic, constant)
    tolerance = SOLVER_CONFIG.bound_tolerance * (float(np.abs(form).max()) or 1)
    symmetries = _find_form_symmetries(network, form)
    zero_mask = np.zeros(network.shape, bool)
    schedule = select_plans(network, symmetries, zero_mask, effort, min_copies=2)
    bounds: list[InflationBound] = []
    for plan in schedule:
        max_steps = choose_step_limit(plan, schedule, effort)
        rounding_seconds = SCHEDULE_CONFIG.rounding_time_fraction * plan.estimated_seconds
        solver_deadline = deadline.create_child(max(deadline.remaining - rounding_seconds, 0))
        with suppress(SolverError):
            bounds.append(
                _prove_bound(plan, form, max_steps, attained_value, tolerance, solver_deadline)
            )
            if bounds[-1].value < attained_value + 4 * tolerance:
                break
    return min(bounds, key=lambda bound: bound.value, default=None)


def build_quadratic_form(
    network: Network,
    linear: FractionArray,
    quadratic: FractionArray | None,
    constant: Fraction | int = 0,
) -> FractionArray:
    """The symmetric Q for which p · Q · p is the expression, on every flat table p."""
    # Its product with every table is 1.
    normalization = np.full(network.size, Fraction(1, math.prod(network.settings.values())))
    form = np.outer(linear.ravel() + constant * normalization, normalization)
    if quadratic is not None:
        form = form + quadratic
    symmetric_form: FractionArray = (form + form.T) * Fraction(1, 2)
    return symmetric_form


def _find_form_symmetries(network: Network, form: FractionArray) -> list[Relabeling]:
    """The symmetries of a table of row invariants that also leave `form` unchanged."""
    normalized_form = form.astype(float) / (float(np.abs(form).max()) or 1)
    invariants = np.exp(normalized_form).sum(1) + np.pi * normalized_form.diagonal()
    symmetries = []
    for relabeling in find_relabelings(network, invariants.reshape(network.shape), 1e-11):
        permutation = relabeling.get_entry_permutation(network)
        if np.all(form[np.ix_(permutation, permutation)] == form):
            symmetries.append(relabeling)
    return symmetries


def _prove_bound(
    plan: InflationPlan,
    form: FractionArray,
    max_steps: float,
    attained_value: float,
    tolerance: float,
    deadline: Deadline,
) -> InflationBound:
    program = InflationProgram(plan, deadline)
    float_form = form.astype(float)
    gradient = compute_form_gradient(program, float_form)
    problem = ConicProblem(
        program.sqrt_weights,
        program.blocks,
        marginal_map=sparse.csr_array((0, len(program.sqrt_weights))),
        rows=sparse.csr_array((0, 0)),
        cost=-gradient,
    )
    best_multipliers: FloatArray = np.zeros_like(program.blocks.identity)
    best_bound = compute_dual_bound(program, float_form, best_multipliers)
    with suppress(SolverError), open_thread_pool() as pool:
        for iterate in generate_iterates(problem, None, deadline, pool):
            dual_bound = compute_dual_bound(program, float_form, iterate.block_multipliers)
            if dual_bound < best_bound:
                best_bound = dual_bound
                best_multipliers = iterate.block_multipliers
            primal_value = float(gradient @ iterate.unknowns)
            gap = min(abs(best_bound - primal_value), best_bound - attained_value)
            if gap < tolerance or iterate.step_count > max_steps:
                break
    bound = find_shortest_decimal(best_bound + tolerance, best_bound + 2 * tolerance)
    evidence = build_quadratic_evidence(program, form, best_multipliers, bound)
    if evidence is None:
        raise SolverError(f"Cannot round the dual solution to integers below 2**52: bound={bound}.")
    witness_json = build_witness_json(plan.inflated.network, "quadratic", evidence)
    try:
        return InflationBound(check_witness_bound(witness_json), witness_json)
    except VerificationError as error:
        raise RunError(f"The verifier rejected the upper bound of the {plan}: {error}") from None


def supports_product_constraints(network: Network) -> bool:
    """Whether two copies of each source give two independent copies of a small enough table."""
    return network.size <= _MAX_TABLE_ENTRIES and all(map(network.sources_of, network.parties))


def find_violated_inequality(
    program: InflationProgram, target: InflationTarget, solution: InfeasibilityCertificate
) -> InflationEvidence | None:
    """The evidence of a `quadratic` certificate, from a `solution` for the product constraints.

    Its coefficients are the smallest integers that keep half the margin.
    """
    network = target.network
    form = -solution.multipliers[program.product_constraints.pair_orbits]
    basis = CorrelatorBasis(network) if has_correlators(network) else None
    if basis:
        form = basis.convert_to_correlators(form).astype(float)
        form[0, 0] = 0
    # A product of two different factors has two entries.
    entry_counts = 2 - np.eye(len(form), dtype=int)
    low = target.low.ravel()
    high = target.high.ravel()
    for max_coefficient in _MAX_COEFFICIENTS:
        scale = max_coefficient / np.abs(form * entry_counts).max()
        # Equal coefficients must round identically, whatever their last bits.
        normalized = np.round(form * entry_counts * scale / max_coefficient, 11)
        integer_coefficients = np.rint(normalized * max_coefficient).astype(int)
        doubled = (integer_coefficients * (2 // entry_counts)).astype(object)
        if basis:
            doubled = basis.convert_to_probabilities(doubled)
        coefficients = doubled * Fraction(1, 2)
        float_coefficients = coefficients.astype(float)
        block_multipliers = solution.iterate.block_multipliers * scale
        min_value = (
            low @ float_coefficients.clip(0) @ low + high @ float_coefficients.clip(None, 0) @ high
        )
        dual_bound = compute_dual_bound(program, float_coefficients, block_multipliers)
        violation = min_value - dual_bound
        if violation > solution.margin * scale / 2:
            bound = find_shortest_decimal(dual_bound + violation / 16, dual_bound + violation / 2)
            return build_quadratic_evidence(program, coefficients, block_multipliers, bound)
    return None


def compute_form_gradient(program: InflationProgram, coefficients: FloatArray) -> FloatArray:
    """The gradient of Σ Q[i, j] p[i] p[j], for a Q with the program's symmetries."""
    pair_orbits = program.product_constraints.pair_orbits.ravel()
    orbit_means = np.bincount(pair_orbits, coefficients.ravel()) / np.bincount(pair_orbits)
    gradient: FloatArray = program.product_constraints.joint_map.T @ orbit_means
    return gradient


def compute_dual_bound(
    program: InflationProgram, coefficients: FloatArray, block_multipliers: FloatArray
) -> float:
    """The upper bound on Σ Q[i, j] p[i] p[j] that `block_multipliers` give."""
    gradient = compute_form_gradient(program, coefficients)
    gradient += program.blocks.apply_adjoint(block_multipliers)
    return -program.compute_min_score(-gradient)


def build_quadratic_evidence(
    program: InflationProgram,
    coefficients: FractionArray,
    block_multipliers: FloatArray,
    bound: Fraction,
) -> InflationEvidence | None:
    """The evidence for a `bound` slightly above the dual bound; None if the rounding fails."""
    float_coefficients = coefficients.astype(float)
    slack = float(bound) * program.sqrt_weights - compute_form_gradient(program, float_coefficients)
    # The verifier rounds each scaled coefficient up.
    rounding_error = (
        math.prod(program.inflated.network.settings.values()) ** 2 * program.sqrt_weights
    )
    margin = float(bound) - compute_dual_bound(program, float_coefficients, block_multipliers)
    rounded = program.round_squares(
        block_multipliers, lambda scale: scale * slack - rounding_error, margin
    )
    if rounded is None:
        return None
    scale, factors = rounded
    return {
        "coefficients": coefficients.astype(str).tolist(),
        "bound": str(bound),
        "scale": scale,
        **program.build_evidence(factors),
    }


def find_shortest_decimal(low: float, high: float) -> Fraction:
    """The smallest of the numbers with the fewest decimals between `low` and a larger `high`."""
    unit = Fraction(1)
    while (number := math.ceil(low / unit) * unit) > high:
        unit /= 10
    return number
