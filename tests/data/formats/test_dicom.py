import numpy as np
import pydicom
import pytest

from tests.scans import DICOM_SYNTAXES, PYDICOM_SAMPLE_DIRECTORY, encode_dicom, generate_study, read_frames
from tumorboard import TumorboardError
from tumorboard.data.decoder import decode_image

SLICES, _ = generate_study("meningioma", patient=3, slice_count=4)


def make_functional_group(slope, intercept):
    transformation = pydicom.Dataset()
    transformation.update({"RescaleSlope": slope, "RescaleIntercept": intercept})
    group = pydicom.Dataset()
    group.PixelValueTransformationSequence = [transformation]
    return group


@pytest.mark.parametrize(
    "encoding", ["RLE", "jpeg_ls_lossless", "jp2klossless", "bigendian", "implicit", "padded"]
)
def test_pydicom_sample_decodes_to_its_uncompressed_version(encoding):
    expected = pydicom.dcmread(PYDICOM_SAMPLE_DIRECTORY / "MR_small.dcm").pixel_array
    image = decode_image(PYDICOM_SAMPLE_DIRECTORY / f"MR_small_{encoding}.dcm")
    np.testing.assert_array_equal(image[..., 0], expected - expected.min())


@pytest.mark.parametrize("syntax", [None, *DICOM_SYNTAXES])
def test_multi_frame_file_gives_all_frames(syntax):
    np.testing.assert_array_equal(read_frames(encode_dicom(SLICES.astype(np.uint16), syntax)), SLICES)


def test_per_frame_rescale_is_applied():
    groups = [make_functional_group(slope=0.5, intercept=300), make_functional_group(slope=-1, intercept=300)]
    stored_pixels = np.stack([SLICES[0].astype(np.uint16) * 2, 300 - SLICES[1].astype(np.uint16)])
    content = encode_dicom(stored_pixels, PerFrameFunctionalGroupsSequence=groups)
    np.testing.assert_array_equal(read_frames(content), SLICES[:2])


@pytest.mark.parametrize("syntax", [None, *DICOM_SYNTAXES])
@pytest.mark.parametrize("length_fraction", [0.01, 0.5, 0.95])
def test_truncated_file_is_rejected(syntax, length_fraction):
    content = encode_dicom(SLICES[0], syntax)
    with pytest.raises(TumorboardError):
        decode_image(content[: int(length_fraction * len(content))])
