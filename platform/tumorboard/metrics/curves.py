"""The data of the charts that the leaderboard page draws for one row."""

import numpy as np

from tumorboard.metrics.classification import compute_confidence_bins
from tumorboard.metrics.ground_truth import GroundTruth, Predictions

MAX_ROC_POINTS = 80
DECISION_THRESHOLDS = np.linspace(0.02, 0.98, 25)


def compute_curves(ground_truth: GroundTruth, predictions: Predictions) -> dict[str, object]:
    """Return the confusion matrix, reliability diagram, ROC curves and threshold curves as JSON values.

    The last two are one-versus-rest, for each class that has both positive and negative cases.
    """
    labels = ground_truth.labels
    roc_curves, threshold_curves = [], []
    for label, name in enumerate(ground_truth.classes):
        is_positive = labels == label
        if is_positive.any() and not is_positive.all():
            scores = predictions.probabilities[:, label]
            roc_curves.append([name, _compute_roc_curve(is_positive, scores).round(4).tolist()])
            threshold_curves.append([name, _compute_threshold_curve(is_positive, scores).round(4).tolist()])
    return {
        "confusion": _compute_confusion_matrix(ground_truth, predictions.decisions).tolist(),
        "reliability": compute_confidence_bins(labels, predictions.probabilities).round(4).tolist(),
        "roc": roc_curves,
        "thresholds": threshold_curves,
    }


def _compute_confusion_matrix(ground_truth: GroundTruth, decisions: np.ndarray) -> np.ndarray:
    """Return the case counts as [true class, predicted class]."""
    class_count = len(ground_truth.classes)
    counts = np.bincount(ground_truth.labels * class_count + decisions, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


def _compute_roc_curve(is_positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return [point, 2]: the false and true positive rates at evenly subsampled corners of the curve."""
    from sklearn.metrics import roc_curve

    points = np.stack(roc_curve(is_positive, scores)[:2], 1)
    return points[np.unique(np.linspace(0, len(points) - 1, MAX_ROC_POINTS).round().astype(int))]


def _compute_threshold_curve(is_positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return [threshold, 3]: the threshold, and the recall and specificity of `scores >= threshold`."""
    is_predicted = scores >= DECISION_THRESHOLDS[:, None]
    recalls = is_predicted[:, is_positive].mean(1)
    specificities = 1 - is_predicted[:, ~is_positive].mean(1)
    return np.stack([DECISION_THRESHOLDS, recalls, specificities], 1)
