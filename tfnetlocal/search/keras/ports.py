"""The names of a local model's inputs and outputs, in Keras and in a SavedModel."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tfnetlocal.networks.network import OUTPUT_AXIS, SETTING_AXIS, Network


@dataclass(frozen=True)
class PortNames:
    """Port names for each source, party, setting and parent's output.

    Sources and parties keep their names. If one is not a plain identifier, which TensorFlow
    needs, all are numbered in the network's order instead: `source0`, `party0`, ...

    Attributes:
        sources: For each source, its float32 input.
        settings: For each party with settings, its int32 input, `<party>_setting`.
        parent_outputs: For each parent, the int32 input that takes its output, `<party>_output`.
        parties: For each party, its float32 output.
    """

    sources: dict[str, str]
    settings: dict[str, str]
    parent_outputs: dict[str, str]
    parties: dict[str, str]

    @classmethod
    def from_network(cls, network: Network) -> PortNames:
        ports = cls._from_names(network, list(network.sources), network.parties)
        groups = (ports.sources, ports.settings, ports.parent_outputs, ports.parties)
        names = [name for group in groups for name in group.values()]
        are_identifiers = all(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) for name in names)
        if are_identifiers and len(set(names)) == len(names):
            return ports
        return cls._from_names(
            network,
            [f"source{index}" for index in range(len(network.sources))],
            [f"party{index}" for index in range(len(network.parties))],
        )

    @classmethod
    def _from_names(
        cls, network: Network, source_names: Sequence[str], party_names: Sequence[str]
    ) -> PortNames:
        sources = dict(zip(network.sources, source_names, strict=True))
        parties = dict(zip(network.parties, party_names, strict=True))
        parents = {parent for names in network.parents.values() for parent in names}
        settings = {party: f"{parties[party]}_{SETTING_AXIS}" for party in network.settings}
        outputs = {
            party: f"{parties[party]}_{OUTPUT_AXIS}" for party in parties if party in parents
        }
        return cls(sources, settings, outputs, parties)
