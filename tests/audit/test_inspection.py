"""Label conflicts among mirrored duplicates."""

import numpy as np
import pytest

from tumorboard.audit.inspection import audit_dataset
from tumorboard.audit.thumbnails import create_thumbnail
from tumorboard.data.manifest import Manifest, ManifestEntry
from tumorboard.data.phantoms import generate_phantom
from tumorboard.storage.cache import CachedArray
from tumorboard.storage.path import StoragePath

PAIR_COUNT = 20


def generate_left_tumor(patient):
    image, mask = generate_phantom("meningioma", patient)
    return image if np.nonzero(mask)[1].mean() < mask.shape[1] / 2 else image[:, ::-1]


def audit_images(images, labels, directory):
    thumbnails = CachedArray(StoragePath.from_location(directory), "thumbnails")
    thumbnails.write(np.stack([create_thumbnail(image[..., None]) for image in images]))
    entries = [ManifestEntry(directory / f"{row}.png", label) for row, label in enumerate(labels)]
    return audit_dataset(Manifest.from_entries("", entries), thumbnails, np.zeros(len(entries), bool), False)


def test_mirror_image_under_the_opposite_side_is_no_conflict(tmp_path):
    originals = map(generate_left_tumor, range(PAIR_COUNT))
    images = [item for image in originals for item in (image, image[:, ::-1])]

    audit = audit_images(images, ["left", "right"] * PAIR_COUNT, tmp_path)

    assert len(audit.label_conflicts) == 0
    np.testing.assert_array_equal(audit.groups[::2], audit.groups[1::2])


@pytest.mark.parametrize("mislabeled_count", [1, 6])
def test_mirror_image_under_another_diagnosis_is_a_conflict(mislabeled_count, tmp_path):
    labels = ["meningioma", "no_tumor"] * PAIR_COUNT
    images = [generate_phantom(label, patient)[0] for patient, label in enumerate(labels)]
    images += [image[:, ::-1] for image in images[: 2 * mislabeled_count : 2]]

    audit = audit_images(images, labels + ["no_tumor"] * mislabeled_count, tmp_path)

    assert len(audit.label_conflicts) == mislabeled_count
    assert audit.has_two_labels.sum() == 2 * mislabeled_count
