import cv2
import numpy as np
import pytest

from tests.scans import encode_nifti, encode_png, read_sources, write_files
from tumorboard.data.phantoms import generate_phantom

SLICE, MASK = generate_phantom("glioma", patient=0)
PNG = encode_png(SLICE)
NON_CLASS_PATHS = [
    "pred/1.jpg",
    "Br35H-Mask-RCNN/TRAIN/1.jpg",
    "GroundTruth/1.png",
    "test/1.png",
    "more/val/1.png",
]


def read_tree(root, *paths, **options):
    """Write a phantom to each of `paths` under `root`, and return the manifest of `root`."""
    return read_sources(write_files(root, dict.fromkeys(paths, PNG)), **options)


def test_hidden_files_system_files_and_link_cycles_are_ignored(tmp_path):
    ignored_paths = [
        "__MACOSX/yes/1.jpg",
        "yes/.ipynb_checkpoints/1.jpg",
        "yes/._1.jpg",
        "no/Thumbs.db",
        ".DS_Store",
    ]
    write_files(tmp_path, {"docs/a.txt": b"", "yes/README": b"notes"})
    (tmp_path / "yes/cycle").symlink_to(tmp_path)
    manifest = read_tree(tmp_path, "yes/1.JPG", "no/nested/2.png", *ignored_paths)
    assert [(entry.path.name, entry.label) for entry in manifest.entries] == [
        ("2.png", "no"),
        ("1.JPG", "yes"),
    ]
    assert "Ignored directories: docs (no images)." in manifest.notes


@pytest.mark.parametrize(
    "split_names",
    [("Training", "val", "Testing"), ("train_set", "Validation Data", "TEST-images")],
    ids=lambda split_names: split_names[0],
)
@pytest.mark.parametrize("wrapper", ["", "download/archive/"])
def test_split_directories_assign_splits_and_share_classes(tmp_path, split_names, wrapper):
    train, validation, test = (wrapper + name for name in split_names)
    paths = [f"{train}/a/1.png", f"{train}/b/2.png", f"{validation}/a/3.png", f"{test}/A_tumor/4.png"]
    manifest = read_tree(tmp_path, *paths)
    assert manifest.classes == ("a", "b")
    splits = {entry.path.stem: entry.split for entry in manifest.entries}
    assert splits == {"1": "train", "2": "train", "3": "train", "4": "test"}


def test_split_directories_may_be_inside_the_class_directories(tmp_path):
    manifest = read_tree(tmp_path, "a/test/1.png", "a/train/2.png", "b/Testing/3.png", "b/val/4.png")
    assert [(entry.label, entry.split) for entry in manifest.entries] == [
        ("a", "test"),
        ("a", "train"),
        ("b", "test"),
        ("b", "train"),
    ]


@pytest.mark.parametrize("path", NON_CLASS_PATHS)
def test_directory_of_masks_or_unlabeled_images_is_ignored_with_a_note(tmp_path, path):
    manifest = read_tree(tmp_path, "yes/1.jpg", "no/2.jpg", path)
    assert manifest.classes == ("no", "yes")
    assert f"Ignored directories: {path.split('/')[0]} (" in manifest.notes[0]


@pytest.mark.parametrize("path", NON_CLASS_PATHS)
def test_class_mapping_overrides_the_heuristics(tmp_path, path):
    name = path.split("/")[0]
    assert name in read_tree(tmp_path, "yes/1.jpg", "no/2.jpg", path, classes={name: name}).classes


def test_mask_directory_is_detected_from_its_pixels(tmp_path):
    masks = {
        "outlines/lossless.png": encode_png(MASK),
        "outlines/lossy.jpg": cv2.imencode(".jpg", MASK)[1].tobytes(),
        "outlines/empty.png": encode_png(np.zeros((16, 16), np.uint8)),
    }
    manifest = read_tree(write_files(tmp_path, masks), "yes/1.jpg", "no/2.jpg")
    assert manifest.classes == ("no", "yes")
    assert "outlines (contains masks)" in manifest.notes[0]


def test_masks_inside_a_class_directory_are_ignored(tmp_path):
    manifest = read_tree(tmp_path, "yes/1.png", "yes/1_mask.png", "no/images/2.png", "no/masks/2.png")
    assert [entry.path for entry in manifest.entries] == [
        tmp_path / "no/images/2.png",
        tmp_path / "yes/1.png",
    ]
    assert "Ignored 2 masks" in manifest.notes[0]


def test_mask_volume_next_to_its_scan_is_ignored(tmp_path):
    volume, mask_volume = encode_nifti(np.stack([SLICE] * 3)), encode_nifti(np.stack([MASK] * 3))
    for label in "ab":
        files = {"t1.nii.gz": volume, "roi_t1.nii.gz": volume, "outline.nii.gz": mask_volume}
        write_files(tmp_path / label / "patient", files)
    manifest = read_sources(tmp_path)
    assert {entry.path.name for entry in manifest.entries} == {"t1.nii.gz", "roi_t1.nii.gz"}
    assert "Ignored 2 masks" in manifest.notes[0]


def test_with_mask_and_without_mask_are_classes(tmp_path):
    manifest = read_tree(tmp_path, "with_mask/with_mask_1.png", "without_mask/2.png", "hat/3.png")
    assert manifest.classes == ("hat", "with_mask", "without_mask")


def test_nested_copy_of_the_classes_is_ignored(tmp_path):
    manifest = read_tree(tmp_path, "yes/1.png", "no/2.png", "dataset/yes/1.png", "dataset/no/2.png")
    assert len(manifest.entries) == 2
    assert "dataset (contains a copy of the classes)" in manifest.notes[0]


def test_eight_distinct_subdirectories_are_patients(tmp_path):
    paths = [f"{'ab'[index // 4]}/s{index}/{sequence}.png" for index in range(8) for sequence in ("t1", "t2")]
    manifest = read_tree(tmp_path, *paths)
    assert [entry.patient for entry in manifest.entries] == [f"s{row // 2}" for row in range(16)]


def test_four_distinct_subdirectories_are_not_patients(tmp_path):
    paths = [f"{label}/{sequence}/1.png" for label in "ab" for sequence in ("t1", "t1c", "t2", "flair")]
    assert {entry.patient for entry in read_tree(tmp_path, *paths).entries} == {""}
