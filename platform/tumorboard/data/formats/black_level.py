"""Finds the value that is black in a slice, because scanner intensities have no fixed zero.

It is the lowest value, except where the slice has padding, or a constant background above its lowest value.
"""

from typing import NamedTuple

import numpy as np

_MAX_UNDECLARED_PADDING = -256  # scanners and converters pad with values such as -1024, -2000 and -32768
_MIN_PADDING_GAP = 0.1  # between the padding and the other values, as a fraction of their range
_MIN_BORDER_FRACTION = 0.4  # of the border pixels, which a constant background must cover
# The total deviation below the background, relative to that above it. It is about 1 after standardization,
# and about 0.01 for the undershoot of spline interpolation.
_MIN_STANDARDIZED_BALANCE = 0.1


class Background(NamedTuple):
    """A constant background, and the value that is black in the rest of the image."""

    value: float
    black_level: float


def to_finite_image(values: np.ndarray) -> np.ndarray:
    """Convert [height, width] `values` to float32 [height, width, 1], replacing NaN and infinity with 0."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.asarray(values, np.float32), posinf=0, neginf=0).clip(-1e30, 1e30)[..., None]


def to_non_negative_image(values: np.ndarray) -> np.ndarray:
    """Apply `to_finite_image` or, if a value is negative, `to_zero_based_image`."""
    image = to_finite_image(values)
    return image if image.min() >= 0 else to_zero_based_image(values)


def to_zero_based_image(
    values: np.ndarray, is_padding: np.ndarray | None = None, background: Background | None = None
) -> np.ndarray:
    """Apply `to_finite_image`, and shift the values so that black is 0.

    Args:
        values: [height, width].
        is_padding: bool [height, width], the pixels that the header declares as padding.
        background: That of the whole volume. By default it is detected in this slice.
    """
    image = to_finite_image(values)
    if is_padding is not None:
        _replace_declared_padding(image[..., 0], is_padding)
    minimum = image.min()
    if minimum <= _MAX_UNDECLARED_PADDING and not background:
        minimum = _find_minimum_above_padding(image, minimum)
        image = np.maximum(image, minimum)
    if minimum < 0 and not background:
        background = find_background(image[..., 0])
    if not background:
        return image - minimum
    image[image == background.value] = background.black_level
    return (image - np.float32(background.black_level)).clip(0)


def find_background(values: np.ndarray) -> Background | None:
    """Return the constant background of finite `values` [..., height, width] if it is not their minimum.

    Standardizing only the head (z-scoring) leaves the background at 0, in the middle of the tissue's range.
    """
    border = np.concatenate([values[..., [0, -1], :].ravel(), values[..., [0, -1]].ravel()])
    levels, counts = np.unique(border, return_counts=True)
    value, minimum = float(levels[counts.argmax()]), float(values.min())
    if counts.max() < _MIN_BORDER_FRACTION * len(border) or value == minimum:
        return None
    deviations = values[values != value].astype(np.float64) - value
    is_standardized = -deviations.clip(max=0).sum() > _MIN_STANDARDIZED_BALANCE * deviations.clip(0).sum()
    return Background(value, minimum if is_standardized else value)


def _replace_declared_padding(image: np.ndarray, is_padding: np.ndarray) -> None:
    """Set the padding in `image` to the lowest other value, in place."""
    content = image[~is_padding]
    if not content.size:
        image[:] = 0
    # Zero padding directly around tissue is the true black, as in a skull-stripped scan.
    elif image[is_padding].any() or content.min() < 0 or _has_dark_background(content):
        image[is_padding] = content.min()


def _find_minimum_above_padding(image: np.ndarray, minimum: np.float32) -> np.float32:
    """Return the black level without `minimum`, if a gap shows that it is padding, and else `minimum`."""
    content = image[image > minimum]
    if not content.size or content.min() - minimum < _MIN_PADDING_GAP * np.ptp(content):
        return minimum
    if _has_dark_background(content):
        return content.min()
    return np.float32(0) if content.min() >= 0 else minimum


def _has_dark_background(values: np.ndarray) -> bool:
    """Return whether a tenth of `values` lie in the lowest twentieth of their range, as air does."""
    minimum, white_level = np.percentile(values, [0, 99.5])
    return bool(np.mean(values <= minimum + 0.05 * (white_level - minimum)) > 0.1)
