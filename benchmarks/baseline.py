"""The recipes of Kriváchy et al. (2020) in plain Keras `fit`: the baseline for our speed.

They follow the authors' repository, share only the target with tfnetlocal, and run in a separate
process. A party with settings gets a softmax for each, which costs almost nothing more.
`python -m benchmarks.baseline elegant 5x30` runs that recipe in full.
"""

import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tfnetlocal import Network, catalog

from .measure import run_process

STEPS, EVALUATION_BATCHES, WARM_UP_STEPS = 10_000, 100, 20


@dataclass(frozen=True)
class PaperRecipe:
    """Passes of `STEPS` steps: from random weights, then from the best so far, the last by SGD."""

    depth: int
    width: int
    activation: str
    batch_size: int
    learning_rate: float
    passes: int = 1
    random_start_passes: int = 1
    sgd_passes: int = 0


RECIPES = {
    "3x16": PaperRecipe(3, 16, "tanh", 6000, 2.0),
    "5x30": PaperRecipe(5, 30, "relu", 8000, 0.5, passes=12, random_start_passes=2, sgd_passes=5),
}


@dataclass(frozen=True)
class Baseline:
    """`seconds` is Keras `fit` alone, without start-up and evaluation."""

    distance: float | None
    seconds: float


@cache
def run_baseline(target: str, recipe: str = "3x16", timed_steps: int = 0) -> Baseline:
    """With `timed_steps`, run only that many steps, extrapolate the time and omit the distance."""
    return Baseline(**run_process(sys.executable, "-m", __name__, target, recipe, timed_steps).json)


def _build_model(network: Network, recipe: PaperRecipe) -> Any:
    import keras

    sources, responses = keras.Input((len(network.sources),)), []
    for party in network.parties:
        source_indices = [
            list(network.sources).index(source) for source in network.sources_of(party)
        ]
        layer = keras.ops.take(sources, source_indices, axis=1)
        for _ in range(recipe.depth):
            initializer = keras.initializers.VarianceScaling(2)
            layer = keras.layers.Dense(
                recipe.width, recipe.activation, kernel_initializer=initializer
            )(layer)
        for _ in range(network.settings.get(party, 1)):
            responses.append(keras.layers.Dense(network.outputs[party], "softmax")(layer))
    return keras.Model(sources, keras.ops.concatenate(responses, 1))


def _train_recipe(name: str, recipe: PaperRecipe, timed_steps: int) -> Baseline:
    import keras
    from keras import ops

    keras.utils.set_random_seed(0)
    rng, behavior = np.random.default_rng(0), catalog.target(name)
    network = behavior.network
    # The model's table has an axis (setting, output) for each party.
    order = [axis for party in network.parties for axis in network.get_table_axes(party)]
    widths = [network.settings.get(party, 1) * size for party, size in network.outputs.items()]
    target = behavior.probabilities.transpose(order).reshape(widths).astype(np.float32)

    def compute_table(outputs: Any) -> Any:
        parts = ops.split(outputs, np.cumsum(widths)[:-1].tolist(), axis=1)
        return ops.einsum("na,nb,nc->abc", *parts) / recipe.batch_size

    def compute_divergence(table: Any) -> Any:
        return ops.sum(target * ops.log((target + 1e-7) / (table + 1e-7)))

    def generate_batches() -> Iterator[Any]:
        while True:
            values = (
                rng.random((recipe.batch_size, len(network.sources)), np.float32) - 0.5
            ) * 12**0.5
            yield values, np.zeros((recipe.batch_size, 1), np.float32)

    def time_training(steps: int) -> float:
        start = time.perf_counter()
        model.fit(generate_batches(), steps_per_epoch=steps, shuffle=False, verbose=0)
        return time.perf_counter() - start

    seconds, pass_results = 0.0, list[tuple[float, Any, Any]]()
    for index in range(recipe.passes):
        model = _build_model(network, recipe)
        if index >= recipe.random_start_passes:
            model.set_weights(min(pass_results, key=lambda item: item[0])[2])
        optimizer = keras.optimizers.Adadelta(
            keras.optimizers.schedules.InverseTimeDecay(recipe.learning_rate, 1, 0.001)
        )
        if (sgd_pass_index := index - recipe.passes + recipe.sgd_passes) >= 0:
            optimizer = keras.optimizers.SGD(0.4**sgd_pass_index, momentum=0.2, nesterov=True)
        model.compile(optimizer, lambda _, outputs: compute_divergence(compute_table(outputs)))
        if timed_steps:
            time_training(WARM_UP_STEPS)
            return Baseline(None, time_training(timed_steps) * recipe.passes * STEPS / timed_steps)
        seconds += time_training(STEPS)
        mean = np.mean(
            [compute_table(model(next(generate_batches())[0])) for _ in range(EVALUATION_BATCHES)],
            0,
        )
        pass_results.append((float(compute_divergence(mean)), mean, model.get_weights()))
    best = min(pass_results, key=lambda item: item[0])[1]
    return Baseline(float(np.linalg.norm(best - target)), seconds)


if __name__ == "__main__":
    timed_step_count = int(sys.argv[3]) if sys.argv[3:] else 0
    print(json.dumps(vars(_train_recipe(sys.argv[1], RECIPES[sys.argv[2]], timed_step_count))))
