"""The values of a fit's options. The command line imports them without importing NumPy."""

from typing import Literal

MethodName = Literal["table", "mlp", "monte-carlo"]
LossName = Literal["euclidean", "kl"]
Activation = Literal["tanh", "relu", "elu", "gelu", "silu", "sigmoid", "softplus"]
