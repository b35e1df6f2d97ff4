"""Reads NRRD and MetaImage volumes with SimpleITK."""

import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
import SimpleITK

from tumorboard.data.formats.geometry import LPS_TO_RAS
from tumorboard.data.formats.protocol import check_deflate_stream
from tumorboard.data.formats.text_headers import MAX_HEADER_BYTES, parse_text_header
from tumorboard.data.formats.volume import VolumeScan

_IMAGE_IO_NAMES = {"NRRD": "NrrdImageIO", "MetaImage": "MetaImageIO"}
_COMPRESSION_PATTERN = re.compile(
    rb"^(encoding:\s*gz|CompressedData\s*=\s*[t1])", re.IGNORECASE | re.MULTILINE
)
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32

SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)


class ItkScan(VolumeScan):
    """A NRRD or MetaImage file whose voxels follow its header."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._header = header = parse_text_header(file.read(MAX_HEADER_BYTES))
        if header.data_file:
            raise ValueError("its voxels are in a separate file. Pass a directory or a zip with both files")
        with self._open_reader(with_voxels=False) as reader:
            reader.ReadImageInformation()
        component_count = reader.GetNumberOfComponents()
        is_rgb = component_count == 3 and reader.GetPixelID() == SimpleITK.sitkVectorUInt8
        shape = (*reader.GetSize(), 1)[: max(reader.GetDimension(), 3)]
        sample = SimpleITK.Image([1, 1], reader.GetPixelID())
        dtype = SimpleITK.GetArrayViewFromImage(sample).dtype
        if dtype.kind not in "iuf":
            raise ValueError("its voxels are not integers, floats or RGB")
        super().__init__(
            f"{header.format} {dtype.name}",
            shape if is_rgb else (*shape, component_count),
            dtype.itemsize * component_count,
            _build_affine(reader),
        )

    def read_voxels(self) -> np.ndarray:
        self._verify_checksum()
        with self._open_reader(with_voxels=True) as reader:
            image = reader.Execute()
        channel_shape = (3,) if image.GetNumberOfComponentsPerPixel() == 3 else ()
        voxels = SimpleITK.GetArrayFromImage(image).reshape(*self.stored_shape[::-1], *channel_shape)
        return voxels.swapaxes(0, 2)

    def _verify_checksum(self) -> None:
        """Reject a damaged compressed stream, for which ITK returns wrong voxels without an error."""
        if not _COMPRESSION_PATTERN.search(self._header.content):
            return
        self._file.seek(self._header.stored_length)
        with suppress(zlib.error):
            if check_deflate_stream(self._file, _ZLIB_OR_GZIP):
                return
        raise ValueError("its compressed voxels are truncated or damaged")

    @contextmanager
    def _open_reader(self, with_voxels: bool) -> Iterator[Any]:
        """Yield a reader of a copy, as ITK reads only paths. The copy has no name, so no crash leaves it."""
        with tempfile.TemporaryFile() as copy:
            copy.write(self._header.content)
            if with_voxels:
                self._file.seek(self._header.stored_length)
                shutil.copyfileobj(self._file, copy)
            copy.seek(0)
            reader = SimpleITK.ImageFileReader()
            reader.SetImageIO(_IMAGE_IO_NAMES[self._header.format])
            reader.SetFileName(f"/dev/fd/{copy.fileno()}")
            try:
                yield reader
            except RuntimeError:  # the message quotes ITK's source files and the name of the copy
                part = "voxels are truncated or damaged" if with_voxels else "header is invalid"
                raise ValueError(f"its {self._header.format} {part}") from None


def _build_affine(reader: Any) -> np.ndarray:
    """Return the affine of the first three axes. A 2D image is an axial slice."""
    dimension = reader.GetDimension()
    axis_count = min(dimension, 3)
    axes = np.reshape(reader.GetDirection(), (dimension, dimension)) * reader.GetSpacing()
    affine = np.eye(4)
    affine[:axis_count, :axis_count] = axes[:axis_count, :axis_count]
    affine[:axis_count, 3] = reader.GetOrigin()[:axis_count]
    return LPS_TO_RAS @ affine
