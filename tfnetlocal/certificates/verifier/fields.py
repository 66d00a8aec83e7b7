"""The JSON structure of certificates, for parsing untrusted content.

A field of type `object` holds nested numbers whose shape depends on other fields. The readers in
`numbers.py` check those. Unknown keys are ignored.
"""

from typing import Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from tfnetlocal.certificates.verifier.numbers import VerificationError

LinearForm = list[tuple[int, object]]
"""Pairs of a variable's index and its coefficient."""


def parse_fields[FieldsT: Struct](data: object, fields_type: type[FieldsT]) -> FieldsT:
    """Raise `VerificationError` if a field of `fields_type` is missing or has the wrong type."""
    try:
        return msgspec.convert(data, fields_type)
    except msgspec.ValidationError as error:
        raise VerificationError(f"It is malformed ({error!s:.200}).") from None


class FormatFields(Struct):
    """Parsed first, since another format may have other fields."""

    format: int


class HeaderFields(Struct):
    verdict: str
    method: str
    target: object
    expression: object = UNSET


class WitnessFields(Struct):
    network: object
    method: str


class ClaimFields(Struct):
    name: str
    parameters: dict[str, str]
    network: object
    probabilities: object
    radius: object
    surds: dict[str, object] = msgspec.field(default_factory=dict)


class ScenarioClaimFields(Struct):
    name: str
    outcomes: dict[str, object]
    contexts: list[list[str]]
    probabilities: list[object]
    radius: object


class ResponseFields(Struct):
    axes: object
    table: object


class IrrationalFactorFields(Struct):
    factor: object
    surds: dict[str, object]


class ModelFields(Struct):
    weights: dict[str, list[object]]
    responses: dict[str, ResponseFields]
    moves: list[object] | UnsetType = UNSET
    irrational: object = UNSET


class ExpressionFields(Struct):
    steps: list[tuple[str, list[LinearForm]]]
    result: LinearForm


class ExpressionValueFields(Struct):
    value: object


class BellInequalityFields(Struct):
    coefficients: object
    bound: object


class SymmetryFields(Struct):
    sources: dict[str, str]
    parties: dict[str, str]
    settings: dict[str, object]
    outputs: dict[str, object]


class SquareFields(Struct):
    step: dict[str, int]
    shared: object
    vectors: list[object]


class SplitFields(Struct):
    sources: list[str]
    multipliers: object


class InflationFields(Struct):
    copies: dict[str, int]
    splits: list[SplitFields]
    squares: list[SquareFields] = msgspec.field(default_factory=list)
    symmetries: list[SymmetryFields] = msgspec.field(default_factory=list)


class QuadraticFields(Struct):
    coefficients: object
    bound: object
    scale: object
    copies: dict[str, int]
    squares: list[SquareFields]
    symmetries: list[SymmetryFields] = msgspec.field(default_factory=list)


class ScenarioInequalityFields(Struct):
    coefficients: list[object]
    bound: object
    references: dict[str, object] = msgspec.field(default_factory=dict)


class AssignmentMixtureFields(Struct):
    weights: list[object]
    assignments: object


class BoxFields(Struct):
    groups: list[list[str]]


class ConstraintFields(Struct):
    constraint: Literal["signalling", "dependence"]
    first: list[str]
    second: list[str]


class SourceKindFields(Struct):
    source_kinds: dict[str, Literal["classical", "quantum", "no-signalling"]]


class EventFields(Struct):
    variables: list[int]
    weights: object


class PositiveOperatorFields(Struct):
    rows: list[list[tuple[int, int]]]
    vectors: list[object]
    events: list[EventFields]


class MomentFields(PositiveOperatorFields):
    source_kinds: object
    copies: dict[str, int]
    symmetries: list[SymmetryFields]
    multipliers: object = None
    polynomial: bool = False


class MomentBoundFields(Struct):
    coefficients: object = None
    scale: object = None
    bound: object = None


class ScenarioWitnessFields(PositiveOperatorFields):
    outcomes: dict[str, object]
    contexts: list[list[str]]
    coefficients: list[object]
    scale: object


class FullNetworkFields(Struct):
    parts: dict[str, object]
