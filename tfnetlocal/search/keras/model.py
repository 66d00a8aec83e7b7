"""The Keras model of every search: from a network's causal structure to p(outputs | settings).

A functional graph routes each Input to the parties that depend on it. Called on a grid whose axes
broadcast, each party is evaluated only on its own inputs, and the sum over the sources is exact.
"""

import json
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from tfnetlocal.core.backend import keep_constants, keras, ops, use_float32
from tfnetlocal.core.einsum import AxisLabels, Einsum
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.types import JsonObject, Tensor
from tfnetlocal.networks.behavior import Behavior
from tfnetlocal.networks.contraction import SymbolCounts, build_contraction, get_factor_shapes
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.network import Network
from tfnetlocal.search.keras.layers import FLOAT32_TOLERANCE, Bins, register_serializable
from tfnetlocal.search.keras.ports import PortNames
from tfnetlocal.search.local.polish import normalize_factor

if TYPE_CHECKING:
    import tensorflow as tf


@register_serializable
class NetworkModel(keras.Model):
    """A model of a network's correlations, to train like any other Keras model.

    Its input is a batch of choices of settings, each numbered in row-major order (0 if there are
    no settings). Its output is, for each, the row of p(outputs | settings) in row-major order.

    Args:
        symbols: The number of values of each source.
        sources: For each source, a layer whose `factor()` gives the weights of its values.
        responses: For each party, a layer from its inputs to its output's probabilities.
        entangled: Sources that send a separate value to each of their parties. Their `factor()`
            has an axis for each party, and they and their responses may be signed.

    Attributes:
        routed: The functional model from named Inputs to each party's response.
    """

    def __init__(
        self,
        network: Network,
        symbols: SymbolCounts,
        sources: Sequence[keras.layers.Layer],
        responses: Sequence[keras.layers.Layer],
        entangled: Sequence[str] = (),
        **options: object,
    ) -> None:
        super().__init__(**{"dtype": "float32", **options})
        self.network = network
        self.symbols = tuple(symbols)
        self.entangled = tuple(entangled)
        # The names of the attributes that hold layers are part of the `.keras` format.
        self.sources = list(sources)
        self.responses = list(responses)
        self._grid = _InputGrid(network, self.symbols, self.entangled)
        self.routed = self._build_graph((None,) * (len(self._grid.input_names) - 1))
        self.built = True

    @use_float32()
    def _build_graph(self, shape: tuple[None, ...], *, apply_bins: bool = False) -> keras.Model:
        grid = self._grid
        inputs = {
            name: keras.Input(shape, dtype=grid.get_dtype(label), name=name)
            for label, name in grid.input_names.items()
        }
        values = {label: inputs[name] for label, name in grid.input_names.items()}
        if apply_bins:
            for source, bins in zip(self.network.sources, self.sources, strict=True):
                values[source] = bins(values[source])
        outputs = {}
        for (party, name), response in zip(grid.ports.parties.items(), self.responses, strict=True):
            outputs[name] = response([values[label] for label in grid.get_party_labels(party)])
        return keras.Model(inputs, outputs, name="local.model" if apply_bins else "routed")

    @property
    def entry_count(self) -> int:
        """About how many numbers one evaluation of `table` holds in memory."""
        return int(self.count_params()) + build_contraction(self.network, self.symbols).entry_count

    def build_sampler(self) -> keras.Model:
        """The same layers, routed for one trial per row: from uniform source values in [0, 1],
        settings and parents' outputs, named by `PortNames`, to each party's probabilities."""
        return self._build_graph((), apply_bins=True)

    def _evaluate_responses(
        self, inputs: Mapping[str, Tensor], axes: AxisLabels
    ) -> tuple[list[Tensor], list[AxisLabels]]:
        """Each party's response, and its einsum labels: the `axes` on which it is not broadcast."""
        with keep_constants():
            outputs = self.routed({name: ops.convert_to_tensor(x) for name, x in inputs.items()})
        tables = [outputs[name] for name in self._grid.ports.parties.values()]
        labels = [
            (*(axis for axis, size in zip(axes, table.shape, strict=False) if size > 1), output)
            for output, table in enumerate(tables)
        ]
        return tables, labels

    def table(self) -> Tensor:
        """p(outputs | settings) in the network's shape: the exact sum over the sources."""
        grid = self._grid
        tables, labels = self._evaluate_responses(grid.build_inputs(), tuple(grid.input_names))
        factors = [source.factor() for source in self.sources]
        source_labels = [
            tuple(label for label in grid.get_source_labels(source) if grid.sizes[label] > 1)
            for source in self.network.sources
        ]
        return Einsum(source_labels + labels, grid.table_axes, grid.sizes)(factors + tables, ops)

    def estimate(self, values: Tensor) -> Tensor:
        """The average over `values` [samples, sources] in place of the exact sum, with the
        responses evaluated at those positions: Kriváchy et al. (2020), Eq. 2."""
        grid = self._grid
        sample_count, source_count = values.shape
        inputs = grid.build_inputs()
        shape = (sample_count, *[1] * (len(grid.input_names) - 1))
        for source, column in zip(self.network.sources, ops.unstack(values, axis=1), strict=True):
            inputs[grid.input_names[source]] = ops.reshape(column, shape)
        sample_label = object()
        axes = (sample_label,) * source_count + tuple(grid.input_names)[source_count:]
        tables, labels = self._evaluate_responses(inputs, axes)
        sizes = {**grid.sizes, sample_label: sample_count}
        average = Einsum([(sample_label,), *labels], grid.table_axes, sizes)
        return average([ops.full([sample_count], 1 / sample_count), *tables], ops)

    def call(self, settings: Tensor) -> Tensor:
        rows = ops.transpose(ops.reshape(self.table(), (self._grid.outcome_count, -1)))
        return ops.take(rows, ops.cast(ops.reshape(settings, [-1]), "int32"), axis=0)

    def dataset(self, target: Behavior) -> tf.data.Dataset:
        """An infinite dataset: each batch has every choice of settings, with `target`'s rows."""
        import tensorflow as tf

        if target.network != self.network:
            raise InputError(f"The target must be on {self.network}, but is on {target.network}.")
        rows = target.nearest_valid.reshape(self._grid.outcome_count, -1).T.astype(np.float32)
        return tf.data.Dataset.from_tensors((np.arange(len(rows), dtype=np.int32), rows)).repeat()

    @use_float32()
    def to_local_model(self) -> LocalModel:
        """A `LocalModel` of the current weights."""
        grid = self._grid
        tables, _ = self._evaluate_responses(grid.build_inputs(), tuple(grid.input_names))
        factors = [np.asarray(source.factor(), np.float64) for source in self.sources]
        for party, table in zip(self.network.parties, tables, strict=True):
            labels = grid.get_party_labels(party)
            axes = [list(grid.input_names).index(label) for label in labels]
            response = np.moveaxis(np.asarray(table, np.float64), axes, range(len(axes)))
            factors.append(response.reshape(*(grid.sizes[label] for label in labels), -1))
            if max(-response.min(), np.abs(response.sum(-1) - 1).max()) > FLOAT32_TOLERANCE:
                raise InputError(
                    f"The response of {party} must give probabilities: non-negative, with a sum "
                    "of 1 along the last axis. End its layer with a softmax."
                )
        return LocalModel(self.network, list(map(normalize_factor, factors)))

    def get_config(self) -> JsonObject:
        return {
            "name": self.name,
            "network": json.dumps(self.network.to_json()),
            "symbols": self.symbols,
            "sources": keras.saving.serialize_keras_object(list(self.sources)),
            "responses": keras.saving.serialize_keras_object(list(self.responses)),
            "entangled": self.entangled,
        }

    @classmethod
    def from_config(cls, config: JsonObject) -> Self:
        return cls(
            Network.from_json(json.loads(config["network"])),
            config["symbols"],
            keras.saving.deserialize_keras_object(config["sources"]),
            keras.saving.deserialize_keras_object(config["responses"]),
            config["entangled"],
            name=config["name"],
        )


class _InputGrid:
    """An axis for each Input. Its label is a source, a pair (entangled source, party), or the
    axis of the probability table that holds the setting or the parent's output."""

    def __init__(self, network: Network, symbols: SymbolCounts, entangled: Sequence[str]) -> None:
        self._network = network
        self._entangled = entangled
        self.ports = PortNames.from_network(network)
        self.table_axes = tuple(range(len(network.shape)))
        self.outcome_count = math.prod(network.outputs.values())
        self.sizes: dict[Hashable, int] = dict(enumerate(network.shape))
        self.input_names: dict[Hashable, str] = {}
        for (source, name), count in zip(self.ports.sources.items(), symbols, strict=True):
            for index, label in enumerate(self.get_source_labels(source)):
                self.input_names[label] = f"{name}.{index}" if source in entangled else name
                self.sizes[label] = count
        for party, name in self.ports.parent_outputs.items():
            self.input_names[network.get_table_axes(party)[-1]] = name
        for party, name in self.ports.settings.items():
            self.input_names[network.get_table_axes(party)[-2]] = name

    def get_source_labels(self, source: str) -> AxisLabels:
        parties = self._network.sources[source]
        return tuple(dict.fromkeys(self._get_edge_label(source, party) for party in parties))

    def get_party_labels(self, party: str) -> AxisLabels:
        """The labels of the party's inputs."""
        sources = (self._get_edge_label(s, party) for s in self._network.sources_of(party))
        return (*sources, *self._network.get_table_axes(party)[:-1])

    def _get_edge_label(self, source: str, party: str) -> Hashable:
        return (source, party) if source in self._entangled else source

    def get_dtype(self, label: Hashable) -> str:
        return "int32" if label in self.table_axes else "float32"

    def build_inputs(self) -> dict[str, Tensor]:
        """Every value of each Input, along its own axis."""
        inputs = {}
        for label, name in self.input_names.items():
            size = self.sizes[label]
            shape = [size if other == label else 1 for other in self.input_names]
            indices = np.arange(size)
            values = indices if label in self.table_axes else (indices + 0.5) / size
            inputs[name] = values.astype(self.get_dtype(label)).reshape(shape)
        return inputs


@use_float32()
def build_local_network_model(
    network: Network, symbols: SymbolCounts, create_response: Callable[..., keras.layers.Layer]
) -> NetworkModel:
    """A model with `Bins` per source, and `create_response(shape, sources, name=)` per party."""
    ports = PortNames.from_network(network)
    shapes = get_factor_shapes(network, symbols)[len(symbols) :]
    sources = [
        Bins(count, name=f"{name}.bins", dtype="float32")
        for count, name in zip(symbols, ports.sources.values(), strict=True)
    ]
    responses = [
        create_response(shape, len(network.sources_of(party)), name=name, dtype="float32")
        for shape, (party, name) in zip(shapes, ports.parties.items(), strict=True)
    ]
    return NetworkModel(network, symbols, sources, responses)


@use_float32()
def to_network_model(model: object, network: Network) -> NetworkModel:
    """`model` if it is a classical `NetworkModel`, or else the one that has it as its sampler."""
    if isinstance(model, NetworkModel) and not model.entangled:
        return model
    ports = PortNames.from_network(network)
    layers = {layer.name: layer for layer in getattr(model, "layers", ())}
    sources = [layers.get(f"{name}.bins") for name in ports.sources.values()]
    responses = [layers.get(name) for name in ports.parties.values()]
    if all(isinstance(bins, Bins) for bins in sources):
        symbols = tuple(cast(Bins, bins).symbols for bins in sources)
        shapes = [getattr(response, "shape", None) for response in responses]
        if shapes == get_factor_shapes(network, symbols)[len(symbols) :]:
            return NetworkModel(network, symbols, sources, responses)
    raise InputError(
        f"The model must be a fit, a LocalModel or one of our Keras models of {network}, "
        f"but is {model!r}."
    )


@register_serializable
def distance(target: Tensor, table: Tensor) -> Tensor:
    """A Keras loss: the Euclidean distance over the whole batch, as `fit` reports it."""
    return ops.sqrt(ops.sum(ops.square(table - target)))
