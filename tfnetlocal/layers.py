"""The public Keras layers, model and loss. Importing this lets Keras load our `.keras` files."""

from tfnetlocal.search.keras.layers import Bins, Lookup, Pointwise
from tfnetlocal.search.keras.model import NetworkModel, distance
from tfnetlocal.search.keras.quantum_layers import Measurement, State

__all__ = ["Bins", "Lookup", "Measurement", "NetworkModel", "Pointwise", "State", "distance"]
