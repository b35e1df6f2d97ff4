import io

import nibabel
import numpy as np
import pytest
from PIL import Image

from tests.scans import encode_dicom, generate_study, make_nifti_image, read_frames
from tumorboard.data.decoder import decode_image

SLICES = generate_study("meningioma", patient=3, slice_count=3)[0].astype(np.int16) * 4
SLICES -= SLICES.min(axis=(1, 2), keepdims=True)
ROWS, COLUMNS = np.indices(SLICES.shape[1:]) / SLICES.shape[1] - 0.5
IS_OUTSIDE = np.hypot(ROWS, COLUMNS) > 0.5  # the corners around a circular field of view
EXPECTED = np.where(IS_OUTSIDE, 0, SLICES[0])


def pad_slice(padding, offset=0, dtype=np.int16):
    return np.where(IS_OUTSIDE, padding, SLICES[0] + offset).astype(dtype)


PADDED_FILES = {
    "declared": encode_dicom(pad_slice(-100), PixelPaddingValue=-100),
    "bright": encode_dicom(pad_slice(4095, dtype=np.uint16), PixelPaddingValue=4095),
    "zero": encode_dicom(pad_slice(0, 1000, np.uint16), PixelPaddingValue=0),
    "rescaled": encode_dicom(
        pad_slice(-2000), PixelPaddingValue=-2000, RescaleSlope=1, RescaleIntercept=-1024
    ),
    "range": encode_dicom(
        pad_slice(-50 - 20 * (ROWS > 0)), PixelPaddingValue=-70, PixelPaddingRangeLimit=-50
    ),
    "monochrome1": encode_dicom(
        np.where(IS_OUTSIDE, 0, 4095 - SLICES[0]).astype(np.uint16),
        PixelPaddingValue=0,
        PhotometricInterpretation="MONOCHROME1",
    ),
    "undeclared": encode_dicom(pad_slice(-2000)),
    "nifti": make_nifti_image(pad_slice(-32768)[None]).to_bytes(),
}


@pytest.mark.parametrize("name", PADDED_FILES)
def test_padding_is_black_and_does_not_affect_the_contrast(name):
    np.testing.assert_array_equal(read_frames(PADDED_FILES[name])[0], EXPECTED)


@pytest.mark.parametrize("storage", ["float", "nan", "scaled integers", "tiff"])
def test_z_scored_head_on_a_zero_background_is_restored(storage):
    is_head = np.hypot(ROWS, COLUMNS) < 0.4
    volume = SLICES * is_head
    volume[1:] += 40 * is_head  # only the first slice has the darkest tissue
    tissue = volume[:, is_head]
    z_scores = np.where(is_head, (volume - tissue.mean()) / tissue.std(), np.nan if storage == "nan" else 0)
    image = make_nifti_image(z_scores.astype(np.float32))
    if storage == "scaled integers":
        image.set_data_dtype(np.int16)
    content = image.to_bytes()
    if storage == "tiff":
        Image.fromarray(z_scores[0].astype(np.float32)).save(file := io.BytesIO(), "TIFF")
        content = file.getvalue()
    frames = read_frames(content)
    expected = (volume - tissue.min()) * is_head
    np.testing.assert_allclose(frames * tissue.std(), expected[: len(frames)], atol=0.1)


def test_interpolation_undershoot_does_not_brighten_the_background():
    values = EXPECTED * (np.hypot(ROWS, COLUMNS) < 0.4)
    undershoot = np.where(np.abs(np.hypot(ROWS, COLUMNS) - 0.41) < 0.005, -90, values).astype(np.int16)
    np.testing.assert_array_equal(read_frames(make_nifti_image(undershoot[None]).to_bytes())[0], values)


def test_rgb_nifti_keeps_its_channels():
    rgb = np.ascontiguousarray(np.moveaxis(SLICES // 4, 0, -1).astype(np.uint8))
    voxels = rgb.view(nibabel.nifti1.data_type_codes.dtype["RGB"]).reshape(1, *rgb.shape[:2])
    np.testing.assert_array_equal(decode_image(make_nifti_image(voxels).to_bytes()), rgb)
