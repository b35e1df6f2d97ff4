"""A fusion's class weights, expressed as the probability thresholds that users see."""

from collections.abc import Mapping, Sequence


def compute_decision_thresholds(
    classes: Sequence[str], class_weights: Sequence[float] | None
) -> dict[str, float] | None:
    """Return each class's threshold, or None if `class_weights` never overrule the most probable class.

    The predicted class has the highest ratio of probability to threshold. The thresholds sum to 1, so that
    class always reaches its threshold, and of two classes it is the only one that exceeds it.
    """
    if not class_weights or len(set(class_weights)) == 1:
        return None
    total = sum(1 / weight for weight in class_weights)
    return {name: 1 / (weight * total) for name, weight in zip(classes, class_weights, strict=True)}


def describe_decision_thresholds(thresholds: Mapping[str, float]) -> str:
    """Return sentences that state a model's decision rule."""
    values = ", ".join(f"{name} {format_threshold(value)}" for name, value in thresholds.items())
    rule = "exceeds its threshold" if len(thresholds) == 2 else "is the highest multiple of its threshold"
    return (
        f"The model predicts the class whose probability {rule}, which is not always the most probable "
        f"class. The decision thresholds are: {values}."
    )


def format_threshold(threshold: float) -> str:
    """Format `threshold` as a percentage, with enough decimals that it does not read as 0% or 100%."""
    decimals = next((count for count in range(1, 9) if 0 < round(100 * threshold, count) < 100), 9)
    return f"{threshold:.{decimals}%}"
