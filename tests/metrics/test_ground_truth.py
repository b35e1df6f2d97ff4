import sys
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint

from tests.metrics.synthetic import generate_calibrated_sample
from tests.processes import run_command
from tumorboard.metrics.classification import compute_case_losses, compute_objective_loss
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.scores import Objective

SAMPLES = st.builds(
    generate_calibrated_sample,
    seed=st.integers(0, 10**6),
    case_count=st.integers(2, 60),
    class_count=st.integers(2, 5),
)


def compute_scores(labels, probabilities, decisions, groups, patients=None):
    classes = list("abcde")[: probabilities.shape[1]]
    ground_truth = GroundTruth(classes, labels, groups, patients)
    return ground_truth.score_predictions(Predictions(probabilities, decisions))


def score_sample(labels, probabilities):
    return compute_scores(labels, probabilities, probabilities.argmax(1), np.arange(len(labels)) // 3)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@given(SAMPLES)
def test_overall_metrics_match_scikit_learn(sample):
    labels, probabilities = sample
    decisions = probabilities.argmax(1)
    all_labels = list(range(probabilities.shape[1]))
    recalls = metrics.recall_score(labels, decisions, labels=np.unique(labels), average=None)
    expected = {
        "accuracy": metrics.accuracy_score(labels, decisions),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, decisions),
        "precision": metrics.precision_score(labels, decisions, average="macro"),
        "macro_f1": metrics.f1_score(labels, decisions, average="macro"),
        "g_mean": stats.gmean(recalls),
        "mcc": metrics.matthews_corrcoef(labels, decisions),
        "kappa": np.nan_to_num(metrics.cohen_kappa_score(labels, decisions)),
        "log_loss": metrics.log_loss(labels, probabilities, labels=all_labels),
        "brier": metrics.brier_score_loss(labels, probabilities, labels=all_labels),
    }
    assert score_sample(labels, probabilities).model_dump(include=set(expected)) == pytest.approx(expected)


@given(SAMPLES)
def test_bootstrap_interval_contains_the_accuracy(sample):
    scores = score_sample(*sample)
    assert scores.accuracy_interval[0] <= scores.accuracy <= scores.accuracy_interval[1]


@given(SAMPLES)
def test_wilson_interval_matches_statsmodels(sample):
    labels, probabilities = sample
    expected = proportion_confint((labels == probabilities.argmax(1)).sum(), len(labels), method="wilson")
    assert score_sample(labels, probabilities).wilson_interval == pytest.approx(expected, abs=1e-9)


@given(SAMPLES)
def test_case_losses_sum_to_the_loss_of_each_objective(sample):
    labels, probabilities = sample
    scores = score_sample(labels, probabilities)
    for objective in get_args(Objective):
        case_losses = compute_case_losses(objective, labels, probabilities, probabilities.argmax(1))
        assert case_losses.sum() == pytest.approx(scores.get_loss(objective), abs=1e-9)
        assert compute_objective_loss(objective, labels, probabilities) == pytest.approx(
            scores.get_loss(objective), abs=1e-9
        )


@pytest.mark.parametrize("class_count", [2, 4])
def test_class_metrics_match_scikit_learn(class_count):
    labels, probabilities = generate_calibrated_sample(0, 300, class_count)
    decisions = probabilities.argmax(1)
    tied_probabilities = probabilities.round(1)
    scores = compute_scores(labels, tied_probabilities, decisions, np.arange(300))
    for label, class_scores in enumerate(scores.by_class.values()):
        is_positive, is_predicted = labels == label, decisions == label
        expected = {
            "images": is_positive.sum(),
            "precision": metrics.precision_score(is_positive, is_predicted),
            "recall": metrics.recall_score(is_positive, is_predicted),
            "f1": metrics.f1_score(is_positive, is_predicted),
            "specificity": metrics.recall_score(~is_positive, ~is_predicted),
            "auc": metrics.roc_auc_score(is_positive, tied_probabilities[:, label]),
        }
        assert class_scores.model_dump(include=set(expected)) == pytest.approx(expected)


@pytest.fixture
def two_patient_scores():
    """Patient 0 has three cases of class 0, one of them misclassified. Patient 1 has one of class 1."""
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]])
    labels = patients = np.array([0, 0, 0, 1])
    return compute_scores(labels, probabilities, probabilities.argmax(1), patients, patients)


def test_calibration_error_matches_a_manual_calculation(two_patient_scores):
    assert two_patient_scores.ece == pytest.approx((0.1 + 0.2) / 2)


def test_patient_gets_the_majority_decision_and_the_mean_probability(two_patient_scores):
    by_patient = two_patient_scores.by_patient
    assert two_patient_scores.accuracy == 0.75
    assert (by_patient.accuracy, by_patient.images) == (1, 2)
    assert by_patient.log_loss == pytest.approx(-np.log(0.7))


def test_patient_with_two_labels_prevents_scores_by_patient():
    labels, patients = np.array([0, 1, 0, 0]), np.array([0, 0, 1, 1])
    assert compute_scores(labels, np.eye(2)[labels], labels, patients, patients).by_patient is None


def test_sensitivity_and_specificity_intervals_match_binomial_quantiles():
    labels = np.repeat([0, 1], [400, 100])
    decisions = np.repeat([0, 1, 0, 1], [360, 40, 30, 70])
    scores = compute_scores(labels, np.eye(2)[decisions], decisions, np.arange(500)).by_class["b"]
    assert scores.recall_interval == pytest.approx(
        np.divide(stats.binom.interval(0.95, 100, 0.7), 100), abs=0.01
    )
    assert scores.specificity_interval == pytest.approx(
        np.divide(stats.binom.interval(0.95, 400, 0.9), 400), abs=0.01
    )


@pytest.mark.parametrize("cases_per_group", [1, 5])
def test_auc_interval_matches_a_bootstrap_of_the_groups(cases_per_group):
    labels, probabilities = generate_calibrated_sample(0, 300, 2)

    def compute_auc(negative_scores, positive_scores, axis):
        return (
            stats.mannwhitneyu(positive_scores, negative_scores, axis=axis).statistic
            / np.bincount(labels).prod()
        )

    samples = [probabilities[labels == label, 1] for label in range(2)]
    expected = stats.bootstrap(samples, compute_auc, n_resamples=1000, method="percentile", rng=0)
    groups = np.repeat(np.arange(300), cases_per_group)
    scores = compute_scores(labels[groups], probabilities[groups], probabilities[groups].argmax(1), groups)
    assert scores.by_class["b"].auc_interval == pytest.approx(tuple(expected.confidence_interval), abs=0.01)


def test_intervals_without_errors_depend_on_the_groups_of_the_rare_class():
    labels = np.repeat([0, 1], [97, 3])
    scores = compute_scores(labels, np.eye(2)[labels], labels, np.arange(100)).by_class["b"]
    expected = pytest.approx(tuple(stats.binomtest(3, 3).proportion_ci()))
    assert scores.recall_interval == expected
    assert scores.auc_interval == expected


def test_bootstrap_resamples_groups_not_cases():
    decisions = np.repeat(np.arange(100) < 70, 20).astype(int)
    groups = np.repeat(np.arange(100), 20)
    scores = compute_scores(np.ones_like(decisions), np.full((2000, 2), 0.5), decisions, groups)
    expected = np.divide(stats.binom.interval(0.95, 100, 0.7), 100)
    assert scores.accuracy_interval == pytest.approx(expected, abs=0.011)


def test_interval_without_errors_has_the_clopper_pearson_lower_bound():
    labels = np.arange(50) % 2
    scores = compute_scores(labels, np.eye(2)[labels], labels, np.arange(50) // 5)
    assert scores.accuracy_interval == pytest.approx(tuple(stats.binomtest(10, 10).proportion_ci()))


def test_metrics_package_does_not_import_torch():
    code = "import sys; from tumorboard.metrics import calibration, curves, significance; print(*sys.modules)"
    assert "torch" not in run_command(sys.executable, "-c", code).stdout.split()
