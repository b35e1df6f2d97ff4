"""The base class of the formats that store one block of voxels with an affine."""

from functools import cached_property

import numpy as np

from tumorboard.data.formats.black_level import (
    Background,
    find_background,
    to_finite_image,
    to_zero_based_image,
)
from tumorboard.data.formats.geometry import SliceLayout, choose_slice_axis, is_valid_affine
from tumorboard.data.formats.protocol import (
    MIN_SIDE,
    Scan,
    ScanMetadata,
    check_image_limits,
    drop_redundant_channels,
)

_SAMPLE_STEP = 4  # along each axis of a slice, in the sample in which the background is detected


class VolumeScan(Scan):
    """A 3D volume. A subclass parses the header and implements `read_voxels`."""

    def __init__(
        self,
        format_name: str,
        shape: tuple[int, ...],
        bytes_per_voxel: int,
        affine: np.ndarray,
        has_orientation: bool = True,
        declared_slice_axis: int | None = None,
    ) -> None:
        """`affine` is the format's default if `has_orientation` is false. `shape` is in stored order."""
        shape = (*shape, 1, 1)
        if (volume_count := np.prod(shape[3:], dtype=float)) != 1:
            raise ValueError(f"it contains {volume_count:.0f} volumes. Save each as a separate file")
        if min(shape) < 1:
            raise ValueError("its header has no valid size")
        if not is_valid_affine(affine):
            raise ValueError("its header has no valid orientation")
        self.stored_shape = shape = shape[:3]
        self.stored_affine = affine
        self.has_orientation = has_orientation
        self.layout = SliceLayout.from_affine(affine, choose_slice_axis(shape, affine, declared_slice_axis))
        width, height, frame_count = (shape[axis] for axis in self.layout.axes)
        # A mask that is cropped to a small tumor may be below MIN_SIDE, so `read_frame` checks that limit.
        check_image_limits(max(width, MIN_SIDE), max(height, MIN_SIDE), frame_count, bytes_per_voxel)
        self.metadata = ScanMetadata(
            format_name,
            frame_count,
            pixel_count=width * height,
            width=width,
            plane=self.layout.plane if has_orientation else "",
            affine=self.layout.orient_affine(affine, shape) if has_orientation else None,
        )

    def read_voxels(self) -> np.ndarray:
        """Return the unscaled voxels in stored order, as [i, j, k] or, in color, as uint8 [i, j, k, 3]."""
        raise NotImplementedError

    def scale_values(self, values: np.ndarray) -> np.ndarray:
        """Convert a part of `voxels` to float32, with the header's scaling and without NaN or infinity."""
        return to_finite_image(values)[..., 0]

    @cached_property
    def voxels(self) -> np.ndarray:
        """The cached result of `read_voxels`."""
        return self.read_voxels()

    def read_frame(self, index: int) -> np.ndarray:
        values = self.layout.orient_voxels(self.voxels)[index]
        check_image_limits(values.shape[1], values.shape[0])
        if values.ndim == 3:
            return drop_redundant_channels(np.ascontiguousarray(values))
        return to_zero_based_image(self.scale_values(values), background=self._background)

    @cached_property
    def _background(self) -> Background | None:
        """The background of a standardized volume, in which one slice may lack the darkest tissue."""
        frames = self.layout.orient_voxels(self.voxels)
        sample = self.scale_values(frames[:, ::_SAMPLE_STEP, ::_SAMPLE_STEP])
        background = find_background(sample) if sample.min() < 0 else None
        if not background or background.black_level == background.value:
            return None
        return background._replace(black_level=min(float(self.scale_values(frame).min()) for frame in frames))
