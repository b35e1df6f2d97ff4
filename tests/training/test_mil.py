"""Multiple-instance learning on synthetic features, in which one slice of each study shows the label."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

from tests.fitting import FLOAT32_CPU, build_member_config
from tumorboard.fusion.attention_pooling import pool_with_attention
from tumorboard.training.bags import BagTraining
from tumorboard.training.feature_store import FeatureStore
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.heads import create_head_trainer

STUDY_COUNT, SLICE_COUNT = 160, 8
STUDIES = np.repeat(np.arange(STUDY_COUNT), SLICE_COUNT)
TRAIN_INDICES, TEST_INDICES = np.split(np.arange(len(STUDIES)), [120 * SLICE_COUNT])

_generator = np.random.default_rng(0)
STUDY_LABELS = _generator.integers(2, size=STUDY_COUNT)
LESION_INDICES = SLICE_COUNT * np.arange(STUDY_COUNT) + _generator.integers(SLICE_COUNT, size=STUDY_COUNT)
LESION_ROWS, LESION_COLUMNS = _generator.integers(4, size=(2, STUDY_COUNT))
NOISE = _generator.normal(size=(len(STUDIES), 4, 4, 4)).astype(np.float32)
DATA = FoldData(TRAIN_INDICES, STUDY_LABELS[STUDIES], STUDIES, "ab", studies=STUDIES)


def plant_lesions(columns, feature_indices):
    features = NOISE.copy()
    features[LESION_INDICES, LESION_ROWS, columns, feature_indices] += 8
    return FeatureStore((torch.from_numpy(features),))


def measure_head(config, features, data=DATA):
    """Return the test studies' accuracy, and the fraction whose top-scoring slice has the lesion."""
    torch.manual_seed(0)
    trainer = create_head_trainer(config, features, data, TrainingOptions(0, FLOAT32_CPU))
    trainer.fit()
    accuracy = (trainer.predict(TEST_INDICES).argmax(1) == data.labels[TEST_INDICES]).mean()
    scores = trainer.head.compute_outputs(features.read_batch(TEST_INDICES, "cpu"))[:, -1]
    top_indices = TEST_INDICES[::SLICE_COUNT] + scores.view(-1, SLICE_COUNT).argmax(1).numpy()
    return accuracy, np.isin(top_indices, LESION_INDICES).mean()


@pytest.fixture
def config():
    return build_member_config("mil", width=16, bag_size=SLICE_COUNT, batch=64, epochs=10, rate=0.02)


def test_head_learns_from_study_labels_to_attend_to_the_informative_slice(config):
    accuracy, hit_rate = measure_head(config, plant_lesions(LESION_COLUMNS, STUDY_LABELS))
    assert accuracy > 0.9
    assert hit_rate > 0.9


def test_side_of_a_lesion_is_learned_only_without_flips(config):
    features = plant_lesions(2 * STUDY_LABELS + LESION_COLUMNS % 2, 0)
    assert measure_head(config, features)[0] < 0.75
    assert measure_head(config.with_side_dependent_labels(), features)[0] > 0.9


def test_masks_direct_the_attention_to_the_masked_slice(config):
    masks = np.zeros((len(STUDIES), 4, 4), np.uint8)
    masks[LESION_INDICES, LESION_ROWS, LESION_COLUMNS] = 255
    data = replace(DATA, labels=np.zeros_like(STUDIES), masks=masks)  # only the masks are informative
    assert measure_head(config, plant_lesions(LESION_COLUMNS, 0), data)[1] > 0.9


@pytest.mark.parametrize("bag_size", [4, 20])
def test_bags_cover_one_study_each_and_hold_only_training_slices(bag_size):
    data = replace(DATA, train_indices=np.flatnonzero(np.arange(len(STUDIES)) % SLICE_COUNT < 4))
    bags = BagTraining(build_member_config("mil", bag_size=bag_size), 64, None, None, data)
    indices = bags.sample_bags(np.resize([16, 40], 2 * bag_size), np.random.default_rng(0))
    assert [set(bag) for bag in indices.reshape(2, bag_size)] == [{16, 17, 18, 19}, {40, 41, 42, 43}]


def test_pooling_is_the_softmax_of_the_weighted_logits_and_skips_members_without_scores():
    logits = np.array([[2.0, 0], [0, 1], [0, 4]])
    probabilities = np.stack([softmax(logits, 1)] * 2, 1)  # [slice, member, class]
    scores = np.array([[np.log(3), np.nan], [5, np.nan], [0, np.nan]])
    pooled = pool_with_attention(probabilities, scores, np.array([7, 2, 7]))
    expected = softmax(0.75 * logits[0] + 0.25 * logits[2])
    np.testing.assert_allclose(pooled[:, 0], [expected, probabilities[1, 0], expected])
    np.testing.assert_array_equal(pooled[:, 1], probabilities[:, 1])
