"""Reads the MATLAB 7.3 (HDF5) files of Jun Cheng's brain tumor data set on figshare."""

from pathlib import Path
from typing import IO

import h5py
import numpy as np

from tumorboard.data.formats.black_level import to_finite_image
from tumorboard.data.formats.protocol import (
    MAX_PIXELS,
    Scan,
    ScanMetadata,
    check_image_limits,
)

LABELS = {1: "meningioma", 2: "glioma", 3: "pituitary"}  # from the data set's README
_MAX_PATIENT_ID_LENGTH = 64


class FigshareScan(Scan):
    """One slice with its label, patient ID and tumor mask."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = h5py.File(file)
        width, height = _get_matrix(self._file, "cjdata/image").shape
        check_image_limits(width, height)
        label = _get_matrix(self._file, "cjdata/label")[()].item()
        if label not in LABELS:
            raise ValueError(f"its label is {label:g}, not 1, 2 or 3")
        code_points = _get_matrix(self._file, "cjdata/PID")[()].ravel()[:_MAX_PATIENT_ID_LENGTH]
        self.metadata = ScanMetadata(
            format="MATLAB",
            pixel_count=width * height,
            patient="".join(map(chr, code_points)),
            label=LABELS[label],
            has_mask=True,
        )

    def read_frame(self, index: int) -> np.ndarray:
        return self._read_image("cjdata/image")

    def read_mask(self, index: int) -> np.ndarray:
        return self._read_image("cjdata/tumorMask")

    def _read_image(self, name: str) -> np.ndarray:
        values = _get_matrix(self._file, name)[()].T  # MATLAB stores matrices in column-major order
        return to_finite_image(values).clip(0)


def read_folds(path: Path) -> list[int]:
    """Read `cvind.mat`, and return the folds of `1.mat`, `2.mat` and so on."""
    with h5py.File(path) as file:
        return [int(fold) for fold in _get_matrix(file, "cvind")[()].ravel()]


def _get_matrix(file: h5py.File, name: str) -> h5py.Dataset:
    """Return the numeric 2D data set `name`, without reading its values.

    HDF5 can refer to other files on this machine and can declare any size, so links, external or virtual
    storage and oversized data sets are rejected.
    """
    node = file
    for part in name.split("/"):
        if not isinstance(node.get(part, getlink=True), h5py.HardLink):
            raise ValueError(f"it has no {name}, so it is not a file of the figshare data set")
        node = node[part]
    if node.external or node.is_virtual or node.dtype.kind not in "iuf" or node.ndim != 2:
        raise ValueError(f"its {name} is not a numeric matrix that is stored in the file")
    if max(node.size, np.prod(node.chunks or 1, dtype=float)) > MAX_PIXELS:
        raise ValueError(f"its {name} exceeds the limit of {MAX_PIXELS:,} pixels")
    return node
