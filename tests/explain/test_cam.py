"""Compares the class activation maps of a pooled linear head with their closed-form expressions."""

import numpy as np
import pytest
import torch

from tumorboard.config.members import FinetuneConfig
from tumorboard.explain.cam import compute_head_gradcam, compute_head_gradcam_plus_plus
from tumorboard.models.heads import build_head

POSITION_COUNT = 7 * 7
TARGET_INDEX = 1


@pytest.fixture
def linear_case():
    """A head, a [1, row, column, feature] input, and the gradient of the target's margin at any position."""
    torch.manual_seed(0)
    head = build_head(FinetuneConfig(head="finetune", backbone="plain_cnn"), ((7, 7, 8),), 3).eval()
    features = torch.rand(1, 7, 7, 8)
    weight = torch.nn.init.normal_(head.output.weight).detach()
    return head, features, (weight[TARGET_INDEX] - weight.mean(0)) / POSITION_COUNT


def test_gradcam_matches_its_formula(linear_case):
    head, features, gradient = linear_case
    (heatmap,) = compute_head_gradcam(head, (features,), TARGET_INDEX)
    np.testing.assert_allclose(heatmap, features[0] @ gradient, atol=1e-5)


def test_gradcam_plus_plus_matches_its_formula(linear_case):
    head, features, gradient = linear_case
    alpha = gradient**2 / (2 * gradient**2 + features[0].sum((0, 1)) * gradient**3)
    (heatmap,) = compute_head_gradcam_plus_plus(head, (features,), TARGET_INDEX)
    np.testing.assert_allclose(heatmap, features[0] @ (POSITION_COUNT * alpha * gradient.relu()), rtol=1e-4)
