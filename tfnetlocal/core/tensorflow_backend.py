"""TensorFlow itself, for what does not run on Keras's JAX backend."""

from tfnetlocal.core.backend import IS_JAX
from tfnetlocal.core.errors import RunError

if IS_JAX:
    raise RunError(
        "Keras is running on JAX, but classifiers, SavedModels, the monte-carlo method and "
        "functions of tensors need TensorFlow: omit --backend, or in Python set "
        "KERAS_BACKEND=tensorflow before Keras is imported."
    )

import tensorflow as tf

__all__ = ["tf"]
