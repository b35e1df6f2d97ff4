"""The majority-class baseline, which always predicts the largest class, and the checks of a model against it.

Both are derived from the class counts in `Scores`, so they need no predictions and are not stored.
"""

from typing import NamedTuple

from tumorboard.metrics.scores import Scores

ROUNDING_TOLERANCE = 1e-9


class MajorityBaseline(NamedTuple):
    """The scores of always predicting `class_name`."""

    class_name: str
    accuracy: float
    balanced_accuracy: float


def compute_majority_baseline(scores: Scores) -> MajorityBaseline:
    """Return the baseline for the cases that `scores` was computed on."""
    case_counts = {name: by_class.images for name, by_class in scores.by_class.items() if by_class.images}
    class_name = max(case_counts, key=case_counts.__getitem__)
    return MajorityBaseline(class_name, case_counts[class_name] / scores.images, 1 / len(case_counts))


def list_baseline_warnings(validation: Scores) -> list[str]:
    """Return a sentence for each sign in a model's `validation` scores that it is unusable.

    A model beats the baseline if its whole balanced accuracy interval is above the baseline's value. Accuracy
    cannot decide this, because a useful model for a rare class may be less accurate than the baseline.
    """
    warnings = []
    baseline = compute_majority_baseline(validation)
    low, high = validation.balanced_accuracy_interval
    if low <= baseline.balanced_accuracy + ROUNDING_TOLERANCE:
        warnings.append(
            "It does not beat the majority-class baseline significantly: its validation balanced accuracy "
            f"is {validation.balanced_accuracy:.1%} (95% interval: {low:.1%} to {high:.1%}), and always "
            f"predicting {baseline.class_name} scores {baseline.balanced_accuracy:.1%}."
        )
    unpredicted_classes = [
        name
        for name, by_class in validation.by_class.items()
        if by_class.images and by_class.precision is None
    ]
    if unpredicted_classes:
        warnings.append(f"It never predicts {' or '.join(unpredicted_classes)} on the validation data.")
    return warnings
