"""The significance tests and effect sizes that papers report for models scored on the same cases.

The p-values are not corrected for multiple comparisons; those of `ties.py` are. A partition is one of
several disjoint sets of groups, on each of which accuracy is measured.
"""

import warnings
from typing import Literal

import numpy as np
import scipy  # it loads scipy.stats, which takes half a second, on first use

from tumorboard.metrics.ties import SIGNIFICANCE_LEVEL
from tumorboard.settings import Settings


class PairedTestResult(Settings):
    """The comparison of two models. The fields appear in JSON output under these names.

    The fields from `shapiro_p` on compare the accuracies by partition. The optional ones are None if there
    are fewer than three partitions or the difference is the same in all of them.
    """

    only_first: int  # the number of cases that only the first model predicts correctly
    only_second: int
    mcnemar_p: float  # of the exact test, which assumes independent cases
    parts: int  # the number of partitions
    shapiro_p: float | None
    test: Literal["t-test", "Wilcoxon"] | None
    p_value: float | None  # of `test`
    cohens_d: float | None
    rank_biserial: float


class FriedmanResult(Settings):
    """The Friedman test of three or more models, with Kendall's W as its effect size."""

    statistic: float
    p_value: float
    kendalls_w: float


def compute_partition_accuracies(is_correct: np.ndarray, partitions: np.ndarray) -> np.ndarray:
    """Return the accuracy [partition], given each case's correctness and partition index."""
    return np.bincount(partitions, is_correct) / np.bincount(partitions)


def run_paired_tests(
    is_first_correct: np.ndarray, is_second_correct: np.ndarray, partitions: np.ndarray
) -> PairedTestResult:
    """Compare two models, given whether each predicts each case correctly and the cases' partition indices.

    A paired t-test is used if the Shapiro-Wilk test accepts the accuracy differences as normal, and the
    Wilcoxon signed-rank test otherwise.
    """
    only_first = int((is_first_correct & ~is_second_correct).sum())
    only_second = int((is_second_correct & ~is_first_correct).sum())
    mcnemar_tail = float(scipy.stats.binom.cdf(min(only_first, only_second), only_first + only_second, 0.5))
    first_accuracies = compute_partition_accuracies(is_first_correct, partitions)
    second_accuracies = compute_partition_accuracies(is_second_correct, partitions)
    differences = (first_accuracies - second_accuracies).round(12)
    nonzero_differences = differences[differences != 0]
    ranks = scipy.stats.rankdata(abs(nonzero_differences))
    test: Literal["t-test", "Wilcoxon"] | None = None
    shapiro_p = p_value = cohens_d = None
    if len(differences) >= 3 and np.ptp(differences) > 0:
        shapiro_p = float(scipy.stats.shapiro(differences).pvalue)
        if shapiro_p > SIGNIFICANCE_LEVEL:
            test, p_value = "t-test", float(scipy.stats.ttest_1samp(differences, 0).pvalue)
        else:
            test, p_value = "Wilcoxon", float(scipy.stats.wilcoxon(nonzero_differences).pvalue)
        cohens_d = float(differences.mean() / differences.std(ddof=1))
    return PairedTestResult(
        only_first=only_first,
        only_second=only_second,
        mcnemar_p=min(2 * mcnemar_tail, 1),
        parts=len(differences),
        shapiro_p=shapiro_p,
        test=test,
        p_value=p_value,
        cohens_d=cohens_d,
        rank_biserial=float(ranks @ np.sign(nonzero_differences) / max(ranks.sum(), 1)),
    )


def run_friedman_test(accuracies: np.ndarray) -> FriedmanResult | None:
    """Test `accuracies` [model, partition]. Return None for fewer than three models or if all are equal."""
    model_count, partition_count = accuracies.shape
    if model_count < 3 or not np.ptp(accuracies, axis=0).any():
        return None
    with warnings.catch_warnings(action="ignore"):
        statistic, p_value = scipy.stats.friedmanchisquare(*accuracies)
    kendalls_w = statistic / (partition_count * (model_count - 1))
    return FriedmanResult(statistic=statistic, p_value=p_value, kendalls_w=kendalls_w)
