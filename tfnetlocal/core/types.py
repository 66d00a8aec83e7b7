"""Type aliases for arrays, tensors and JSON."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
Float32Array = NDArray[np.float32]
BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int64]
IndexArray = NDArray[np.intp]
FractionArray = NDArray[np.object_]
"""Holds `Fraction`s or unbounded integers."""

Tensor = Any
"""A TensorFlow or Keras tensor, or a NumPy array in code that runs on both. They ship no types."""

JsonObject = dict[str, Any]
"""JSON on its way to or from a file. Convert it to a typed record before using its values."""
