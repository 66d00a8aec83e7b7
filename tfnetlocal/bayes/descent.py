"""Training by gradient descent: the maximum-likelihood network, and the loop Flipout shares."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tfnetlocal.bayes.ensemble import Ensemble, Posterior
from tfnetlocal.bayes.network import BatchedDenseNetwork, compute_log_likelihood
from tfnetlocal.core.backend import keras, use_float32
from tfnetlocal.core.context import RunContext, capture_interrupt
from tfnetlocal.core.devices import CPU
from tfnetlocal.core.errors import RunError
from tfnetlocal.core.tensorflow_backend import tf
from tfnetlocal.core.types import Float32Array, Tensor

# The deadline is checked, and progress reported, once for each call of the compiled loop.
_STEPS_PER_CALL = 250
_PLAIN_LEARNING_RATE = 1e-3
_PLAIN_BATCH_SIZE = 20
_PLAIN_EPOCH_COUNT = 200


@use_float32(CPU)
def train_plain(posterior: Posterior, context: RunContext) -> tuple[Ensemble, None]:
    """Fit one set of weights by maximum likelihood, with Adam. There are no diagnostics."""
    network = BatchedDenseNetwork(posterior.recipe, posterior.feature_count, draw_count=1)
    for kernel, bias in network.list_layer_weights():
        # PyTorch's default initialization, which the paper used.
        bound = kernel.shape[-1] ** -0.5
        for variable in (kernel, bias):
            variable.assign(context.rng.uniform(-bound, bound, variable.shape))

    def compute_loss(features: Tensor, signs: Tensor) -> Tensor:
        return -compute_log_likelihood(network(features)[0], signs) / signs.shape[0]

    def get_weights() -> Float32Array:
        return np.hstack([array.reshape(1, -1) for array in network.get_weights()])

    return minimize_loss(
        compute_loss,
        network.weights,
        keras.optimizers.Adam(_PLAIN_LEARNING_RATE),
        posterior,
        context,
        get_weights=get_weights,
        step_count=math.ceil(_PLAIN_EPOCH_COUNT * len(posterior.signs) / _PLAIN_BATCH_SIZE),
        batch_size=_PLAIN_BATCH_SIZE,
    )


def minimize_loss(
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    variables: Sequence[Tensor],
    optimizer: keras.optimizers.Optimizer,
    posterior: Posterior,
    context: RunContext,
    *,
    get_weights: Callable[[], Float32Array],
    step_count: int,
    batch_size: int,
    jit_compile: bool = True,
) -> tuple[Ensemble, None]:
    """Minimize `loss_fn(features, signs)` over batches drawn from shuffled epochs.

    Args:
        get_weights: Returns the result's weights [draws, parameters], from the current `variables`.

    Raises:
        Interrupted: With the result of the steps so far.
    """
    row_count = len(posterior.signs)
    batch_size = min(batch_size, row_count)
    rows_per_call = _STEPS_PER_CALL * batch_size
    optimizer.build(variables)

    def train_step(_: Tensor, indices: Tensor) -> Tensor:
        features = tf.gather(posterior.features, indices)
        signs = tf.gather(posterior.signs, indices)
        with tf.GradientTape() as tape:
            loss = loss_fn(features, signs)
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    @tf.function(jit_compile=jit_compile, autograph=False)
    def train_on_batches(batches: Tensor) -> Tensor:
        return tf.foldl(train_step, batches, 0.0, parallel_iterations=1)

    def get_result() -> tuple[Ensemble, None]:
        return posterior.create_ensemble(get_weights()), None

    index_queue = np.empty(0, np.int64)
    with capture_interrupt(get_result):
        for completed_count in range(0, step_count, _STEPS_PER_CALL):
            while len(index_queue) < rows_per_call:
                index_queue = np.concatenate([index_queue, context.rng.permutation(row_count)])
            indices, index_queue = np.split(index_queue, [rows_per_call])
            loss = float(train_on_batches(indices.reshape(-1, batch_size)))
            if not math.isfinite(loss):
                raise RunError(
                    f"Training failed: the loss became {loss} within "
                    f"{completed_count + _STEPS_PER_CALL:,} steps."
                )
            context.progress(completed_count / step_count, f"loss {loss:.4f}")
            if context.deadline.is_expired:
                break
    return get_result()
