"""Turns stored voxels into upright slices, identically for every format.

An affine is a [4, 4] matrix from voxel indices to RAS millimeters, in which the coordinates increase towards
the patient's right, anterior and superior. An upright slice has anterior or superior at the top, and the
patient's left or back on the right. Slices are numbered from the left, the back or the feet.
"""

from typing import NamedTuple

import numpy as np

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])  # DICOM and ITK use LPS coordinates

_PLANES = ("sagittal", "coronal", "axial")  # by the RAS axis of their normal
_AXIAL_AXIS = _PLANES.index("axial")
_SPACING_TOLERANCE = 0.01  # relative
_MATRIX_SIZE_MULTIPLE = 16  # of the usual acquisition matrices, such as 240 and 256


class SliceLayout(NamedTuple):
    """The stored axes that become the column, row and frame of upright slices, and which are reversed."""

    axes: tuple[int, int, int]
    is_reversed: tuple[bool, bool, bool]
    plane: str

    @classmethod
    def from_affine(cls, affine: np.ndarray, slice_axis: int) -> SliceLayout:
        """Return the layout for slices across the stored `slice_axis`, in the nearest anatomical plane."""
        directions = affine[:3, :3] / get_spacing(affine)
        column_axis, row_axis = (axis for axis in range(3) if axis != slice_axis)
        normal_axis = int(np.abs(np.cross(directions[:, column_axis], directions[:, row_axis])).argmax())
        horizontal, vertical = (axis for axis in range(3) if axis != normal_axis)
        alignment = np.abs(directions[np.ix_([horizontal, vertical], [column_axis, row_axis])])
        if alignment[::-1].trace() > alignment.trace():
            column_axis, row_axis = row_axis, column_axis
        return cls(
            (column_axis, row_axis, slice_axis),
            (
                bool(directions[horizontal, column_axis] > 0),
                bool(directions[vertical, row_axis] > 0),
                bool(directions[normal_axis, slice_axis] < 0),
            ),
            _PLANES[normal_axis],
        )

    def orient_voxels(self, voxels: np.ndarray) -> np.ndarray:
        """Return a view of the stored `voxels` [i, j, k, ...] as upright [frame, row, column, ...]."""
        steps = tuple(np.s_[::-1] if is_reversed else np.s_[:] for is_reversed in self.is_reversed[::-1])
        return np.moveaxis(voxels, self.axes[::-1], (0, 1, 2))[steps]

    def orient_affine(self, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return the affine of the upright (column, row, frame), given the stored `affine` and `shape`."""
        upright = affine[:, [*self.axes, 3]].astype(float)
        for index, (axis, is_reversed) in enumerate(zip(self.axes, self.is_reversed, strict=True)):
            if is_reversed:
                upright[:, 3] += upright[:, index] * (shape[axis] - 1)
                upright[:, index] *= -1
        return upright


def get_spacing(affine: np.ndarray) -> np.ndarray:
    """Return the voxel size along each of the three axes, in mm."""
    return np.linalg.norm(affine[:3, :3], axis=0)


def is_valid_affine(affine: np.ndarray) -> bool:
    """Return whether `affine` is finite and its axes are independent."""
    with np.errstate(all="ignore"):
        return bool(
            np.isfinite(affine).all() and abs(np.linalg.det(affine[:3, :3] / get_spacing(affine))) > 0.01
        )


def format_orientation(affine: np.ndarray) -> str:
    """Return the direction in which each axis increases, such as "LPS"."""
    world_axes = np.abs(affine[:3, :3]).argmax(0)
    return "".join(
        ("RAS" if affine[world_axis, axis] > 0 else "LPI")[world_axis]
        for axis, world_axis in enumerate(world_axes)
    )


def choose_slice_axis(shape: tuple[int, ...], affine: np.ndarray, declared_axis: int | None = None) -> int:
    """Return the stored axis across which the scanner acquired the slices, or else the axial one.

    A DICOM series always has the acquired slices, so this choice makes a converted volume equal to it.
    `declared_axis` is the slice axis that the header names, if any.
    """
    lengths, spacing = np.array(shape), get_spacing(affine)
    shortest_axis = 2 - int(lengths[::-1].argmin())
    if lengths.min() == 1:
        return shortest_axis
    # Reorienting tools often leave the declared axis unchanged, so thick voxels take precedence.
    if spacing.max() > 1.5 * np.median(spacing):
        return int(spacing.argmax())
    if declared_axis is not None:
        return declared_axis
    if lengths.min() < np.median(lengths) / 2:
        return shortest_axis
    # Acquired slices have square pixels, and usually a square matrix.
    has_other_spacing = np.abs(spacing / np.median(spacing) - 1) > _SPACING_TOLERANCE
    if has_other_spacing.sum() == 1:
        return int(has_other_spacing.argmax())
    first_side, second_side = np.delete(lengths, shortest_axis)
    is_square_matrix = first_side == second_side and first_side % _MATRIX_SIZE_MULTIPLE == 0
    # A converter that does not reorient stores the acquired slices along the last axis.
    if lengths.min() < min(first_side, second_side) and (is_square_matrix or shortest_axis == 2):
        return shortest_axis
    return int(np.abs(affine[_AXIAL_AXIS, :3] / spacing).argmax())
