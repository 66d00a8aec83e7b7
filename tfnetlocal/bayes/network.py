"""The Keras architecture. Its weights have a leading axis, of chains or of posterior draws."""

import math
from collections.abc import Callable, Mapping

from tfnetlocal.bayes.ensemble import PREDICTION_FIELDS, Ensemble
from tfnetlocal.bayes.recipe import Recipe
from tfnetlocal.core.backend import keras, use_float32
from tfnetlocal.core.devices import CPU
from tfnetlocal.core.tensorflow_backend import tf
from tfnetlocal.core.types import Tensor

# Rows are processed in blocks of this many activations, which bounds memory and fits the cache.
_ACTIVATIONS_PER_BLOCK = 1 << 20
_MIN_ROWS_PER_BLOCK = 16
_MAX_ROWS_PER_BLOCK = 1024
_SATURATED_LOG_ODDS = 200.0


class BatchedDenseNetwork(keras.layers.Layer):
    """`draw_count` dense networks: features [rows, features] to log-odds [draws, rows]."""

    def __init__(self, recipe: Recipe, feature_count: int, draw_count: int) -> None:
        super().__init__(name="network", dtype="float32")
        self.activation = keras.activations.get(recipe.activation)
        self.kernels_and_biases = [
            self.add_weight(shape=(draw_count, *shape), initializer="zeros")
            for shape in recipe.list_weight_shapes(feature_count)
        ]
        self.built = True

    def list_layer_weights(self) -> list[tuple[Tensor, Tensor]]:
        """The kernel and the bias of each layer."""
        return list(zip(self.kernels_and_biases[::2], self.kernels_and_biases[1::2], strict=True))

    def call(self, features: Tensor) -> Tensor:
        *hidden_layers, (output_kernel, output_bias) = self.list_layer_weights()
        # With rows on the last axis, the products and activations run over long vectors.
        activations = tf.transpose(features)
        for kernel, bias in hidden_layers:
            activations = self.activation(_apply_kernel(kernel, activations) + bias)
        # A softmax over two classes depends only on the difference between their logits.
        kernel = output_kernel[:, 1:] - output_kernel[:, :1]
        bias = output_bias[:, 1:] - output_bias[:, :1]
        return tf.squeeze(_apply_kernel(kernel, activations) + bias, 1)

    def unflatten_weights(self, flat_weights: Tensor) -> list[Tensor]:
        """Split `flat_weights` [draws, parameters] into the shapes of this layer's variables."""
        shapes = [variable.shape for variable in self.kernels_and_biases]
        slices = tf.split(flat_weights, [math.prod(shape[1:]) for shape in shapes], axis=1)
        return [tf.reshape(values, shape) for values, shape in zip(slices, shapes, strict=True)]

    def compute_log_odds(self, flat_weights: Tensor, features: Tensor) -> Tensor:
        """The layer's output with `flat_weights` in place of its variables."""
        return self.stateless_call(self.unflatten_weights(flat_weights), [], features)[0]


def _apply_kernel(kernel: Tensor, activations: Tensor) -> Tensor:
    if activations.shape.rank == 3:
        return tf.matmul(kernel, activations)
    # All draws share the first layer's input, so one large matrix product covers them all.
    draw_count, unit_count, feature_count = kernel.shape
    product = tf.matmul(tf.reshape(kernel, (draw_count * unit_count, feature_count)), activations)
    return tf.reshape(product, (draw_count, unit_count, tf.shape(activations)[1]))


def compute_log_likelihood(log_odds: Tensor, signs: Tensor) -> Tensor:
    """Sum over the last axis, for labels given as `signs` +1 and −1. A sign of 0 marks padding."""
    return -tf.reduce_sum(tf.abs(signs) * tf.nn.softplus(-signs * log_odds), axis=-1)


def _compute_outputs(log_odds: Tensor) -> Tensor:
    """From `log_odds` [draws, rows] to the fields of `Prediction`, as [rows, 4]."""
    # Using the smaller class probability keeps small entropies accurate in float32.
    margin = tf.abs(log_odds)
    odds = tf.exp(-margin)
    smaller = odds / (1 + odds)
    larger = 1 - smaller
    is_positive = log_odds > 0
    probability = tf.reduce_mean(tf.where(is_positive, larger, smaller), axis=0)
    complement = tf.reduce_mean(tf.where(is_positive, smaller, larger), axis=0)
    minority = tf.minimum(probability, complement)
    entropy_nats = -tf.math.xlogy(minority, minority) - (1 - minority) * tf.math.log1p(-minority)
    entropy = tf.clip_by_value(entropy_nats / math.log(2), 0.0, 1.0)
    draw_entropy_nats = tf.math.log1p(odds) + margin * smaller
    aleatoric = tf.minimum(tf.reduce_mean(draw_entropy_nats, axis=0) / math.log(2), entropy)
    return tf.stack([probability, entropy, aleatoric, entropy - aleatoric], axis=1)


class ClassifierModel(keras.Model):
    """The feature encoding, every posterior draw and the entropies, in one deterministic graph."""

    def __init__(self, ensemble: Ensemble) -> None:
        super().__init__(name="classifier", dtype="float32")
        self.ensemble = ensemble
        with use_float32(CPU):
            self.dense = BatchedDenseNetwork(
                ensemble.recipe, len(ensemble.center), len(ensemble.weights)
            )
            self.dense.set_weights(self.dense.unflatten_weights(ensemble.weights))
        self.built = True

    def trace_graph(self) -> Callable[[Tensor], dict[str, Tensor]]:
        """This model as one concrete function, from any number of rows to its outputs."""
        task = self.ensemble.task
        function = tf.function(lambda rows: self({task.input_name: rows}), autograph=False)
        graph: Callable[[Tensor], dict[str, Tensor]] = function.get_concrete_function(
            tf.TensorSpec((None, len(task.columns)))
        )
        return graph

    @use_float32(CPU)
    def call(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        ensemble = self.ensemble
        task = ensemble.task
        rows = inputs[task.input_name]
        row_size = len(ensemble.weights) * max(ensemble.recipe.layers) + task.encoding_size
        block_size = max(_ACTIVATIONS_PER_BLOCK // row_size, _MIN_ROWS_PER_BLOCK)
        block_size = min(block_size, _MAX_ROWS_PER_BLOCK)
        block_count = tf.maximum((tf.shape(rows)[0] + block_size - 1) // block_size, 1)

        def predict_block(index: Tensor, outputs: tf.TensorArray) -> tuple[Tensor, tf.TensorArray]:
            block = rows[index * block_size : (index + 1) * block_size]
            features = task.encode(block, ensemble.recipe.features, keras.ops)
            log_odds = self.dense((features - ensemble.center) / ensemble.scale)
            log_odds = tf.where(task.is_undefined(block, keras.ops), _SATURATED_LOG_ODDS, log_odds)
            return index + 1, outputs.write(index, _compute_outputs(log_odds))

        outputs = tf.TensorArray(
            tf.float32, block_count, infer_shape=False, element_shape=(None, len(PREDICTION_FIELDS))
        )
        _, outputs = tf.while_loop(
            lambda index, _: index < block_count, predict_block, (0, outputs), parallel_iterations=2
        )
        return dict(zip(PREDICTION_FIELDS, tf.unstack(outputs.concat(), axis=1), strict=True))
