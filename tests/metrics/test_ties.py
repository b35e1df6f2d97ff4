import numpy as np
import pytest
from scipy import stats

from tumorboard.metrics.classification import compute_case_losses
from tumorboard.metrics.ties import compare_with_leader, sum_losses_by_block


def simulate_losses(rng, model_count, patient_count, advantage=0):
    """Return error rates [model, patient], best model first.

    As in real data, the errors cluster in a few patients of unequal sizes. One model's log-odds of an error
    are lower by `advantage`.
    """
    case_counts = rng.geometric(1 / 12, patient_count)
    difficulties = rng.normal(-4, 2, patient_count)
    logits = difficulties + rng.normal(0, 1, (model_count, patient_count))
    logits[0] -= advantage
    losses = rng.binomial(case_counts, 1 / (1 + np.exp(-logits))) / case_counts.sum()
    return losses[np.argsort(losses.sum(1))]


@pytest.fixture
def comparisons_with_better_model():
    rng = np.random.default_rng(0)
    return [compare_with_leader(simulate_losses(rng, 4, 190, advantage=1.5)) for _ in range(50)]


@pytest.mark.parametrize(("model_count", "patient_count"), [(2, 12), (2, 190), (12, 190)])
def test_false_positive_rate_for_equal_models_is_at_most_6_percent(model_count, patient_count):
    rng = np.random.default_rng(0)
    comparisons = [compare_with_leader(simulate_losses(rng, model_count, patient_count)) for _ in range(1000)]
    assert np.mean([not all(row.tied for row in rows) for rows in comparisons]) <= 0.06


def test_better_model_is_detected(comparisons_with_better_model):
    assert np.mean([not rows[-1].tied for rows in comparisons_with_better_model]) > 0.9


def test_interval_contains_zero_exactly_for_tied_rows(comparisons_with_better_model):
    for rows in comparisons_with_better_model:
        for row in rows:
            assert row.tied == (row.interval[0] <= 0) or abs(row.p_value - 0.05) < 0.003


def test_p_value_for_two_rows_matches_the_exact_permutation_test():
    losses = np.random.default_rng(3).normal([[0], [0.6]], 1, (2, 12))
    expected = stats.permutation_test((losses[1] - losses[0],), np.sum, permutation_type="samples").pvalue
    assert compare_with_leader(losses)[1].p_value == pytest.approx(expected, abs=0.04)


def test_many_groups_are_merged_into_blocks_with_the_same_total():
    losses = sum_losses_by_block(np.ones(3000), np.arange(3000) * 7)
    assert (len(losses), losses.sum()) == (256, 3000)


def test_row_equal_to_the_leader_has_a_p_value_of_one():
    assert compare_with_leader(np.ones((2, 256)))[1].p_value == 1


def test_false_positive_rate_for_equal_aucs_is_at_most_7_percent():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 4
    labels = (groups < 30).astype(int)
    significant_count = 0
    for _ in range(400):
        scores = labels + rng.normal(size=(2, 100))[:, groups] + rng.normal(size=(2, 400))
        case_losses = [compute_case_losses("auc", labels, np.stack([-row, row], 1), labels) for row in scores]
        losses = np.array([sum_losses_by_block(row, groups) for row in case_losses])
        significant_count += not compare_with_leader(losses)[1].tied
    assert 0.02 <= significant_count / 400 <= 0.07
