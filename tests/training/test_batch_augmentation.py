"""Augmentation with tensor operations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tumorboard.data.augmentation import Augmentation
from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.training.batch_augmentation import (
    apply_scanner_effects,
    augment_masks,
    augment_pixels,
    draw_parameters,
)

NO_CHANGE = {"flip": False, "rotation": 0, "shift": 0, "zoom": 0, "gamma": 0}
SCANNER_EFFECTS = {"bias_field": 0.3, "blur": 0.02, "resolution": 0.2, "noise": 0.1}
OTHER_EFFECTS = {"rotation": 20, "shift": 0.1, "zoom": 0.2, "crop": 0.5, "gamma": 0.4, "contrast": 0.3}
PIXELS = generate_sample_pixels(1, 48, 1).repeat(32, 0)


def augment_batch(pixels, seed=0, **values):
    settings = Augmentation(**NO_CHANGE | values)
    parameters = torch.from_numpy(draw_parameters(settings, len(pixels), np.random.default_rng(seed)))
    return augment_pixels(settings, torch.from_numpy(pixels), parameters).numpy(), parameters


def count_changed_images(images):
    return (np.abs(images - PIXELS.astype(float)).max((1, 2, 3)) > 0.1).sum()


def test_neutral_settings_change_nothing():
    assert count_changed_images(augment_batch(PIXELS)[0]) == 0


@pytest.mark.parametrize(("key", "value"), [*SCANNER_EFFECTS.items(), *OTHER_EFFECTS.items()])
def test_each_effect_changes_many_images_differently(key, value):
    images, _ = augment_batch(PIXELS, **{key: value})
    assert count_changed_images(images) >= 8
    assert len(np.unique(images.round(), axis=0)) >= 6
    assert 0 <= images.min() <= images.max() <= 255


@pytest.mark.parametrize(("key", "axis"), [("flip", 2), ("vertical_flip", 1)])
def test_flip_mirrors_about_half_of_the_images(key, axis):
    images, _ = augment_batch(PIXELS, **{key: True})
    mirrored_count = len(images) - count_changed_images(np.flip(images, axis))
    assert 8 <= mirrored_count == count_changed_images(images) <= 24


@given(seed=st.integers(0, 2**32))
def test_masks_move_with_their_images(seed):
    pixels = np.zeros((4, 56, 56, 1), np.uint8)
    pixels[:, 10:20, 30:45] = 255
    images, parameters = augment_batch(pixels, seed, flip=True, rotation=40, shift=0.1, zoom=0.2, crop=0.6)
    masks = augment_masks(torch.from_numpy(pixels[..., 0]), parameters)
    np.testing.assert_allclose(masks, images[..., 0], atol=0.1)


def test_scanner_effects_of_a_view_depend_only_on_the_seed():
    settings = Augmentation(**SCANNER_EFFECTS)
    first, repeated, other = (apply_scanner_effects(settings, PIXELS, seed) for seed in (1, 1, 2))
    assert (first.shape, first.dtype) == (PIXELS.shape, np.uint8)
    assert (first == repeated).all()
    assert (first != other).any()
