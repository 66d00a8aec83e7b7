"""Quantum bounds of noncontextuality inequalities, by the NPA hierarchy for one party."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from tfnetlocal.certificates.moments.algebra import OperatorAlgebra, OperatorGroup
from tfnetlocal.certificates.moments.evidence import (
    BOUND_TOLERANCE,
    round_bound_up,
    round_objective_duals,
)
from tfnetlocal.certificates.moments.relaxation import build_output_expansion
from tfnetlocal.certificates.moments.schedule import list_row_levels
from tfnetlocal.certificates.verifier import (
    SCENARIO_WITNESS_METHOD,
    WITNESS_FORMAT,
    derive_scenario_witness,
)
from tfnetlocal.contextuality.check import QuantumBound
from tfnetlocal.contextuality.hypergraph import Hypergraph
from tfnetlocal.contextuality.inequality import NoncontextualityInequality
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.exact import to_fraction_array
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.types import JsonObject

# Once the rows include every context's products, only levels estimated below this are tried.
_MAX_REFINEMENT_SECONDS = 2


def prove_quantum_bound(inequality: NoncontextualityInequality, deadline: Deadline) -> QuantumBound:
    """Return the least verified bound of `inequality` over rising levels, with its witness.

    It holds in any dimension, for projective measurements that commute within each context.

    Raises:
        InputError: If the scenario is too large for level 1.
        SolverError: If the `deadline` passes before the first level is solved.
    """
    hypergraph = inequality.hypergraph
    coefficients = hypergraph.split_tables(to_fraction_array(inequality.flat))
    header: JsonObject = {
        "format": WITNESS_FORMAT,
        "kind": "witness",
        "method": SCENARIO_WITNESS_METHOD,
        "outcomes": dict(hypergraph.outcome_counts),
        "contexts": list(map(list, hypergraph.contexts)),
        "coefficients": [table.astype(str).tolist() for table in coefficients],
    }
    if not inequality.flat.any():
        operator: JsonObject = {"rows": [[]], "vectors": [], "events": [], "scale": "1"}
        return _derive_bound(header | operator, "its coefficients, which are all 0")
    algebra, contexts = _build_algebra(hypergraph)
    levels = list_row_levels(OperatorGroup(algebra, []), "normal")
    if not levels:
        raise InputError(
            "The scenario is too large for a quantum bound: its smallest moment matrix has "
            f"{len(algebra.letters) + 1:,} rows."
        )
    monomials = np.concatenate([algebra.expand_outputs(variables) for variables in contexts])
    expansion = sparse.block_diag(list(map(build_output_expansion, hypergraph.shapes)), "csr")
    bounds: list[QuantumBound] = []
    has_context_rows = False
    for level in levels:
        if has_context_rows and level.estimated_seconds > _MAX_REFINEMENT_SECONDS:
            break
        has_context_rows = bool(np.isin(monomials, level.rows).all())
        # Without those rows, the matrix does not imply that probabilities are non-negative.
        level = replace(level, commuting_sets=() if has_context_rows else contexts)
        try:
            relaxation = level.build_relaxation(monomials, deadline)
            objective = inequality.flat @ expansion @ relaxation.extra_map
            operator = round_objective_duals(relaxation, objective, deadline)
        except SolverError:
            if not bounds:
                raise
            break
        description = f"NPA {level.row_level} ({len(level.rows):,} rows)"
        bounds.append(_derive_bound(header | operator, description))
        if bounds[-1].value <= inequality.bound + BOUND_TOLERANCE:
            break
    return min(bounds, key=lambda bound: bound.value)


def _derive_bound(witness: JsonObject, description: str) -> QuantumBound:
    value = round_bound_up(derive_scenario_witness(witness).bound)
    return QuantumBound(value, description, witness | {"bound": str(value)})


def _build_algebra(hypergraph: Hypergraph) -> tuple[OperatorAlgebra, list[list[int]]]:
    """Return the algebra of the observables, and the variables of each context."""
    names = list(hypergraph.outcome_counts)
    contexts = [list(map(names.index, context)) for context in hypergraph.contexts]
    conflicts = np.ones((len(names), len(names)), bool)
    for variables in contexts:
        conflicts[np.ix_(variables, variables)] = False
    sizes = list(hypergraph.outcome_counts.values())
    return OperatorAlgebra(sizes, [0] * len(names), conflicts), contexts
