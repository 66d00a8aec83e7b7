"""A mean-field posterior from `tfp.layers.DenseFlipout`.

TFP's layers work only in `tf_keras`: inside a Keras 3 layer they silently lose their weights
and their KL loss. So they stay in this module, which returns only draws of the weights.
"""

import warnings
from collections.abc import Callable

import numpy as np
import tensorflow_probability as tfp
import tf_keras

from tfnetlocal.bayes.descent import minimize_loss
from tfnetlocal.bayes.ensemble import MAX_DRAW_COUNT, Ensemble, Posterior
from tfnetlocal.bayes.network import compute_log_likelihood
from tfnetlocal.core.backend import use_float32
from tfnetlocal.core.context import RunContext
from tfnetlocal.core.devices import CPU
from tfnetlocal.core.tensorflow_backend import tf
from tfnetlocal.core.types import Float32Array, Tensor

type _DistributionFactory = Callable[..., tfp.distributions.Distribution]
_STEP_COUNT = 3000
_BATCH_SIZE = 256
_LEARNING_RATE = 0.02
_INITIAL_MEAN_STDDEV = 0.1
_INITIAL_UNTRANSFORMED_SCALE = -4


@use_float32(CPU)
def train_flipout(posterior: Posterior, context: RunContext) -> tuple[Ensemble, None]:
    """Draw weights from the Gaussian that maximizes the evidence lower bound."""
    model = build_flipout_model(posterior, context.rng)

    def compute_loss(features: Tensor, signs: Tensor) -> Tensor:
        logits = model(features)
        mean_nll = -compute_log_likelihood(logits[:, 1] - logits[:, 0], signs) / signs.shape[0]
        return mean_nll + tf.add_n(model.losses) / len(posterior.signs)

    def sample_weights() -> Float32Array:
        gaussians = [
            gaussian
            for layer in model.layers
            for gaussian in (layer.kernel_posterior, layer.bias_posterior)
        ]
        means = np.concatenate([gaussian.mean().numpy().T.ravel() for gaussian in gaussians])
        stddevs = np.concatenate([gaussian.stddev().numpy().T.ravel() for gaussian in gaussians])
        return context.rng.normal(means, stddevs, (MAX_DRAW_COUNT, len(means))).astype(np.float32)

    schedule = tf_keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, _STEP_COUNT)
    return minimize_loss(
        compute_loss,
        model.weights,
        tf_keras.optimizers.Adam(schedule, jit_compile=False),
        posterior,
        context,
        get_weights=sample_weights,
        step_count=_STEP_COUNT,
        batch_size=_BATCH_SIZE,
        jit_compile=False,  # XLA ignores the seeds of the layers' random operations.
    )


def build_flipout_model(posterior: Posterior, rng: np.random.Generator) -> tf_keras.Model:
    """The recipe's layers and prior, as a `tf_keras` model from features to two logits."""
    recipe = posterior.recipe
    prior_scales = recipe.compute_prior_scales(posterior.feature_count)

    def draw_seed() -> int:
        return int(rng.integers(1, 1 << 30))

    def make_tensor_fn() -> Callable[[tfp.distributions.Distribution], Tensor]:
        seed = draw_seed()
        return lambda distribution: distribution.sample(seed=seed)

    def make_posterior_fn() -> _DistributionFactory:
        initializers = tf_keras.initializers
        posterior_fn: _DistributionFactory = tfp.layers.default_mean_field_normal_fn(
            loc_initializer=initializers.RandomNormal(0, _INITIAL_MEAN_STDDEV, draw_seed()),
            untransformed_scale_initializer=initializers.Constant(_INITIAL_UNTRANSFORMED_SCALE),
        )
        return posterior_fn

    model = tf_keras.Sequential(
        [
            tfp.layers.DenseFlipout(
                unit_count,
                activation=recipe.activation if depth < len(recipe.layers) - 1 else None,
                kernel_posterior_fn=make_posterior_fn(),
                kernel_posterior_tensor_fn=make_tensor_fn(),
                kernel_prior_fn=_make_prior_fn(prior_scales[2 * depth]),
                bias_posterior_fn=make_posterior_fn(),
                bias_posterior_tensor_fn=make_tensor_fn(),
                bias_prior_fn=_make_prior_fn(prior_scales[2 * depth + 1]),
                seed=draw_seed(),
                dtype="float32",
            )
            for depth, unit_count in enumerate(recipe.layers)
        ]
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`layer.add_variable` is deprecated")  # called by TFP
        model.build((None, posterior.feature_count))
    return model


def _make_prior_fn(scale: float) -> _DistributionFactory:
    def create_prior(
        dtype: tf.DType, shape: list[int], *_: object
    ) -> tfp.distributions.Distribution:
        normal = tfp.distributions.Normal(tf.zeros(shape, dtype), scale)
        return tfp.distributions.Independent(normal, len(shape))

    return create_prior
