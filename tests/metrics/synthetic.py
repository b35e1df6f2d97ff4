"""Synthetic predictions for the metric tests."""

import numpy as np


def generate_calibrated_sample(seed, case_count, class_count):
    """Return (labels, probabilities), with each label drawn from its case's probabilities."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.full(class_count, 0.7), case_count)
    labels = (rng.random((case_count, 1)) > probabilities.cumsum(1)).sum(1)
    return labels, probabilities
