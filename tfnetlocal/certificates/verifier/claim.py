"""The tables that a certificate is about, and the largest radius for which its evidence holds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from tfnetlocal.certificates.verifier.fields import ClaimFields, parse_fields
from tfnetlocal.certificates.verifier.numbers import (
    ExactArray,
    compute_surd_bounds,
    raise_if_canceled,
    read_fractions,
    read_surds,
    require,
    require_distributions,
    to_common_denominator,
)
from tfnetlocal.networks.network import Network

MAX_CLAIM_ENTRIES = 1 << 16
# The maximum difference between `table` and an irrational table that it represents.
MAX_ROUNDING_ERROR = Fraction(1, 10**12)
_MAX_NAME_LENGTH = 1000
_MAX_PARAMETER_LENGTH = 200
# Radii are searched from 2**-1000 to 1. The bisections locate one to a relative error of 2e-4.
_MIN_EXPONENT = -1000.0
BISECTION_COUNT = 22


class ClaimJson(TypedDict):
    """A certificate's `target`. Tables are nested lists of fractions such as "41/50"."""

    name: str
    parameters: dict[str, str]
    network: Mapping[str, object]
    probabilities: list[object]
    radius: str
    surds: NotRequired[dict[str, list[object]]]


@dataclass(frozen=True, eq=False)
class Claim:
    """Every table whose entries are each within `radius` of those of `table`.

    Attributes:
        name: With `parameters`, the table's label. No check depends on it.
        surds: If given, the claim is about one of those tables only: the sum of √n · surds[n].
    """

    name: str
    parameters: Mapping[str, str]
    network: Network
    table: ExactArray
    radius: Fraction
    surds: Mapping[int, ExactArray] = field(default_factory=dict)

    @property
    def low(self) -> ExactArray:
        """The lower bound of each probability."""
        return np.asarray(np.maximum(self.table - self.radius, 0))

    @property
    def high(self) -> ExactArray:
        """The upper bound of each probability."""
        return np.asarray(np.minimum(self.table + self.radius, 1))

    @cached_property
    def _integer_table(self) -> tuple[ExactArray, int]:
        return to_common_denominator(self.table)

    def compute_bounds(self, radius: Fraction) -> tuple[ExactArray, ExactArray, int]:
        """The numerators of `low` and of `high` for this `radius`, and their denominator."""
        numerators, table_denominator = self._integer_table
        denominator = math.lcm(table_denominator, radius.denominator)
        center = numerators * (denominator // table_denominator)
        error = int(radius * denominator)
        low = np.maximum(center - error, 0)
        high = np.minimum(center + error, denominator, dtype=object)
        return low, high, denominator

    def to_json(self) -> ClaimJson:
        data: ClaimJson = {
            "name": self.name,
            "parameters": dict(self.parameters),
            "network": self.network.to_json(),
            "probabilities": self.table.astype(str).tolist(),
            "radius": str(self.radius),
        }
        if self.surds:
            data["surds"] = {
                str(radicand): table.astype(str).tolist() for radicand, table in self.surds.items()
            }
        return data

    @classmethod
    def from_json(cls, data: object) -> Claim:
        """Read a certificate's `target`."""
        fields = parse_fields(data, ClaimFields)
        network = read_network(fields.network)
        name = read_name(fields.name)
        require(
            all(len(value) <= _MAX_PARAMETER_LENGTH for value in fields.parameters.values()),
            f"A parameter must have at most {_MAX_PARAMETER_LENGTH} characters.",
        )
        parameters = {
            key: str(read_fractions("A parameter", value, ()).item())
            for key, value in fields.parameters.items()
        }
        table = read_fractions("The target", fields.probabilities, network.shape)
        require_distributions("The target's probabilities", table, network.output_axes)
        radius = read_radius(fields.radius)
        surds = read_surds("The target's surds", fields.surds, network.shape)
        if surds:
            for bound in compute_surd_bounds(surds):
                require(
                    np.abs(bound - table).max() <= min(radius, MAX_ROUNDING_ERROR),
                    "The surds must sum to the target's probabilities, within its radius and "
                    f"within {float(MAX_ROUNDING_ERROR):g}.",
                )
        return cls(name, parameters, network, table, radius, surds)


def read_network(data: object) -> Network:
    network = Network.from_json(data)
    require(
        network.size <= MAX_CLAIM_ENTRIES,
        f"The table must have at most {MAX_CLAIM_ENTRIES} entries.",
    )
    return network


def read_name(name: str) -> str:
    require(
        len(name) <= _MAX_NAME_LENGTH,
        f"A name must have at most {_MAX_NAME_LENGTH} characters, but has {len(name)}.",
    )
    return name


def read_radius(text: object) -> Fraction:
    radius: Fraction = read_fractions("The radius", text, ()).item()
    require(0 <= radius <= 1, "The radius must lie between 0 and 1.")
    return radius


class Conclusion(NamedTuple):
    """Why a verdict follows from a certificate's evidence.

    Attributes:
        radius_limit: For a refutation, the evidence is also accepted with any smaller radius.
    """

    reason: str
    radius_limit: Fraction | None = None


def find_radius_limit(is_refuted: Callable[[Fraction], bool], radius: Fraction) -> Fraction:
    """Nearly the largest radius at which the decreasing `is_refuted` holds; at least `radius`."""
    low = _MIN_EXPONENT
    high = 0.0
    for _ in range(BISECTION_COUNT):
        raise_if_canceled()
        exponent = (low + high) / 2
        candidate = Fraction(2**exponent)
        if candidate <= radius or is_refuted(candidate):
            low = exponent
            radius = max(radius, candidate)
        else:
            high = exponent
    return radius
