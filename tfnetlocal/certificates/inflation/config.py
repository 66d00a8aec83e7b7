"""The tuning constants of the inflation solver and schedule. No verdict depends on them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tfnetlocal.core.choices import Effort


@dataclass(frozen=True)
class InflationSolverConfig:
    """The augmented Lagrangian solver, and the search for a refutation among its iterates."""

    steps_per_update: int = 10
    lbfgs_history_size: int = 20
    power_iteration_count: int = 10
    updates_before_rescaling: int = 5
    rescaling_growth_factor: int = 2
    # The norms of the multipliers and of the inequality rows, where the unknowns have norm 1.
    multiplier_norm: float = 0.1
    inequality_norm: float = 4.0
    rank_tolerance: float = 1e-12
    # Backtracking line search, with Armijo's condition.
    sufficient_decrease: float = 1e-4
    backtrack_factor: float = 0.4
    max_backtracks: int = 10
    # The weight of the uniform distribution in the scales, which keeps them above 0.
    uniform_weight: float = 1.0
    # The feasibility test continues while successive distances have a ratio below the maximum.
    feasibility_tolerance: float = 1e-7
    max_distance_ratio: float = 0.8
    eigenvalue_tolerance: float = 1e-9
    # Below this sum of cubed block sizes, threads cost more time than they save.
    min_parallel_work: float = 4e6
    # Entries that differ by more are not treated as equal, whatever the claim's radius.
    max_asymmetry: float = 2e-4
    # An entry that cannot exceed this is treated as zero; the certificate still covers it.
    zero_threshold: float = 1e-11
    # Projection diagonalizes a dense matrix with a row for each equality or for each unknown.
    max_projection_size: int = 1500
    averaging_window: int = 8
    # Once the scores are positive, more updates widen the margin and shorten the certificate.
    extra_update_count: int = 3
    # The tolerance of an upper bound, relative to the largest coefficient.
    bound_tolerance: float = 1e-6


@dataclass(frozen=True)
class InflationScheduleConfig:
    """Which inflations are tried, and the budget of each."""

    # For each effort, the maximum estimated seconds of a plan, and the solver's step limit.
    max_seconds: Mapping[Effort, float] = field(
        default_factory=lambda: {"quick": 1, "normal": 12, "deep": 100}
    )
    max_steps: Mapping[Effort, int] = field(
        default_factory=lambda: {"quick": 400, "normal": 1000, "deep": 4000}
    )
    # A small program may exceed `max_steps` for this long.
    min_solver_seconds: float = 2.0
    # A square is left out if its blocks would have more entries than this for each unknown.
    max_entries_per_unknown: int = 12
    max_plans_per_level: int = 6
    # A plan is dropped unless it is this many times faster than every plan that contains it.
    min_speedup: int = 3
    # A group that would leave fewer orbits costs more time than it saves.
    min_orbit_count: int = 16
    max_copy_arrangements: int = 12
    # Tolerances for approximate symmetries, relative to the maximum of |entry − mean entry|.
    symmetry_tolerances: tuple[float, ...] = (1 / 2, 1 / 3, 1 / 4, 1 / 8, 1 / 16, 1 / 64)
    # Averaging over them may move the table by this fraction of its distance from the uniform one.
    max_symmetrization_error: float = 0.3
    # A symmetrized inflation succeeds less often, so it is ordered as if this many times slower.
    symmetrized_cost_factor: float = 3
    # It stops after this many consecutive updates at which it appears feasible.
    symmetrized_max_feasible_updates: int = 5
    # The search for a witness only improves a proof, so it gets few steps and part of the time.
    witness_max_steps: int = 400
    witness_max_seconds: float = 5
    witness_time_fraction: float = 0.5
    # The fraction of a plan's estimated time that is reserved for rounding and checking a bound.
    rounding_time_fraction: float = 0.2


@dataclass(frozen=True)
class InflationCostModel:
    """Time and memory, measured on one core.

    An entry is one of a block, a term is one of a constraint, and a visit is one access to an
    assignment while the program is built.
    """

    seconds_per_step: float = 1e-3
    seconds_per_entry: float = 4e-7
    seconds_per_term: float = 1e-8
    seconds_per_visit: float = 5e-8
    bytes_per_entry: int = 800
    bytes_per_assignment: int = 12
    bytes_per_visit: int = 40
    typical_step_count: int = 300
    # Random assignments that estimate the fraction that the target's zeros allow.
    sample_count: int = 4096


SOLVER_CONFIG = InflationSolverConfig()
SCHEDULE_CONFIG = InflationScheduleConfig()
COST_MODEL = InflationCostModel()
