"""Certificates about a scenario: a noncontextuality inequality, a mixture of assignments, or the
quantum bound of an inequality.

Each context has its own copy of an observable. Tables are noncontextual if all copies have a joint
distribution in which those of each observable give x together with probability m(x), the minimum
of their p(x) (Kujala, Dzhafarov and Larsson, Phys. Rev. Lett. 115, 150401). Without disturbance
the copies then always agree.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from tfnetlocal.certificates.verifier.claim import (
    MAX_CLAIM_ENTRIES,
    Conclusion,
    read_name,
    read_radius,
)
from tfnetlocal.certificates.verifier.fields import (
    AssignmentMixtureFields,
    FormatFields,
    HeaderFields,
    ScenarioClaimFields,
    ScenarioInequalityFields,
    ScenarioWitnessFields,
    parse_fields,
)
from tfnetlocal.certificates.verifier.methods import WITNESS_FORMAT, Certificate
from tfnetlocal.certificates.verifier.numbers import (
    FRACTION_OPERATIONS,
    ExactArray,
    format_lower_bound,
    raise_if_canceled,
    read_fractions,
    read_integers,
    reject_malformed_data,
    require,
    require_distributions,
    require_work,
    to_common_denominator,
)
from tfnetlocal.certificates.verifier.operators import EXPANSION_OPERATIONS, OperatorSystem

MAX_CONTEXTS = 1000
_MAX_CONTEXT_SIZE = 16
ScenarioVerdict = Literal["contextual", "noncontextual"]
SCENARIO_CERTIFICATE_FORMAT = 3
SCENARIO_METHODS: dict[ScenarioVerdict, str] = {
    "contextual": "noncontextuality-inequality",
    "noncontextual": "assignments",
}
SCENARIO_WITNESS_METHOD = "scenario-moments"

_MAX_TABLE_ENTRIES = 1 << 24
_MAX_ADDITIONS = 1 << 32
_MAX_MIXTURE_ENTRIES = 1 << 22
# Each one doubles a context's cases in `_compute_sensitivity`.
_MAX_ENUMERATED_STEPS = 10
_TOO_LARGE = "The inequality is too large to check."


class ScenarioClaimJson(TypedDict):
    """The `target` of a scenario's certificate."""

    name: str
    outcomes: dict[str, int]
    contexts: list[list[str]]
    probabilities: list[object]
    radius: str


@dataclass(frozen=True, eq=False)
class ScenarioClaim:
    """Every scenario whose entries are each within `radius` of those of `tables`.

    Attributes:
        name: A label. No check depends on it.
        contexts: The observables of each context.
        tables: For each context, probabilities with one axis per observable.
    """

    name: str
    contexts: Sequence[tuple[str, ...]]
    tables: Sequence[ExactArray]
    radius: Fraction

    @cached_property
    def outcome_counts(self) -> dict[str, int]:
        """Each observable's number of outcomes."""
        return {
            name: count
            for names, table in zip(self.contexts, self.tables, strict=True)
            for name, count in zip(names, table.shape, strict=True)
        }

    @cached_property
    def copies(self) -> dict[str, list[tuple[int, int]]]:
        """For each observable, the index of every context that has it, and its axis there."""
        copies: dict[str, list[tuple[int, int]]] = {name: [] for name in self.outcome_counts}
        for index, names in enumerate(self.contexts):
            for axis, name in enumerate(names):
                copies[name].append((index, axis))
        return copies

    @property
    def flat_table(self) -> ExactArray:
        """Every probability, context by context."""
        return np.concatenate([table.ravel() for table in self.tables])

    def compute_marginals(self, observable: str) -> ExactArray:
        """The probability of each outcome of `observable`, as [copies, outcomes]."""
        tables = (
            np.moveaxis(self.tables[index], axis, 0) for index, axis in self.copies[observable]
        )
        return np.array([table.reshape(len(table), -1).sum(1) for table in tables], object)

    def to_json(self) -> ScenarioClaimJson:
        return {
            "name": self.name,
            "outcomes": self.outcome_counts,
            "contexts": list(map(list, self.contexts)),
            "probabilities": [table.astype(str).tolist() for table in self.tables],
            "radius": str(self.radius),
        }

    @classmethod
    def from_json(cls, data: object) -> ScenarioClaim:
        """Read a certificate's `target`."""
        fields = parse_fields(data, ScenarioClaimFields)
        contexts = _read_contexts(fields.contexts)
        shapes = _read_shapes(contexts, fields.outcomes)
        tables = [
            read_fractions("A context's table", table, shape)
            for table, shape in zip(fields.probabilities, shapes, strict=True)
        ]
        claim = cls(read_name(fields.name), contexts, tables, read_radius(fields.radius))
        numerators, denominator = to_common_denominator(claim.flat_table)
        require(np.all(numerators >= 0), "The target's probabilities must not be negative.")
        addition_count = numerators.size * max(map(len, contexts))
        bit_length = denominator.bit_length()
        require_work("The target", FRACTION_OPERATIONS * addition_count, bit_length, bit_length)
        is_normalized = all(table.sum() == 1 for table in tables)
        require(is_normalized, "The probabilities of each context must sum to exactly 1.")
        return claim


def _read_contexts(contexts: list[list[str]]) -> list[tuple[str, ...]]:
    require(0 < len(contexts) <= MAX_CONTEXTS, f"There must be 1 to {MAX_CONTEXTS} contexts.")
    for names in contexts:
        require(
            0 < len(set(names)) == len(names) <= _MAX_CONTEXT_SIZE,
            f"A context must list 1 to {_MAX_CONTEXT_SIZE} observables, each once.",
        )
    require(len(set(map(frozenset, contexts))) == len(contexts), "A context must be listed once.")
    return [tuple(map(read_name, names)) for names in contexts]


def _read_shapes(
    contexts: Sequence[tuple[str, ...]], outcomes: Mapping[str, object]
) -> list[tuple[int, ...]]:
    outcome_counts = {
        name: read_integers("A number of outcomes", count, ()).item()
        for name, count in outcomes.items()
    }
    require(min(outcome_counts.values()) > 0, "Each observable must have an outcome.")
    shapes = [tuple(outcome_counts[name] for name in names) for names in contexts]
    require(
        sum(map(math.prod, shapes)) <= MAX_CLAIM_ENTRIES,
        f"The tables must have at most {MAX_CLAIM_ENTRIES} entries.",
    )
    return shapes


class CheckedScenario(NamedTuple):
    """What a certificate proves. `reason` and `radius_limit` are those of its `Conclusion`."""

    claim: ScenarioClaim
    verdict: ScenarioVerdict
    reason: str
    radius_limit: Fraction | None


def is_scenario_certificate(data: object) -> bool:
    methods = [*SCENARIO_METHODS.values(), SCENARIO_WITNESS_METHOD]
    return isinstance(data, Mapping) and data.get("method") in methods


class ScenarioWitness(NamedTuple):
    """Σ `coefficients` · p ≤ `bound`, for projective measurements that commute in each context."""

    contexts: Sequence[tuple[str, ...]]
    coefficients: Sequence[ExactArray]
    bound: Fraction


def derive_scenario_witness(data: object) -> ScenarioWitness:
    """A witness's inequality, with the bound that its operator proves in place of the stated one.

    The operator's variables are the observables, in order of their first occurrence in a context.
    """
    fields = parse_fields(data, ScenarioWitnessFields)
    contexts = _read_contexts(fields.contexts)
    shapes = _read_shapes(contexts, fields.outcomes)
    coefficients = [
        read_fractions("The coefficients", table, shape)
        for table, shape in zip(fields.coefficients, shapes, strict=True)
    ]
    operation_count = EXPANSION_OPERATIONS * sum(math.prod(shape) * sum(shape) for shape in shapes)
    require_work("The inequality", operation_count, 0, 0)
    sizes = dict(zip(itertools.chain(*contexts), itertools.chain(*shapes), strict=True))
    index_of = {name: index for index, name in enumerate(sizes)}
    variable_lists = [[index_of[name] for name in names] for names in contexts]
    pairs = {pair for variables in variable_lists for pair in itertools.permutations(variables, 2)}
    system = OperatorSystem(
        list(sizes.values()),
        [0] * len(sizes),
        lambda first, second: (first, second) in pairs,
        [],
        allows_conflicts=True,
    )
    _, denominator = to_common_denominator(np.concatenate(coefficients, axis=None))
    objective = [
        system.expand_function(variables, table * denominator)
        for variables, table in zip(variable_lists, coefficients, strict=True)
    ]
    scale = read_fractions("The scale", fields.scale, ()).item()
    bound = system.bound_mean(objective, fields, scale / denominator) / denominator
    return ScenarioWitness(contexts, coefficients, bound)


def check_scenario_witness(data: Certificate) -> ScenarioWitness:
    """A witness's inequality and its stated quantum bound, which its operator must prove.

    Raises:
        VerificationError: If it proves nothing.
    """
    with reject_malformed_data():
        is_witness = data.get("kind") == "witness" and "verdict" not in data
        require(is_witness, "Its method is that of a witness, which states no verdict.")
        format_version = parse_fields(data, FormatFields).format
        require(format_version == WITNESS_FORMAT, "Its format needs a newer tfnetlocal.")
        bound = read_fractions("The bound", data.get("bound"), ()).item()
        witness = derive_scenario_witness(data)
        is_proved = witness.bound <= bound
        require(is_proved, "The positive operator does not prove the inequality's bound.")
        return witness._replace(bound=bound)


def check_scenario_certificate(data: Certificate) -> CheckedScenario:
    """Check a certificate about a contextuality scenario.

    Raises:
        VerificationError: If it proves nothing.
    """
    with reject_malformed_data():
        format_version = parse_fields(data, FormatFields).format
        require(
            format_version == SCENARIO_CERTIFICATE_FORMAT, "Its format needs a newer tfnetlocal."
        )
        header = parse_fields(data, HeaderFields)
        verdict: ScenarioVerdict = (
            "contextual" if header.verdict == "contextual" else "noncontextual"
        )
        require(
            header.verdict == verdict and SCENARIO_METHODS[verdict] == header.method,
            f"Its method cannot prove the verdict {header.verdict!r:.50}.",
        )
        claim = ScenarioClaim.from_json(header.target)
        check_evidence = _check_inequality if verdict == "contextual" else _check_mixture
        return CheckedScenario(claim, verdict, *check_evidence(claim, data))


def _check_inequality(claim: ScenarioClaim, data: object) -> Conclusion:
    """Every scenario of the claim exceeds the bound by more than its disturbance allows.

    Where an observable's copies disagree, replacing them all by its reference outcome gives an
    assignment. That lowers the left side by at most Σ gain(x)·(p(x) − m(x)) over the copies.
    """
    fields = parse_fields(data, ScenarioInequalityFields)
    coefficients = [
        read_integers("The coefficients", values, table.shape)
        for values, table in zip(fields.coefficients, claim.tables, strict=True)
    ]
    step_entry_count = sum(table.size * sum(table.shape) for table in coefficients)
    require(step_entry_count <= _MAX_TABLE_ENTRIES, _TOO_LARGE)
    stated_bound = read_integers("The bound", fields.bound, ()).item()
    violation = sum((c * p).sum() for c, p in zip(coefficients, claim.tables, strict=True))
    violation -= stated_bound
    # The violation is the minimum, over which copy has each m(x), of linear functions. In a context
    # their slopes are `slopes` plus some of its `steps`.
    slopes = [table.copy() for table in coefficients]
    steps: list[list[ExactArray]] = [[] for _ in coefficients]
    for observable, copies in claim.copies.items():
        if len(copies) == 1:
            continue
        reference = read_integers("A reference", fields.references[observable], ()).item()
        require(
            0 <= reference < claim.outcome_counts[observable], "A reference must be an outcome."
        )
        gains = np.array([_compute_gains(coefficients[i], axis, reference) for i, axis in copies])
        marginals = claim.compute_marginals(observable)
        violation -= (gains * (marginals - marginals.min(0))).sum()
        total_gains = gains.sum(0)
        for (index, axis), copy_gains in zip(copies, gains, strict=True):
            outcomes = np.indices(slopes[index].shape)[axis]
            slopes[index] -= copy_gains[outcomes]
            steps[index] += [
                total_gains[outcomes] * (outcomes == x) for x in total_gains.nonzero()[0]
            ]
    sensitivity = _compute_sensitivity(slopes, steps)
    excess = violation - sensitivity * claim.radius
    require(excess > 0, "The target does not violate the inequality.")
    bound = compute_assignment_bound(claim.contexts, coefficients)
    require(stated_bound == bound, f"The inequality's bound is {bound}, not {stated_bound}.")
    return Conclusion(
        f"It violates a noncontextuality inequality: no assignment of outcomes exceeds {bound}, "
        f"and the target exceeds that by {format_lower_bound(excess, 4)} more than its "
        "disturbance allows.",
        min(Fraction(violation, max(sensitivity, 1)), Fraction(1)),
    )


def _compute_gains(coefficients: ExactArray, axis: int, reference: int) -> ExactArray:
    """For each outcome x on `axis`, the maximum increase of a coefficient from `reference` to x."""
    rows = np.moveaxis(coefficients, axis, 0).reshape(coefficients.shape[axis], -1)
    gains: ExactArray = np.maximum((rows - rows[reference]).max(1), 0)
    return gains


def _compute_sensitivity(
    slopes: Sequence[ExactArray], steps: Sequence[Sequence[ExactArray]]
) -> int:
    """The maximum decrease of the violation per unit of error in each entry.

    A context's errors sum to 0, so any constant may be subtracted from its slopes.
    """
    case_entry_count = sum(
        table.size << min(len(context_steps), _MAX_ENUMERATED_STEPS)
        for table, context_steps in zip(slopes, steps, strict=True)
    )
    require(case_entry_count <= _MAX_TABLE_ENTRIES, _TOO_LARGE)
    sensitivity = 0
    for table, context_steps in zip(slopes, steps, strict=True):
        cases = table.reshape(1, -1)
        for step in context_steps[:_MAX_ENUMERATED_STEPS]:
            cases = np.vstack([cases, cases + step.ravel()])
        medians = np.sort(cases, 1)[:, [table.size // 2]]
        sensitivity += np.abs(cases - medians).sum(1).max()
        sensitivity += sum(step.sum() for step in context_steps[_MAX_ENUMERATED_STEPS:])
    return sensitivity


def compute_assignment_bound(
    contexts: Sequence[tuple[str, ...]], coefficients: Sequence[ExactArray]
) -> int:
    """The largest total of integer `coefficients` over all assignments, by variable elimination.

    Raises:
        VerificationError: If that is too much work.
    """
    require(sum(np.abs(table).max() for table in coefficients) < 2**62, _TOO_LARGE)
    sizes = {
        name: size
        for names, table in zip(contexts, coefficients, strict=True)
        for name, size in zip(names, table.shape, strict=True)
    }
    scopes = [set(names) for names in contexts]
    plan = _plan_elimination(scopes, sizes)
    # Axes are in the order of their observables' names.
    terms = {
        index: (sorted(names), table.astype(np.int64).transpose(np.argsort(names)))
        for index, (names, table) in enumerate(zip(contexts, coefficients, strict=True))
    }
    for observable, indices, scope in plan:
        raise_if_canceled()
        total = np.zeros([sizes[name] for name in scope], np.int64)
        for names, table in map(terms.pop, indices):
            total += table.reshape([sizes[name] if name in names else 1 for name in scope])
        remaining_names = [name for name in scope if name != observable]
        terms[indices[0]] = remaining_names, np.asarray(total.max(scope.index(observable)))
    return sum(int(table) for _, table in terms.values())


def _plan_elimination(
    scopes: Sequence[set[str]], sizes: Mapping[str, int]
) -> list[tuple[str, list[int], list[str]]]:
    """For each observable in turn, the indices of the terms that have it, and all their names."""
    terms = dict(enumerate(scopes))
    plan = []
    addition_count = 0
    for observable in sizes:
        indices = [index for index, names in terms.items() if observable in names]
        scope = set[str]().union(*map(terms.pop, indices))
        entry_count = math.prod(sizes[name] for name in scope)
        addition_count += entry_count * len(indices)
        require(entry_count <= _MAX_TABLE_ENTRIES and addition_count <= _MAX_ADDITIONS, _TOO_LARGE)
        terms[indices[0]] = scope - {observable}
        plan.append((observable, indices, sorted(scope)))
    return plan


def _check_mixture(claim: ScenarioClaim, data: object) -> Conclusion:
    """The assignments give the tables, and an observable's copies agree as often as they can."""
    require(not claim.radius, "A mixture of assignments is about one table: its radius must be 0.")
    fields = parse_fields(data, AssignmentMixtureFields)
    assignment_count = len(fields.weights)
    starts = np.cumsum([0, *map(len, claim.contexts)])
    shape = (assignment_count, int(starts[-1]))
    require(math.prod(shape) <= _MAX_MIXTURE_ENTRIES, "The mixture is too large to check.")
    fractions = read_fractions("The weights", fields.weights, (assignment_count,))
    require_distributions("The weights", fractions, (0,))
    weights, denominator = to_common_denominator(fractions)
    require_work("The mixture", math.prod(shape), denominator.bit_length(), 1)
    outcomes = read_integers("The assignments", fields.assignments, shape).astype(np.int64)
    for table, columns in zip(claim.tables, np.split(outcomes, starts[1:-1], 1), strict=True):
        require(np.all((columns >= 0) & (columns < table.shape)), "An outcome is out of range.")
        totals = np.zeros(table.shape, object)
        np.add.at(totals, tuple(columns.T), weights)
        require(np.all(totals == table * denominator), "The mixture misses the target.")
    is_disturbed = False
    for observable, copies in claim.copies.items():
        columns = outcomes[:, [starts[index] + axis for index, axis in copies]]
        agreement = weights[(columns == columns[:, :1]).all(1)].sum()
        require(
            agreement == claim.compute_marginals(observable).min(0).sum() * denominator,
            f"The copies of {observable!r} must agree as often as their marginals allow.",
        )
        is_disturbed |= agreement < denominator
    reason = f"A mixture of {assignment_count} assignments of outcomes gives these tables exactly."
    if is_disturbed:
        reason += " An outcome depends on its context only as often as the disturbance requires."
    return Conclusion(reason)
