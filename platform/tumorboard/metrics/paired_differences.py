"""The difference between two models' scores on the same cases, by the leaderboard's paired test."""

import numpy as np

from tumorboard.metrics.scores import Objective
from tumorboard.metrics.ties import compare_with_leader
from tumorboard.settings import Settings

MIN_DIFFERING_BLOCKS = 6  # with fewer, no assignment of signs has a two-sided p-value below 0.05


class MetricDifference(Settings):
    """One metric of two models. The field names are public."""

    first: float
    second: float
    difference: float  # second minus first
    interval: tuple[float, float]  # 95%, of `difference`
    p_value: float
    significant: bool


def compute_metric_difference(metric: Objective, losses: np.ndarray, group_count: int) -> MetricDifference:
    """Compare two models in `metric`, given their `losses` [2, block] on `group_count` groups."""
    _, result = compare_with_leader(losses)
    margin = result.interval[1] - result.loss
    if metric == "log_loss":
        (first, second), difference, limit = losses.sum(1), result.loss, np.inf
    else:
        (first, second), difference, limit = 1 - losses.sum(1), 0.0 - result.loss, 1
        if np.count_nonzero(losses[0] - losses[1]) < MIN_DIFFERING_BLOCKS:
            # The bootstrap underestimates the variance, down to 0 for equal decisions. This is the
            # Clopper-Pearson bound on the fraction of differing groups, if none is observed.
            margin = max(margin, 1 - 0.025 ** (1 / group_count))
    return MetricDifference(
        first=first,
        second=second,
        difference=difference,
        interval=(max(difference - margin, -limit), min(difference + margin, limit)),
        p_value=result.p_value,
        significant=not result.tied,
    )
