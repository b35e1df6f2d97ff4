"""Head trainers on synthetic features, compared with scikit-learn and with planted answers."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from tests.fitting import FLOAT32_CPU, build_member_config
from tumorboard.config.members import FrozenMemberConfig
from tumorboard.config.training import TrainingConfig
from tumorboard.models.heads import HEAD_CLASSES
from tumorboard.models.heads.knn import SMOOTHING
from tumorboard.models.heads.protocol import Head
from tumorboard.training.feature_store import FeatureStore
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.heads import create_head_trainer
from tumorboard.training.mask_loss import MaskAuxiliaryLoss

TRAIN_INDICES, TEST_INDICES = np.split(np.arange(160), [120])

# Each image is a 4 x 4 grid of noise. In one random patch, the feature at its label's index is raised.
_generator = np.random.default_rng(0)
LABELS = _generator.integers(3, size=160)
SIGNAL_PATCHES = _generator.integers(16, size=160)
_patches = _generator.normal(size=(160, 16, 8)).astype(np.float32)
_patches[np.arange(160), SIGNAL_PATCHES, LABELS] += 6
FEATURE_MAPS = (torch.from_numpy(_patches).reshape(160, 4, 4, 8),)
MASKS = (np.eye(16, dtype=np.uint8)[SIGNAL_PATCHES] * 255).reshape(160, 4, 4)
FEATURES = FeatureStore(FEATURE_MAPS)
DATA = FoldData(TRAIN_INDICES, LABELS, np.arange(160), "abc")


def train_head(config, data=DATA, features=FEATURES):
    """Return the trained head and its probabilities for the test images."""
    torch.manual_seed(0)
    trainer = create_head_trainer(config, features, data, TrainingOptions(0, FLOAT32_CPU))
    trainer.fit()
    return trainer.head, trainer.predict(TEST_INDICES)


def predict_with_scikit_learn(estimator, head):
    inputs = head.standardise(FEATURES.pooled[0]).numpy()
    return estimator.fit(inputs[TRAIN_INDICES], LABELS[TRAIN_INDICES]).predict_proba(inputs[TEST_INDICES])


def test_knn_head_matches_scikit_learn():
    head, probabilities = train_head(build_member_config("knn"))
    expected = predict_with_scikit_learn(KNeighborsClassifier(5, weights="distance"), head)
    np.testing.assert_allclose(probabilities, (1 - SMOOTHING) * expected + SMOOTHING / 3, atol=1e-4)


def test_linear_head_matches_scikit_learn():
    head, probabilities = train_head(build_member_config("linear", penalty=0.01))
    expected = predict_with_scikit_learn(LogisticRegression(alpha=2 * 0.01 * len(TRAIN_INDICES)), head)
    np.testing.assert_allclose(probabilities, expected, atol=2e-3)


def test_linear_head_with_class_weights_matches_scikit_learn():
    head, probabilities = train_head(build_member_config("linear", penalty=0.01, class_weights={"B": 5}))
    total_weight = np.where(LABELS[TRAIN_INDICES] == 1, 5, 1).sum()
    estimator = LogisticRegression(alpha=2 * 0.01 * total_weight, class_weight={1: 5})
    np.testing.assert_allclose(probabilities, predict_with_scikit_learn(estimator, head), atol=3e-3)


def test_masks_direct_the_attention_to_the_masked_patch():
    def measure_hit_rate(masks):
        data = replace(DATA, labels=np.zeros_like(LABELS), masks=masks)  # only the masks are informative
        head, _ = train_head(build_member_config("attention", epochs=30, width=32, rate=0.01), data)
        cam_features = head.compute_cam_features(FEATURES.read_batch(TEST_INDICES, "cpu"))
        attended_patches = head.compute_log_attention(cam_features)[:, 0].argmax(1).numpy()
        return (attended_patches == SIGNAL_PATCHES[TEST_INDICES]).mean()

    assert measure_hit_rate(MASKS) > 0.9
    assert measure_hit_rate(None) < 0.6


def test_mask_loss_matches_its_formula_and_ignores_empty_masks():
    torch.manual_seed(0)
    mask_loss = MaskAuxiliaryLoss(width=8, class_count=3)
    patches = torch.randn(2, 2, 2, 8, requires_grad=True)
    log_attention = torch.randn(2, 4, 4).log_softmax(2)
    masks = torch.zeros(2, 4, 4)
    masks[0, :2, 2:] = 255  # patch 1 of the first image; the second mask is empty

    loss = mask_loss(patches, log_attention, masks, torch.tensor([2, 1]))
    loss.backward()

    log_probabilities = mask_loss.patch_classifier(patches[0].flatten(0, 1)).log_softmax(1)
    tumor_term = log_attention[0, 0, 1] + log_probabilities[1, 2]
    background_term = log_probabilities[[0, 2, 3], 3].sum() / 4
    torch.testing.assert_close(loss, -(tumor_term + background_term) / 2)
    assert patches.grad[0].any(-1).all()
    assert not patches.grad[1].any()


def test_sgd_trains_the_mask_loss_although_most_steps_have_no_masks():
    config = build_member_config("attention", optimiser="sgd", views=8, rate=0.05, epochs=20, width=32)
    features = FeatureStore(*[FEATURE_MAPS] * config.views)
    _, probabilities = train_head(config, replace(DATA, masks=MASKS), features)
    assert (probabilities.argmax(1) == LABELS[TEST_INDICES]).mean() > 0.8


def test_new_head_needs_only_a_config_a_module_and_a_registry_entry(monkeypatch):
    class MaxPoolConfig(FrozenMemberConfig, TrainingConfig):
        head: Literal["max-pool"]

    class MaxPoolHead(Head):
        def __init__(self, config, shapes, class_count):
            super().__init__()
            self.output = torch.nn.Linear(shapes[-1][-1], class_count)

        def compute_logits(self, cam_features):
            return self.output(cam_features[-1].amax((1, 2)))

    monkeypatch.setitem(HEAD_CLASSES, "max-pool", MaxPoolHead)
    config = MaxPoolConfig(head="max-pool", backbone="plain_cnn", epochs=10, rate=0.05, batch=16)
    _, probabilities = train_head(config)
    assert (probabilities.argmax(1) == LABELS[TEST_INDICES]).mean() > 0.9
