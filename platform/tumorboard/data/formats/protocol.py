"""The interface that every format reader implements, and the limits and conversions that they share.

A reader raises `ValueError` with a clause such as "it is truncated". `decoder.open_scan` completes it to
"NAME can't be decoded: it is truncated."
"""

import zlib
from dataclasses import dataclass, field
from typing import IO

import numpy as np

MAX_PIXELS = 40_000_000  # per slice
MIN_SIDE = 8  # pixels
MAX_FRAMES = 2_000
MAX_VOLUMES = 16  # a 4D file with more is a time series or a diffusion scan
MAX_BYTES = 2**30  # applies both to a file and to its decoded pixels


@dataclass(frozen=True)
class ScanMetadata:
    """The header fields of a scan file. An empty string means that the file has no such field."""

    format: str  # the format's name, optionally followed by a space and its encoding, as in "PNG RGB"
    frame_count: int = 1
    pixel_count: int = 0  # of the largest slice
    width: int = 0  # of the first upright slice, if the file states an orientation
    volume_count: int = 1  # more in a 4D file, whose volumes are the sequences of one study
    volume_names: tuple[str, ...] = ()  # if the header of a 4D file names its volumes
    blank_volumes: tuple[int, ...] = ()  # set only by `decoder.read_metadata`, as it requires voxels
    patient: str = ""
    label: str = ""
    has_mask: bool = False  # whether the file holds a mask in addition to the image
    study: str = ""  # DICOM StudyInstanceUID
    series: str = ""  # DICOM SeriesInstanceUID
    series_number: str = ""
    description: str = ""  # of the series
    sequence: str = ""  # one of `KNOWN_SEQUENCES`, if the header identifies it
    plane: str = ""  # "axial", "coronal" or "sagittal", of the first slice
    position: float | None = None  # of the slice along its normal, in mm towards the right, front or top
    instance_number: int | None = None
    echo_time: str = ""
    manufacturer: str = ""  # of the scanner
    field_strength: str = ""  # such as "1.5 T"
    demographics: str = ""  # the patient's name, birth date and sex, and the date of the study
    is_secondary_capture: bool = False
    excluded_kind: str = ""  # for a file that is not classified by default, a noun from `series_kinds`
    skipped_frame_kinds: tuple[str, ...] = ()  # one for each stored frame that `frame_count` omits
    # [4, 4], from (column, row, frame) of the upright slices to RAS millimeters. It is None if the file
    # states no position, or if its frames are not one evenly spaced stack.
    affine: np.ndarray | None = field(default=None, compare=False)


class Scan:
    """An open scan file. The constructor reads the header and checks the limits; decoding is lazy."""

    metadata: ScanMetadata
    has_orientation = False  # whether the header states the directions of the image axes

    def read_frame(self, index: int) -> np.ndarray:
        """Return slice `index` upright, as [height, width, 1 or 3].

        The dtype is uint8, or float32 with non-negative values and no fixed maximum.
        """
        raise NotImplementedError

    def select_volume(self, index: int) -> Scan:
        """Return volume `index` of a 4D file. Any other file has only itself."""
        return self

    def list_blank_volumes(self) -> tuple[int, ...]:
        """Return the indices of the volumes with one value throughout, which stand for missing sequences."""
        return ()

    def read_mask(self, index: int) -> np.ndarray:
        """Return the mask of slice `index`: the embedded mask if there is one, otherwise the frame itself."""
        return self.read_frame(index)

    def get_stored_index(self, index: int) -> int:
        """Return the index at which the file stores slice `index`."""
        return index

    def orient_pixels(self, index: int, pixels: np.ndarray) -> np.ndarray:
        """Transpose and flip `pixels`, which were drawn on the stored slice `index`, as `read_frame` does."""
        return pixels


def check_image_limits(width: int, height: int, frame_count: int = 1, bytes_per_pixel: int = 1) -> None:
    """Raise `ValueError` if the dimensions that a header declares are outside the limits."""
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")
    if min(width, height) < MIN_SIDE:
        raise ValueError(f"it has {width} x {height} pixels, and each side needs at least {MIN_SIDE}")
    if not 1 <= frame_count <= MAX_FRAMES:
        raise ValueError(f"it has {frame_count:,} slices, and the limit is {MAX_FRAMES:,}")
    check_byte_limit(width * height * frame_count * bytes_per_pixel)


def check_byte_limit(byte_count: int) -> None:
    """Raise `ValueError` if `byte_count` exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise ValueError(f"its size exceeds the limit of {MAX_BYTES // 2**20:,} MiB")


def check_deflate_stream(file: IO[bytes], window_bits: int) -> bool:
    """Inflate the rest of `file` without keeping it, and return whether the stream is complete.

    This raises if the output exceeds `MAX_BYTES`, or if the stream or its checksum is invalid.
    """
    decompressor = zlib.decompressobj(window_bits)
    inflated_bytes = 0
    while not decompressor.eof and (chunk := file.read(2**14)):
        inflated_bytes += len(decompressor.decompress(chunk))
        check_byte_limit(inflated_bytes)
    return decompressor.eof


def drop_redundant_channels(rgb: np.ndarray) -> np.ndarray:
    """Return `rgb` with a single channel if its three channels are identical."""
    is_gray = all(np.array_equal(rgb[..., 0], rgb[..., channel]) for channel in (1, 2))
    return np.ascontiguousarray(rgb[..., :1]) if is_gray else rgb
