"""The decision whether to flip, on phantoms whose labels do and do not depend on the side."""

import numpy as np
import pytest

from tests.fitting import build_member_config
from tumorboard.audit.side_dependence import find_side_dependent_classes
from tumorboard.config.members import MEMBER_CONFIG_CLASSES
from tumorboard.data.phantoms import generate_phantom

PATIENT_COUNT = 60
PATIENTS = np.arange(PATIENT_COUNT)


@pytest.fixture(scope="module")
def phantoms_by_kind():
    """Each patient's slice without a tumor, and with one on the left and on the right of the image."""
    images = {"none": [], "left": [], "right": []}
    for patient in PATIENTS:
        image, mask = generate_phantom("meningioma", patient)
        is_left = np.nonzero(mask)[1].mean() < mask.shape[1] / 2
        images["left" if is_left else "right"].append(image)
        images["right" if is_left else "left"].append(image[:, ::-1])
        images["none"].append(generate_phantom("no_tumor", patient)[0])
    return {kind: np.stack(kind_images)[..., None] for kind, kind_images in images.items()}


def select_images(phantoms_by_kind, kinds):
    return np.stack([phantoms_by_kind[kinds[patient % len(kinds)]][patient] for patient in PATIENTS])


@pytest.mark.parametrize(
    ("kinds", "class_indices", "expected"),
    [
        (["left", "right"], [0, 1], (0, 1)),
        (["none", "left", "right"], [0, 1, 2], (1, 2)),
        (["none", "left", "none", "right"], [0, 1, 0, 1], None),
        (["left", "left", "right", "right"], [0, 1, 0, 1], None),
    ],
)
def test_flips_are_rejected_only_if_they_swap_two_classes(phantoms_by_kind, kinds, class_indices, expected):
    images, labels = select_images(phantoms_by_kind, kinds), np.resize(class_indices, PATIENT_COUNT)
    assert find_side_dependent_classes(images, PATIENTS, labels, PATIENTS) == expected


def test_side_is_found_if_one_of_five_slices_of_a_study_shows_it(phantoms_by_kind):
    images = np.repeat(phantoms_by_kind["none"], 5, axis=0)
    images[2::5] = select_images(phantoms_by_kind, ["left", "right"])
    groups = np.repeat(PATIENTS, 5)
    assert find_side_dependent_classes(images, np.arange(len(groups)), groups % 2, groups) == (0, 1)


def test_too_few_groups_keep_the_flips(phantoms_by_kind):
    images, rows = select_images(phantoms_by_kind, ["left", "right"]), PATIENTS[:6]
    assert find_side_dependent_classes(images, rows, rows % 2, rows) is None


@pytest.mark.parametrize("head", MEMBER_CONFIG_CLASSES)
def test_member_for_side_dependent_labels_has_no_kind_of_flip(head):
    settings = {"flip_averaging": True} if head in ("finetune", "joint") else {}
    content = build_member_config(head, **settings).with_side_dependent_labels().model_dump()
    assert not any(value for key, value in (content | content["augmentation"]).items() if "flip" in key)
