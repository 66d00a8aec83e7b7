"""Noise at the sources and at the detectors: its parameters, its effect and its description.

Source parameters:
    visibility v: The state ρ becomes vρ + (1 - v)I/d.
    dephasing λ: Each particle is measured in the computational basis with probability λ.
Detector parameters, of a network's party or a scenario's observable:
    efficiency η: The output is replaced by a uniform one with probability 1 - η.
    detection η: Nothing is detected with probability 1 - η.
    lost k: The output when nothing is detected. By default it is an extra, last one.

`detection_A`, or `detection={"A": ...}`, sets one party's value; likewise for every parameter.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tfnetlocal.core.errors import InputError, require_choice
from tfnetlocal.core.exact import Number, RealArray, parse_probability, parse_rational
from tfnetlocal.networks.network import Network
from tfnetlocal.networks.surds import ExactNumber

NoiseLevel = Mapping[str, Number] | Number
"""One value for every source or party, or values by name."""
NumberConverter = Callable[[Fraction], float | Fraction | ExactNumber]
"""Converts a parameter to the number type of an array's entries."""

_SOURCE_PARAMETERS = ("visibility", "dephasing")
_DETECTOR_PARAMETERS = ("efficiency", "detection", "lost")
TABLE_NOISE_PARAMETERS = ("visibility", *_DETECTOR_PARAMETERS)
_NOISELESS_VALUES = {"visibility": 1, "dephasing": 0, "efficiency": 1}


def list_noise_parameters(network: Network, *, quantum: bool) -> list[str]:
    """List the valid parameter names. A table without states has only one `visibility`."""
    names_by_kind: dict[str, Collection[str]] = {"visibility": ()}
    if quantum:
        names_by_kind = dict.fromkeys(_SOURCE_PARAMETERS, network.sources)
    names_by_kind |= dict.fromkeys(_DETECTOR_PARAMETERS, network.parties)
    specific_names = [f"{kind}_{name}" for kind, names in names_by_kind.items() for name in names]
    return [*names_by_kind, *specific_names]


@dataclass(frozen=True)
class Noise:
    """Validated values of the noise parameters.

    Attributes:
        output_counts: Each detector's number of outputs before any loss.
        detector_noun: The word for a detector in descriptions.
        sources: The quantum sources. Empty if the noise acts on a table without states.
        exempt_sources: Sources to which only a source-specific value applies.
    """

    values: Mapping[str, Fraction]
    output_counts: Mapping[str, int]
    detector_noun: str
    sources: tuple[str, ...] = ()
    exempt_sources: Collection[str] = ()

    @classmethod
    def for_network(
        cls,
        network: Network,
        levels: Mapping[str, NoiseLevel],
        *,
        quantum: bool,
        exempt_sources: Collection[str] = (),
    ) -> Noise:
        """Validate `levels` as noise on states and measurements if `quantum`, else on a table."""
        flat_levels = flatten_levels(levels)
        valid_names = list_noise_parameters(network, quantum=quantum)
        for name in flat_levels:
            if name not in valid_names and name in list_noise_parameters(network, quantum=True):
                raise InputError(
                    f"{name} acts on a source's state, but this target is a bare table. Build "
                    "it from states and measurements with `born`."
                )
        sources = tuple(network.sources) if quantum else ()
        values = _parse_levels(flat_levels, valid_names)
        noise = cls(values, network.outputs, "party", sources, exempt_sources)
        noise._validate_losses()
        for party in noise.lossy_detectors:
            if not quantum or noise._has_extra_output(party):
                require_no_children(network, party, "lose particles")
        return noise

    @classmethod
    def for_observables(
        cls, outcome_counts: Mapping[str, int], levels: Mapping[str, NoiseLevel]
    ) -> Noise:
        """Validate `levels` as noise that acts equally on all observables of a scenario."""
        values = _parse_levels(flatten_levels(levels), TABLE_NOISE_PARAMETERS)
        noise = cls(values, outcome_counts, "observable")
        noise._validate_losses()
        return noise

    def get_level(self, kind: str, name: str) -> Fraction:
        """The value of the parameter `kind` for the source or detector `name`."""
        if kind == "lost":
            default = Fraction(self.output_counts[name])
        else:
            default = Fraction(_NOISELESS_VALUES.get(kind, 1))
        if name not in self.exempt_sources:
            default = self.values.get(kind, default)
        return self.values.get(f"{kind}_{name}", default)

    @property
    def visibility(self) -> Fraction:
        """The visibility that is not specific to a source."""
        return self.values.get("visibility", Fraction(1))

    @property
    def parameters(self) -> dict[str, str]:
        """The values that differ from their defaults, as text."""
        return {
            name: str(value)
            for name, value in self.values.items()
            if value != _NOISELESS_VALUES.get(name)
        }

    @property
    def lossy_detectors(self) -> list[str]:
        """The detectors with a `detection`, even of 1, so that a sweep's outputs do not change."""
        return [name for name in self.output_counts if self._is_lossy(name)]

    def add_loss_outputs(self, network: Network) -> Network:
        """`network` with the extra outputs that represent undetected particles."""
        output_counts = {
            party: self.output_counts[party] + 1
            for party in self.lossy_detectors
            if self._has_extra_output(party)
        }
        return network.resized(output_counts) if output_counts else network

    def apply_to_state(
        self, source: str, state: RealArray, dimensions: Sequence[int], convert: NumberConverter
    ) -> RealArray:
        """Apply the noise of `source` to a density matrix [d₁², d₂², ...].

        Each axis of `state` holds one particle's row and column.
        """
        diagonals = np.ix_(*(np.eye(dimension, dtype=int).ravel() for dimension in dimensions))
        dephasing = self.get_level("dephasing", source)
        if dephasing:
            for diagonal in diagonals:
                state = state * (diagonal + _scale(1 - diagonal, 1 - dephasing, convert))
        visibility = self.get_level("visibility", source)
        if visibility != 1:
            identity = np.prod(np.broadcast_arrays(*diagonals), 0)
            white_noise = _scale(identity, (1 - visibility) / int(identity.sum()), convert)
            state = _scale(state, visibility, convert) + white_noise
        return state

    def apply_to_outputs(
        self, detector: str, array: RealArray, axis: int, convert: NumberConverter
    ) -> RealArray:
        """Apply the noise of `detector` to a table or to effects, with its outputs along `axis`."""
        array = _mix_uniform(array, self.get_level("efficiency", detector), (axis,), convert)
        if not self._is_lossy(detector):
            return array
        detection = self.get_level("detection", detector)
        outputs = list(np.moveaxis(_scale(array, detection, convert), axis, 0))
        undetected = _scale(array.sum(axis), 1 - detection, convert)
        if self._has_extra_output(detector):
            outputs.append(undetected)
        else:
            lost_output = int(self.get_level("lost", detector))
            outputs[lost_output] = undetected + outputs[lost_output]
        return np.stack(outputs, axis)

    def apply_to_table(
        self,
        table: RealArray,
        detectors: Sequence[str],
        visibility: Fraction,
        convert: NumberConverter,
    ) -> RealArray:
        """Mix `table` with the uniform one, then apply the noise of its `detectors`.

        The leading axes of `table` are the outputs of `detectors`.
        """
        table = _mix_uniform(table, visibility, tuple(range(len(detectors))), convert)
        for axis, detector in enumerate(detectors):
            table = self.apply_to_outputs(detector, table, axis, convert)
        return table

    def compute_error_factor(self, detectors: Sequence[str]) -> Fraction:
        """The maximum factor by which `apply_to_table` multiplies the error of an entry."""
        factor = self.visibility
        for detector in filter(self._is_lossy, detectors):
            detection = self.get_level("detection", detector)
            lost_output_factor = (1 - detection) * self.output_counts[detector]
            if not self._has_extra_output(detector):
                lost_output_factor += detection
            factor *= max(detection, lost_output_factor)
        return factor

    def describe(self) -> tuple[str, ...]:
        """One line for each active kind of noise. The values are in `parameters`."""

        def format_active(kind: str, names: Collection[str], noun: str) -> str:
            noiseless_value = _NOISELESS_VALUES[kind]
            active = [name for name in names if self.get_level(kind, name) != noiseless_value]
            return _format_subset(active, names, noun) if active else ""

        lines = []
        if not self.sources and self.visibility != 1:
            lines.append("visibility v: the whole table p becomes vp + (1 - v)·uniform")
        if subject := format_active("visibility", self.sources, "source"):
            lines.append(f"visibility v: the state ρ of {subject} becomes vρ + (1 - v)I/d")
        if subject := format_active("dephasing", self.sources, "source"):
            lines.append(
                f"dephasing λ: every particle from {subject} loses its coherence in the "
                "computational basis with probability λ"
            )
        if subject := format_active("efficiency", self.output_counts, self.detector_noun):
            lines.append(
                f"efficiency η: the output of {subject} is replaced by a uniformly random one with "
                "probability 1 - η"
            )
        detectors_by_output: dict[str, list[str]] = {}
        for detector in self.lossy_detectors:
            prefix = "the extra " if self._has_extra_output(detector) else ""
            output = f"{prefix}output {self.get_level('lost', detector)}"
            detectors_by_output.setdefault(output, []).append(detector)
        for output, detectors in detectors_by_output.items():
            subject = _format_subset(detectors, self.output_counts, self.detector_noun)
            lines.append(
                f"detection η: {subject} detects nothing with probability 1 - η, which gives "
                f"{output}"
            )
        return tuple(lines)

    def _is_lossy(self, detector: str) -> bool:
        return "detection" in self.values or f"detection_{detector}" in self.values

    def _has_extra_output(self, detector: str) -> bool:
        return self.get_level("lost", detector) == self.output_counts[detector]

    def _validate_losses(self) -> None:
        if "lost" in self.values and not self.lossy_detectors:
            raise InputError("`lost` requires `detection`.")
        for name, output_count in self.output_counts.items():
            if f"lost_{name}" in self.values and not self._is_lossy(name):
                raise InputError(f"`lost_{name}` requires `detection` or `detection_{name}`.")
            lost_output = self.get_level("lost", name)
            if self._is_lossy(name) and (lost_output % 1 or not 0 <= lost_output <= output_count):
                raise InputError(
                    f"lost must be an output of {name}, from 0 to {output_count - 1}, or "
                    f"{output_count} for an extra one, but is {float(lost_output):g}."
                )


def flatten_levels(levels: Mapping[str, NoiseLevel]) -> dict[str, Number]:
    """Rewrite each mapping such as `detection={"A": 0.9}` as `detection_A=0.9`."""
    flat_levels: dict[str, Number] = {}
    for kind, level in levels.items():
        if isinstance(level, Mapping):
            items = [(f"{kind}_{name}", value) for name, value in level.items()]
        else:
            items = [(kind, level)]
        for key, value in items:
            if key in flat_levels:
                raise InputError(f"{key} must be given once, but is given twice.")
            flat_levels[key] = value
    return flat_levels


def require_no_children(network: Network, party: str, action: str) -> None:
    """Raise `InputError`, naming `action`, if the output of `party` is another party's input.

    Coarse-graining such an output could make a local table appear nonlocal.
    """
    for child, parents in network.parents.items():
        if party in parents:
            raise InputError(
                f"{party} cannot {action} here: {child} sees its output, and what {child} would "
                "then do is not known. Describe that in the measurements given to `born`."
            )


def _parse_levels(
    levels: Mapping[str, Number], valid_names: Collection[str]
) -> dict[str, Fraction]:
    values = {}
    for name, value in levels.items():
        require_choice("noise parameter", name, valid_names)
        is_output = name.startswith("lost")
        values[name] = parse_rational(value, name) if is_output else parse_probability(name, value)
    return values


def _format_subset(names: Collection[str], all_names: Collection[str], noun: str) -> str:
    return f"each {noun}" if len(names) == len(all_names) else " and ".join(names)


def _scale(array: RealArray, factor: Fraction, convert: NumberConverter) -> RealArray:
    scaled: RealArray = array * convert(factor)
    return scaled


def _mix_uniform(
    array: RealArray, weight: Fraction, axes: tuple[int, ...], convert: NumberConverter
) -> RealArray:
    """With probability 1 - `weight`, replace the values along `axes` by uniform ones."""
    if weight == 1:
        return array
    total = array.sum(axes, keepdims=True)
    outcome_count = array.size // total.size
    uniform_part = _scale(total, (1 - weight) / outcome_count, convert)
    mixture: RealArray = _scale(array, weight, convert) + uniform_part
    return mixture
