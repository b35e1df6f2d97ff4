"""Detects two sequences that are plainly not aligned, by comparing the outlines of the head."""

import cv2
import numpy as np

MIN_COVERED_FRACTION = 0.25  # of the reference's head
# The smaller of the two parts of the head that only one sequence shows, as a fraction of the smaller head.
# A shift of 12 mm gives about this much. A skull-stripped brain lies inside its head, and gives none.
MAX_PROTRUSION_WITHIN_SLICES = 0.08
# The same for all slices together. It is higher, because noise or contrast can change one slice's outline.
MAX_PROTRUSION_ACROSS_SLICES = 0.2
_OUTLINE_SIZE = 96  # pixels
_CORNER_INDICES = np.r_[:12, -12:0]  # the rows and columns of the corners, which show the background


def describe_misalignment(reference: np.ndarray, other: np.ndarray) -> str:
    """Return a clause that says how `other` deviates from `reference`, or "" if it may be aligned.

    Both are the same few slices of one grid, as float32 [slice, height, width]. A negative value marks a
    pixel outside the sequence's field of view.
    """
    is_covered = _downscale((other >= 0).astype(np.float32)) > 0.99
    reference_head, other_head = _find_head(reference), _find_head(other)
    if not reference_head.any():
        return ""
    covered_fraction = (reference_head & is_covered).sum() / reference_head.sum()
    if covered_fraction < MIN_COVERED_FRACTION:
        return f"it covers only {covered_fraction:.0%} of the head"
    reference_head, other_head = reference_head & is_covered, other_head & is_covered
    head_area = max(min(reference_head.sum(), other_head.sum()), 1)
    areas = np.array([reference_head & ~other_head, other_head & ~reference_head]).sum((2, 3))  # [2, slice]
    within_slices, across_slices = areas.min(0).sum() / head_area, areas.sum(1).min() / head_area
    if within_slices > MAX_PROTRUSION_WITHIN_SLICES or across_slices > MAX_PROTRUSION_ACROSS_SLICES:
        return f"{across_slices:.0%} of the head lies outside the other's outline"
    return ""


def _downscale(slices: np.ndarray) -> np.ndarray:
    size = (_OUTLINE_SIZE, _OUTLINE_SIZE)
    return np.stack([cv2.resize(pixels, size, interpolation=cv2.INTER_AREA) for pixels in slices])


def _find_head(slices: np.ndarray) -> np.ndarray:
    """Return bool [slice, row, column]: the convex hull of each downscaled slice's bright regions."""
    slices = _downscale(slices.clip(0))
    noise_levels = np.median(slices[:, _CORNER_INDICES][:, :, _CORNER_INDICES], axis=(1, 2))
    hulls = np.zeros(slices.shape, np.uint8)
    for is_bright, hull in zip(slices > slices.mean() + noise_levels[:, None, None], hulls, strict=True):
        without_specks = cv2.morphologyEx(
            is_bright.astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)
        )
        if without_specks.any():
            cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(without_specks)), 1)
    return hulls.astype(bool)
