from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tumorboard.data.augmentation import Augmentation, Augmenter
from tumorboard.data.phantoms import generate_sample_pixels

IMAGES = generate_sample_pixels(count=4, size=64, channels=1)


def test_different_seeds_give_different_images():
    augmenter = Augmenter(Augmentation())
    assert not np.array_equal(augmenter(IMAGES, seed=1), augmenter(IMAGES, seed=2))


def test_result_does_not_depend_on_earlier_calls():
    augmenter = Augmenter(Augmentation())
    expected = augmenter(IMAGES, seed=1)
    augmenter(IMAGES, seed=2)
    np.testing.assert_array_equal(augmenter(IMAGES, seed=1), expected)


def test_result_does_not_depend_on_the_thread():
    augmenter = Augmenter(Augmentation())
    with ThreadPoolExecutor(1) as pool:
        actual = pool.submit(augmenter, IMAGES, seed=1).result()
    np.testing.assert_array_equal(actual, augmenter(IMAGES, seed=1))
