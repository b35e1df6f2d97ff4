"""Aggregation of slice probabilities into a study's, for labels that only a few slices show."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logit, softmax

TOP_FRACTIONS = (0.15, 0.05, 0.4, 1.0)  # candidates for `StudyRule.share`; on equal loss the earlier wins
L2_PENALTY = 0.02  # pulls the scales and biases toward values that reproduce the slices' log-odds


@dataclass(frozen=True)
class StudyRule:
    """Pools each class's log-odds over its top-scoring slices, then applies a scale, a bias and a softmax.

    The fields are saved in model.json under these names.
    """

    share: float  # the fraction of a study's slices that is pooled
    scales: tuple[float, ...]  # [class]
    biases: tuple[float, ...]  # [class]

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """Map one study's `probabilities` [slice, ..., class] to [..., class].

        A single slice is returned unchanged, because its label applies to that slice.
        """
        if len(probabilities) == 1:
            return probabilities[0]
        return softmax(_pool_log_odds(probabilities, self.share) * self.scales + self.biases, axis=-1)


def split_by_case(values: np.ndarray, cases: np.ndarray) -> list[np.ndarray]:
    """Split `values` [row, ...] by `cases` [row] into one array for each case, in ascending case order."""
    order = np.argsort(cases, kind="stable")
    return np.split(values[order], np.flatnonzero(np.diff(cases[order])) + 1)


def fit_study_rule(probabilities: np.ndarray, labels: np.ndarray, cases: np.ndarray) -> StudyRule:
    """Fit a rule to out-of-fold `probabilities` [slice, class]. Tumor masks are not used.

    `labels` and `cases` give the label and the index of each slice's study.
    """
    class_count = probabilities.shape[-1]
    studies, study_labels = [], []
    for slices, slice_labels in zip(
        split_by_case(probabilities, cases), split_by_case(labels, cases), strict=True
    ):
        if len(slices) > 1:
            studies.append(slices)
            study_labels.append(slice_labels[0])
    # Label smoothing prevents overconfidence when a few studies are all classified correctly.
    smoothing = 1 / (len(studies) + 2)
    targets = (1 - smoothing) * np.eye(class_count)[study_labels] + smoothing / class_count
    results = [_fit_scales_and_biases(studies, targets, fraction) for fraction in TOP_FRACTIONS]
    _, best_rule = min(results, key=lambda result: result[0])
    return best_rule


def _fit_scales_and_biases(
    studies: list[np.ndarray], targets: np.ndarray, top_fraction: float
) -> tuple[float, StudyRule]:
    """Return the minimum penalized cross-entropy against `targets` [study, class], and its rule."""
    class_count = targets.shape[1]
    log_odds = np.reshape([_pool_log_odds(slices, top_fraction) for slices in studies], (-1, class_count))
    prior = np.repeat([0.5, 0.0], class_count)  # the scales, then the biases

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scales, biases = np.split(parameters, 2)
        log_probabilities = log_softmax(log_odds * scales + biases, axis=1)
        errors = np.exp(log_probabilities) - targets
        offsets = parameters - prior
        loss = L2_PENALTY * (offsets @ offsets) - (targets * log_probabilities).sum()
        gradient = np.concatenate([(errors * log_odds).sum(0), errors.sum(0)]) + 2 * L2_PENALTY * offsets
        return loss, gradient

    bounds = [(0, None)] * class_count + [(None, None)] * class_count
    result = minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds)
    scales, biases = np.split(result.x, 2)
    return result.fun, StudyRule(top_fraction, tuple(scales.tolist()), tuple(biases.tolist()))


def _pool_log_odds(probabilities: np.ndarray, top_fraction: float) -> np.ndarray:
    """Return each class's mean log-odds over the `top_fraction` of slices where it is most probable."""
    top_count = max(round(top_fraction * len(probabilities)), 1)
    top_probabilities = np.sort(probabilities, axis=0)[-top_count:]
    return logit(top_probabilities.clip(1e-4, 1 - 1e-4)).mean(0)
