"""Targets and class weights."""

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from tumorboard.training.fold_data import FoldData


def test_soft_targets_are_the_mean_of_the_label_and_the_teacher():
    indices = np.arange(2)
    teacher_probabilities = np.array([[0.2, 0.8], [0.4, 0.6]], np.float32)
    data = FoldData(indices, indices, indices, "ab", teacher_probabilities=teacher_probabilities)
    np.testing.assert_allclose(data.get_targets(indices[::-1], "cpu"), [[0.2, 0.8], [0.6, 0.4]], rtol=1e-6)


def test_balanced_class_weights_match_scikit_learn_on_the_training_images():
    labels = np.random.default_rng(0).integers(3, size=160)
    data = FoldData(np.arange(120), labels, np.arange(160), "abc")
    expected = compute_class_weight("balanced", classes=np.arange(3), y=labels[:120])
    np.testing.assert_allclose(data.compute_class_weights("balanced", "cpu"), expected, rtol=1e-6)
