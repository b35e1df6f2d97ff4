"""Individual classification metrics.

A `counts` parameter is the output of `count_outcomes`, [3, class]. The functions in `DECISION_METRICS` also
accept [3, class, resample], and then return one value for each bootstrap resample.
"""

import math
from collections.abc import Callable

import numpy as np

from tumorboard.metrics.scores import CHANCE_AUC, Objective

CONFIDENCE_BIN_COUNT = 15  # of equal width, for the expected calibration error
Z_95 = 1.959963984540054  # the standard normal quantile of a two-sided 95% interval


def compute_log_loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean negative log-likelihood of `labels`, in nats."""
    return float(_compute_negative_log_likelihoods(labels, probabilities).mean())


def count_outcomes(labels: np.ndarray, decisions: np.ndarray, class_count: int) -> np.ndarray:
    """Return [3, class]: each class's number of true positives, of true cases and of predicted cases."""
    true_positives = labels[labels == decisions]
    return np.array(
        [np.bincount(indices, minlength=class_count) for indices in (true_positives, labels, decisions)]
    )


def compute_accuracy(counts: np.ndarray) -> np.ndarray:
    """Return the fraction of cases that are predicted correctly."""
    correct_counts, true_counts, _ = counts
    return correct_counts.sum(0) / true_counts.sum(0)


def compute_balanced_accuracy(counts: np.ndarray) -> np.ndarray:
    """Return the mean recall of the classes that occur in the labels."""
    correct_counts, true_counts, _ = counts
    return _average_ratios(correct_counts, true_counts)


def compute_macro_f1(counts: np.ndarray) -> np.ndarray:
    """Return the mean F1 score of the classes that occur in the labels or the decisions."""
    correct_counts, true_counts, predicted_counts = counts
    return _average_ratios(2 * correct_counts, true_counts + predicted_counts)


# The objectives that depend only on the predicted classes, by their names in a search space.
DECISION_METRICS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "accuracy": compute_accuracy,
    "balanced_accuracy": compute_balanced_accuracy,
    "macro_f1": compute_macro_f1,
}


def compute_objective_loss(objective: Objective, labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return `objective` as a value to minimize: the log loss, or 1 minus any other metric."""
    if objective == "log_loss":
        return compute_log_loss(labels, probabilities)
    if objective == "auc":
        return 1 - _compute_macro_auc(labels, probabilities)
    counts = count_outcomes(labels, probabilities.argmax(1), probabilities.shape[1])
    return 1 - float(DECISION_METRICS[objective](counts))


def compute_case_losses(
    objective: Objective, labels: np.ndarray, probabilities: np.ndarray, decisions: np.ndarray
) -> np.ndarray:
    """Return each case's contribution to the loss of `objective`. The contributions sum to that loss."""
    if objective == "log_loss":
        return _compute_negative_log_likelihoods(labels, probabilities) / len(labels)
    if objective == "auc":
        return _compute_auc_losses(labels, probabilities)
    is_wrong = labels != decisions
    if objective == "accuracy":
        return is_wrong / len(labels)
    _, true_counts, predicted_counts = count_outcomes(labels, decisions, probabilities.shape[1])
    if objective == "macro_f1":
        denominators = true_counts + predicted_counts
        return is_wrong * (1 / denominators[labels] + 1 / denominators[decisions]) / (denominators > 0).sum()
    return is_wrong / (true_counts[labels] * (true_counts > 0).sum())


def compute_mcc(counts: np.ndarray) -> float:
    """Return the Matthews correlation coefficient, or 0 if it is undefined."""
    correct_counts, true_counts, predicted_counts = counts.astype(np.float64)
    case_count = true_counts.sum()
    covariance = correct_counts.sum() * case_count - true_counts @ predicted_counts
    true_variance = case_count**2 - true_counts @ true_counts
    predicted_variance = case_count**2 - predicted_counts @ predicted_counts
    denominator = math.sqrt(true_variance * predicted_variance)
    return float(covariance / denominator) if denominator else 0.0


def compute_kappa(counts: np.ndarray) -> float:
    """Return Cohen's kappa, or 0 if it is undefined."""
    correct_fractions, true_fractions, predicted_fractions = counts / counts[1].sum()
    chance_agreement = true_fractions @ predicted_fractions
    if chance_agreement >= 1:
        return 0.0
    return float((correct_fractions.sum() - chance_agreement) / (1 - chance_agreement))


def compute_auc(is_positive: np.ndarray, scores: np.ndarray) -> float:
    """Return the area under the ROC curve of `scores` [case], or NaN if all cases or none are positive."""
    positive_scores = scores[is_positive]
    negative_scores = scores[~is_positive]
    if not (len(positive_scores) and len(negative_scores)):
        return math.nan
    return float(_count_lower_scores(positive_scores, negative_scores).mean() / len(negative_scores))


def compute_auc_interval(
    is_positive: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> tuple[float, float]:
    """Return the 95% interval of the AUC, which needs both positive and negative cases.

    It uses DeLong's variance with the cases of each of `groups` summed (Obuchowski, 1997), on the logit
    scale. Its width is 0 if the AUC is 0 or 1.
    """
    auc = compute_auc(is_positive, scores)
    if auc in (0, 1):
        return auc, auc
    influences = _compute_auc_influences(is_positive, scores)
    group_influences = np.bincount(np.unique(groups, return_inverse=True)[1], influences)
    group_count = len(group_influences)
    variance = (group_influences**2).sum() * group_count / max(group_count - 1, 1)
    odds_factor = math.exp(Z_95 * math.sqrt(variance) / (auc * (1 - auc)))
    return auc / (auc + (1 - auc) * odds_factor), auc / (auc + (1 - auc) / odds_factor)


def compute_brier_score(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the squared error summed over classes. For two classes it is halved, as in scikit-learn."""
    class_count = probabilities.shape[1]
    score = float(((probabilities - np.eye(class_count)[labels]) ** 2).sum(1).mean())
    return score / 2 if class_count == 2 else score


def compute_confidence_bins(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Bin the cases by their highest probability.

    Returns:
        [bin, 3] for the non-empty bins: the mean highest probability, the accuracy and the case count.
    """
    confidences = probabilities.max(1)
    is_correct = probabilities.argmax(1) == labels
    bin_indices = np.unique(np.ceil(confidences.clip(0, 1) * CONFIDENCE_BIN_COUNT), return_inverse=True)[1]
    case_counts = np.bincount(bin_indices)
    mean_confidences = np.bincount(bin_indices, confidences) / case_counts
    accuracies = np.bincount(bin_indices, is_correct) / case_counts
    return np.stack([mean_confidences, accuracies, case_counts], 1)


def compute_calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the expected calibration error (ECE) of the most probable class."""
    mean_confidences, accuracies, case_counts = compute_confidence_bins(labels, probabilities).T
    return float(np.average(abs(mean_confidences - accuracies), weights=case_counts))


def compute_wilson_interval(correct_count: int, case_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of `correct_count / case_count`."""
    center = correct_count + Z_95**2 / 2
    margin = Z_95 * math.sqrt(correct_count * (case_count - correct_count) / case_count + Z_95**2 / 4)
    denominator = case_count + Z_95**2
    return (center - margin) / denominator, min((center + margin) / denominator, 1)


def _compute_macro_auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean one-versus-rest AUC of the classes in `labels`, or `CHANCE_AUC` for a single class."""
    aucs = [compute_auc(labels == label, probabilities[:, label]) for label in np.unique(labels)]
    return float(np.mean(aucs)) if len(aucs) > 1 else CHANCE_AUC


def _compute_auc_losses(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return [case]: an equal fraction of 1 minus the macro AUC, minus the case's influence on that AUC.

    The AUC is a mean over pairs of cases. Dividing each pair's error between its two cases would halve their
    influence, and a paired test would find too many differences significant.
    """
    losses = np.full(len(labels), (1 - _compute_macro_auc(labels, probabilities)) / len(labels))
    classes = np.unique(labels)
    if len(classes) == 1:
        return losses
    influences = [_compute_auc_influences(labels == label, probabilities[:, label]) for label in classes]
    return losses - np.mean(influences, axis=0)


def _compute_auc_influences(is_positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return DeLong's first-order effect of each case on the AUC, as [case]. The effects sum to 0."""
    positive_scores, negative_scores = scores[is_positive], scores[~is_positive]
    positive_count, negative_count = len(positive_scores), len(negative_scores)
    positive_aucs = _count_lower_scores(positive_scores, negative_scores) / negative_count
    negative_aucs = 1 - _count_lower_scores(negative_scores, positive_scores) / positive_count
    auc = positive_aucs.mean()
    influences = np.empty(len(scores))
    influences[is_positive] = (positive_aucs - auc) / positive_count
    influences[~is_positive] = (negative_aucs - auc) / negative_count
    return influences


def _count_lower_scores(scores: np.ndarray, other_scores: np.ndarray) -> np.ndarray:
    """Return for each of `scores` the number of lower `other_scores`. An equal one counts as a half."""
    sorted_scores = np.sort(other_scores)
    return (sorted_scores.searchsorted(scores) + sorted_scores.searchsorted(scores, "right")) / 2


def _compute_negative_log_likelihoods(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-12))


def _average_ratios(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return the mean ratio over the classes (axis 0) whose denominator is not 0."""
    return (numerators / np.maximum(denominators, 1)).sum(0) / (denominators > 0).sum(0)
