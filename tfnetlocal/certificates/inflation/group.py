"""The symmetries of an inflation: permutations of each source's copies, and the target's own.

There is one unknown for each orbit of the assignments that the target allows.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from tfnetlocal.certificates.inflation.config import SCHEDULE_CONFIG
from tfnetlocal.certificates.inflation.inflated import InflatedNetwork, InflationVariable
from tfnetlocal.core.context import Deadline
from tfnetlocal.core.linear_program import SolverError
from tfnetlocal.core.types import BoolArray, IndexArray
from tfnetlocal.networks.symmetry import Relabeling

MAX_GROUP_ORDER = 1 << 14
_IMAGE_BATCH_SIZE = 1 << 21

_VariableImage = tuple[InflationVariable, Sequence[int]]
"""A variable's image, and the images of its values; those not listed are fixed."""


@dataclass(frozen=True, eq=False)
class InflationGroup:
    """A group that acts on pairs (variable, value).

    Element g maps (v, a) to (`variable_images[g, v]`, `value_images[g, v, a]`).
    """

    inflated: InflatedNetwork
    variable_images: IndexArray
    value_images: IndexArray
    relabelings: tuple[Relabeling, ...] = ()

    @classmethod
    def generate(cls, inflated: InflatedNetwork, relabelings: Sequence[Relabeling]) -> Self:
        """Uses each of `relabelings` that preserves the copy counts, up to a limit on the order."""
        copies = inflated.copies
        width = int(inflated.sizes.max())
        max_order = min(
            MAX_GROUP_ORDER, inflated.assignment_count // SCHEDULE_CONFIG.min_orbit_count
        )
        max_relabeling_order = max_order // math.prod(map(math.factorial, copies.values()))
        used_relabelings: list[Relabeling] = []
        generators: list[IndexArray] = []
        elements = np.arange(len(inflated.variables) * width)[None]
        for relabeling in generate_copy_stabilizer(copies, relabelings):
            if 2 * len(elements) > max_relabeling_order:
                break
            permutation = build_relabeling_permutation(inflated, relabeling)
            if (elements == permutation).all(1).any():
                continue
            supergroup = _extend_group(elements, [*generators, permutation], max_relabeling_order)
            if supergroup is not None:
                elements = supergroup
                used_relabelings.append(relabeling)
                generators.append(permutation)
        for source, count in copies.items():
            orders = itertools.permutations(range(count))
            permutations = [build_copy_permutation(inflated, source, order) for order in orders]
            elements = np.concatenate([permutation[elements] for permutation in permutations])
        variable_images, value_images = np.divmod(elements.reshape(len(elements), -1, width), width)
        return cls(inflated, variable_images[..., 0], value_images, tuple(used_relabelings))

    def __len__(self) -> int:
        return len(self.variable_images)

    def select_elements(self, indices: IndexArray) -> InflationGroup:
        return InflationGroup(
            self.inflated, self.variable_images[indices], self.value_images[indices]
        )

    def find_stabilizer(self, *variable_sets: Sequence[int]) -> InflationGroup:
        """The elements that map each of `variable_sets` to itself."""
        is_stable = [
            np.isin(self.variable_images[:, list(variables)], variables).all(1)
            for variables in variable_sets
        ]
        return self.select_elements(np.flatnonzero(np.all(is_stable, 0)))

    def compute_orbit_key(self, *variable_sets: Sequence[int]) -> tuple[int, ...]:
        """A key that two lists of sets share exactly if an element maps one to the other."""
        masks = np.array(
            [(1 << self.variable_images[:, list(variables)]).sum(1) for variables in variable_sets]
        )
        return tuple(masks[:, np.lexsort(masks)[0]].tolist())

    def generate_images(
        self, variables: Sequence[int], joint_indices: IndexArray
    ) -> Iterator[IndexArray]:
        """The images of `joint_indices`: a row for each element, in batches of rows.

        The group must stabilize `variables`. An image is a sum with a term for each variable, so
        one matrix product gives them all.
        """
        inflated = self.inflated
        columns = list(variables)
        strides = np.zeros(len(inflated.variables))
        strides[columns] = inflated.compute_strides(variables)
        terms = strides[self.variable_images[:, columns], None] * self.value_images[:, columns]
        values = inflated.decode_values(variables, joint_indices)
        one_hot = values[..., None] == np.arange(terms.shape[-1])
        indicators = one_hot.reshape(len(joint_indices), terms[0].size).T.astype(float)
        batch_count = min(len(self), 1 + len(self) * len(joint_indices) // _IMAGE_BATCH_SIZE)
        for batch in np.array_split(terms.reshape(len(self), -1), batch_count):
            yield (batch @ indicators).astype(np.intp)

    def compute_images(
        self, variables: Sequence[int], joint_indices: IndexArray | None = None
    ) -> IndexArray:
        """All rows of `generate_images`; by default, for every joint index."""
        if joint_indices is None:
            joint_indices = np.arange(self.inflated.count_values(variables))
        return np.concatenate(list(self.generate_images(variables, joint_indices)))

    def find_orbits(self, variables: Sequence[int]) -> tuple[IndexArray, IndexArray]:
        """The minimal joint index of `variables` in each orbit, and the orbit's size.

        A prefix of a minimal index is minimal under the stabilizer of its variables. So indices
        are extended by one variable at a time, and most are never enumerated.
        """
        representatives = np.zeros(1, np.intp)
        stabilizer_orders = np.array([len(self)])
        for length, size in enumerate(self.inflated.sizes[list(variables)], 1):
            prefix = variables[:length]
            candidates = (representatives[:, None] * size + np.arange(size)).ravel()
            min_images = candidates
            stabilizer_orders = np.zeros_like(candidates)
            for images in self.find_stabilizer(prefix).generate_images(prefix, candidates):
                min_images = np.minimum(min_images, images.min(0))
                stabilizer_orders += (images == candidates).sum(0)
            is_minimal = min_images == candidates
            representatives = candidates[is_minimal]
            stabilizer_orders = stabilizer_orders[is_minimal]
        return representatives, len(self) // stabilizer_orders


def generate_copy_stabilizer(
    copies: dict[str, int], relabelings: Sequence[Relabeling]
) -> Iterator[Relabeling]:
    """Products of `relabelings` that map each source to one with as many copies.

    By Schreier's lemma they generate all such products, unless the copy counts have more than
    `max_copy_arrangements` arrangements.
    """
    start = tuple(copies.values())
    paths: dict[tuple[int, ...], list[Relabeling]] = {start: []}
    queue = [start]
    for counts in itertools.islice(queue, SCHEDULE_CONFIG.max_copy_arrangements):
        for relabeling in relabelings:
            count_of = dict(zip(map(relabeling.sources.get, copies), counts, strict=True))
            image = tuple(count_of[source] for source in copies)
            path = [*paths[counts], relabeling]
            if image in paths:
                inverse_path = [step.invert() for step in reversed(paths[image])]
                yield functools.reduce(Relabeling.compose_with, path + inverse_path)
            else:
                paths[image] = path
                queue.append(image)


def _extend_group(
    subgroup: IndexArray, generators: list[IndexArray], max_order: int
) -> IndexArray | None:
    """The permutation group of `generators`, coset by coset of `subgroup` (Dimino's method).

    The identity comes first. Returns None if the order exceeds `max_order`.
    """
    cosets = [subgroup]
    visited = set(map(bytes, subgroup))
    for coset in cosets:
        for generator in generators:
            if bytes(generator[coset[0]]) not in visited:
                if len(visited) + len(subgroup) > max_order:
                    return None
                cosets.append(generator[coset])
                visited.update(map(bytes, cosets[-1]))
    return np.concatenate(cosets)


def _encode_permutation(inflated: InflatedNetwork, images: list[_VariableImage]) -> IndexArray:
    """The permutation of the pairs (variable, value) that has these `images`."""
    width = int(inflated.sizes.max())
    values = [[*outputs, *range(len(outputs), width)] for _, outputs in images]
    indices = np.array([inflated.variables.index(variable) for variable, _ in images])
    return np.ravel(indices[:, None] * width + values)


def build_copy_permutation(
    inflated: InflatedNetwork, source: str, order: Sequence[int]
) -> IndexArray:
    images: list[_VariableImage] = []
    for variable in inflated.variables:
        source_copies = zip(
            inflated.network.sources_of(variable.party), variable.copies, strict=True
        )
        copies = tuple(order[copy] if name == source else copy for name, copy in source_copies)
        images.append((variable._replace(copies=copies), []))
    return _encode_permutation(inflated, images)


def build_relabeling_permutation(inflated: InflatedNetwork, relabeling: Relabeling) -> IndexArray:
    network = inflated.network
    images: list[_VariableImage] = []
    for party, copies, context in inflated.variables:
        new_party = relabeling.parties[party]
        setting = context[-1] if party in network.settings else 0
        new_sources = map(relabeling.sources.get, network.sources_of(party))
        copy_of = dict(zip(new_sources, copies, strict=True))
        parent_outputs = {
            relabeling.parties[parent]: relabeling.outputs[parent][0][output]
            for parent, output in zip(network.parents.get(party, ()), context, strict=False)
        }
        new_context = [parent_outputs[parent] for parent in network.parents.get(new_party, ())]
        if party in network.settings:
            new_context.append(relabeling.settings[party][setting])
        new_copies = tuple(copy_of[source] for source in network.sources_of(new_party))
        variable = InflationVariable(new_party, new_copies, tuple(new_context))
        images.append((variable, relabeling.outputs[party][setting]))
    return _encode_permutation(inflated, images)


def check_deadline(deadline: Deadline) -> None:
    if deadline.is_expired:
        raise SolverError("It ran out of time.")


def compute_support_mask(
    inflated: InflatedNetwork, zero_mask: BoolArray, assignments: IndexArray
) -> BoolArray:
    """For each assignment, whether no copy of the network produces an entry of `zero_mask`."""
    is_allowed = np.ones(len(assignments), bool)
    if zero_mask.any():
        values = inflated.decode_values(inflated.all_variables, assignments)
        first_copy = inflated.select_network_copy([0] * len(inflated.copies))
        strides = inflated.compute_strides(first_copy)
        is_forbidden = np.asarray(zero_mask.ravel()[inflated.compute_events(first_copy)].any(1))
        for copy_indices in itertools.product(*map(range, inflated.copies.values())):
            is_allowed &= ~is_forbidden[
                values[:, inflated.select_network_copy(copy_indices)] @ strides
            ]
    return is_allowed


class AssignmentOrbits:
    """An unknown is its orbit's probability, over the square root of its fraction of assignments.

    The norm of the unknowns is then the root mean square of the distribution's *density*: its
    ratio to the uniform distribution. Marginals are densities too, so that all maps have similar
    norms, which a first-order solver needs.

    Attributes:
        sqrt_weights: The square root of each orbit's fraction. Its product with the unknowns is 1.
    """

    def __init__(self, group: InflationGroup, zero_mask: BoolArray, deadline: Deadline) -> None:
        inflated = group.inflated
        self.group = group
        self.inflated = inflated
        representatives, sizes = group.find_orbits(inflated.all_variables)
        is_allowed = compute_support_mask(inflated, zero_mask, representatives)
        self.sqrt_weights = np.sqrt(sizes[is_allowed] / inflated.assignment_count)
        # Forbidden assignments keep the index len(self).
        self._orbit_indices = np.full(inflated.assignment_count, len(self), np.int32)
        for images in group.generate_images(inflated.all_variables, representatives[is_allowed]):
            check_deadline(deadline)
            self._orbit_indices[images] = np.arange(len(self), dtype=np.int32)

    def __len__(self) -> int:
        return len(self.sqrt_weights)

    def build_marginal_map(
        self, *parts: tuple[Sequence[int], IndexArray | None]
    ) -> sparse.csr_array:
        """The map from the unknowns to a marginal density.

        Each part is a set of variables and some of their joint indices, or None for all. There is
        a row for each combination of these.
        """
        inflated = self.inflated
        strides = inflated.compute_strides(inflated.all_variables)
        summed_variables = sorted(
            set(inflated.all_variables).difference(*(part[0] for part in parts))
        )
        assignments = np.zeros(1, np.intp)
        for variables, joint_indices in (*parts, (summed_variables, None)):
            offsets = inflated.decode_values(variables, joint_indices) @ strides[list(variables)]
            assignments = np.add.outer(assignments, offsets).ravel()
        row_length = inflated.count_values(summed_variables)
        columns = self._orbit_indices[assignments]
        entries = np.append(1 / (row_length * self.sqrt_weights), 0)[columns]
        row_starts = np.arange(0, len(columns) + 1, row_length, dtype=np.int32)
        matrix = sparse.csr_array(
            (entries, columns, row_starts), (len(row_starts) - 1, len(self) + 1)
        )
        matrix.sum_duplicates()
        return matrix[:, :-1]
