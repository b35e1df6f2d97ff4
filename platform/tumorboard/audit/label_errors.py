"""Detection of likely label errors: labels that out-of-fold predictions confidently contradict."""

from typing import NamedTuple

import numpy as np

from tumorboard.metrics.scores import MIN_IMBALANCE_RATIO

MAX_GIVEN_PROBABILITY = 0.1  # a label with at least this predicted probability is never reported
MIN_RARE_CLASS_RECALL = 0.5  # a rare class's labels are checked only if the model's recall exceeds this


class LabelError(NamedTuple):
    """One row whose given label is probably wrong."""

    row: int
    suggested: int  # the index of the predicted class
    given_probability: float
    suggested_probability: float


def find_label_errors(rows: np.ndarray, labels: np.ndarray, probabilities: np.ndarray) -> list[LabelError]:
    """Return the likely label errors among `rows`, in ascending order of the given label's probability.

    As in confident learning (Northcutt et al., 2021), the predicted class must reach its mean probability
    over the rows that have it as their label, or `1 - MAX_GIVEN_PROBABILITY` if that is lower.

    A model gives a rare class a low probability because it is rare. So its limit is multiplied by the class's
    size relative to the largest class, and is 0 if the model does not recognize most of the class.

    Args:
        rows: Indices into `labels`.
        labels: The class indices of the whole dataset.
        probabilities: [len(rows), class], predicted out of fold.
    """
    class_count = probabilities.shape[1]
    given_labels = labels[rows]
    suggested_labels = probabilities.argmax(1)
    given_probabilities = probabilities[np.arange(len(rows)), given_labels]
    suggested_probabilities = probabilities.max(1)
    class_sizes = np.bincount(given_labels, minlength=class_count).clip(1)
    class_means = np.bincount(given_labels, given_probabilities, class_count) / class_sizes
    thresholds = np.minimum(class_means[suggested_labels], 1 - MAX_GIVEN_PROBABILITY)
    relative_sizes = class_sizes / class_sizes.max()
    recalls = np.bincount(given_labels, suggested_labels == given_labels, class_count) / class_sizes
    is_rare = MIN_IMBALANCE_RATIO * class_sizes <= class_sizes.max()
    limits = MAX_GIVEN_PROBABILITY * np.where(is_rare, relative_sizes * (recalls > MIN_RARE_CLASS_RECALL), 1)
    error_indices = np.flatnonzero(
        (suggested_labels != given_labels)
        & (given_probabilities < limits[given_labels])
        & (suggested_probabilities >= thresholds)
    )
    return [
        LabelError(
            int(rows[index]),
            int(suggested_labels[index]),
            float(given_probabilities[index]),
            float(suggested_probabilities[index]),
        )
        for index in error_indices[np.argsort(given_probabilities[error_indices])]
    ]
