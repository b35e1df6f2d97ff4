"""Reads NIfTI-1 and NIfTI-2 volumes, plain or gzipped, and converts `.hdr`/`.img` pairs to NIfTI."""

import copy
import gzip
import math
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import nibabel
import numpy as np
from nibabel import Nifti1Header, Nifti2Header
from nibabel.openers import ImageOpener

from tumorboard.data.formats.protocol import MAX_VOLUMES, Scan, check_byte_limit
from tumorboard.data.formats.sequence_names import identify_sequence
from tumorboard.data.formats.volume import VolumeScan

_RGB_FIELDS = ("R", "G", "B")
_CHUNK_VOXELS = 2**14


class NiftiScan(VolumeScan):
    """A single-file NIfTI image with one 3D volume, or with one for each sequence."""

    def __init__(self, file: IO[bytes]) -> None:
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        self._file: Any = gzip.GzipFile(fileobj=file) if is_gzip else file
        self._header = header = _parse_header(self._file.read(Nifti2Header.sizeof_hdr))
        dtype = header.get_data_dtype()
        if dtype.kind not in "iuf" and dtype.names != _RGB_FIELDS:
            raise ValueError("its voxels are not integers, floats or RGB")
        shape = tuple(map(int, header.get_data_shape()))
        volume_count = math.prod(shape[3:])
        has_sequences = 1 < volume_count <= MAX_VOLUMES and max(shape[3:]) == volume_count
        super().__init__(
            f"NIfTI {dtype.name}",
            shape[:3] if has_sequences else shape,
            dtype.itemsize * (volume_count if has_sequences else 1),
            header.get_best_affine(),
            has_orientation=_has_orientation(header),
            declared_slice_axis=header.get_dim_info()[2],
        )
        self._data_offset = max(header.get_data_offset(), header.single_vox_offset)
        check_byte_limit(self._data_offset)
        if has_sequences:
            names = _parse_volume_names(header, volume_count)
            self.metadata = replace(self.metadata, volume_count=volume_count, volume_names=names)

    def select_volume(self, index: int) -> Scan:
        return self if self.metadata.volume_count == 1 else self._volume_scans[index]

    def list_blank_volumes(self) -> tuple[int, ...]:
        return tuple(filter(self._is_blank, range(self.metadata.volume_count)))

    def read_voxels(self) -> np.ndarray:
        if (count := self.metadata.volume_count) > 1:
            raise ValueError(
                f"it contains {count} volumes, where one is expected. Save each as a separate file"
            )
        return self._read_volumes()[0]

    @cached_property
    def _volume_scans(self) -> list[Scan]:
        scans: list[Scan] = []
        for voxels in self._read_volumes():
            scan = copy.copy(self)
            scan.metadata, scan.voxels = replace(self.metadata, volume_count=1), voxels
            scans.append(scan)
        return scans

    def _is_blank(self, volume_index: int) -> bool:
        """Read the volume only up to the first chunk in which a voxel differs from its first one."""
        voxel_count, item_size = math.prod(self.stored_shape), self._header.get_data_dtype().itemsize
        self._file.seek(self._data_offset + volume_index * voxel_count * item_size)
        first_voxel = self._file.read(item_size)
        counts = (min(_CHUNK_VOXELS, voxel_count - start) for start in range(1, voxel_count, _CHUNK_VOXELS))
        return bool(first_voxel) and all(
            self._file.read(count * item_size) == first_voxel * count for count in counts
        )

    def _read_volumes(self) -> np.ndarray:
        """Return all volumes as [volume, i, j, k] or, in color, as [volume, i, j, k, 3]."""
        dtype = self._header.get_data_dtype()
        self._file.seek(self._data_offset)
        shape = (*self.stored_shape, self.metadata.volume_count)
        byte_count = math.prod(shape) * dtype.itemsize
        content = self._file.read(byte_count)
        if len(content) < byte_count:
            raise ValueError("it is truncated")
        self._file.read(1)  # gzip verifies its checksum only on reaching the end of the stream
        voxels = np.moveaxis(np.frombuffer(content, dtype).reshape(shape, order="F"), 3, 0)
        return np.stack([voxels[name] for name in _RGB_FIELDS], -1) if dtype.names else voxels

    def scale_values(self, values: np.ndarray) -> np.ndarray:
        slope, intercept = self._header.get_slope_inter()
        if slope is not None and (slope, intercept) != (1, 0):
            with np.errstate(all="ignore"):
                values = values * np.float64(slope) + intercept
        return super().scale_values(values)


def convert_pair(header_path: Path) -> bytes:
    """Return the Analyze or NIfTI pair of `header_path` as a single NIfTI file."""
    image: Any = nibabel.load(header_path)
    source, proxy = image.header, image.dataobj
    byte_count = math.prod(map(int, proxy.shape)) * proxy.dtype.itemsize
    check_byte_limit(int(proxy.offset) + byte_count)

    header = Nifti1Header(endianness=source.endianness)
    header.set_data_shape(proxy.shape)
    header.set_data_dtype(proxy.dtype)
    header.set_zooms(np.abs(source.get_zooms()))
    header.set_slope_inter(proxy.slope, proxy.inter)
    is_nifti = isinstance(source, Nifti1Header)
    if is_nifti:
        header.set_dim_info(*source.get_dim_info())
    # An Analyze header has no affine. SPM stores one in a `.mat` file, which nibabel has read.
    if _has_orientation(source) if is_nifti else header_path.with_suffix(".mat").exists():
        header.set_sform(image.affine)
    with ImageOpener(image.file_map["image"].filename) as file:
        file.seek(proxy.offset)
        return header.binaryblock.ljust(header.single_vox_offset, b"\0") + file.read(byte_count)


def _parse_volume_names(header: Any, volume_count: int) -> tuple[str, ...]:
    """Return the names in a description such as `T1,FLAIR,T1c`, or () if it is about anything else."""
    description = header["descrip"].item().decode(errors="replace")
    names = re.split(r"\s*[,;|]\s*" if re.search("[,;|]", description) else r"\s+", description.strip())
    return tuple(names) if len(names) == volume_count and any(map(identify_sequence, names)) else ()


def _has_orientation(header: Any) -> bool:
    return bool(header["sform_code"] or header["qform_code"])


def _parse_header(prefix: bytes) -> Any:
    """Parse the header at the start of `prefix`, without its extensions, which nibabel reads at any size."""
    for header_class, magic in ((Nifti1Header, prefix[344:347]), (Nifti2Header, prefix[4:7])):
        if magic == header_class.single_magic:
            return header_class(prefix[: header_class.sizeof_hdr], check=False)
    raise ValueError("it is not a single-file NIfTI volume. Convert it to NIfTI")
