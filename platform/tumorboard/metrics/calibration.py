"""Temperature scaling and class-conditional conformal prediction."""

import math

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

CONFORMAL_COVERAGE = 0.95
MIN_TEMPERATURE = 0.25
MAX_TEMPERATURE = 20


def apply_temperature(probabilities: np.ndarray, temperature: float | np.ndarray) -> np.ndarray:
    """Divide the logarithm of `probabilities` [..., class] by `temperature`, and renormalize."""
    return softmax(np.log(np.maximum(probabilities, 1e-12)) / temperature, axis=-1)


def fit_temperature(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the temperature that minimizes the log loss.

    The targets are smoothed as in Platt scaling, so a small set without errors does not cause overconfidence.
    """
    case_count, class_count = probabilities.shape
    smoothing = 2 / (case_count + 2)
    targets = (1 - smoothing) * np.eye(class_count)[labels] + smoothing / class_count
    logits = np.log(np.maximum(probabilities, 1e-12))

    def compute_loss(log_temperature: float) -> float:
        return -(targets * log_softmax(logits / math.exp(log_temperature), axis=1)).sum()

    result = minimize_scalar(
        compute_loss,
        bounds=(math.log(MIN_TEMPERATURE), math.log(MAX_TEMPERATURE)),
        method="bounded",
        options={"xatol": 0.01},
    )
    return math.exp(result.x)


def fit_conformal_thresholds(labels: np.ndarray, probabilities: np.ndarray) -> list[float]:
    """Return for each class the probability that at least `CONFORMAL_COVERAGE` of its true cases reach.

    With fewer than 19 cases, 95% coverage cannot be guaranteed. Such a class gets the threshold 0, and so
    is in every prediction set.
    """
    thresholds = []
    for label in range(probabilities.shape[1]):
        sorted_probabilities = np.sort(probabilities[labels == label, label])
        rank = math.floor(round((len(sorted_probabilities) + 1) * (1 - CONFORMAL_COVERAGE), 9))
        thresholds.append(float(sorted_probabilities[rank - 1]) if rank else 0.0)
    return thresholds
