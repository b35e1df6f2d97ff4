"""The decoded pixels of one case, compressed losslessly and without the metadata of their files."""

import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import PurePath
from typing import Literal, Self

import numpy as np

from tumorboard.data.cases import Case, CaseSlice
from tumorboard.data.decoder import open_scan
from tumorboard.data.formats.protocol import ScanMetadata
from tumorboard.data.parallel import map_in_threads
from tumorboard.data.preprocessing import compute_white_level

INDEX_FILE = "series.json"
MAX_ASPECT_RATIO = 16  # A header beyond it is taken to be wrong.
# The words of a series' name that identify an MRI sequence. Any other word may identify the patient.
SEQUENCE_WORD_PATTERN = re.compile(
    r"(?<![a-z0-9])(t[12](?:w|c|ce|wce|gd)?|flair|dwi|adc|swi|mprage|pre|post|gd)(?![a-z0-9])", re.IGNORECASE
)

type PixelType = Literal["uint8", "uint16", "float32"]


@dataclass(frozen=True)
class SliceImage:
    """One slice. `content` is a zlib stream of its little-endian [height, width, channel] values."""

    slice_number: int
    shape: tuple[int, int, int]
    dtype: PixelType
    content: bytes
    plane: str = ""  # As in `ScanMetadata`.
    aspect_ratio: float = 1  # A pixel's height divided by its width.

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, slice_number: int) -> Self:
        """Compress `pixels`, as uint16 if they are floats that this type represents exactly."""
        dtype: PixelType = "uint8"
        if pixels.dtype != np.uint8:
            is_exact = np.array_equal(pixels.clip(0, 2**16 - 1).round(), pixels)
            dtype = "uint16" if is_exact else "float32"
        values = np.ascontiguousarray(pixels, np.dtype(dtype).newbyteorder("<"))
        return cls(slice_number, values.shape, dtype, zlib.compress(values.data, level=1))

    def decode(self) -> np.ndarray:
        """Return the array that `CaseSlice.decode_image` returns for this slice."""
        values = np.frombuffer(zlib.decompress(self.content), np.dtype(self.dtype).newbyteorder("<"))
        return values.reshape(self.shape).astype(np.uint8 if self.dtype == "uint8" else np.float32)


@dataclass(frozen=True)
class Series:
    """The slices of one MRI sequence. `white_level` is the value that is displayed as white by default."""

    name: str
    white_level: float
    slices: tuple[SliceImage, ...]


@dataclass(frozen=True)
class StudyImages:
    """All slices of one case, by series."""

    series: tuple[Series, ...]

    @classmethod
    def from_case(cls, case: Case) -> Self:
        """Decode every slice of `case`, opening each file once."""
        slices_by_file = [list(slices) for _, slices in groupby(case.slices, lambda item: item.source)]
        groups: list[list[_DecodedSlice]] = []
        for decoded_slices in map_in_threads(_decode_file, slices_by_file):
            for decoded in decoded_slices:
                if not groups or not decoded.continues_series(groups[-1][-1]):
                    groups.append([])
                groups[-1].append(decoded)
        return cls(tuple(_build_series(group, case, len(groups)) for group in groups))

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Read what `to_bytes` wrote."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = json.loads(archive.read(INDEX_FILE))
            for entry in entries:
                for fields in entry["slices"]:
                    fields.update(shape=tuple(fields["shape"]), content=archive.read(fields["content"]))
                entry["slices"] = tuple(SliceImage(**fields) for fields in entry["slices"])
        return cls(tuple(Series(**entry) for entry in entries))

    @property
    def slices(self) -> list[SliceImage]:
        """The slices of all series, in the order of `Case.slices`."""
        return [image for series in self.series for image in series.slices]

    @property
    def byte_count(self) -> int:
        """The size of the compressed pixels."""
        return sum(len(image.content) for image in self.slices)

    def get_series(self, slice_index: int) -> Series:
        """Return the series that contains `slices[slice_index]`."""
        return [series for series in self.series for _ in series.slices][slice_index]

    def anonymize(self) -> Self:
        """Reduce each series' name to the words that identify an MRI sequence, or else to its position."""
        names = [" ".join(SEQUENCE_WORD_PATTERN.findall(series.name)).upper() for series in self.series]
        return replace(
            self,
            series=tuple(
                replace(series, name=name or f"Series {number}")
                for number, (series, name) in enumerate(zip(self.series, names, strict=True), 1)
            ),
        )

    def to_bytes(self) -> bytes:
        """Return a zip with one entry for each slice, and INDEX_FILE, which describes them."""
        buffer = io.BytesIO()
        entries = [asdict(series) for series in self.series]
        with zipfile.ZipFile(buffer, "w") as archive:
            for index, fields in enumerate(fields for entry in entries for fields in entry["slices"]):
                archive.writestr(f"{index}.zlib", fields["content"])
                fields["content"] = f"{index}.zlib"
            archive.writestr(INDEX_FILE, json.dumps(entries))
        return buffer.getvalue()


@dataclass(frozen=True)
class _DecodedSlice:
    image: SliceImage
    white_level: float
    series_uid: str
    description: str
    file_name: str | None

    def continues_series(self, previous: _DecodedSlice) -> bool:
        return (
            self.series_uid == previous.series_uid and self.image.slice_number > previous.image.slice_number
        )


def _decode_file(slices: list[CaseSlice]) -> list[_DecodedSlice]:
    decoded_slices = []
    with open_scan(slices[0].source, slices[0].name or "") as scan:
        plane, aspect_ratio = _get_geometry(scan.metadata)
        for case_slice in slices:
            pixels = scan.read_frame(case_slice.frame)
            image = SliceImage.from_pixels(pixels, case_slice.slice_number)
            decoded_slices.append(
                _DecodedSlice(
                    replace(image, plane=plane, aspect_ratio=aspect_ratio),
                    compute_white_level(pixels),
                    scan.metadata.series,
                    scan.metadata.description,
                    case_slice.name,
                )
            )
    return decoded_slices


def _get_geometry(metadata: ScanMetadata) -> tuple[str, float]:
    """Return the plane and the pixels' aspect ratio that apply to all frames of a file."""
    if metadata.affine is None:
        # Frames that are not one stack can lie in different planes, and `plane` is that of the first.
        return metadata.plane if metadata.frame_count == 1 else "", 1
    width, height = np.linalg.norm(metadata.affine[:3, :2], axis=0).tolist()
    is_plausible = 0 < width <= MAX_ASPECT_RATIO * height <= MAX_ASPECT_RATIO**2 * width < math.inf
    return metadata.plane, height / width if is_plausible else 1


def _build_series(group: Sequence[_DecodedSlice], case: Case, series_count: int) -> Series:
    """Name the series by its DICOM description, or else by its file or its case."""
    source_name = case.name if series_count == 1 else group[0].file_name
    return Series(
        name=group[0].description or PurePath(source_name or "").name,
        # One level for the whole series keeps the brightness constant from slice to slice.
        white_level=max(decoded.white_level for decoded in group),
        slices=tuple(decoded.image for decoded in group),
    )
