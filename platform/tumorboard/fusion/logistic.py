"""The `logistic` fusion: logistic regression on the members' log-probabilities."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy.special import softmax

from tumorboard.fusion.protocol import OutOfFoldData, Parameters
from tumorboard.fusion.stacking import StackingMethod
from tumorboard.ranges import Range

MIN_PROBABILITY = 1e-4  # bounds the features


@dataclass(frozen=True)
class LogisticRule:
    """A linear map from the members' log-probabilities to class logits, followed by a softmax."""

    kind: ClassVar[str] = "logistic"

    weights: tuple[float, ...]  # [member, input class, output class], flattened
    biases: tuple[float, ...]  # [output class]

    @property
    def shares(self) -> tuple[float, ...]:
        """The norm of each member's weights, as a fraction of the sum of the norms."""
        norms = np.linalg.norm(np.reshape(self.weights, (-1, len(self.biases) ** 2)), axis=1) + 1e-12
        return tuple((norms / norms.sum()).tolist())

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        weights = np.reshape(self.weights, (-1, len(self.biases)))
        return softmax(_compute_features(probabilities) @ weights + self.biases, axis=1)


class Logistic(StackingMethod):
    """Trains a logistic regression meta-learner. `C` is the inverse strength of the L2 penalty."""

    name = "logistic"
    rule_class = LogisticRule
    default_trial_count = 8
    hyperparameters: ClassVar = {"C": (0.1, Range(low=0.001, high=10, log=True))}

    def fit_rule(self, data: OutOfFoldData, parameters: Parameters) -> LogisticRule:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(alpha=1 / parameters["C"], max_iter=300)
        model.fit(_compute_features(data.probabilities), data.labels)
        weights, biases = model.coef_.T, model.intercept_
        if len(biases) == 1:  # for two classes, scikit-learn returns only the second class's logit
            weights = np.hstack([-weights, weights]) / 2
            biases = np.hstack([-biases, biases]) / 2
        return LogisticRule(tuple(weights.ravel().tolist()), tuple(biases.tolist()))


def _compute_features(probabilities: np.ndarray) -> np.ndarray:
    """Map `probabilities` [row, member, class] to log-probabilities [row, member * class]."""
    return np.log(probabilities.clip(MIN_PROBABILITY)).reshape(len(probabilities), -1)
