"""The set of models that a proof is about, and the names of its two verdicts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tfnetlocal.certificates.source_kinds import (
    SourceKinds,
    is_classical,
    list_full_network_kinds,
    resolve_source_kinds,
)
from tfnetlocal.certificates.verifier import Verdict, describe_source_kinds
from tfnetlocal.core.choices import SourceKind
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.types import JsonObject
from tfnetlocal.networks.network import Network


@dataclass(frozen=True)
class SourceHypothesis:
    """What the sources may be. By default all are classical.

    Attributes:
        source_kinds: The kind of every source, if any is not classical.
        full_network: Whether any one source is classical, and all others are no-signaling.
    """

    source_kinds: Mapping[str, SourceKind] | None = None
    full_network: bool = False

    @classmethod
    def from_options(cls, network: Network, source_kinds: SourceKinds, full_network: bool) -> Self:
        """Validate the options of a public function."""
        if full_network and source_kinds:
            raise InputError(
                "full_network sets the kind of every source, so source_kinds must be omitted, but "
                f"is {source_kinds!r}."
            )
        kinds = resolve_source_kinds(network, source_kinds)
        hypothesis = cls(None if is_classical(kinds) else kinds, bool(full_network))
        hypothesis.list_cases(network)
        return hypothesis

    @property
    def is_classical(self) -> bool:
        return not (self.source_kinds or self.full_network)

    @property
    def model_verdict(self) -> Verdict:
        return "local" if self.is_classical else "compatible"

    @property
    def refutation_verdict(self) -> Verdict:
        if self.full_network:
            return "full-network-nonlocal"
        return "nonlocal" if self.is_classical else "incompatible"

    def list_cases(self, network: Network) -> Mapping[str, Mapping[str, SourceKind]]:
        """The kinds that a refutation must each exclude; empty if all sources are classical.

        With `full_network` the key is the classical source. Otherwise the one key is "".
        """
        if self.full_network:
            return list_full_network_kinds(network)
        return {"": self.source_kinds} if self.source_kinds else {}

    def __str__(self) -> str:
        if self.full_network:
            return "any one source classical and the others no-signalling"
        return (
            describe_source_kinds(self.source_kinds) if self.source_kinds else "classical sources"
        )

    def to_json(self) -> JsonObject:
        """The keys that a result adds to those that it has for classical sources."""
        if self.full_network:
            return {"full_network": True}
        return {"source_kinds": dict(self.source_kinds)} if self.source_kinds else {}
