import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar

from tumorboard.metrics.significance import run_friedman_test, run_paired_tests


@pytest.mark.parametrize(("has_outlier", "expected_test"), [(False, "t-test"), (True, "Wilcoxon")])
def test_paired_tests_match_scipy_and_statsmodels(has_outlier, expected_test):
    partitions = np.arange(2000) % 10
    is_first_correct, is_second_correct = np.random.default_rng(1).random((2, 2000)) < [[0.9], [0.87]]
    if has_outlier:
        is_second_correct[partitions == 0] = False
    first_counts, second_counts = (
        np.array([is_correct[partitions == partition].sum() for partition in range(10)])
        for is_correct in (is_first_correct, is_second_correct)
    )
    differences = first_counts - second_counts
    nonzero_differences = differences[differences != 0]
    contingency_table = stats.contingency.crosstab(is_first_correct, is_second_correct).count
    t_test = stats.ttest_rel(first_counts, second_counts)
    positive_rank_sum = stats.wilcoxon(first_counts, second_counts, alternative="greater").statistic
    total_rank_sum = len(nonzero_differences) * (len(nonzero_differences) + 1) / 2

    result = run_paired_tests(is_first_correct, is_second_correct, partitions)

    assert result.mcnemar_p == pytest.approx(mcnemar(contingency_table).pvalue)
    assert result.shapiro_p == pytest.approx(stats.shapiro(differences).pvalue)
    assert result.test == expected_test
    expected_p_value = stats.wilcoxon(nonzero_differences).pvalue if has_outlier else t_test.pvalue
    assert result.p_value == pytest.approx(expected_p_value)
    assert result.cohens_d == pytest.approx(t_test.statistic / np.sqrt(10))
    assert result.rank_biserial == pytest.approx(2 * positive_rank_sum / total_rank_sum - 1)


def test_paired_test_is_skipped_for_identical_models():
    is_correct = np.ones(20, bool)
    assert run_paired_tests(is_correct, is_correct, np.arange(20) % 10).p_value is None


def test_friedman_test_detects_a_unanimous_ranking():
    result = run_friedman_test(np.arange(3)[:, None] + np.random.default_rng(0).random((3, 10)))
    assert (result.kendalls_w, result.p_value) == pytest.approx((1, stats.chi2.sf(20, 2)))


def test_friedman_test_is_skipped_for_identical_models():
    assert run_friedman_test(np.ones((3, 10))) is None
