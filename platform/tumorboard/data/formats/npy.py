"""Reads a NumPy array that holds one image or a stack of slices. It has no orientation."""

from functools import cached_property
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from tumorboard.data.formats.black_level import to_non_negative_image, to_zero_based_image
from tumorboard.data.formats.protocol import (
    MIN_SIDE,
    Scan,
    ScanMetadata,
    check_image_limits,
    drop_redundant_channels,
)

_MAX_ASPECT_RATIO = 2  # a longer matrix is a table of features


class NpyScan(Scan):
    """A `.npy` file of shape [height, width], [height, width, 1 or 3] or [slice, height, width]."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        is_version_1 = npy_format.read_magic(file) == (1, 0)
        read_header = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        shape, _, dtype = read_header(file)
        self._shape = frame_count, height, width, channel_count = _interpret_shape(shape)
        if dtype.kind not in "biuf":
            raise ValueError("its values are neither integers nor floats")
        check_image_limits(width, height, frame_count, dtype.itemsize * channel_count)
        self.metadata = ScanMetadata(f"NumPy {dtype.name}", frame_count, pixel_count=width * height)

    def read_frame(self, index: int) -> np.ndarray:
        values = self._frames[index]
        if values.shape[-1] == 1:
            return to_zero_based_image(values[..., 0])
        if values.dtype != np.uint8:
            values = np.concatenate([to_non_negative_image(values[..., channel]) for channel in range(3)], -1)
        return drop_redundant_channels(np.ascontiguousarray(values))

    @cached_property
    def _frames(self) -> np.ndarray:
        self._file.seek(0)
        return npy_format.read_array(self._file, allow_pickle=False).reshape(self._shape)


def _interpret_shape(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Return (frame_count, height, width, channel_count), or raise `ValueError` if `shape` is ambiguous."""
    match shape:
        case (height, width):
            frame_count, channel_count = 1, 1
        case (height, width, 1 | 3 as channel_count):
            frame_count = 1
        case (frame_count, height, width) if frame_count < min(height, width):
            channel_count = 1
        case _:
            frame_count = height = width = channel_count = 0
    if min(height, width) < max(MIN_SIDE, max(height, width) / _MAX_ASPECT_RATIO):
        raise ValueError(
            f"it is a NumPy array of shape {shape}, which does not identify the slices. Convert it to NIfTI"
        )
    return frame_count, height, width, channel_count
