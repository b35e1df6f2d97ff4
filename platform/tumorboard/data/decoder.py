"""Opens scan files for search, prediction and serving.

The format is detected from a file's content, not from its name. To add a format, implement
`formats.protocol.Scan`, detect it in `_create_reader`, and add its suffix to `SCAN_SUFFIXES`.
"""

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from PIL import UnidentifiedImageError

from tumorboard.data.formats.file_pairs import find_header_file, join_pair
from tumorboard.data.formats.npy import NpyScan
from tumorboard.data.formats.protocol import Scan, ScanMetadata, check_byte_limit
from tumorboard.data.formats.raster import RasterScan
from tumorboard.data.formats.series_kinds import UNREADABLE_KINDS
from tumorboard.data.formats.text_headers import has_text_header
from tumorboard.data.sequences.stack import SequenceStack
from tumorboard.errors import TumorboardError

SUPPORTED_FORMATS = (
    "JPEG, PNG, TIFF, BMP, WebP, GIF, AVIF, DICOM, NIfTI, NRRD, MetaImage, Analyze, NumPy or figshare .mat"
)
# These files always hold one slice and no patient ID, so listing them needs no header.
SINGLE_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".gif", ".avif")
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".hdr")
SCAN_SUFFIXES = (
    *SINGLE_IMAGE_SUFFIXES,
    *VOLUME_SUFFIXES,
    ".tif",
    ".tiff",
    ".dcm",
    ".dicom",
    ".ima",
    ".mat",
    ".npy",
)

_DICOM_SIGNATURE_BYTES = 132  # a preamble of 128 bytes, then "DICM"
_MAX_SIGNATURE_BYTES = 348  # the NIfTI-1 header ends with its signature
_ANALYZE_SIGNATURES = ((348).to_bytes(4, "little"), (348).to_bytes(4, "big"))  # the header's size

ScanSource = str | os.PathLike[str] | bytes  # a local path, or the content of a file


@contextmanager
def open_scan(source: ScanSource | SequenceStack, name: str = "") -> Iterator[Scan]:
    """Open `source` with the reader for its format. Errors are converted as in `open_source`."""
    if isinstance(source, SequenceStack):
        from tumorboard.data.sequences.stack_scan import StackScan  # it opens its files with this function

        with ExitStack() as exit_stack, translate_decoding_errors(source.name):
            yield StackScan(source, exit_stack)
    else:
        with open_source(source, name) as file:
            yield _create_reader(file)


@contextmanager
def open_source(source: ScanSource, name: str) -> Iterator[IO[bytes]]:
    """Open `source` as a binary file, after checking its size. A header and its data file are joined.

    Any exception inside the `with` block becomes a `TumorboardError` that names the file as `name`, or by
    its path if `name` is empty.
    """
    with translate_decoding_errors(_get_display_name(source, name)):
        if not isinstance(source, bytes) and (header_path := find_header_file(Path(source))):
            source = join_pair(header_path)
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            check_byte_limit(file.seek(0, os.SEEK_END))
            file.seek(0)
            yield file


@contextmanager
def translate_decoding_errors(name: str) -> Iterator[None]:
    """Convert any exception inside the `with` block to a `TumorboardError` about the file `name`."""
    try:
        yield
    except TumorboardError:
        raise
    except UnidentifiedImageError:
        raise TumorboardError(
            f"{name} is not a {SUPPORTED_FORMATS} file. Convert an image to PNG, and a volume to NIfTI."
        ) from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise TumorboardError(f"{name} can't be read: {error.strerror}.") from None
    except Exception as error:  # the format libraries raise many exception types for corrupt files
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise TumorboardError(f"{name} can't be decoded: {cause}.") from None


def read_metadata(source: ScanSource, name: str) -> ScanMetadata:
    """Return the header fields of `source`, with its `blank_volumes`."""
    with open_scan(source, name) as scan:
        return replace(scan.metadata, blank_volumes=scan.list_blank_volumes())


def decode_image(source: ScanSource | SequenceStack, name: str = "", frame: int | None = None) -> np.ndarray:
    """Return one slice, as `Scan.read_frame` does. `frame` is required if the file has several slices."""
    with open_scan(source, name) as scan:
        if (kind := scan.metadata.excluded_kind) in UNREADABLE_KINDS:
            raise TumorboardError(describe_excluded_file(source, name, kind))
        frame_count = scan.metadata.frame_count
        is_valid = frame_count == 1 if frame is None else 0 <= frame < frame_count
        if not is_valid:
            raise TumorboardError(
                f"{_get_display_name(source, name)}: choose a slice from 0 to {frame_count - 1}."
            )
        return scan.read_frame(frame or 0)


def describe_excluded_file(source: ScanSource | SequenceStack, name: str, kind: str) -> str:
    """Return the error message for a DICOM file whose `ScanMetadata.excluded_kind` is `kind`."""
    message = f"{_get_display_name(source, name)} is a DICOM {kind}, not a scan to classify."
    if kind in UNREADABLE_KINDS:
        return message
    return f"{message} To use it anyway, select its series: --series '{kind}'."


def is_scan(path: Path) -> bool:
    """Return whether `path` has a scan's suffix or, as DICOM files often have none, a DICOM signature."""
    name = path.name.casefold()
    if name.endswith(".npy"):  # most arrays are not images
        with suppress(TumorboardError), open_scan(path):
            return True
        return False
    if name.endswith(SCAN_SUFFIXES):
        return True
    try:
        with path.open("rb") as file:
            return is_dicom_file(file.read(_DICOM_SIGNATURE_BYTES))
    except OSError:
        return False


def is_dicom_file(prefix: bytes) -> bool:
    """Return whether `prefix`, at least the first 132 bytes of a file, is the start of a DICOM file."""
    has_preamble = prefix[128:132] == b"DICM"
    # Old files have no preamble, and start with a little-endian tag (0008,00xx).
    return has_preamble or (prefix[:2] == b"\x08\0" and prefix[3:4] == b"\0")


def remove_scan_suffix(name: str) -> str:
    """Return the file `name` without a suffix such as `.png` or `.nii.gz`."""
    suffix = max(
        (suffix for suffix in SCAN_SUFFIXES if name.casefold().endswith(suffix)), key=len, default=""
    )
    return name[: len(name) - len(suffix)]


def _get_display_name(source: ScanSource | SequenceStack, name: str) -> str:
    if isinstance(source, SequenceStack):
        return source.name
    return name or ("The image" if isinstance(source, bytes) else os.fspath(source))


def _create_reader(file: IO[bytes]) -> Scan:
    """Return the reader for the format of `file`. The medical formats are imported lazily, being slow."""
    file.seek(0)
    prefix = file.read(_MAX_SIGNATURE_BYTES)
    file.seek(0)
    if is_dicom_file(prefix):
        from tumorboard.data.formats.dicom import DicomScan

        return DicomScan(file)
    is_gzip = prefix.startswith(b"\x1f\x8b")
    if is_gzip or prefix[344:348] == b"n+1\0" or prefix[4:8] == b"n+2\0":
        from tumorboard.data.formats.nifti import NiftiScan

        return NiftiScan(file)
    if prefix[:4] in _ANALYZE_SIGNATURES:
        raise ValueError("it is the header of a pair. Pass a directory or a zip with its .hdr and .img files")
    if has_text_header(prefix):
        from tumorboard.data.formats.itk import ItkScan

        return ItkScan(file)
    if prefix.startswith(b"\x93NUMPY"):
        return NpyScan(file)
    if prefix.startswith(b"MATLAB 5"):
        raise ValueError("it is in MATLAB format 5, and only figshare's files in format 7.3 are supported")
    if prefix.startswith((b"MATLAB 7.3", b"\x89HDF")):
        from tumorboard.data.formats.figshare import FigshareScan

        return FigshareScan(file)
    return RasterScan(file)
