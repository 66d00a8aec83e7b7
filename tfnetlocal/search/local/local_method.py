"""The base class of the methods that find local models."""

import dataclasses
from abc import abstractmethod
from typing import Any, Self, cast

import numpy as np

from tfnetlocal.core.types import JsonObject
from tfnetlocal.networks.contraction import SymbolCounts
from tfnetlocal.networks.local_model import LocalModel
from tfnetlocal.networks.network import Network
from tfnetlocal.search.population import KerasWeights, PopulationMethod
from tfnetlocal.search.sizing import validate_symbols


class LocalMethod(PopulationMethod[LocalModel]):
    """A method with finite classical sources.

    Attributes:
        symbols: The number of values of every source, or a tuple with one count for each source.
            If None, the counts are chosen from the network.
    """

    symbols: int | SymbolCounts | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "symbols", validate_symbols(self.symbols))

    @abstractmethod
    def get_symbol_counts(self, network: Network) -> SymbolCounts:
        """The number of symbols of each source."""

    @abstractmethod
    def sample_initial_weights(self, network: Network, rng: np.random.Generator) -> KerasWeights:
        """Random weights for the model that `build` returns."""

    def replace_symbols(self, symbols: int | SymbolCounts) -> Self:
        return cast(Self, dataclasses.replace(cast(Any, self), symbols=symbols))

    def to_json(self) -> JsonObject:
        return super().to_json() | {"symbols": self.symbols}
