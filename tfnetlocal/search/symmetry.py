"""Random symmetries of a target's table, and initial weights that are invariant under one.

Gradient descent preserves the symmetry of its initial weights until rounding errors grow enough to
break it, so symmetric starts reach minima that others rarely find. No model is constrained to
stay symmetric.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from tfnetlocal.core.types import FloatArray, IndexArray
from tfnetlocal.networks.contraction import (
    SymbolCounts,
    get_factor_labels,
    get_factor_shapes,
    unflatten_like,
)
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.symmetry import (
    PartyOutcome,
    Relabeling,
    find_orbit_representatives,
    find_relabelings,
    list_outcomes,
)

_MAX_PARTIES = 6


@dataclass(frozen=True)
class _SymmetryTuning:
    draw_count: int = 48
    longest_cycle_probability: float = 0.4
    max_order: int = 6
    tolerance: float = 1e-12


_TUNING = _SymmetryTuning()


@dataclass(frozen=True, eq=False)
class AxisSymmetry:
    """A relabeling that permutes a table's axes and, independently, the values on each axis.

    Value v on axis i maps to `values[i][v]` on axis `axes[i]`, and source s to `sources[s]`.
    """

    axes: tuple[int, ...]
    values: tuple[IndexArray, ...]
    sources: dict[str, str]

    @classmethod
    def from_relabeling(cls, network: Network, relabeling: Relabeling) -> Self:
        """Convert a relabeling whose output permutations do not depend on the settings."""
        axes = [network.get_table_axes(relabeling.parties[p])[-1] for p in network.parties]
        axes += [network.get_table_axes(relabeling.parties[p])[-2] for p in network.settings]
        values = [relabeling.outputs[party][0] for party in network.parties]
        values += [relabeling.settings[party] for party in network.settings]
        return cls(tuple(axes), tuple(map(np.array, values)), dict(relabeling.sources))

    @property
    def order(self) -> int:
        """The smallest number of applications that gives the identity."""
        offsets = np.cumsum([0, *map(len, self.values)])
        images = np.concatenate(
            [offsets[axis] + values for axis, values in zip(self.axes, self.values, strict=True)]
        )
        cycle_index = find_orbit_representatives([images], len(images))
        return math.lcm(*np.bincount(cycle_index)[cycle_index].tolist())

    def apply(self, table: FloatArray) -> FloatArray:
        """The table in which each entry is that of `table` at its image."""
        return table.transpose(self.axes)[np.ix_(*self.values)]


def sample_table_symmetries(
    network: Network, table: FloatArray, rng: np.random.Generator, noise: float = 0
) -> list[AxisSymmetry]:
    """A random sample of the low-order symmetries of `table` and of its causal structure.

    Each draw takes a uniformly random party permutation of the group. Odd draws complete it to a
    uniformly random element. Even draws complete it to the lexicographically smallest one, which
    leaves settings and outputs unchanged if the table allows that.

    Args:
        noise: Entries that differ by at most this count as equal.
    """
    if len(network.sources) == 1 or len(network.parties) > _MAX_PARTIES:
        return []
    tolerance = _TUNING.tolerance + noise
    generators = find_relabelings(network, table, tolerance, setting_dependent=False)
    if not generators:
        return []
    party_transversal = _compute_transversal(generators, lambda g: tuple(g.parties.values()))
    stabilizer_chain = _build_stabilizer_chain(network, generators)
    symmetries = []
    for draw in range(_TUNING.draw_count):
        element = party_transversal[rng.integers(len(party_transversal))]
        for outcome, transversal in stabilizer_chain:
            if draw % 2:
                element = transversal[rng.integers(len(transversal))].compose_with(element)
            else:
                products = [representative.compose_with(element) for representative in transversal]
                element = min(products, key=partial(_map_outcome, network, outcome))
        symmetry = AxisSymmetry.from_relabeling(network, element)
        # With `noise`, the errors of the generators can add up in their product.
        is_invariant = np.abs(symmetry.apply(table) - table).max() <= tolerance
        if is_invariant and 1 < symmetry.order <= _TUNING.max_order:
            symmetries.append(symmetry)
    return symmetries


def _build_stabilizer_chain(
    network: Network, generators: Sequence[Relabeling]
) -> list[tuple[PartyOutcome, list[Relabeling]]]:
    """Each outcome with its transversal in the stabilizer of the parties and earlier outcomes."""
    stabilizer = [g for g in generators if all(p == image for p, image in g.parties.items())]
    chain = []
    for outcome in list_outcomes(network):
        if not stabilizer:
            break
        get_image = partial(_map_outcome, network, outcome)
        chain.append((outcome, _compute_transversal(stabilizer, get_image)))
        stabilizer = [generator for generator in stabilizer if get_image(generator) == outcome]
    return chain


def _compute_transversal(
    generators: Sequence[Relabeling], get_image: Callable[[Relabeling], Hashable]
) -> list[Relabeling]:
    """One product of `generators` for each value of `get_image`, the identity first."""
    identity = generators[0].compose_with(generators[0].invert())
    transversal = [identity]
    images = {get_image(identity)}
    # Breadth-first search: the list grows during the loop.
    for element in transversal:
        for generator in generators:
            product = element.compose_with(generator)
            if (image := get_image(product)) not in images:
                images.add(image)
                transversal.append(product)
    return transversal


def _map_outcome(network: Network, outcome: PartyOutcome, relabeling: Relabeling) -> PartyOutcome:
    party_index, setting, output = outcome
    party = network.parties[party_index]
    return (
        network.parties.index(relabeling.parties[party]),
        relabeling.settings[party][setting],
        relabeling.outputs[party][setting][output],
    )


def group_symmetries(symmetries: Sequence[AxisSymmetry]) -> list[list[AxisSymmetry]]:
    """Group by order, and by how many sources and values move: starts do alike within a group."""
    groups = defaultdict(list)
    for symmetry in symmetries:
        moved_source_count = sum(source != image for source, image in symmetry.sources.items())
        moved_value_count = sum(np.sum(v != np.arange(len(v))) for v in symmetry.values)
        groups[symmetry.order, moved_source_count, moved_value_count].append(symmetry)
    return list(groups.values())


@dataclass(frozen=True, eq=False)
class ModelSymmetry:
    """A symmetry of the table, together with a permutation of each source's symbols.

    Attributes:
        seed: Selects the permutations. A model with more symbols extends those of one with fewer.
    """

    network: Network
    table_symmetry: AxisSymmetry
    seed: int
    _representatives: dict[SymbolCounts, IndexArray] = field(default_factory=dict)

    def symmetrize_factors(self, factors: list[FloatArray]) -> list[FloatArray]:
        """Factors in which every entry equals the first entry of its orbit.

        They are unchanged if a source and its image have different symbol counts.
        """
        symbols = tuple(map(len, factors[: len(self.network.sources)]))
        if symbols not in self._representatives:
            self._representatives[symbols] = self._find_representatives(symbols)
        entries = np.concatenate(factors, axis=None)
        return unflatten_like(entries[self._representatives[symbols]], factors)

    def _find_representatives(self, symbols: SymbolCounts) -> IndexArray:
        network = self.network
        symmetry = self.table_symmetry
        shapes = get_factor_shapes(network, symbols)
        offsets = np.cumsum([0, *map(math.prod, shapes)])
        source_names = list(network.sources)
        source_images = [source_names.index(symmetry.sources[source]) for source in source_names]
        if tuple(symbols[image] for image in source_images) != symbols:
            return np.arange(offsets[-1])
        party_images = [len(symbols) + axis for axis in symmetry.axes[: len(network.parties)]]

        label_images: dict[Hashable, Hashable] = dict(
            [*symmetry.sources.items(), *enumerate(symmetry.axes)]
        )
        permutations: dict[Hashable, IndexArray] = dict(enumerate(symmetry.values))
        for index, source in enumerate(source_names):
            permutations[source] = self._sample_permutation(index, source_images, symbols[index])
        all_labels = get_factor_labels(network)
        entry_images = []
        for labels, image in zip(all_labels, source_images + party_images, strict=True):
            entries = np.arange(offsets[image], offsets[image + 1]).reshape(shapes[image])
            entries = entries.transpose([all_labels[image].index(label_images[x]) for x in labels])
            entry_images.append(entries[np.ix_(*(permutations[x] for x in labels))].ravel())
        return find_orbit_representatives([np.concatenate(entry_images)], offsets[-1])

    def _sample_permutation(
        self, source_index: int, source_images: Sequence[int], symbol_count: int
    ) -> IndexArray:
        """Consecutive cycles whose lengths the symmetry's order allows, fixed points among them."""
        permutation = np.arange(symbol_count)
        orbit = [source_index]
        while source_images[orbit[-1]] != source_index:
            orbit.append(source_images[orbit[-1]])
        # Only the first source of an orbit needs one: the others take its symbols in order.
        if source_index != min(orbit):
            return permutation
        max_length = max(1, self.table_symmetry.order // len(orbit))
        lengths = [length for length in range(1, max_length + 1) if max_length % length == 0]
        rng = np.random.default_rng([self.seed, source_index])
        start = 0
        while start < symbol_count:
            is_longest = rng.random() < _TUNING.longest_cycle_probability
            length = max_length if is_longest else int(rng.choice(lengths))
            if start + length <= symbol_count:
                permutation[start : start + length] = np.roll(
                    permutation[start : start + length], 1
                )
            start += length
        return permutation
