"""The input and the result of inference, as plain arrays: the posterior and draws from it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tfnetlocal.bayes.recipe import Recipe
from tfnetlocal.contextuality.tasks.base import RowsTask, Task
from tfnetlocal.contextuality.tasks.datasets import Dataset
from tfnetlocal.core.devices import CPU
from tfnetlocal.core.errors import InputError
from tfnetlocal.core.served import ServedInput, ServedModel
from tfnetlocal.core.types import Float32Array, Tensor

if TYPE_CHECKING:
    from tfnetlocal.bayes.network import ClassifierModel

MAX_DRAW_COUNT = 256
MONITORED_ROW_COUNT = 128
_MIN_COMMON_SCALE = 0.01


@dataclass(frozen=True, eq=False)
class Prediction:
    """One entry for each row. Entropies are in bits; equations are those of Wasilewski et al.

    Attributes:
        probability: Of the label 1, contextual: the mean over the draws (Eq. 7).
        entropy: Of that mean: the total uncertainty.
        aleatoric: The mean of the draws' entropies (Eq. 10).
        epistemic: `entropy` − `aleatoric`: the disagreement between the draws (Eq. 11).
    """

    probability: Float32Array
    entropy: Float32Array
    aleatoric: Float32Array
    epistemic: Float32Array


PREDICTION_FIELDS = tuple(field.name for field in fields(Prediction))


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """Draws of one network's weights.

    Attributes:
        center: Subtracted from the features, which are then divided by `scale`.
        weights: [draws, parameters], in the order of the recipe's weight shapes.
    """

    recipe: Recipe
    task: Task
    center: Float32Array
    scale: Float32Array
    weights: Float32Array

    def __post_init__(self) -> None:
        feature_count = self.task.count_features(self.recipe.features)
        weight_count = self.recipe.count_weights(feature_count)
        is_valid = (
            all(np.isfinite(array).all() for array in self.to_arrays().values())
            and self.center.shape == (feature_count,)
            and np.shape(self.scale) in ((), (feature_count,))
            and np.all(self.scale > 0)
            and self.weights.shape[1:] == (weight_count,)
            and len(self.weights) > 0
        )
        if not is_valid:
            raise InputError(
                f"A classifier must have draws of {weight_count} finite weights, and a finite "
                f"center and positive scale for {feature_count} features."
            )

    def to_arrays(self) -> dict[str, Float32Array]:
        """The arrays by their names in stored runs."""
        return {"centre": self.center, "scale": self.scale, "weights": self.weights}

    @classmethod
    def from_arrays(
        cls, recipe: Recipe, task: Task, arrays: Mapping[str, NDArray[np.generic]]
    ) -> Ensemble:
        return cls(
            recipe,
            task,
            center=arrays["centre"].astype(np.float32),
            scale=arrays["scale"].astype(np.float32),
            weights=arrays["weights"].astype(np.float32),
        )

    def build_model(self) -> ClassifierModel:
        """A new Keras model, from {`task.input_name`: rows} to the fields of `Prediction`."""
        from tfnetlocal.bayes.network import ClassifierModel

        return ClassifierModel(self)

    def build_served_model(self) -> ServedModel:
        from tfnetlocal.core.backend import keras

        task = self.task
        row_shape = (len(task.columns),)
        validator = partial(task.accepts, xp=keras.ops)
        served_input = ServedInput("float32", row_shape, validator, task.requirement)
        description = {
            "columns": list(task.columns),
            "definition": msgspec.to_builtins(task.strip_training_data()),
        }
        return ServedModel(self.build_model(), {task.input_name: served_input}, description)

    @cached_property
    def _predict_fn(self) -> Callable[[Tensor], dict[str, Tensor]]:
        return self.build_model().trace_graph()

    def predict(self, rows: ArrayLike) -> Prediction:
        """Predict the task's `rows`. The working memory does not depend on their number."""
        validated_rows = self.task.validate_rows(rows).astype(np.float32)
        from tfnetlocal.core.backend import use_float32

        with use_float32(CPU):
            outputs = self._predict_fn(validated_rows)
        return Prediction(**{name: outputs[name].numpy() for name in PREDICTION_FIELDS})


@dataclass(frozen=True, eq=False)
class Posterior:
    """The recipe and the standardized data: the input of every inference method.

    Attributes:
        features: Of the training rows, after subtracting `center` and dividing by `scale`.
        signs: +1 for the label 1, and −1 for 0.
        monitored_features: Features of some other rows. Weights are not identifiable, so
            convergence is tested on the predictions for these.
    """

    recipe: Recipe
    task: Task
    center: Float32Array
    scale: Float32Array
    features: Float32Array
    signs: Float32Array
    monitored_features: Float32Array

    @classmethod
    def from_dataset(
        cls, recipe: Recipe, training: Dataset, monitored_rows: ArrayLike
    ) -> Posterior:
        task = training.task
        features = training.compute_features(recipe.features)
        monitored_rows = np.asarray(monitored_rows, np.float32)[:MONITORED_ROW_COUNT]
        monitored_features = task.encode(monitored_rows, recipe.features)
        center = np.zeros_like(features[0])
        scale = np.ones((), np.float32)
        if recipe.standardise:
            center = features.mean(0)
            stddevs = features.std(0)
            if isinstance(task, RowsTask):
                # A user's columns may each have their own unit.
                scale = np.where(np.ptp(features, axis=0) > 0, stddevs, scale)
            else:
                # A common scale does not amplify a nearly constant feature.
                scale = np.array(max(stddevs.mean(), _MIN_COMMON_SCALE), np.float32)
        features = (features - center) / scale
        monitored_features = (monitored_features - center) / scale
        signs = np.where(training.labels, 1, -1).astype(np.float32)
        return cls(recipe, task, center, scale, features, signs, monitored_features)

    @property
    def feature_count(self) -> int:
        return len(self.center)

    def create_ensemble(self, weights: Float32Array) -> Ensemble:
        return Ensemble(self.recipe, self.task, self.center, self.scale, weights)
