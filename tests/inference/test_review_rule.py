import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

from tumorboard.inference.outputs import OOD_THRESHOLD
from tumorboard.inference.review_rule import compute_disagreement, fit_review_rule
from tumorboard.metrics.calibration import apply_temperature
from tumorboard.metrics.ground_truth import Predictions
from tumorboard.models.ood_detector import MahalanobisOodDetector


def sample_labels(rng, probabilities):
    """Draw each label from its row of `probabilities`, which makes them perfectly calibrated."""
    return (rng.random((len(probabilities), 1)) > probabilities.cumsum(1)).sum(1)


def simulate_confident_member(seed):
    """Return the labels, predictions and [case, 1, class] probabilities of one calibrated member."""
    rng = np.random.default_rng(seed)
    probabilities = apply_temperature(rng.dirichlet([1, 1, 1], 6000), 0.06)
    predictions = Predictions(probabilities, probabilities.argmax(1))
    return sample_labels(rng, probabilities), predictions, probabilities[:, None]


def test_disagreement_is_the_jensen_shannon_divergence():
    member_probabilities = np.random.default_rng(0).dirichlet(np.full(4, 0.7), 2)
    expected = jensenshannon(*member_probabilities) ** 2
    assert compute_disagreement(member_probabilities, (0.5, 0.5)) == pytest.approx(expected)


def test_flags_on_new_cases_stay_near_the_review_fraction_and_catch_most_errors():
    rule = fit_review_rule(*simulate_confident_member(0), member_weights=(1,), review_fraction=0.15)
    labels, predictions, member_probabilities = simulate_confident_member(1)
    is_flagged = np.any(list(rule.compute_review_reasons(predictions, member_probabilities).values()), 0)
    assert is_flagged.mean() < 0.17
    assert is_flagged[predictions.decisions != labels].mean() > 0.75


def test_near_ties_are_flagged_although_prediction_sets_exhaust_the_review_fraction():
    # Class 1 is often missed, so it is plausible from 10%. Class 0 is plausible only from 90%.
    case_counts = [400, 270, 30, 10, 290]
    class0_probability = np.repeat([0.99, 0.9, 0.9, 0.48, 0.01], case_counts)
    labels = np.repeat([0, 0, 1, 0, 1], case_counts)
    probabilities = np.stack([class0_probability, 1 - class0_probability], 1)
    predictions = Predictions(probabilities, probabilities.argmax(1))
    rule = fit_review_rule(labels, predictions, probabilities[:, None], (1,), 0.14)
    reasons = rule.compute_review_reasons(predictions, probabilities[:, None])
    assert (reasons["several_classes_plausible"] == (class0_probability == 0.9)).all()
    assert (reasons["uncertain"] == (class0_probability == 0.48)).all()


def test_member_disagreement_is_flagged_among_cases_with_equal_fused_probabilities():
    rng = np.random.default_rng(0)
    members_differ = rng.random(2000) < 0.05
    labels = (members_differ & (rng.random(2000) < 0.5)).astype(int)
    predictions = Predictions(np.tile([0.9, 0.1], (2000, 1)), np.zeros(2000, int))
    second_member = np.where(members_differ[:, None], [0.3, 0.7], [0.9, 0.1])
    member_probabilities = np.stack([predictions.probabilities, second_member], 1)
    rule = fit_review_rule(labels, predictions, member_probabilities, (0.5, 0.5), 0.1)
    reasons = rule.compute_review_reasons(predictions, member_probabilities)
    assert (reasons["members_disagree"] == members_differ).all()


@given(st.integers(0, 10**6), st.integers(3, 200), st.integers(2, 5))
def test_prediction_set_contains_the_predicted_class(seed, case_count, class_count):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.full(class_count, 0.7), case_count)
    predictions = Predictions(probabilities, probabilities.argmin(1))  # as extreme class weights might decide
    rule = fit_review_rule(sample_labels(rng, probabilities), predictions, probabilities[:, None], (1,), 0.1)
    assert rule.compute_prediction_sets(predictions)[np.arange(case_count), predictions.decisions].all()


@pytest.mark.parametrize("training_group_count", [8, 300])
def test_ood_threshold_separates_new_groups_from_another_distribution(training_group_count):
    rng = np.random.default_rng(0)
    mixing_matrix = rng.normal(size=(10, 200))

    def sample_features(group_count):
        latent = np.repeat(rng.normal(size=(group_count, 10)), 4, axis=0)
        return torch.tensor(latent @ mixing_matrix + rng.normal(size=(4 * group_count, 200)))

    groups = np.repeat(np.arange(training_group_count), 4)
    detector = MahalanobisOodDetector.fit(sample_features(training_group_count), groups)
    assert (detector(sample_features(300)) > OOD_THRESHOLD).float().mean() < 0.03
    assert (detector(torch.tensor(rng.normal(0, 12, (100, 200)))) > OOD_THRESHOLD).all()
