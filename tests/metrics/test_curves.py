import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix

from tests.metrics.synthetic import generate_calibrated_sample
from tumorboard.metrics.curves import compute_curves
from tumorboard.metrics.ground_truth import GroundTruth, Predictions

pytestmark = pytest.mark.parametrize("class_count", [2, 4])


def compute_sample_curves(labels, probabilities):
    ground_truth = GroundTruth(list("abcd")[: probabilities.shape[1]], labels, np.arange(len(labels)))
    return compute_curves(ground_truth, Predictions(probabilities, probabilities.argmax(1)))


def test_confusion_matrix_matches_scikit_learn(class_count):
    labels, probabilities = generate_calibrated_sample(0, 300, class_count)
    expected = confusion_matrix(labels, probabilities.argmax(1)).tolist()
    assert compute_sample_curves(labels, probabilities)["confusion"] == expected


def test_reliability_diagram_matches_scikit_learn(class_count):
    labels, probabilities = generate_calibrated_sample(0, 300, class_count)
    accuracies, confidences = calibration_curve(
        labels == probabilities.argmax(1), probabilities.max(1), n_bins=15, strategy="uniform"
    )
    bins = np.array(compute_sample_curves(labels, probabilities)["reliability"])
    np.testing.assert_allclose(bins[:, :2].T, [confidences, accuracies], atol=1e-4)
