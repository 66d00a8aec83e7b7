"""The constraints that a network's causal structure puts on the marginals of a table."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from tfnetlocal.certificates.verifier.claim import Claim, Conclusion, find_radius_limit
from tfnetlocal.certificates.verifier.fields import BoxFields, ConstraintFields, parse_fields
from tfnetlocal.certificates.verifier.numbers import (
    ExactArray,
    Int64Array,
    format_lower_bound,
    require,
    require_work,
    to_common_denominator,
)
from tfnetlocal.networks.network import Network

Event = tuple[int | slice, ...]
"""An index into a table; the event's probability is the sum of the entries it selects."""

_MAX_ADDITIONS = 1 << 26
_CONSEQUENCE = "so neither classical nor quantum sources could give it on this network."


def find_ancestors(network: Network, party: str) -> set[str]:
    """`party`, and every party whose output can reach it."""
    ancestors: set[str] = set()
    frontier = {party}
    while frontier:
        ancestors |= frontier
        parents = {parent for child in frontier for parent in network.parents.get(child, ())}
        frontier = parents - ancestors
    return ancestors


def find_ancestor_sources(network: Network, party: str) -> set[str]:
    """The sources on which the output of `party` can depend."""
    ancestors = find_ancestors(network, party)
    return {
        source for source, children in network.sources.items() if ancestors.intersection(children)
    }


def compute_marginal(
    network: Network, table: ExactArray | NDArray[np.bool_], parties: Collection[str]
) -> ExactArray | Int64Array:
    """The table of `parties` alone, with every other party's setting at 0."""
    settings = (slice(None) if party in parties else 0 for party in network.settings)
    other_axes = tuple(axis for axis, party in enumerate(network.parties) if party not in parties)
    marginal: ExactArray | Int64Array = table[(..., *settings)].sum(other_axes)
    return marginal


class _IntegerTable:
    """A claim's table over one denominator. Each `measure_` method returns the size of a
    constraint's violation, and the most that it changes with an error of 1 in each entry."""

    def __init__(self, claim: Claim, product_count: int) -> None:
        self._network = claim.network
        self._numerators, self._denominator = to_common_denominator(claim.table)
        bit_length = self._denominator.bit_length()
        require_work("The table", product_count * claim.network.size, bit_length, bit_length)

    def measure_signaling(self, sender: str, receivers: Collection[str]) -> tuple[Fraction, int]:
        marginal, term_count = self._marginalize(receivers)
        setting_axis = self._network.get_table_axes(sender)[-2]
        return Fraction(np.ptp(marginal, setting_axis).max(), self._denominator), 2 * term_count

    def measure_dependence(
        self, first: Collection[str], second: Collection[str]
    ) -> tuple[Fraction, int]:
        joint, joint_count = self._marginalize({*first, *second})
        left, left_count = self._marginalize(first)
        right, right_count = self._marginalize(second)
        difference = np.abs(joint * self._denominator - left * right).max()
        return Fraction(difference, self._denominator**2), joint_count + left_count + right_count

    def _marginalize(self, parties: Collection[str]) -> tuple[ExactArray, int]:
        """A marginal's numerators, and the number of entries that each one sums."""
        network = self._network
        axes = [axis for axis, party in enumerate(network.parties) if party not in parties]
        term_count = math.prod(network.shape[axis] for axis in axes)
        return self._numerators.sum(tuple(axes), keepdims=True), term_count


def check_causal_constraints(claim: Claim) -> None:
    """Reject signaling, or correlation of independent parties, beyond what the radius allows."""
    network = claim.network
    independent_pairs = _find_independent_groups(network)
    table = _IntegerTable(claim, 2 * len(independent_pairs))
    for sender in network.settings:
        size, slope = table.measure_signaling(sender, _find_non_descendants(network, sender))
        require(size <= slope * claim.radius, f"The table signals, {_CONSEQUENCE}")
    for first, second in independent_pairs:
        size, slope = table.measure_dependence(first, second)
        require(
            size <= slope * claim.radius,
            f"The table correlates parties that share no source, {_CONSEQUENCE}",
        )


def check_violated_constraint(claim: Claim, data: object) -> Conclusion:
    """The method `causal-constraint`: every table of the claim violates the one that it names."""
    network = claim.network
    fields = parse_fields(data, ConstraintFields)
    first, second = sorted(set(fields.first)), sorted(set(fields.second))
    require(
        first and second and {*first, *second} <= set(network.parties),
        "`first` and `second` must each list parties of the network.",
    )
    table = _IntegerTable(claim, 2)
    first_names, second_names = ", ".join(first), ", ".join(second)
    if fields.constraint == "signalling":
        sender = first[0]
        require(
            len(first) == 1
            and sender in network.settings
            and set(second) <= _find_non_descendants(network, sender),
            "`first` must be one party with a setting that cannot reach `second`.",
        )
        size, slope = table.measure_signaling(sender, second)
        summary = (
            f"It violates no-signalling: the setting of {sender} changes the probabilities of "
            f"{second_names}"
        )
    else:
        require(
            not _find_causes(network, first) & _find_causes(network, second),
            "`first` and `second` must have no common cause.",
        )
        size, slope = table.measure_dependence(first, second)
        summary = (
            f"It violates independence: {first_names} and {second_names} have no common cause, "
            "yet depart from the product of their marginals"
        )
    require(size > slope * claim.radius, "The radius allows a table that meets the constraint.")
    return Conclusion(
        f"{summary} by {format_lower_bound(size, 2)}.",
        find_radius_limit(lambda radius: size > slope * radius, claim.radius),
    )


def check_box_product(claim: Claim, data: object, kinds: Mapping[str, str]) -> Conclusion:
    """The method `boxes`, for a claim that has passed `check_causal_constraints`.

    Every marginal of a table that does not signal is a no-signaling box, which one source of that
    kind can give to the parties that it feeds.
    """
    network = claim.network
    groups = parse_fields(data, BoxFields).groups
    require(not network.parents, "Its method needs a network without parents.")
    require(
        all(groups) and sorted(itertools.chain(*groups)) == sorted(network.parties),
        "The groups must list every party once.",
    )
    require(
        not claim.surds and (len(groups) == 1 or not claim.radius),
        "Its method allows no surds, and a radius only with one group.",
    )
    numerators, denominator = to_common_denominator(claim.table)
    bit_length = denominator.bit_length()
    require_work("The table", len(groups) * network.size, len(groups) * bit_length, bit_length)
    product = np.ones((), object)
    descriptions = []
    for group in groups:
        sources = [
            source
            for source, parties in network.sources.items()
            if kinds[source] == "no-signalling" and set(group) <= set(parties)
        ]
        names = ", ".join(group)
        require(sources or len(group) == 1, f"One no-signalling source must feed all of {names}.")
        descriptions.append(
            f"{sources[0]} gives {names} a no-signalling box"
            if len(group) > 1
            else f"{names} answers independently"
        )
        other_axes = tuple(i for i, party in enumerate(network.parties) if party not in group)
        product = product * numerators.sum(other_axes, keepdims=True)
    require(
        np.all(product == numerators * denominator ** (len(groups) - 1)),
        "The table is not the product of its groups' marginals.",
    )
    return Conclusion(f"An exact model: {'; '.join(descriptions)}.")


def _find_non_descendants(network: Network, party: str) -> set[str]:
    return {other for other in network.parties if party not in find_ancestors(network, other)}


def _find_causes(network: Network, parties: Collection[str]) -> set[str]:
    """The sources and parties on which the outputs of `parties` can depend."""
    return {
        cause
        for party in parties
        for cause in find_ancestor_sources(network, party) | find_ancestors(network, party)
    }


def _find_independent_groups(network: Network) -> list[tuple[frozenset[str], frozenset[str]]]:
    """The maximal pairs of groups of parties that have no common cause."""
    causes = {
        party: _find_causes(network, [party])
        for party, output_count in network.outputs.items()
        if output_count > 1
    }
    independent_of = {
        party: frozenset(other for other in causes if not causes[party] & causes[other])
        for party in causes
    }
    groups: set[frozenset[str]] = set()
    for others in independent_of.values():
        groups |= {others, *(others & group for group in groups)}
        require(len(groups) * network.size <= _MAX_ADDITIONS, "The network is too large to check.")
    pairs = [
        (group, frozenset(party for party in causes if group <= independent_of[party]))
        for group in groups
        if group
    ]
    return [(first, second) for first, second in pairs if min(first) < min(second)]


def generate_coordinate_events(claim: Claim) -> Iterator[Event]:
    """Events whose probabilities fix any table of the claim that satisfies the causal constraints.

    These are Collins and Gisin's: for each group of parties, every outcome that avoids each
    member's last output, under every choice of the members' settings. A group that splits into
    parts with no common source is left out, since its marginal is a product.

    With parents, or with entries that must be zero, they are instead the other entries, except
    the last one under each choice of settings.
    """
    network = claim.network
    is_possible = claim.high > 0
    if network.parents or not is_possible.all():
        for settings in np.ndindex(*network.settings.values()):
            outcomes = np.argwhere(is_possible[(..., *settings)]).tolist()
            yield from ((*outcome, *settings) for outcome in outcomes[:-1])
        return
    nontrivial_parties = [party for party, size in network.outputs.items() if size > 1]
    for group_size in range(1, len(nontrivial_parties) + 1):
        for group in itertools.combinations(nontrivial_parties, group_size):
            if _is_connected(network, set(group)):
                output_choices: list[Sequence[int | slice]] = [
                    range(size - 1) if party in group else [slice(None)]
                    for party, size in network.outputs.items()
                ]
                setting_choices = [
                    range(size if party in group else 1) for party, size in network.settings.items()
                ]
                yield from itertools.product(*output_choices, *setting_choices)


def _is_connected(network: Network, group: set[str]) -> bool:
    component = {min(group)}
    for _ in group:
        for children in network.sources.values():
            if component.intersection(children):
                component |= group.intersection(children)
    return component == group
