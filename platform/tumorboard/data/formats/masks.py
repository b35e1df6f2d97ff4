"""Aligns a mask file with the upright slices of its image."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from tumorboard.data.formats.geometry import format_orientation
from tumorboard.data.formats.protocol import Scan
from tumorboard.data.formats.volume import VolumeScan

_GRID_TOLERANCE = 0.5  # voxels, between the corners of two grids that are equal
_MIN_INSIDE_FRACTION = 0.9  # of a resampled mask's foreground, which must lie inside the image


class MaskMismatchError(Exception):
    """The mask does not fit its image. The message continues a sentence that starts with the mask's name."""


def iter_aligned_masks(mask: Scan, image: Scan, frames: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the part of `mask` that covers each of the `frames` of `image`, as [height, width, channels]."""
    if isinstance(mask, VolumeScan) and isinstance(image, VolumeScan):
        if _shares_voxel_grid(mask, image):
            slices = image.layout.orient_voxels(mask.voxels)
            return (_to_mask_image(mask, slices[frame]) for frame in frames)
        return _iter_resampled_masks(mask, image, frames)
    if isinstance(mask, VolumeScan) and image.metadata.affine is not None and not _has_default_affine(mask):
        return _iter_resampled_masks(mask, image, frames)
    return _iter_masks_by_index(mask, image, frames)


def has_real_affine(mask: Scan) -> bool:
    """Return whether `mask` is a volume that can be aligned by position."""
    return isinstance(mask, VolumeScan) and not _has_default_affine(mask)


def _shares_voxel_grid(mask: VolumeScan, image: VolumeScan) -> bool:
    """Return True to pair the stored voxels by index, and False to pair them by position, or raise."""
    has_same_shape = mask.stored_shape == image.stored_shape
    mask_orientation, image_orientation = (format_orientation(scan.stored_affine) for scan in (mask, image))
    if mask.has_orientation and image.has_orientation and _covers_same_voxels(mask, image):
        return has_same_shape and mask_orientation == image_orientation
    # Saving an array without its header loses the affine or the origin, but keeps the voxel order.
    has_lost_affine = _has_default_affine(mask) or _has_default_affine(image)
    has_lost_origin = not (mask.stored_affine[:3, 3].any() and image.stored_affine[:3, 3].any())
    if has_same_shape and (has_lost_affine or (has_lost_origin and mask_orientation == image_orientation)):
        return True
    # A mask of the image's shape was drawn on its grid, so another affine is likelier wrong than shifted.
    is_cropped_or_scaled = sorted(mask.stored_shape) != sorted(image.stored_shape)
    if (
        is_cropped_or_scaled
        and image.has_orientation
        and mask.stored_affine[:3, 3].any()
        and mask.has_orientation
    ):
        return False
    raise MaskMismatchError(
        f"has {_describe_grid(mask)}, but its image has {_describe_grid(image)}, so their alignment is "
        "ambiguous. Save the mask with the size and the affine of its image."
    )


def _has_default_affine(scan: VolumeScan) -> bool:
    """Return whether the affine is missing, or is the identity in RAS or LPS coordinates."""
    return not scan.has_orientation or np.array_equal(np.abs(scan.stored_affine), np.eye(4))


def _covers_same_voxels(mask: VolumeScan, image: VolumeScan) -> bool:
    """Return whether the two grids have the same corners, in any axis order."""
    mask_corners = np.linalg.solve(image.stored_affine, mask.stored_affine) @ _list_corners(mask.stored_shape)
    distances = np.abs(mask_corners[:, :, None] - _list_corners(image.stored_shape)[:, None]).max(0)
    return bool(max(distances.min(0).max(), distances.min(1).max()) < _GRID_TOLERANCE)


def _list_corners(shape: tuple[int, ...]) -> np.ndarray:
    """Return the homogeneous indices [4, 8] of the corner voxels."""
    return np.array(list(product(*((0, length - 1) for length in shape), [1]))).T


def _describe_grid(scan: VolumeScan) -> str:
    origin = ", ".join(f"{coordinate + 0:.4g}" for coordinate in scan.stored_affine[:3, 3])
    size = " x ".join(map(str, scan.stored_shape))
    return f"{size} voxels in the orientation {format_orientation(scan.stored_affine)} at ({origin})"


def _iter_resampled_masks(mask: VolumeScan, image: Scan, frames: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the mask voxel that is nearest to each pixel of `frames`, or 0 outside the mask."""
    assert image.metadata.affine is not None
    image_to_mask = np.linalg.solve(mask.stored_affine, image.metadata.affine)
    height, width = image.read_frame(frames[0]).shape[:2]
    if image.metadata.frame_count > 1:
        _check_foreground_is_inside(mask, image_to_mask, (width, height, image.metadata.frame_count))
    rows, columns = np.indices((height, width))
    for frame in frames:
        pixels = np.stack([columns, rows, np.full_like(rows, frame), np.ones_like(rows)], -1)
        indices = np.rint(pixels @ image_to_mask[:3].T).astype(int)
        is_inside = ((indices >= 0) & (indices < mask.stored_shape)).all(-1)
        if image.metadata.frame_count == 1 and not is_inside.any():
            raise MaskMismatchError(_describe_missing_overlap(mask))
        values = mask.voxels[tuple(np.moveaxis(indices * is_inside[..., None], -1, 0))]
        yield _to_mask_image(mask, values) * is_inside[..., None]


def _check_foreground_is_inside(mask: VolumeScan, image_to_mask: np.ndarray, shape: tuple[int, ...]) -> None:
    indices = np.argwhere(mask.scale_values(mask.voxels) > 0.5)[:, :3]
    mask_to_image = np.linalg.inv(image_to_mask)
    positions = np.rint(indices @ mask_to_image[:3, :3].T + mask_to_image[:3, 3])
    if ((positions >= 0) & (positions < shape)).all(-1).sum() < _MIN_INSIDE_FRACTION * len(indices):
        raise MaskMismatchError(_describe_missing_overlap(mask))


def _describe_missing_overlap(mask: VolumeScan) -> str:
    return (
        f"has {_describe_grid(mask)}, which is outside its image. Save the mask with the affine of its image."
    )


def _to_mask_image(mask: VolumeScan, values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 3 else mask.scale_values(values)[..., None].clip(0)


def _iter_masks_by_index(mask: Scan, image: Scan, frames: Sequence[int]) -> Iterator[np.ndarray]:
    """Pair slices by their index. A mask without geometry was drawn on the image as it is stored."""
    has_same_frames = mask.metadata.frame_count == image.metadata.frame_count
    stored_count = image.metadata.frame_count + len(image.metadata.skipped_frame_kinds)
    if not has_same_frames and mask.metadata.frame_count != stored_count:
        raise MaskMismatchError(
            f"has {mask.metadata.frame_count} slices, but its image has {image.metadata.frame_count}. "
            "A mask must have one slice for each image slice."
        )
    mask_format, image_format = mask.metadata.format.split()[0], image.metadata.format.split()[0]
    if stored_count > 1 and mask_format != image_format:
        raise MaskMismatchError(
            f"is a {mask_format} file, but its volume is a {image_format} file, so their slice "
            f"order may differ. Save the mask as {image_format}."
        )
    mask_frames = {mask.get_stored_index(index): index for index in range(mask.metadata.frame_count)}
    pairs_stored_frames = mask.metadata.affine is None and len(mask_frames) == stored_count
    for frame in frames:
        pixels = mask.read_mask(mask_frames[image.get_stored_index(frame)] if pairs_stored_frames else frame)
        yield pixels if mask.has_orientation else image.orient_pixels(frame, pixels)
