import itertools

import nibabel
import numpy as np
import pytest

from tests.scans import generate_study, make_nifti_image, read_frames

SLICES, _ = generate_study("meningioma", patient=3, slice_count=4)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))), ids=str)
def test_slices_do_not_depend_on_the_stored_axis_order_or_direction(axes):
    for directions in itertools.product((1, -1), repeat=3):
        image = make_nifti_image(SLICES).as_reoriented(np.column_stack([axes, directions]))
        np.testing.assert_array_equal(read_frames(image.to_bytes()), SLICES)


def test_sagittal_nifti2_volume_is_sliced_along_its_thick_axis():
    image = nibabel.Nifti2Image(SLICES.transpose(0, 2, 1), np.diag([5.0, -1, -1, 1]))
    np.testing.assert_array_equal(read_frames(image.to_bytes()), SLICES)


def test_mask_of_a_real_volume_is_aligned_with_its_bright_tumor(shared_data):
    volume = read_frames(shared_data / "formats/nifti/Pre_Scan_T1.nii.gz")
    mask = read_frames(shared_data / "formats/nifti/Pre_Mask.nii.gz") > 0
    flipped_mask = mask[:, ::-1]
    assert volume.shape == (24, 256, 256)
    assert volume[mask].mean() > 1.1 * volume[flipped_mask].mean()
