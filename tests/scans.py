"""Encodes test images in the supported file formats, and reads sources as a search does."""

import gzip
import io
import zipfile
from pathlib import Path

import h5py
import imagecodecs
import nibabel
import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from tumorboard.data.batch_decoding import decode_entries
from tumorboard.data.decoder import open_scan
from tumorboard.data.manifest import ManifestEntry
from tumorboard.data.options import DataOptions
from tumorboard.data.parallel import raise_read_errors
from tumorboard.data.phantoms import generate_phantom
from tumorboard.data.preprocessing import threshold_mask
from tumorboard.data.sources.manifest_reader import read_manifest
from tumorboard.data.sources.workspace import Workspace

PYDICOM_SAMPLE_DIRECTORY = Path(pydicom.__file__).parent / "data/test_files"

# The compressed transfer syntaxes that `encode_dicom` accepts.
DICOM_SYNTAXES = {
    "rle": uid.RLELossless,
    "deflated": uid.DeflatedExplicitVRLittleEndian,
    "jpeg lossless": uid.JPEGLosslessSV1,
    "jpeg-ls": uid.JPEGLSLossless,
    "jpeg 2000": uid.JPEG2000Lossless,
}
JPEG_ENCODERS = {
    "jpeg lossless": lambda frame: imagecodecs.jpeg8_encode(
        frame, lossless=True, bitspersample=8 * frame.itemsize
    ),
    "jpeg-ls": imagecodecs.jpegls_encode,
    "jpeg 2000": lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True),
}


def read_sources(*sources, **options):
    """Return the manifest of `sources`. `options` are fields of `DataOptions`."""
    with Workspace() as workspace:
        return read_manifest(sources, DataOptions(**options), workspace)


def read_frames(source):
    """Return all frames of a grayscale scan as [frame, height, width]."""
    with open_scan(source) as scan:
        return np.stack([scan.read_frame(index)[..., 0] for index in range(scan.metadata.frame_count)])


def read_masks(image_path, mask_path):
    """Return the foreground of `mask_path` on each upright slice of `image_path`, as a search decodes it."""
    with open_scan(image_path) as scan:
        frames = range(scan.metadata.frame_count)
    entries = [ManifestEntry(image_path, "", mask=mask_path, frame=frame) for frame in frames]
    masks = {}
    errors = decode_entries(
        entries, str, lambda row, decoded: masks.update({row: threshold_mask(decoded.mask)})
    )
    raise_read_errors(sorted(set(errors.values())))
    return np.stack([masks[frame] for frame in frames])


def make_dataset(**elements):
    dataset = pydicom.Dataset()
    dataset.update(elements)
    return dataset


def make_frame_groups(**sequences):
    """Return the functional groups of one frame. Each keyword maps a sequence to the elements of its item."""
    return make_dataset(**{keyword: [make_dataset(**elements)] for keyword, elements in sequences.items()})


def write_files(root, files):
    """Write `files`, a mapping of relative path to bytes, under `root`, and return `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def make_phantom_png(patient=0, label="glioma"):
    return encode_png(generate_phantom(label, patient)[0])


def encode_zip(files):
    """Return a zip archive of `files`, a mapping of member name to bytes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def encode_dicom(pixels, syntax=None, preamble=True, **tags):
    """Return an MR DICOM file.

    Args:
        pixels: [height, width], [frame, height, width] or RGB [height, width, 3].
        syntax: A key of `DICOM_SYNTAXES`, or None for no compression.
        preamble: Whether to write the preamble and the file meta header.
        tags: DICOM elements by keyword. They override the values derived from `pixels`.
    """
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.MRImageStorage
    dataset.set_pixel_data(pixels, "RGB" if pixels.shape[-1] == 3 else "MONOCHROME2", 8 * pixels.itemsize)
    if syntax == "rle":
        dataset.compress(DICOM_SYNTAXES[syntax])
    elif syntax:
        dataset.file_meta.TransferSyntaxUID = DICOM_SYNTAXES[syntax]
    if syntax in JPEG_ENCODERS:
        frames = pixels.reshape(-1, *pixels.shape[-2:])
        dataset.PixelData = encapsulate([bytes(JPEG_ENCODERS[syntax](frame)) for frame in frames])
        dataset["PixelData"].is_undefined_length = True
    dataset.update({"SOPInstanceUID": "1.2.3"} | tags)
    if not preamble:
        del dataset.file_meta
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=preamble, implicit_vr=None if preamble else True)
    return file.getvalue()


def make_dicom_series(patient, slices, number=1, description="T1", **tags):
    """Return one DICOM file per slice, by file name. The names sort in reverse anatomical order."""
    return {
        f"IM{number}{len(slices) - position:03}": encode_dicom(
            pixels,
            PatientID=patient,
            StudyInstanceUID="1.2.3",
            SeriesInstanceUID=f"1.2.3.{number}",
            SeriesNumber=number,
            SeriesDescription=description,
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[0, 0, 5 * position],
            **tags,
        )
        for position, pixels in enumerate(slices)
    }


def make_nifti_image(slices):
    """Return a volume of axial `slices`, ordered inferior to superior and in radiological orientation."""
    return nibabel.Nifti1Image(slices.T, np.diag([-1.0, -1, 5, 1]))


def encode_nifti(slices):
    """Return `make_nifti_image(slices)` as a reproducible `.nii.gz` file."""
    return gzip.compress(make_nifti_image(slices).to_bytes(), compresslevel=1, mtime=0)


def encode_hdf5(matrices):
    """Return a MATLAB 7.3 file of `matrices`, a mapping of HDF5 path to value."""
    file = io.BytesIO()
    with h5py.File(file, "w", userblock_size=512) as hdf5_file:
        for name, matrix in matrices.items():
            hdf5_file[name] = matrix
    signature = b"MATLAB 7.3"
    return signature + file.getvalue()[len(signature) :]


def encode_figshare_mat(image, mask, label=1, patient="100"):
    """Return a `.mat` file with the structure of the figshare data set."""
    fields = {
        "image": image.T.astype(np.int16),
        "tumorMask": mask.T // 255,
        "label": [[float(label)]],
        "PID": np.array([[ord(character)] for character in patient], np.uint16),
    }
    return encode_hdf5({f"cjdata/{name}": matrix for name, matrix in fields.items()})


def generate_study(label, patient, slice_count=10):
    """Return the slices and masks, each [slice_count, height, width], of a tumor that spans two slices."""
    first_tumor_position = patient % (slice_count - 1)
    tumor_positions = (first_tumor_position, first_tumor_position + 1)
    phantoms = [
        generate_phantom(label if position in tumor_positions else "no_tumor", patient, position)
        for position in range(slice_count)
    ]
    images, masks = zip(*phantoms, strict=True)
    return np.stack(images), np.stack(masks)


def extract_pdf_text(content):
    """Return the text of all pages, with each run of whitespace replaced by one space."""
    import pypdfium2

    pages = [page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument(content)]
    return " ".join(" ".join(pages).split())
