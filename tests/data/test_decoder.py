"""Tests that apply to all formats. `formats/` has the tests of the individual readers."""

import gzip
import io
import struct
import sys
import zlib
from contextlib import suppress

import h5py
import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests import scans
from tests.data.corruption import BYTE_EDITS, corrupt_bytes
from tests.processes import run_command
from tests.scans import DICOM_SYNTAXES, encode_dicom
from tumorboard import TumorboardError
from tumorboard.data.decoder import decode_image
from tumorboard.data.phantoms import generate_phantom
from tumorboard.data.preprocessing import preprocess_head

EXIF_ORIENTATION_TAG = 0x0112
EXIF_ROTATE_CLOCKWISE = 6

SLICE, MASK = generate_phantom("meningioma", patient=1)
SLICE_12_BIT = SLICE.astype(np.uint16) * 16
GRAY_IMAGE = Image.fromarray(SLICE)
VOLUME, _ = scans.generate_study("meningioma", patient=3, slice_count=4)
SMALL_VOLUME = np.ascontiguousarray(VOLUME[:, ::12, ::12])


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_with_exif_rotation(pixels):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = EXIF_ROTATE_CLOCKWISE
    return encode_image(Image.fromarray(np.rot90(pixels)), exif=exif)


def encode_multipage_tiff(slices):
    first_page, *other_pages = map(Image.fromarray, slices)
    return encode_image(first_page, "TIFF", save_all=True, append_images=other_pages)


def encode_nifti_header(shape, **fields):
    """Return a `.nii.gz` file that declares `shape` but holds only 4 KiB of voxels."""
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    for name, value in fields.items():
        header[name] = value
    return gzip.compress(header.binaryblock + bytes(4096))


def encode_oversized_deflated_dicom():
    """Return a DICOM file whose data set inflates to 3,200 MiB of zeros."""
    content = encode_dicom(SLICE, "deflated")
    (file_meta_length,) = struct.unpack("<I", content[140:144])
    compressor = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
    compressed_block = compressor.compress(bytes(2**24)) + compressor.flush(zlib.Z_FULL_FLUSH)
    return content[: 144 + file_meta_length] + compressed_block * 200


SLICE_ENCODINGS = {
    "16-bit": encode_image(Image.fromarray(SLICE_12_BIT)),
    "float": encode_image(Image.fromarray(SLICE / np.float32(255)), "TIFF"),
    "rgb": encode_image(GRAY_IMAGE.convert("RGB"), "BMP"),
    "palette": encode_image(GRAY_IMAGE.convert("P")),
    "alpha": encode_image(GRAY_IMAGE.convert("RGBA")),
    "cmyk": encode_image(GRAY_IMAGE.convert("CMYK"), "TIFF"),
    "webp": encode_image(GRAY_IMAGE, "WEBP", lossless=True),
    "gif": encode_image(GRAY_IMAGE, "GIF"),
    "avif": encode_image(GRAY_IMAGE, "AVIF", quality=100, speed=10),
    "exif rotation": encode_with_exif_rotation(SLICE),
    "dicom": encode_dicom(SLICE),
    "dicom monochrome1": encode_dicom(4095 - SLICE_12_BIT, PhotometricInterpretation="MONOCHROME1"),
    "dicom rescaled": encode_dicom(
        1000 - SLICE.astype(np.int16) * 4, RescaleSlope=-0.5, RescaleIntercept=2000
    ),
    "dicom rgb": encode_dicom(np.repeat(SLICE[..., None], 3, axis=-1)),
    "dicom without preamble": encode_dicom(SLICE, preamble=False),
    **{f"dicom {syntax} 16-bit": encode_dicom(SLICE_12_BIT, syntax) for syntax in DICOM_SYNTAXES},
    **{f"dicom {syntax} 8-bit": encode_dicom(SLICE, syntax) for syntax in DICOM_SYNTAXES},
    "nifti": scans.encode_nifti(SLICE[None]),
    "mat": scans.encode_figshare_mat(SLICE, MASK),
}
FUZZING_INPUTS = {
    "tiff": encode_multipage_tiff(VOLUME[:, ::8, ::8]),
    "nifti": scans.make_nifti_image(SMALL_VOLUME).to_bytes(),
    "nifti.gz": scans.encode_nifti(SMALL_VOLUME),
    "nrrd": b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 8 8 2\nencoding: raw\n\n" + bytes(range(128)),
    "mha": b"NDims = 3\nDimSize = 8 8 2\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    + bytes(range(128)),
    "mat": scans.encode_figshare_mat(SMALL_VOLUME[0], SMALL_VOLUME[0]),
    **{f"dicom {syntax}": encode_dicom(SMALL_VOLUME, syntax) for syntax in [None, *DICOM_SYNTAXES]},
}
DECODE_WITH_MEMORY_LIMIT = """
import pathlib, resource, sys
from tumorboard import TumorboardError
from tumorboard.data.decoder import decode_image
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for file in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        decode_image(file, file.name, frame=0)
    except TumorboardError as error:
        print(error)
"""


@pytest.mark.parametrize("encoding", SLICE_ENCODINGS)
def test_every_encoding_of_a_slice_gives_the_same_preprocessed_pixels(encoding):
    expected_pixels, expected_box = preprocess_head(SLICE[..., None], 128)
    pixels, box = preprocess_head(decode_image(SLICE_ENCODINGS[encoding]), 128)
    assert box == expected_box
    np.testing.assert_allclose(pixels.astype(int), expected_pixels, atol=1)


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (b"", "is not a JPEG"),
        (encode_image(GRAY_IMAGE, "JPEG")[:2000], "truncated"),
        (encode_image(Image.new("1", (7000, 7000))), "the limit is 40,000,000"),
        (encode_multipage_tiff([SLICE, SLICE]), "choose a slice from 0 to 1"),
    ],
    ids=["empty", "truncated", "oversized", "multipage"],
)
def test_error_names_the_file_and_the_cause(content, expected_cause):
    with pytest.raises(TumorboardError, match=f"scan.*{expected_cause}"):
        decode_image(content, name="scan")


def test_oversized_files_are_rejected_within_1_gib_of_memory(tmp_path):
    with h5py.File(tmp_path / "pixels.mat", "w") as file:
        file.create_dataset("cjdata/image", (10**6, 10**6), "i2", chunks=(64, 64))
    files = {
        "pixels.dcm": encode_dicom(SLICE, "rle", Rows=60_000, Columns=60_000),
        "frames.dcm": encode_dicom(SLICE, "rle", NumberOfFrames=10**6),
        "deflated.dcm": encode_oversized_deflated_dicom(),
        # These streams are larger than their headers declare.
        **{f"{syntax}.dcm": encode_dicom(SLICE, syntax, Rows=8, Columns=8) for syntax in scans.JPEG_ENCODERS},
        "voxels.nii.gz": encode_nifti_header((2000, 2000, 2000)),
        "offset.nii.gz": encode_nifti_header((8, 8, 8), vox_offset=2**40),
        "time.nii.gz": encode_nifti_header((64, 64, 64, 500)),
    }
    scans.write_files(tmp_path, files)

    output = run_command(sys.executable, "-c", DECODE_WITH_MEMORY_LIMIT, tmp_path).stdout

    causes = dict(line.split(" can't be decoded: ") for line in output.splitlines())
    assert set(causes) == {*files, "pixels.mat"}
    for name, cause in causes.items():
        assert any(phrase in cause for phrase in ("limit", "500 volumes", "header")), (name, cause)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", FUZZING_INPUTS)
@settings(max_examples=150)
@given(edits=BYTE_EDITS, length_fraction=st.sampled_from([1, 1, 1, 0.9, 0.4]))
def test_corrupt_scan_gives_finite_pixels_or_a_tumorboard_error(file_format, edits, length_fraction):
    with suppress(TumorboardError):
        image = decode_image(corrupt_bytes(FUZZING_INPUTS[file_format], edits, length_fraction), frame=0)
        assert image.ndim == 3
        assert np.isfinite(image).all()
        assert image.min() >= 0
