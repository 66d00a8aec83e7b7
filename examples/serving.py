"""Fit a local model, export it, and sample the export with nothing but TensorFlow.

With --url, also ask a running TF Serving for the shipped KCBS classifier; see docs/serving.md.
"""

import argparse
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfnetlocal as nl
from tfnetlocal.contextuality.catalog import kcbs

SHIPPED_CLASSIFIER = Path(__file__).parents[1] / "saved_models/kcbs"


def sample_triangle(saved_model: Path, rounds: int) -> tf.Tensor:
    """p(a, b, c), averaged over uniform values of the three sources."""
    loaded = tf.saved_model.load(str(saved_model))
    alpha, beta, gamma = tf.random.stateless_uniform((3, rounds), seed=(0, 0))
    responses = loaded.signatures["serving_default"](alpha=alpha, beta=beta, gamma=gamma)
    return tf.einsum("ia,ib,ic->abc", responses["A"], responses["B"], responses["C"]) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/serving"))
    parser.add_argument("--url", help="such as http://localhost:8501/v1/models/kcbs")
    parser.add_argument("--quick", action="store_true", help="the smallest size, to try it out")
    options = parser.parse_args()

    result = nl.fit(nl.catalog.fritz(), effort="quick" if options.quick else "normal")
    path = nl.export(result, options.out / "fritz")
    rounds = 10_000 if options.quick else 1_000_000
    gap = np.linalg.norm(sample_triangle(path, rounds) - result.behavior.probabilities)
    print(
        f"Exported {path}: a model at distance {result.distance:.5f} from the Fritz distribution."
    )
    print(f"{rounds:,} rounds of the export come within {gap:.1g} of that model's distribution.\n")

    scenarios = {f"visibility {visibility}": kcbs(visibility) for visibility in (1, 0.76, 0.5)}
    print(nl.predict(options.url or SHIPPED_CLASSIFIER, scenarios))


if __name__ == "__main__":
    main()
