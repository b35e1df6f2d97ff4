"""The rule that flags a case for human review. It is fitted on out-of-fold predictions.

It combines conformal prediction sets with a threshold on uncertainty. Uncertainty is 1 minus the probability
of the predicted class under a weighted product of the members' probabilities. The entropy of their mean is
dominated by the least confident member, and ranks the errors worse.
"""

import math

import numpy as np
from scipy.special import entr, softmax

from tumorboard.metrics.calibration import fit_conformal_thresholds, fit_temperature
from tumorboard.metrics.ground_truth import Predictions
from tumorboard.settings import Settings

TARGET_ERROR_RECALL = 0.95  # the fraction of the errors that the uncertainty threshold aims to flag
# The threshold that the errors suggest is capped here, so a model with no validation error still flags cases.
MAX_ERROR_BASED_THRESHOLD = 0.1


def compute_entropy(probabilities: np.ndarray) -> np.ndarray:
    """Return the entropy over the last axis, in nats."""
    return entr(probabilities).sum(-1)


def compute_disagreement(member_probabilities: np.ndarray, member_weights: tuple[float, ...]) -> np.ndarray:
    """Return the weighted Jensen-Shannon divergence of [case, member, class] as [case], in nats."""
    weights = np.array(member_weights)
    entropy_of_mean = compute_entropy(weights @ member_probabilities)
    mean_entropy = compute_entropy(member_probabilities) @ weights
    return (entropy_of_mean - mean_entropy).clip(0)


class ReviewRule(Settings):
    """The fitted thresholds. The field names are keys of model.json."""

    set_thresholds: tuple[float, ...]  # for each class, the probability from which it is plausible
    # Each member's exponent in the product: its weight over its temperature. Empty disables `doubt_limit`.
    member_powers: tuple[float, ...] = ()
    doubt_limit: float = 1  # the uncertainty above which a case is flagged

    def compute_prediction_sets(self, predictions: Predictions) -> np.ndarray:
        """Return whether each class is plausible, as [case, class]. The predicted class always is."""
        is_predicted = np.eye(len(self.set_thresholds), dtype=bool)[predictions.decisions]
        return self._compute_plausible_mask(predictions) | is_predicted

    def compute_review_reasons(
        self, predictions: Predictions, member_probabilities: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return a boolean [case] for each reason. `member_probabilities` is [case, member, class]."""
        case_count = len(member_probabilities)
        if self.member_powers:
            uncertainty = _compute_uncertainty(predictions, member_probabilities, self.member_powers)
            is_uncertain = uncertainty > self.doubt_limit
        else:
            is_uncertain = np.zeros(case_count, dtype=bool)
        is_plausible = self._compute_plausible_mask(predictions)
        members_differ = np.ptp(member_probabilities.argmax(2), axis=1) > 0
        return {
            "low_probability": ~is_plausible[np.arange(case_count), predictions.decisions],
            "several_classes_plausible": self.compute_prediction_sets(predictions).sum(1) > 1,
            "uncertain": is_uncertain,
            "members_disagree": is_uncertain & members_differ,
        }

    def _compute_plausible_mask(self, predictions: Predictions) -> np.ndarray:
        return predictions.probabilities >= np.array(self.set_thresholds)


def fit_review_rule(
    labels: np.ndarray,
    predictions: Predictions,
    member_probabilities: np.ndarray,
    member_weights: tuple[float, ...],
    review_fraction: float,
) -> ReviewRule:
    """Fit a rule that flags about `review_fraction` of the cases. All inputs must be out of fold.

    The prediction sets flag cases first, and the most uncertain of the others fill the rest of the fraction.
    Fewer are flagged if that already catches TARGET_ERROR_RECALL of the errors. `member_probabilities` is
    [case, member, class].
    """
    set_rule = ReviewRule(set_thresholds=tuple(fit_conformal_thresholds(labels, predictions.probabilities)))
    powers = tuple(
        weight / fit_temperature(labels, member_probabilities[:, member_index])
        for member_index, weight in enumerate(member_weights)
    )
    uncertainty = _compute_uncertainty(predictions, member_probabilities, powers)
    set_reasons = set_rule.compute_review_reasons(predictions, member_probabilities)
    is_flagged = np.any(list(set_reasons.values()), axis=0)
    threshold = max(
        _compute_budget_threshold(uncertainty, is_flagged, review_fraction),
        _compute_error_threshold(uncertainty[predictions.decisions != labels]),
    )
    return set_rule.model_copy(update={"member_powers": powers, "doubt_limit": float(threshold)})


def _compute_budget_threshold(
    uncertainty: np.ndarray, is_flagged: np.ndarray, review_fraction: float
) -> float:
    """Return the threshold that brings the cases in `is_flagged` up to `review_fraction` of all cases."""
    remaining_count = max(int(review_fraction * len(uncertainty)) - int(is_flagged.sum()), 0)
    unflagged = np.sort(uncertainty[~is_flagged])[::-1]
    threshold = unflagged[remaining_count] if remaining_count < len(unflagged) else 0
    # The sets can spend the whole fraction on the classes that are confused with a hard class, and still pass
    # that class at a probability of 0.5. So the most uncertain `review_fraction / 2` is flagged regardless.
    return min(threshold, float(np.quantile(uncertainty, 1 - review_fraction / 2)))


def _compute_error_threshold(error_uncertainty: np.ndarray) -> float:
    """Return a threshold just low enough to flag TARGET_ERROR_RECALL of the misclassified cases."""
    quantile = np.quantile(error_uncertainty, 1 - TARGET_ERROR_RECALL) if len(error_uncertainty) else math.inf
    return min(0.999 * quantile, MAX_ERROR_BASED_THRESHOLD)


def _compute_uncertainty(
    predictions: Predictions, member_probabilities: np.ndarray, powers: tuple[float, ...]
) -> np.ndarray:
    pooled_probabilities = softmax(np.array(powers) @ np.log(member_probabilities.clip(1e-9)), axis=1)
    return 1 - pooled_probabilities[np.arange(len(member_probabilities)), predictions.decisions]
