"""Sequences on different grids."""

import nibabel
import numpy as np
import pytest

from tests.data.studies import (
    AFFINE,
    decode_manifest,
    encode_volume,
    make_dicom_files,
    make_files,
    make_volume,
)
from tests.scans import read_sources, write_files
from tumorboard import TumorboardError

FLAIR = make_volume("flair")


def decode_with_flair(root, content):
    """Return the FLAIR channel [slice, row, column] of a study whose FLAIR file is `content`."""
    write_files(root, make_files("a/p_{}.nii") | {"a/p_flair.nii": content})
    return np.stack([decoded.image[..., 1] for decoded in decode_manifest(read_sources(root))])


def test_reoriented_and_cropped_sequence_is_resampled_by_position(tmp_path):
    image = nibabel.Nifti1Image(FLAIR.T, AFFINE).slicer[2:, 1:-2].as_reoriented([[2, -1], [0, 1], [1, -1]])
    np.testing.assert_array_equal(decode_with_flair(tmp_path, image.to_bytes()), FLAIR * 85 // 200)


def test_coarser_sequence_is_interpolated(tmp_path):
    actual = decode_with_flair(tmp_path, encode_volume(FLAIR[:, ::2, ::2], AFFINE @ np.diag([2, 2, 1, 1])))
    np.testing.assert_array_equal(actual[:, ::2, ::2], FLAIR[:, ::2, ::2] * 85 // 200)
    assert actual[3, 24, 9] == 128  # halfway between the tissue and the marker


def test_gap_in_a_dicom_series_does_not_shift_its_other_slices(tmp_path):
    files = make_dicom_files("P")
    del files["IM2007"]  # the second FLAIR slice
    manifest = read_sources(
        write_files(tmp_path / "a", files).parent, sequences=["T1", "FLAIR"], labels_of="study"
    )
    np.testing.assert_array_equal(
        [item.image[..., 1] for item in decode_manifest(manifest)], FLAIR * 85 // 200
    )


@pytest.mark.parametrize(
    ("shift", "message"), [((20, 0, 0), "outside the other's outline"), ((0, 0, 90), "covers")]
)
def test_plainly_misaligned_sequence_is_rejected(tmp_path, shift, message):
    affine = nibabel.affines.from_matvec(AFFINE[:3, :3], shift)
    with pytest.raises(TumorboardError, match=f"FLAIR is not aligned with T1.*{message}"):
        decode_with_flair(tmp_path, encode_volume(FLAIR, affine))


def test_skull_stripped_sequence_is_not_misaligned(tmp_path):
    brain = np.pad(FLAIR[:, 9:-9, 8:-8], ((0, 0), (9, 9), (8, 8)))
    assert decode_with_flair(tmp_path, encode_volume(brain))[3, 24, 12] == 170


def test_error_names_the_damaged_sequence(tmp_path):
    with pytest.raises(TumorboardError, match=r"p_flair\.nii can't be decoded: it is truncated"):
        decode_with_flair(tmp_path, encode_volume(FLAIR)[:-100])
