"""Synthetic out-of-fold predictions for the fusion tests."""

import numpy as np
from scipy.special import softmax

from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.protocol import OutOfFoldData


def generate_out_of_fold_data(seed=0, row_count=900, class_count=3):
    """Return three folds of two informative members with independent errors, and one of pure noise."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=row_count)
    signal = np.eye(class_count)[labels][:, None] * np.array([1.5, 1.5, 0])[:, None]
    logits = rng.normal(size=(row_count, 3, class_count)) + signal
    return OutOfFoldData(("a", "b", "noise"), softmax(logits, -1), labels, np.arange(row_count) % 3)


def fit_fusion(method_name, data):
    """Fit the named method with its initial parameters."""
    method = FUSION_METHODS[method_name](data, "log_loss")
    return method.fit(method.get_initial_parameters())


def predict_probabilities(fusion, data):
    return fusion.fuse_members(data.probabilities, data.members)
