"""Exact models in which each no-signaling source gives a box to a group of its parties."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from tfnetlocal.certificates.claims import (
    NEAREST_TOLERANCE,
    LocalityGoal,
    build_network_certificate,
)
from tfnetlocal.certificates.verifier import Certificate
from tfnetlocal.core.choices import SourceKind
from tfnetlocal.core.types import FloatArray, FractionArray
from tfnetlocal.networks.constraints import compute_marginal
from tfnetlocal.networks.network import Network

_MAX_PARTITION_COUNT = 1024
_DENOMINATOR = 10**15


def generate_box_certificates(
    goal: LocalityGoal, kinds: Mapping[str, SourceKind]
) -> Iterator[Certificate]:
    """Candidates of the method `boxes`: one for each partition over which the table factorizes."""
    claim = replace(goal.claim, surds={})
    network = claim.network
    if network.parents:
        return
    for groups in itertools.islice(_generate_partitions(network, kinds), _MAX_PARTITION_COUNT):
        marginals = [compute_marginal(network, goal.table, group) for group in groups]
        if np.abs(math.prod(marginals) - goal.table).max() > NEAREST_TOLERANCE:
            continue
        if goal.tolerance:
            table = np.ones((), object)
            for marginal in marginals:
                table = table * _round_box(network, marginal)
            claim = replace(claim, table=table, radius=Fraction(0))
        yield build_network_certificate(
            claim, "boxes", {"source_kinds": dict(kinds), "groups": groups}
        )


def _generate_partitions(
    network: Network, kinds: Mapping[str, SourceKind]
) -> Iterator[list[list[str]]]:
    """Each way to assign every party to one of its no-signaling sources, if it has any.

    No other partition is needed, since a product of boxes is a box.
    """
    sources = [source for source, kind in kinds.items() if kind == "no-signalling"]
    # The sources that feed most parties come first, so that a common source is tried at once.
    sources.sort(key=lambda source: -len(network.sources[source]))
    choices: list[Sequence[str]] = [
        [source for source in sources if party in network.sources[source]] or [party]
        for party in network.parties
    ]
    for assignment in itertools.product(*choices):
        groups = defaultdict(list)
        for party, source in zip(network.parties, assignment, strict=True):
            groups[source].append(party)
        yield list(groups.values())


def _round_box(network: Network, marginal: FloatArray) -> FractionArray:
    """Fractions close to `marginal` that are non-negative, normalized and exactly no-signaling."""
    box: FractionArray = np.rint(marginal * _DENOMINATOR).astype(np.int64).astype(object)
    # Project each party's sums over its outputs onto their mean over its settings, in integers.
    for party, setting_count in network.settings.items():
        setting_axis, output_axis = network.get_table_axes(party)
        sums = box.sum(output_axis, keepdims=True)
        correction = sums.sum(setting_axis, keepdims=True) - setting_count * sums
        box = box * (setting_count * box.shape[output_axis]) + correction
    box = box - min(box.min(), 0)
    normalized: FractionArray = box * Fraction(
        1, box.sum(network.output_axes, keepdims=True).flat[0]
    )
    return normalized
