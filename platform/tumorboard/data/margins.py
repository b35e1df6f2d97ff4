"""Finds the scan inside a bright margin, as in a figure, a screenshot or a head on a gray background."""

from typing import NamedTuple

import cv2
import numpy as np

_MIN_LEVEL = 0.15  # of the maximum; a darker margin does not affect the crop
_WHITE_LEVEL = 0.85  # of the maximum
_WHITE_TOLERANCE = 0.06  # of the maximum, for compression noise in a white margin
_GRAY_TOLERANCE = 0.005  # less, because tissue has the same intensities as a gray margin
_MIN_UNIFORM_FRACTION = 0.7  # of one side of the image; the rest may be text
_MIN_MARGIN_FRACTION = 0.04  # of the image
_MIN_CONTENT_FRACTION = 0.04
_MIN_CUTOUT_MARGIN_FRACTION = 0.15  # a thinner region around a rounded shape may be the scalp
_MIN_PANEL_OUTLINE = 0.75  # the fraction of its bounding box's outline that a rectangular panel covers
_MAX_CORNER_FRACTION = 0.03  # of the bounding box of a cut-out shape
_MAX_EDGE_LINES = 2  # of a panel, which resampling has blended with the margin


class FramedScan(NamedTuple):
    """The part of an image inside its margin."""

    top: int
    left: int
    pixels: np.ndarray  # with any remaining margin set to black
    is_panel: bool  # whether it is a rectangle with its own dark background, and not a cut-out shape


def remove_margin(image: np.ndarray) -> FramedScan | None:
    """Return the scan inside the bright, uniform margin of `image`, or None if it has no such margin."""
    height, width = image.shape[:2]
    inset = min(height, width) // 100  # skips a frame line
    corners = sorted(max(image[y, x].tolist()) for y in (inset, -1 - inset) for x in (inset, -1 - inset))
    if not corners[-2] or corners[-2] <= _MIN_LEVEL * image[::16, ::16].max():  # a margin has two corners
        return None
    intensity = image.max(-1).astype(np.float32)
    intensity /= intensity.max()
    margin = _find_margin(np.pad(intensity[inset : height - inset, inset : width - inset], inset, "edge"))
    if margin is None:
        return None
    is_margin, level = margin
    is_content = _find_content(is_margin)
    if is_content.mean() < _MIN_CONTENT_FRACTION:
        return None

    left, top, box_width, box_height = cv2.boundingRect(is_content)
    box = np.s_[top : top + box_height, left : left + box_width]
    is_content, intensity = is_content[box].astype(bool), intensity[box]
    pixels = image[box]
    if _get_outline(is_content).mean() >= _MIN_PANEL_OUTLINE:
        edges = [
            _count_bright_lines(side) for side in (intensity, intensity[::-1], intensity.T, intensity.T[::-1])
        ]
        pixels = pixels[edges[0] : box_height - edges[1], edges[2] : box_width - edges[3]]
        has_dark_background = np.mean(intensity < level / 3) > 0.1
        return FramedScan(top + edges[0], left + edges[2], pixels, True) if has_dark_background else None
    # A scan's own background is its darkest part, even if it was brightened.
    has_darker_tissue = np.mean(intensity[is_content] < level * 0.6) > 0.05
    # A saturated scalp that touches the margin cuts off the dark corners, which a cut-out shape lacks.
    has_dark_corners = np.mean(~is_margin[box] & ~is_content) > _MAX_CORNER_FRACTION
    if has_dark_corners or not has_darker_tissue or is_margin.mean() < _MIN_CUTOUT_MARGIN_FRACTION:
        return None
    # At the edge of the image, the margin may be too thin for `_find_margin`.
    is_inside = np.pad(np.ones((height - 2 * inset - 4, width - 2 * inset - 4), bool), inset + 2)[box]
    is_content &= is_inside | (np.abs(intensity - level) > _GRAY_TOLERANCE)
    return FramedScan(top, left, pixels * is_content[..., None], False)


def _find_margin(intensity: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Return the uniform region that covers a side of `intensity` (from 0 to 1), and its level."""
    sides = [intensity[0], intensity[-1], intensity[:, 0], intensity[:, -1]]
    for side in sorted(sides, key=lambda side: -np.median(side)):
        level = float(np.median(side))
        tolerance = _WHITE_TOLERANCE if level >= _WHITE_LEVEL else _GRAY_TOLERANCE
        if level < _MIN_LEVEL or np.mean(np.abs(side - level) <= tolerance) < _MIN_UNIFORM_FRACTION:
            continue
        is_at_level = (np.abs(intensity - level) <= tolerance).astype(np.uint8)
        # The opening stops the margin from leaking into tissue through single pixels.
        is_at_level = cv2.morphologyEx(is_at_level, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
        regions = cv2.connectedComponents(is_at_level, connectivity=4)[1]
        border = _get_outline(regions)
        is_margin = np.isin(regions, border[border > 0])
        if is_margin.mean() >= _MIN_MARGIN_FRACTION:
            return is_margin, level
    return None


def _find_content(is_margin: np.ndarray) -> np.ndarray:
    """Return the large regions outside the margin as uint8, without text, axis ticks or a color bar."""
    kernel_size = min(is_margin.shape) // 60 * 2 + 3
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    is_content = cv2.morphologyEx((~is_margin).astype(np.uint8), cv2.MORPH_OPEN, kernel)
    _, regions, statistics, _ = cv2.connectedComponentsWithStats(is_content)
    areas = statistics[1:, cv2.CC_STAT_AREA]
    return np.isin(regions, 1 + np.flatnonzero(areas >= 0.3 * areas.max(initial=0))).astype(np.uint8)


def _get_outline(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _count_bright_lines(intensity: np.ndarray) -> int:
    """Return how many of the first rows are brighter than the row after `_MAX_EDGE_LINES`."""
    levels = np.median(intensity[: _MAX_EDGE_LINES + 1], axis=1)
    return int(np.argmin(levels > levels[-1] + _WHITE_TOLERANCE))
