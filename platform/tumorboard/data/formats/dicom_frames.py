"""Lists the slices of a DICOM file with their geometry: its frames, or the tiles of a Siemens mosaic."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pydicom

from tumorboard.data.formats.dicom_elements import get_frame_item, get_private_number, get_values, get_vector
from tumorboard.data.formats.dicom_kinds import classify_frame
from tumorboard.data.formats.geometry import LPS_TO_RAS, SliceLayout, get_spacing, is_valid_affine
from tumorboard.data.formats.protocol import MAX_FRAMES, MIN_SIDE
from tumorboard.data.formats.series_kinds import MIN_TIME_POINTS

_MOSAIC_COUNT_ELEMENT = (0x0019, "SIEMENS MR HEADER", 0x0A)
_LPS_DIRECTIONS = {
    "L": (1, 0, 0),
    "R": (-1, 0, 0),
    "P": (0, 1, 0),
    "A": (0, -1, 0),
    "H": (0, 0, 1),
    "F": (0, 0, -1),
}
_POSITION_TOLERANCE = 0.1  # mm


@dataclass(frozen=True)
class DicomFrame:
    """One slice of a DICOM file."""

    stored_index: int
    width: int
    height: int
    top: int = 0  # with `left`, the corner of a mosaic's tile in the stored frame
    left: int = 0
    kind: str = ""  # from `series_kinds`
    echo_time: float = 0
    stored_affine: np.ndarray | None = None  # from (column, row, 0); None without an orientation
    layout: SliceLayout | None = None
    has_position: bool = False

    @property
    def affine(self) -> np.ndarray | None:
        """The affine of the upright slice, or None if its position is unknown."""
        if self.layout is None or self.stored_affine is None or not self.has_position:
            return None
        return self.layout.orient_affine(self.stored_affine, (self.width, self.height, 1))

    def orient_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the stored `pixels` [row, column, channel] upright."""
        if self.layout is None:
            return pixels
        return np.ascontiguousarray(self.layout.orient_voxels(pixels.swapaxes(0, 1)[:, :, None])[0])


def read_frame_header(dataset: pydicom.Dataset, index: int) -> DicomFrame:
    """Return the stored frame `index`, described by its functional groups or else by the file's elements."""

    def get_item(keyword: str) -> pydicom.Dataset:
        return get_frame_item(dataset, index, keyword) or dataset

    frame = DicomFrame(
        index,
        dataset.Columns,
        dataset.Rows,
        kind=classify_frame(dataset, index),
        echo_time=get_item("MREchoSequence").get("EffectiveEchoTime") or 0,
    )
    directions = _read_directions(get_item("PlaneOrientationSequence"))
    if directions is None:
        return frame
    position_item = get_frame_item(dataset, index, "PlanePositionSequence")
    origin = get_vector(position_item or dataset, "ImagePositionPatient", 3)
    affine = np.eye(4)
    affine[:3, :3] = np.column_stack([*directions, np.cross(*directions)])
    affine[:3, :3] *= _read_spacing(get_item("PixelMeasuresSequence"))
    affine[:3, 3] = 0 if origin is None else origin
    affine = LPS_TO_RAS @ affine
    if not is_valid_affine(affine):
        return frame
    # The file's own position is that of its first frame only.
    has_position = origin is not None and (position_item is not None or index == 0)
    layout = SliceLayout.from_affine(affine, 2)
    return replace(frame, stored_affine=affine, layout=layout, has_position=has_position)


def split_mosaic(
    dataset: pydicom.Dataset, mosaic: DicomFrame, read_pixels: Callable[[], np.ndarray]
) -> list[DicomFrame]:
    """Return the tiles of `mosaic`, or none if their number is unknown. `read_pixels` decodes the mosaic."""
    csa_count, csa_normal = _read_csa_header(dataset)
    tile_count = int(get_private_number(dataset, *_MOSAIC_COUNT_ELEMENT)) or csa_count
    grid_size = math.ceil(math.sqrt(tile_count)) or _infer_grid_size(dataset)
    if not 0 < grid_size**2 <= MAX_FRAMES or min(mosaic.width, mosaic.height) < MIN_SIDE * grid_size:
        return []
    width, height = mosaic.width // grid_size, mosaic.height // grid_size
    corners = [(row * height, column * width) for row in range(grid_size) for column in range(grid_size)]
    if not tile_count:  # the unused tiles at the end are zero
        pixels, tile_count = read_pixels(), 1
        for index, (top, left) in enumerate(corners):
            if pixels[top : top + height, left : left + width].any():
                tile_count = index + 1

    tiles = []
    for index, (top, left) in enumerate(corners[:tile_count]):
        affine = mosaic.stored_affine
        if affine is not None:
            is_descending = csa_normal is not None and (LPS_TO_RAS[:3, :3] @ csa_normal) @ affine[:3, 2] < 0
            # The stated position is the corner of an image of the mosaic's size around the first slice.
            offset = [
                (mosaic.width - width) / 2,
                (mosaic.height - height) / 2,
                -index if is_descending else index,
            ]
            affine = np.column_stack([affine[:, :3], affine @ [*offset, 1]])
        tiles.append(replace(mosaic, width=width, height=height, top=top, left=left, stored_affine=affine))
    return tiles


def sort_frames(frames: list[DicomFrame]) -> list[DicomFrame]:
    """Sort `frames` by echo, plane and position. Without positions, they keep their stored order."""
    if len(frames) == 1 or not all(frame.has_position for frame in frames):
        return frames
    return sorted(frames, key=_get_sort_key)


def compute_position(frame: DicomFrame) -> float | None:
    """Return the offset of `frame` along its normal in mm, or None if it is unknown."""
    affine = frame.affine
    return None if affine is None else float(affine[:3, 2] @ affine[:3, 3] / get_spacing(affine)[2])


def compute_stack_affine(frames: Sequence[DicomFrame]) -> np.ndarray | None:
    """Return the affine of sorted `frames`, or None unless they are parallel and evenly spaced."""
    affines = [affine for frame in frames if (affine := frame.affine) is not None]
    if len(affines) < len(frames):
        return None
    stack_affine = affines[0]
    if len(frames) == 1:
        return stack_affine
    stack_affine[:, 2] = (affines[-1][:, 3] - affines[0][:, 3]) / (len(frames) - 1)
    is_regular = all(
        np.allclose(affine[:, :2], stack_affine[:, :2], atol=1e-3)
        and np.allclose(affine[:, 3], stack_affine @ [0, 0, index, 1], atol=_POSITION_TOLERANCE)
        for index, affine in enumerate(affines)
    )
    return stack_affine if is_regular and is_valid_affine(stack_affine) else None


def has_time_points(dataset: pydicom.Dataset, frames: Sequence[DicomFrame]) -> bool:
    """Return whether `frames` show the same positions at `MIN_TIME_POINTS` or more times."""
    if len(frames) < MIN_TIME_POINTS:
        return False
    contents = (get_frame_item(dataset, frame.stored_index, "FrameContentSequence") for frame in frames)
    time_points = {content.get("TemporalPositionIndex") for content in contents if content}
    counts = Counter((frame.kind, _get_sort_key(frame)) for frame in frames if frame.has_position)
    repeats_positions = len(counts) > 1 and min(counts.values()) >= MIN_TIME_POINTS
    return repeats_positions or len(time_points) >= MIN_TIME_POINTS


def _get_sort_key(frame: DicomFrame) -> tuple[float, int, float]:
    assert frame.stored_affine is not None
    plane = int(np.abs(frame.stored_affine[:3, 2]).argmax())
    return frame.echo_time, plane, round(compute_position(frame) or 0, 2)


def _read_directions(item: pydicom.Dataset) -> np.ndarray | None:
    """Return [2, 3]: the LPS directions in which the column index and the row index increase."""
    if (cosines := get_vector(item, "ImageOrientationPatient", 6)) is not None:
        return cosines.reshape(2, 3)
    letters = [str(value)[:1] for value in get_values(item, "PatientOrientation")]
    if len(letters) == 2 and all(letter in _LPS_DIRECTIONS for letter in letters):
        return np.array([_LPS_DIRECTIONS[letter] for letter in letters], float)
    return None


def _read_spacing(item: pydicom.Dataset) -> np.ndarray:
    """Return the distances between columns, rows and slices in mm. An unknown distance is 1."""
    spacing = np.ones(3)
    if (pixel_spacing := get_vector(item, "PixelSpacing", 2)) is not None:
        spacing[:2] = pixel_spacing[::-1]
    for keyword in ("SpacingBetweenSlices", "SliceThickness"):
        if (distance := get_vector(item, keyword, 1)) is not None:
            spacing[2] = distance[0]
            break
    return np.where(spacing == 0, 1, np.abs(spacing))


def _read_csa_header(dataset: pydicom.Dataset) -> tuple[int, Any]:
    """Return the tile count and the LPS slice normal in Siemens' private header, or (0, None)."""
    warnings.filterwarnings("ignore", "The DICOM readers are highly experimental")
    from nibabel.nicom import csareader

    with suppress(Exception):  # anonymizers remove or overwrite parts of this header
        header = csareader.get_csa_header(dataset)
        return int(csareader.get_n_mosaic(header) or 0), csareader.get_slice_normal(header)
    return 0, None


def _infer_grid_size(dataset: pydicom.Dataset) -> int:
    """Return the number of tiles on each side according to AcquisitionMatrix, or 0 if it does not fit."""
    tile_side = max(get_values(dataset, "AcquisitionMatrix"), default=0)
    mosaic_side = max(dataset.Rows, dataset.Columns)
    return mosaic_side // tile_side if tile_side and mosaic_side % tile_side == 0 else 0
