import pickle

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tumorboard.audit.duplicates import find_duplicates
from tumorboard.audit.links import find_connected_components
from tumorboard.audit.thumbnails import create_thumbnail
from tumorboard.data.decoder import decode_image
from tumorboard.data.phantoms import generate_phantom


def find_links(images):
    return find_duplicates(np.stack([create_thumbnail(np.atleast_3d(image)) for image in images]))


def find_duplicate_groups(images):
    return find_connected_components(len(images), find_links(images))


@pytest.fixture(scope="module")
def distinct_scans(shared_data):
    """21 grayscale 512 x 512 figshare slices."""
    paths = [shared_data / f"figshare/images/{number}.jpg" for number in range(1, 3064, 150)]
    return [decode_image(path)[..., 0] for path in paths]


@given(
    index=st.integers(0, 20),
    angle=st.floats(0, 360),
    is_flipped=st.booleans(),
    crop=st.integers(0, 90),
    size=st.integers(200, 600),
    gain=st.floats(0.7, 1.4),
    noise_std=st.floats(0, 8),
    jpeg_quality=st.integers(50, 95),
)
def test_augmented_duplicate_is_grouped_only_with_its_original(
    distinct_scans, index, angle, is_flipped, crop, size, gain, noise_std, jpeg_quality
):
    original = distinct_scans[index]
    image = cv2.warpAffine(original, cv2.getRotationMatrix2D((256, 256), angle, 1), (512, 512))
    image = image[crop:, : 512 - crop]
    image = cv2.resize(image[:, ::-1] if is_flipped else image, (size, size), interpolation=cv2.INTER_AREA)
    noise = np.random.default_rng(0).normal(0, noise_std, image.shape)
    image = (gain * image + 20 + noise).clip(0, 255).astype(np.uint8)
    duplicate = decode_image(
        cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])[1].tobytes()
    )
    unrelated = [distinct_scans[index - offset] for offset in (1, 2, 3)]
    assert find_duplicate_groups([original, *unrelated, duplicate]).tolist() == [0, 1, 2, 3, 0]


def test_augmented_images_of_the_crystal_dataset_are_grouped_with_their_originals(shared_data):
    paths = sorted((shared_data / "crystal-sample").glob("*/*.jpg"))
    groups = find_duplicate_groups(list(map(decode_image, paths)))
    group_by_name = {path.stem: group for path, group in zip(paths, groups, strict=True)}
    # An augmented image has its original's name and a suffix of four characters that ends in "_".
    is_with_original = [
        group == group_by_name[name[:-4]] for name, group in group_by_name.items() if name.endswith("_")
    ]
    assert len(is_with_original) == 450
    assert np.mean(is_with_original) >= 0.98
    assert len({group for name, group in group_by_name.items() if not name.endswith("_")}) == 75


def test_blank_images_are_not_linked():
    uniform_images = [np.full((64, 64), level, np.uint8) for level in (0, 0, 255, 255)]
    dark_noise = np.random.default_rng(0).integers(0, 3, (64, 64), np.uint8)
    assert len(find_links([generate_phantom("glioma", 1)[0], *uniform_images, dark_noise, dark_noise])) == 0


def test_image_with_an_added_lesion_is_linked_but_not_the_same_image(distinct_scans):
    with_lesion = cv2.circle(distinct_scans[3].copy(), (230, 250), 18, 230, -1)
    (link,) = find_links([distinct_scans[3], with_lesion])
    assert not link["is_same"]


def test_tasks_on_other_nodes_find_the_same_links(distinct_scans, monkeypatch):
    monkeypatch.setattr("tumorboard.audit.thumbnails.THUMBNAILS_PER_TASK", 10)
    monkeypatch.setattr("tumorboard.audit.keypoints.MIN_KEYPOINTS_TO_CLUSTER", 1000)
    monkeypatch.setattr("tumorboard.audit.keypoints.KEYPOINTS_PER_TASK", 500)
    monkeypatch.setattr("tumorboard.audit.duplicates.PAIRS_PER_TASK", 10)
    images = [image for scan in distinct_scans for image in (scan, scan[:, ::-1], scan[20:, 20:])]
    thumbnails = np.stack([create_thumbnail(np.atleast_3d(image)) for image in images])

    def run_serialized_tasks(tasks):
        return [pickle.loads(task)() for task in list(map(pickle.dumps, tasks))]

    expected = find_duplicates(thumbnails)
    assert len(expected) >= 30
    np.testing.assert_array_equal(find_duplicates(thumbnails, map_tasks=run_serialized_tasks), expected)
