"""The relabelings of sources, parties, settings and outputs that leave a table unchanged."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tfnetlocal.core.types import FloatArray, IndexArray
from tfnetlocal.networks.network import Network

# A search that reaches one of these limits finds a subgroup, never a false symmetry.
_MAX_COMPARED_ENTRIES = 10**8
_MAX_OUTCOMES = 128
_MAX_NETWORK_AUTOMORPHISMS = 48
# The fixed cost of one comparison, in table entries.
_COMPARISON_OVERHEAD = 5000

PartyOutcome = tuple[int, int, int]
"""A party's index, one of its settings and one of its outputs."""
_OutcomeMap = dict[PartyOutcome, PartyOutcome]
_PartyPermutation = tuple[int, ...]


@dataclass(frozen=True)
class Relabeling:
    """Maps source s to `sources[s]`, and party P to `parties[P]`.

    P's setting x maps to `settings[P][x]`, and its output a under x to `outputs[P][x][a]`.
    The image of a local model is a local model.
    """

    sources: Mapping[str, str]
    parties: Mapping[str, str]
    settings: Mapping[str, list[int]]
    outputs: Mapping[str, list[list[int]]]

    def compose_with(self, other: Relabeling) -> Relabeling:
        """The composition that applies this relabeling first and `other` second."""
        settings = {}
        outputs = {}
        for party, image in self.parties.items():
            settings[party] = [other.settings[image][x] for x in self.settings[party]]
            rows = zip(self.settings[party], self.outputs[party], strict=True)
            outputs[party] = [[other.outputs[image][x][a] for a in row] for x, row in rows]
        sources = {source: other.sources[image] for source, image in self.sources.items()}
        parties = {party: other.parties[image] for party, image in self.parties.items()}
        return Relabeling(sources, parties, settings, outputs)

    def invert(self) -> Relabeling:
        parties = {image: party for party, image in self.parties.items()}
        settings = {}
        outputs = {}
        for image, party in parties.items():
            settings[image] = np.argsort(self.settings[party]).tolist()
            outputs[image] = np.argsort(self.outputs[party])[settings[image]].tolist()
        sources = {image: source for source, image in self.sources.items()}
        return Relabeling(sources, parties, settings, outputs)

    def get_entry_permutation(self, network: Network) -> IndexArray:
        """For each index of the flat table, the index that it maps to."""
        grid = np.indices(network.shape, sparse=True)
        image_index = list(grid)
        for party in network.parties:
            axes = network.get_table_axes(party)
            image_axes = network.get_table_axes(self.parties[party])
            setting: int | IndexArray = 0
            if party in network.settings:
                setting = grid[axes[-2]]
                image_index[image_axes[-2]] = np.array(self.settings[party])[setting]
            image_index[image_axes[-1]] = np.array(self.outputs[party])[setting, grid[axes[-1]]]
        return np.ravel(np.ravel_multi_index(image_index, network.shape))


def find_relabelings(
    network: Network, table: FloatArray, tolerance: float, *, setting_dependent: bool = True
) -> list[Relabeling]:
    """Generators of the relabelings that change no entry of `table` by more than `tolerance`.

    Those that fix every party are a strong generating set for the base `list_outcomes(network)`.

    Args:
        setting_dependent: Whether a party's outputs may be permuted differently for each setting.

    >>> from tfnetlocal import catalog
    >>> w = catalog.w()
    >>> [list(r.parties.values()) for r in find_relabelings(w.network, w.probabilities, 0)]
    [['A', 'C', 'B'], ['B', 'A', 'C']]
    """
    if sum(n * network.settings.get(p, 1) for p, n in network.outputs.items()) > _MAX_OUTCOMES:
        return []
    search = _RelabelingSearch(network, table, tolerance, setting_dependent)
    identity = tuple(range(len(network.parties)))
    outcome_maps = find_strong_generators(
        search.outcomes, partial(search.iter_images, identity), partial(search.complete, identity)
    )
    fixed_sources = {source: source for source in network.sources}
    relabelings = [search.to_relabeling(fixed_sources, images) for images in outcome_maps]

    automorphisms = dict(itertools.islice(_iter_automorphisms(network), _MAX_NETWORK_AUTOMORPHISMS))
    # How each generator acts on the party permutations, by composition.
    actions: list[dict[_PartyPermutation, _PartyPermutation]] = []
    for parties, sources in automorphisms.items():
        if parties in compute_point_orbit(identity, actions):
            continue
        if images := search.complete(parties, {}):
            actions.append({other: tuple(parties[i] for i in other) for other in automorphisms})
            relabelings.append(search.to_relabeling(sources, images))
    return relabelings


def list_outcomes(network: Network) -> list[PartyOutcome]:
    """Every outcome, sorted by setting, then output, then party."""
    outcomes = [
        (index, setting, output)
        for index, party in enumerate(network.parties)
        for setting in range(network.settings.get(party, 1))
        for output in range(network.outputs[party])
    ]
    return sorted(outcomes, key=lambda outcome: outcome[1:])


def find_strong_generators[PointT: Hashable](
    base: Sequence[PointT],
    get_images: Callable[[dict[PointT, PointT]], Iterable[PointT]],
    complete: Callable[[dict[PointT, PointT]], dict[PointT, PointT] | None],
) -> list[dict[PointT, PointT]]:
    """Generators of a permutation group and of each stabilizer of a prefix of `base`.

    This is Sims's method: for each point, from the last to the first, and each image outside its
    orbit so far, find one permutation that gives it that image and fixes the earlier points.

    Args:
        get_images: From the identity on a prefix of `base` to candidate images of the next point.
        complete: Extends a partial map to an element of the group; returns None if there is none.
    """
    generators: list[dict[PointT, PointT]] = []
    for depth, point in reversed(list(enumerate(base))):
        fixed = {earlier: earlier for earlier in base[:depth]}
        orbit = {point}
        for image in list(get_images(fixed)):
            if image in orbit:
                continue
            if generator := complete(fixed | {point: image}):
                generators.append(generator)
                orbit = compute_point_orbit(point, generators)
    return generators


def compute_point_orbit[PointT: Hashable](
    start: PointT, generators: Sequence[Mapping[PointT, PointT]]
) -> set[PointT]:
    """The points that products of `generators`, which may be partial maps, take `start` to."""
    orbit: set[PointT] = set()
    frontier = {start}
    while frontier:
        orbit |= frontier
        images = {mapping[p] for p in frontier for mapping in generators if p in mapping}
        frontier = images - orbit
    return orbit


def find_orbit_representatives(permutations: Sequence[IndexArray], size: int) -> IndexArray:
    """For each of `size` points, the smallest point of its orbit under `permutations`."""
    representatives = np.arange(size)
    while True:
        smaller = np.min(
            [representatives, *(representatives[images] for images in permutations)], 0
        )
        if np.array_equal(smaller, representatives):
            return representatives
        representatives = smaller


def _iter_automorphisms(
    network: Network, prefix: tuple[str, ...] = ()
) -> Iterator[tuple[_PartyPermutation, dict[str, str]]]:
    """Each party permutation that preserves the causal structure, with its map of the sources.

    Only those that map the first parties to `prefix` are yielded.
    """
    party_images = dict(zip(network.parties, prefix, strict=False))
    source_images = _match_sources(network, party_images)
    if source_images is None:
        return
    if len(prefix) < len(network.parties):
        party = network.parties[len(prefix)]
        for image in network.parties:
            sizes = {(network.outputs[p], network.settings.get(p)) for p in (party, image)}
            if image not in prefix and len(sizes) == 1:
                yield from _iter_automorphisms(network, (*prefix, image))
    elif all(
        {party_images[parent] for parent in network.parents.get(party, ())}
        == set(network.parents.get(image, ()))
        for party, image in party_images.items()
    ):
        yield tuple(map(network.parties.index, prefix)), source_images


def _match_sources(network: Network, party_images: Mapping[str, str]) -> dict[str, str] | None:
    """A permutation of the sources that agrees with the partial map `party_images`, or None."""
    unmatched = {
        source: set(parties) & set(party_images.values())
        for source, parties in network.sources.items()
    }
    source_images = {}
    for source, parties in network.sources.items():
        expected = {party_images[party] for party in parties if party in party_images}
        image = next((other for other in unmatched if unmatched[other] == expected), None)
        if image is None:
            return None
        source_images[source] = image
        del unmatched[image]
    return source_images


class _RelabelingSearch:
    """Backtracks over the images of outcomes, comparing the part of the table mapped so far."""

    def __init__(
        self, network: Network, table: FloatArray, tolerance: float, setting_dependent: bool
    ) -> None:
        self.outcomes = list_outcomes(network)
        self._network = network
        self._tolerance = tolerance
        self._compared_count = 0
        self._sizes = [(network.settings.get(p, 1), n) for p, n in network.outputs.items()]
        # Parties with one output permutation for all settings. A parent always is one, since its
        # children see its output and not its setting.
        parents = {parent for names in network.parents.values() for parent in names}
        self._setting_independent_parties = {
            index
            for index, party in enumerate(network.parties)
            if party in parents or not setting_dependent
        }
        party_count = len(self._sizes)
        settings, outputs = zip(*self._sizes, strict=True)
        axes = [axis for party in range(party_count) for axis in (party_count + party, party)]
        # One axis for each party, over its settings and outputs.
        self._table = table.reshape(outputs + settings).transpose(axes)
        self._table = self._table.reshape(np.multiply(settings, outputs))
        self._sorted_entries = {
            outcome: np.sort(self._table.take(self._get_index(outcome), outcome[0]), None)
            for outcome in self.outcomes
        }

    def iter_images(
        self, parties: _PartyPermutation, images: _OutcomeMap
    ) -> Iterator[PartyOutcome]:
        """The possible images of the first outcome that `images` does not map."""
        outcome = self.outcomes[len(images)]
        party, setting, output = outcome
        is_output_fixed = setting > 0 and party in self._setting_independent_parties
        for image_setting, image_output in np.ndindex(self._sizes[party]):
            image = (parties[party], image_setting, image_output)
            if image in images.values():
                continue
            if output > 0 and image_setting != images[party, setting, 0][1]:
                continue
            if is_output_fixed and image_output != images[party, 0, output][2]:
                continue
            if self._are_close(self._sorted_entries[outcome], self._sorted_entries[image]):
                yield image

    def complete(self, parties: _PartyPermutation, images: _OutcomeMap) -> _OutcomeMap | None:
        """The first extension of `images` to all outcomes that preserves the table, or None."""
        indices: list[list[int]] = [[] for _ in parties]
        image_indices: list[list[int]] = [[] for _ in parties]
        for outcome, image in images.items():
            indices[outcome[0]].append(self._get_index(outcome))
            image_indices[image[0]].append(self._get_index(image))
        image_entries = self._table[np.ix_(*image_indices)].transpose(parties)
        if not self._are_close(self._table[np.ix_(*indices)], image_entries):
            return None
        if len(images) == len(self.outcomes):
            return images
        for image in self.iter_images(parties, images):
            if completed := self.complete(parties, images | {self.outcomes[len(images)]: image}):
                return completed
        return None

    def to_relabeling(self, sources: dict[str, str], images: _OutcomeMap) -> Relabeling:
        names = self._network.parties
        parties = {}
        settings = {}
        outputs = {}
        for party, (setting_count, output_count) in enumerate(self._sizes):
            name = names[party]
            parties[name] = names[images[party, 0, 0][0]]
            settings[name] = [images[party, x, 0][1] for x in range(setting_count)]
            outputs[name] = [
                [images[party, x, a][2] for a in range(output_count)] for x in range(setting_count)
            ]
        return Relabeling(sources, parties, settings, outputs)

    def _get_index(self, outcome: PartyOutcome) -> int:
        """The outcome's index on its party's axis of `_table`."""
        party, setting, output = outcome
        return setting * self._sizes[party][1] + output

    def _are_close(self, first: FloatArray, second: FloatArray) -> bool:
        """Whether the entries agree within the tolerance; False once the budget is exhausted."""
        self._compared_count += first.size + _COMPARISON_OVERHEAD
        if self._compared_count > _MAX_COMPARED_ENTRIES:
            return False
        return bool(np.all(np.abs(first - second) <= self._tolerance))
