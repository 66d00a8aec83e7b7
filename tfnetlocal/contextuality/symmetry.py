"""The symmetries of any scenario: relabelings of its outcomes and of its observables."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from tfnetlocal.contextuality.hypergraph import Hypergraph
from tfnetlocal.core.types import FloatArray, IndexArray
from tfnetlocal.networks.symmetry import find_strong_generators

# Coefficients that agree to this many decimals count as equal.
_DECIMALS = 7


def find_symmetry_generators(hypergraph: Hypergraph) -> IndexArray:
    """Permutations [generators, events] of a flat table that generate every relabeling."""
    names = list(hypergraph.outcome_counts)
    automorphisms = find_strong_generators(
        names,
        lambda fixed: names[len(fixed) :],
        lambda fixed: find_isomorphism(hypergraph, hypergraph, fixed),
    )
    permutations = [
        build_event_permutation(hypergraph, hypergraph, images) for images in automorphisms
    ]
    identity = {name: name for name in names}
    for name, outcome_count in hypergraph.outcome_counts.items():
        for outcome in range(1, outcome_count):
            transposition = np.arange(outcome_count)
            transposition[[0, outcome]] = outcome, 0
            permutations.append(
                build_event_permutation(hypergraph, hypergraph, identity, {name: transposition})
            )
    return np.array(permutations)


def build_event_permutation(
    domain: Hypergraph,
    codomain: Hypergraph,
    images: Mapping[str, str],
    outcome_permutations: Mapping[str, IndexArray] = {},
) -> IndexArray:
    """For each event of `domain`, the index of its image among the events of `codomain`.

    Args:
        images: The observable of `codomain` that each observable of `domain` maps to.
        outcome_permutations: For some observables of `domain`, the images of their outcomes.
    """
    index_tables = codomain.split_tables(np.arange(codomain.event_count))
    tables_by_members = {
        frozenset(names): (names, table)
        for names, table in zip(codomain.contexts, index_tables, strict=True)
    }
    indices = []
    for context in domain.contexts:
        names, table = tables_by_members[frozenset(images[name] for name in context)]
        table = table.transpose([names.index(images[name]) for name in context])
        for axis, name in enumerate(context):
            if name in outcome_permutations:
                table = table.take(outcome_permutations[name], axis)
        indices.append(table.ravel())
    return np.concatenate(indices)


def find_isomorphism(
    first: Hypergraph, second: Hypergraph, fixed: Mapping[str, str] = {}
) -> dict[str, str] | None:
    """A map of observables that extends `fixed` and takes the contexts of `first` to `second`'s.

    The search backtracks as soon as the contexts that contain the newest observable differ from
    those of its image, in their sizes or in their members mapped so far.
    """
    names = list(dict.fromkeys([*fixed, *first.outcome_counts]))
    if len(names) != len(second.outcome_counts) or len(first.contexts) != len(second.contexts):
        return None

    def extend_map(images: dict[str, str]) -> dict[str, str] | None:
        if len(images) == len(names):
            return images
        name = names[len(images)]
        used_images = {image: image for image in images.values()}
        expected = _compute_invariant(first, name, images)
        candidates = [fixed[name]] if name in fixed else list(second.outcome_counts)
        for image in candidates:
            if image in used_images or _compute_invariant(second, image, used_images) != expected:
                continue
            if completed := extend_map(images | {name: image}):
                return completed
        return None

    return extend_map({})


def _compute_invariant(hypergraph: Hypergraph, name: str, images: Mapping[str, str]) -> object:
    """The observable's outcome count, and the size and mapped members of each of its contexts."""
    contexts = Counter(
        (len(context), frozenset(images[member] for member in context if member in images))
        for context in hypergraph.contexts
        if name in context
    )
    return hypergraph.outcome_counts[name], contexts


def compute_inequality_orbit(
    coefficients: FloatArray, permutations: IndexArray, max_count: int
) -> FloatArray | None:
    """Every distinct relabeling [images, events] of an inequality; None if over `max_count`."""
    _, first_indices, value_codes = np.unique(
        coefficients.round(_DECIMALS), return_index=True, return_inverse=True
    )
    event_count = len(value_codes)
    frontier = value_codes.astype(np.uint16)[None]
    # Dictionaries serve as ordered sets of encoded rows.
    visited = {frontier.tobytes(): None}
    while len(frontier):
        images = map(np.ndarray.tobytes, frontier[:, permutations].reshape(-1, event_count))
        new_images = dict.fromkeys(image for image in images if image not in visited)
        visited |= new_images
        if len(visited) > max_count:
            return None
        frontier = np.frombuffer(b"".join(new_images), np.uint16).reshape(-1, event_count)
    codes = np.frombuffer(b"".join(visited), np.uint16).reshape(-1, event_count)
    return coefficients[first_indices][codes]
