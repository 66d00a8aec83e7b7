"""The Born rule on any network, in floats or exactly, with noise."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tfnetlocal.core.einsum import AxisLabels, Einsum
from tfnetlocal.core.errors import InputError, require_choice
from tfnetlocal.core.exact import RealArray
from tfnetlocal.core.operators import (
    ComplexArray,
    OperatorLike,
    compute_born_precision,
    compute_povm_error,
    convert_measurement,
    get_factor_dimensions,
    normalize_born_table,
    require_same_factors,
    to_density_matrix,
)
from tfnetlocal.core.precision import EXACT, FLOAT64
from tfnetlocal.networks.behavior import Behavior, Origin
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.noise import Noise, NoiseLevel
from tfnetlocal.networks.surds import Enclosure, to_exact_array, to_fmpq

ParticleDimensions = tuple[tuple[int, ...], ...]
"""For each source, the dimension of the particle that each of its parties receives."""

_MAX_INTERMEDIATE_ENTRIES = 1 << 28
_MAX_EXACT_MULTIPLICATIONS = 10**7


def born(
    network: Network,
    *,
    states: OperatorLike,
    measurements: OperatorLike,
    dimensions: Mapping[str, Sequence[int]] | None = None,
    exact: bool = False,
    **noise: NoiseLevel,
) -> Behavior:
    """p(outputs | settings) = Tr[(⊗ states)(⊗ effects)].

    A state's tensor factors follow `network.sources[source]`, and a measurement's follow
    `network.sources_of(party)`. One value in place of a mapping serves every source or party.
    QuTiP objects can stand wherever a ket or a matrix does; their `dims` must agree with this.

    Args:
        states: For each source, a ket [d] or a density matrix [d, d].
        measurements: For each party, a measurement made by `observable`, `basis` or `povm`, in
            nested lists [*parents, setting] if it has those. A bare matrix is refused unless its
            readings as kets in rows, kets in columns and an observable agree.
        dimensions: For a source whose particles differ in size, the dimension of each.
        exact: Take each entry of the density matrices and effects as the short fraction or
            a + b√n that it rounds, and compute exactly. A rational table comes in fractions.
        noise: For sources, `visibility` v makes ρ into vρ + (1 - v)I/d, and `dephasing` is the
            probability that a particle loses its coherence. For parties, `efficiency` η replaces
            the output by a uniform one with probability 1 - η; `detection` is the probability of
            detecting at all, and `lost` the output otherwise, an extra one by default. Set one
            source's or party's as `detection_A=0.9` or `detection={"A": 0.9}`.

    >>> from tfnetlocal import Network
    >>> pair = Network({"source": ["A", "B"]}, outputs=2)
    >>> born(pair, states=[0.6, 0, 0, 0.8], measurements=np.eye(2)).probabilities
    array([[0.36, 0.  ],
           [0.  , 0.64]])
    """
    noise_model = Noise.for_network(network, noise, quantum=True)
    states_by_source = _broadcast_operators("source", network.sources, states)
    matrices = [
        to_density_matrix(f"The state of {source}", state)
        for source, state in states_by_source.items()
    ]
    declared_dimensions = _broadcast_dimensions(network, dimensions)
    particle_dimensions = tuple(
        _resolve_dimensions(
            source, states_by_source[source], len(matrix), len(parties), declared_dimensions[source]
        )
        for (source, parties), matrix in zip(network.sources.items(), matrices, strict=True)
    )
    effects = [
        _convert_party_measurement(network, particle_dimensions, party, operators)
        for party, operators in _broadcast_operators("party", network.parties, measurements).items()
    ]
    strategy = QuantumStrategy.from_operators(
        network, particle_dimensions, matrices, effects, exact=exact
    )
    table = strategy.compute_table(noise_model)
    noisy_network = noise_model.add_loss_outputs(network)
    origin = Origin("quantum strategy").with_noise(noise_model)
    if exact:
        return convert_enclosure(Enclosure.from_table(table, noisy_network), origin)
    error = sum(map(compute_povm_error, effects)) + sum(map(_compute_state_error, matrices))
    precision = compute_born_precision(error, amplification=2)
    table = normalize_born_table(table, network.output_axes)
    return Behavior(table, noisy_network, origin, precision=precision)


def convert_enclosure(enclosure: Enclosure, origin: Origin) -> Behavior:
    """The table in fractions if it is rational, and otherwise in correctly rounded floats."""
    if enclosure.radius == 0:
        return Behavior(enclosure.center, enclosure.network, origin, precision=EXACT)
    return Behavior(enclosure.center.astype(float), enclosure.network, origin, precision=FLOAT64)


@dataclass(frozen=True, eq=False)
class QuantumStrategy:
    """States and effects as given by `to_real_coordinates`, as floats or exactly."""

    network: Network
    dimensions: ParticleDimensions
    states: Sequence[RealArray]
    effects: Sequence[RealArray]

    @classmethod
    def from_operators(
        cls,
        network: Network,
        dimensions: ParticleDimensions,
        states: Sequence[ComplexArray],
        effects: Sequence[ComplexArray],
        *,
        exact: bool,
    ) -> QuantumStrategy:
        """Convert density matrices and effects, in the network's order of sources and parties."""
        if exact:
            cost = _plan_trace(network, dimensions).multiplication_count
            if cost > _MAX_EXACT_MULTIPLICATIONS:
                raise InputError(f"The states are too large for exact=True: {cost:,} products.")

        def convert(operators: ComplexArray, factor_dimensions: Sequence[int]) -> RealArray:
            real: RealArray = operators.real
            imaginary: RealArray = operators.imag
            if exact:
                real = to_exact_array(real)
                imaginary = to_exact_array(imaginary)
            return to_real_coordinates(real, imaginary, factor_dimensions)

        party_dimensions = [
            _get_party_dimensions(network, dimensions, party) for party in network.parties
        ]
        return cls(
            network,
            dimensions,
            list(map(convert, states, dimensions, strict=True)),
            list(map(convert, effects, party_dimensions, strict=True)),
        )

    def compute_table(self, noise: Noise) -> RealArray:
        """The probabilities on `noise.add_loss_outputs(self.network)`."""
        network = self.network
        convert = to_fmpq if self.states[0].dtype == object else float
        operands = []
        for source, state, sizes in zip(network.sources, self.states, self.dimensions, strict=True):
            operands.append(noise.apply_to_state(source, state, sizes, convert))
        for party, effects in zip(network.parties, self.effects, strict=True):
            output_axis = len(network.get_classical_axes(party)) - 1
            operands.append(noise.apply_to_outputs(party, effects, output_axis, convert))
        table: RealArray = _plan_trace(noise.add_loss_outputs(network), self.dimensions)(operands)
        return table


def to_real_coordinates(
    real: RealArray, imaginary: RealArray, dimensions: Sequence[int]
) -> RealArray:
    """Convert Hermitian matrices to real tensors [..., d₁², d₂², ...]; dot products are traces.

    For one particle the coordinates are Re M + Im M. The conversion only adds and halves, so it is
    exact, and it leaves diagonal entries at their indices. `dimensions` has one entry per particle.
    """
    batch_shape = real.shape[:-2]
    batch_rank = len(batch_shape)
    real = real.reshape(*batch_shape, *dimensions, *dimensions)
    imaginary = imaginary.reshape(real.shape)
    axis_order = list(range(batch_rank))
    for row_axis in range(batch_rank, batch_rank + len(dimensions)):
        column_axis = row_axis + len(dimensions)
        half_sum = (real + imaginary) / 2
        half_difference = (real - imaginary) / 2
        real = half_sum + half_difference.swapaxes(row_axis, column_axis)
        imaginary = half_sum.swapaxes(row_axis, column_axis) - half_difference
        axis_order += [row_axis, column_axis]
    return real.transpose(axis_order).reshape((*batch_shape, *(d * d for d in dimensions)))


def _get_party_dimensions(
    network: Network, dimensions: ParticleDimensions, party: str
) -> list[int]:
    """The dimensions of the particles of `party`, in the order of its tensor factors."""
    dimensions_by_source = dict(zip(network.sources, dimensions, strict=True))
    return [
        dimensions_by_source[source][network.sources[source].index(party)]
        for source in network.sources_of(party)
    ]


def _convert_party_measurement(
    network: Network, dimensions: ParticleDimensions, party: str, operators: OperatorLike
) -> ComplexArray:
    name = f"The measurement of {party}"
    party_dimensions = _get_party_dimensions(network, dimensions, party)
    classical_shape = tuple(network.get_classical_axes(party).values())
    effects = convert_measurement(name, operators, classical_shape, math.prod(party_dimensions))
    space = f"its space, from the sources {', '.join(network.sources_of(party))},"
    require_same_factors({name: get_factor_dimensions(name, operators), space: party_dimensions})
    return effects


@lru_cache(maxsize=64)
def _plan_trace(network: Network, dimensions: ParticleDimensions) -> Einsum:
    """The contraction of all states and effects into the table."""
    sizes: dict[Hashable, int] = dict(enumerate(network.shape))
    operands: list[AxisLabels] = []
    for (source, parties), state_shape in zip(network.sources.items(), dimensions, strict=True):
        particle_labels = tuple((source, party) for party in parties)
        operands.append(particle_labels)
        sizes.update(zip(particle_labels, (d * d for d in state_shape), strict=True))
    for party in network.parties:
        particle_labels = tuple((source, party) for source in network.sources_of(party))
        operands.append((*network.get_table_axes(party), *particle_labels))
    trace = Einsum(operands, tuple(range(len(network.shape))), sizes)
    if trace.entry_count > _MAX_INTERMEDIATE_ENTRIES:
        raise InputError(
            f"The states are too large: the trace needs {trace.entry_count:,} numbers."
        )
    return trace


def _compute_state_error(state: ComplexArray) -> float:
    """The trace-norm distance of `state` from a density matrix."""
    eigenvalues = np.linalg.eigvalsh(state)
    return float(abs(eigenvalues.sum() - 1) - 2 * eigenvalues[eigenvalues < 0].sum())


def _broadcast_operators(
    noun: str, names: Collection[str], operators: OperatorLike
) -> dict[str, OperatorLike]:
    """The operators of each of `names`, from a complete mapping or one shared value."""
    if not isinstance(operators, Mapping):
        return dict.fromkeys(names, operators)
    for name in operators:
        require_choice(noun, name, names)
    for name in names:
        if name not in operators:
            raise InputError(f"Every {noun} must have its operators, but {name} has none.")
    return {name: operators[name] for name in names}


def _broadcast_dimensions(
    network: Network, dimensions: Mapping[str, Sequence[int]] | Sequence[int] | None
) -> dict[str, Sequence[int]]:
    """The declared dimensions of each source; () if it has none."""
    if not isinstance(dimensions, Mapping):
        return dict.fromkeys(network.sources, dimensions or ())
    for source in dimensions:
        require_choice("source", source, network.sources)
    return {source: dimensions.get(source, ()) for source in network.sources}


def _resolve_dimensions(
    source: str,
    state: OperatorLike,
    state_dimension: int,
    particle_count: int,
    declared_dimensions: Sequence[int],
) -> tuple[int, ...]:
    """`declared_dimensions`, or else those of a QuTiP `state`, or else equal ones."""
    name = f"The state of {source}"
    qutip_dimensions = get_factor_dimensions(name, state)
    if len(declared_dimensions):
        dimensions = tuple(declared_dimensions)
    elif len(qutip_dimensions) == particle_count:
        dimensions = qutip_dimensions
    else:
        dimensions = (round(state_dimension ** (1 / particle_count)),) * particle_count
    has_valid_product = math.prod(dimensions) == state_dimension
    if len(dimensions) != particle_count or not has_valid_product or min(dimensions) < 1:
        raise InputError(
            f"{name} has dimension {state_dimension}, which must be the product of its "
            f"{particle_count} particles' dimensions; give them in `dimensions`."
        )
    split_name = f"its split among {particle_count} parties"
    require_same_factors({name: qutip_dimensions, split_name: dimensions})
    return dimensions
