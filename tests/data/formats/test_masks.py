import io

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from tests.scans import encode_dicom, encode_png, make_frame_groups, read_masks, write_files
from tumorboard import TumorboardError
from tumorboard.data.decoder import open_scan
from tumorboard.data.preprocessing import threshold_mask

MASK = np.zeros((4, 24, 20), np.uint8)  # upright [frame, row, column]
MASK[1:3, 3:9, 2:6] = 10
MASK[1, 9:11, 2:6] = 1
AFFINE = nibabel.affines.from_matvec(np.diag([-1.0, -1, 5]), [30, 40, -10])
ALIGNED_MASK = nibabel.Nifti1Image(MASK.T, AFFINE)
MASKS = {
    "same affine": ALIGNED_MASK,
    "identity": nibabel.Nifti1Image(MASK.T, np.eye(4)),
    "no affine": nibabel.Nifti1Image(MASK.T, None),
    "lost origin": nibabel.Nifti1Image(MASK.T, np.diag([-1.0, -1, 5, 1])),
    "reoriented": ALIGNED_MASK.as_reoriented([[2, -1], [0, 1], [1, -1]]),
    "flipped with its affine": nibabel.as_closest_canonical(ALIGNED_MASK),
    "cropped": ALIGNED_MASK.slicer[2:6, 3:11, 1:3],
}


@pytest.fixture
def image_path(tmp_path):
    nibabel.save(nibabel.Nifti1Image(MASK.T + 1, AFFINE), path := tmp_path / "image.nii")
    return path


@pytest.mark.parametrize("name", MASKS)
def test_mask_volume_covers_the_same_voxels_whatever_its_affine(image_path, name):
    nibabel.save(MASKS[name], mask_path := image_path.with_name("mask.nii"))
    np.testing.assert_array_equal(read_masks(image_path, mask_path), MASK > 0)


def test_nrrd_mask_without_geometry_fits_a_nifti_image(image_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(MASK), mask_path := image_path.with_name("mask.nrrd"))
    np.testing.assert_array_equal(read_masks(image_path, mask_path), MASK > 0)


def test_mask_with_contradictory_affine_is_rejected_with_both_orientations(image_path):
    nibabel.save(
        nibabel.Nifti1Image(MASK.T, np.diag([-1, -1, 1, 1]) @ AFFINE), image_path.with_name("mask.nii")
    )
    with pytest.raises(TumorboardError, match=r"mask.nii has .* RAS .* its image has .* LPS"):
        read_masks(image_path, image_path.with_name("mask.nii"))


def test_mask_outside_its_image_is_rejected(image_path):
    affine = nibabel.affines.from_matvec(np.diag([-1.0, -1, 5]), [300, 40, -10])
    nibabel.save(nibabel.Nifti1Image(MASK.T[:12], affine), image_path.with_name("mask.nii"))
    with pytest.raises(TumorboardError, match="outside its image"):
        read_masks(image_path, image_path.with_name("mask.nii"))


def test_png_mask_is_transposed_with_its_dicom_slice(tmp_path):
    stored = np.ascontiguousarray(MASK[1].T)
    files = {
        "1.dcm": encode_dicom(stored, ImageOrientationPatient=[0, 1, 0, 1, 0, 0]),
        "1.png": encode_png(stored),
    }
    write_files(tmp_path, files)
    np.testing.assert_array_equal(read_masks(tmp_path / "1.dcm", tmp_path / "1.png"), MASK[1:2] > 0)


@pytest.mark.parametrize("mask_name", ["mask.nii", "mask.dcm"])
def test_mask_follows_the_sorted_frames_of_an_enhanced_dicom(tmp_path, mask_name):
    order = [2, 0, 3, 1]
    groups = [
        make_frame_groups(PlanePositionSequence={"ImagePositionPatient": [-30, -40, 5 * index - 10]})
        for index in order
    ]
    image = encode_dicom(
        MASK[order], ImageOrientationPatient=[1, 0, 0, 0, 1, 0], PerFrameFunctionalGroupsSequence=groups
    )
    write_files(
        tmp_path,
        {"image.dcm": image, "mask.nii": ALIGNED_MASK.to_bytes(), "mask.dcm": encode_dicom(MASK[order])},
    )
    np.testing.assert_array_equal(read_masks(tmp_path / "image.dcm", tmp_path / mask_name), MASK > 0)


@pytest.mark.parametrize("labels", [(1, 10), (1, 255), (2, 1000)])
def test_every_label_is_foreground(labels):
    np.testing.assert_array_equal(
        threshold_mask(np.array([[[0], [labels[0]], [labels[1]]]])), [[False, True, True]]
    )


@pytest.mark.parametrize("quality", [90, 100])
def test_jpeg_artifacts_are_not_foreground(quality):
    Image.fromarray((MASK[1] > 0) * np.uint8(255)).save(file := io.BytesIO(), "JPEG", quality=quality)
    with open_scan(file.getvalue()) as scan:
        np.testing.assert_array_equal(threshold_mask(scan.read_mask(0)), MASK[1] > 0)
