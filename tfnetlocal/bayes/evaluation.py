"""Scores of predictions, and of how well their uncertainty detects misclassifications."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tfnetlocal.bayes.ensemble import Prediction
from tfnetlocal.core.types import BoolArray, FloatArray

CALIBRATION_BIN_COUNT = 15
CONFIDENCE_THRESHOLD = 0.99
# In float32, a probability within this distance of 1 rounds to 1.
_MIN_PROBABILITY = 1e-7


@dataclass(frozen=True)
class Evaluation:
    """Scores on labeled rows. The last two are None where they are undefined.

    Attributes:
        nll: The mean negative log-likelihood, in nats.
        ece: The expected calibration error, over 15 equal bins of the probability.
        auroc: The probability that an error has a higher entropy than a correct answer.
        confident_errors: The fraction of errors made with a confidence above 0.99.
    """

    accuracy: float
    nll: float
    ece: float
    auroc: float | None
    confident_errors: float | None


def evaluate_prediction(prediction: Prediction, labels: BoolArray) -> Evaluation:
    probability = prediction.probability.astype(float)
    label_probability = np.where(labels, probability, 1 - probability)
    error_mask = compute_error_mask(prediction, labels)
    row_counts, predicted, observed = compute_calibration(prediction, labels)
    confident_errors = None
    if error_mask.any():
        confident_errors = float((label_probability[error_mask] < 1 - CONFIDENCE_THRESHOLD).mean())
    return Evaluation(
        accuracy=float(1 - error_mask.mean()),
        nll=float(-np.log(label_probability.clip(_MIN_PROBABILITY)).mean()),
        ece=float(row_counts @ np.abs(predicted - observed) / len(labels)),
        auroc=compute_auroc(prediction.entropy, error_mask),
        confident_errors=confident_errors,
    )


def compute_error_mask(prediction: Prediction, labels: BoolArray) -> BoolArray:
    error_mask: BoolArray = (prediction.probability > 0.5) != labels
    return error_mask


def compute_calibration(
    prediction: Prediction, labels: BoolArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """For each nonempty bin: its row count, mean probability, and fraction of label 1."""
    probability = prediction.probability
    bins = np.minimum(probability * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    summands = (np.ones(len(bins)), probability, labels)
    sums = np.array([np.bincount(bins, weights) for weights in summands])
    row_counts, probability_sums, label_sums = sums[:, sums[0] > 0]
    return row_counts, probability_sums / row_counts, label_sums / row_counts


def compute_auroc(scores: ArrayLike, is_positive: BoolArray) -> float | None:
    """The area under the ROC curve; ties count half."""
    from scipy.stats import mannwhitneyu

    values = np.asarray(scores, float)
    if is_positive.all() or not is_positive.any():
        return None
    test = mannwhitneyu(values[is_positive], values[~is_positive], method="asymptotic")
    return float(test.statistic / is_positive.sum() / (~is_positive).sum())


def compute_error_rates(
    uncertainty: ArrayLike, error_mask: BoolArray, alphas: ArrayLike
) -> tuple[FloatArray, FloatArray]:
    """P(M | U > α) and P(M | U < α) for each α (Eqs. 12 and 13); NaN where no row qualifies.

    >>> compute_error_rates([0.1, 0.5, 0.9], np.array([False, False, True]), [0.3, 0.95])
    (array([0.5, nan]), array([0.        , 0.33333333]))
    """
    order = np.argsort(uncertainty)
    sorted_uncertainty = np.asarray(uncertainty)[order]
    cumulative_errors = np.r_[0, np.cumsum(error_mask[order])]
    below_counts = np.searchsorted(sorted_uncertainty, np.asarray(alphas), "left")
    above_starts = np.searchsorted(sorted_uncertainty, np.asarray(alphas), "right")
    errors_above = cumulative_errors[-1] - cumulative_errors[above_starts]
    errors_below = cumulative_errors[below_counts]
    with np.errstate(invalid="ignore"):
        return errors_above / (len(order) - above_starts), errors_below / below_counts
