"""Crops an image to the head, resizes it and scales its intensity.

Images are [height, width, channels] with 1 or 3 channels, as `Scan.read_frame` returns them. After changing
any output of this module, increment `dataset.PIXELS_VERSION`.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from tumorboard.data.margins import remove_margin

MASK_SIZE = 56  # side length of a preprocessed mask
_WHITE_PERCENTILE = 99.5
_DETECTION_SIZE = 128  # side length of the downscaled image in which the head is located
_LABEL_TOLERANCE = 0.01  # scaled integer storage changes a label by less than this


class BoundingBox(NamedTuple):
    """A rectangle in pixel coordinates. `bottom` and `right` are exclusive."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The index that crops an image to this box: `image[box.slices]`."""
        return slice(self.top, self.bottom), slice(self.left, self.right)


class Preprocessor(NamedTuple):
    """Converts decoded images to the input of the backbones, identically in training and in prediction."""

    size: int
    channels: int
    # False for images other than head scans, in which scale, position and brightness may identify the class.
    crop_to_head: bool

    def __call__(self, image: np.ndarray) -> tuple[np.ndarray, BoundingBox]:
        """Return the image as uint8 [size, size, channels], and the region of `image` that it shows."""
        if self.crop_to_head:
            pixels, box = preprocess_head(image, self.size)
        else:
            pixels, box = resize_image(image, self.size), self.find_crop_box(image)
        if pixels.dtype != np.uint8:
            pixels = scale_to_uint8(pixels)
        return convert_channels(pixels, self.channels), box

    def find_crop_box(self, image: np.ndarray) -> BoundingBox:
        """Return the region of `image` that preprocessing keeps."""
        return (
            find_head_box(image) if self.crop_to_head else BoundingBox(0, image.shape[0], 0, image.shape[1])
        )


def find_head_box(image: np.ndarray) -> BoundingBox:
    """Return the box around the head in `image`, or the whole image if there is none."""
    return _crop_to_head(image)[1]


def _crop_to_head(image: np.ndarray) -> tuple[np.ndarray, BoundingBox]:
    """Return the head without any bright margin, and its box in `image`."""
    top, left, pixels, _ = remove_margin(image) or (0, 0, image, False)
    box = _find_bright_box(pixels)
    return pixels[box.slices], BoundingBox(top + box.top, top + box.bottom, left + box.left, left + box.right)


def _find_bright_box(image: np.ndarray) -> BoundingBox:
    """Return the box around all large bright regions, or the whole image if there is none.

    Specks and burned-in text on the dark background are too small or too thin to count.
    """
    height, width = image.shape[:2]
    intensity = cv2.GaussianBlur(resize_image(image.astype(np.float32), _DETECTION_SIZE).max(-1), (5, 5), 0)
    foreground = (intensity > 0.12 * _compute_white_percentile(intensity)).astype(np.uint8)
    foreground = cv2.morphologyEx(foreground, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    regions = cv2.connectedComponentsWithStats(foreground)[2][1:]  # row 0 is the background
    areas = regions[:, cv2.CC_STAT_AREA]
    if not len(regions) or areas.max() < 0.02 * _DETECTION_SIZE**2:
        return BoundingBox(0, height, 0, width)
    lefts, tops, widths, heights, _ = regions[areas >= 0.1 * areas.max()].T
    return BoundingBox(
        top=int(tops.min()) * height // _DETECTION_SIZE,
        bottom=math.ceil(int((tops + heights).max()) * height / _DETECTION_SIZE),
        left=int(lefts.min()) * width // _DETECTION_SIZE,
        right=math.ceil(int((lefts + widths).max()) * width / _DETECTION_SIZE),
    )


def preprocess_head(image: np.ndarray, size: int) -> tuple[np.ndarray, BoundingBox]:
    """Return the cropped, intensity-scaled head as uint8 [size, size, channels], and its box in `image`."""
    head, box = _crop_to_head(image)
    return scale_to_uint8(resize_image(head.astype(np.float32), size)), box


def is_head_scan(image: np.ndarray) -> bool:
    """Return whether `image` shows one large, rounded region with internal structure on a dark background.

    Its channels may be three MRI sequences. Photographs, such as those of a retina, are not head scans.
    """
    framed = remove_margin(image)
    if framed and framed.is_panel:
        image = framed.pixels
    pixels, box = preprocess_head(image, 32)
    if is_color_image(pixels) and (_has_photographic_color(pixels) or (framed and not framed.is_panel)):
        return False
    intensity = pixels.mean(-1)
    is_large = (box.bottom - box.top) * (box.right - box.left) > 0.15 * image.shape[0] * image.shape[1]
    corners = np.sort(intensity[::31, ::31], axis=None)
    is_rounded = corners[1] < 32  # at least two corners of the crop are dark
    center = intensity[8:24, 8:24]
    return bool(is_large and is_rounded and np.median(center) > 24 and center.std() > 5)


def _has_photographic_color(pixels: np.ndarray) -> bool:
    """Return whether the center of `pixels` [32, 32, 3] is red like tissue, or has a saturated color."""
    red, green, blue = means = pixels[8:24, 8:24].mean((0, 1))
    return bool((red > 1.3 * green and red > 1.6 * blue) or means.min() < 0.2 * means.max())


def preprocess_mask(mask: np.ndarray, box: BoundingBox) -> np.ndarray:
    """Crop `mask` to `box`, and return each cell's covered fraction, times 254, as uint8 [MASK_SIZE] * 2."""
    is_covered = threshold_mask(mask)[box.slices]
    coverage = resize_image(is_covered[..., None].astype(np.float32), MASK_SIZE)[..., 0]
    return np.ceil(coverage * 254).astype(np.uint8)


def threshold_mask(mask: np.ndarray) -> np.ndarray:
    """Return bool [height, width]: whether each pixel of a decoded mask is foreground."""
    intensity = mask.max(-1)
    levels = np.unique(intensity[intensity > _LABEL_TOLERANCE])
    maximum = float(levels.max(initial=0))
    are_integers = np.allclose(levels, levels.round(), rtol=0, atol=_LABEL_TOLERANCE)
    # Compression or resizing spreads the white of an 8-bit mask over many levels, and adds dark artifacts.
    is_degraded = 64 <= maximum <= 255 and np.sum(levels > maximum * 7 / 8) > 1
    return intensity > (0.5 if are_integers and not is_degraded else maximum / 8)


def blur_image(pixels: np.ndarray) -> np.ndarray:
    """Blur a preprocessed image until no structure smaller than the head remains."""
    return resize_image(cv2.GaussianBlur(resize_image(pixels, 32), (0, 0), 3), len(pixels))


def compute_white_level(image: np.ndarray) -> float:
    """Return the positive value that `scale_to_uint8` maps to 255."""
    return float(_compute_white_percentile(image)) or float(image.max()) or 1.0


def _compute_white_percentile(image: np.ndarray) -> np.floating:
    """Return `np.percentile(image, _WHITE_PERCENTILE)`, whose partition at several indices is much slower."""
    index, fraction = divmod((image.size - 1) * (_WHITE_PERCENTILE / 100), 1)
    brightest = np.sort(np.partition(image, int(index), axis=None)[int(index) :])
    low, high = brightest[[0, min(1, len(brightest) - 1)]].astype(np.result_type(image, 1.0))
    return low + (high - low) * fraction if fraction < 0.5 else high - (high - low) * (1 - fraction)


def scale_to_uint8(image: np.ndarray) -> np.ndarray:
    """Scale `image` linearly so that 0 stays black and its 99.5th percentile becomes 255."""
    white_level = compute_white_level(image)

    def scale_values(values: np.ndarray) -> np.ndarray:
        return (np.clip(values / white_level, 0, 1) * 255).round().astype(np.uint8)

    if image.dtype == np.uint8:
        return scale_values(np.arange(256))[image]  # a lookup table avoids a float copy of the image
    return scale_values(image)


def resize_image(image: np.ndarray, size: int) -> np.ndarray:
    """Return `image` as [size, size, channels], without preserving the aspect ratio."""
    is_downscaling = image.shape[0] >= size and image.shape[1] >= size
    interpolation = cv2.INTER_AREA if is_downscaling else cv2.INTER_LINEAR
    return cv2.resize(image, (size, size), interpolation=interpolation).reshape(size, size, -1)


def is_color_image(pixels: np.ndarray) -> bool:
    """Return whether uint8 `pixels` have more color than the tint that compression leaves on a gray scan."""
    return pixels.shape[-1] == 3 and float(np.ptp(pixels, axis=-1).mean()) > 4


def convert_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Convert `pixels` to grayscale if `channels` is 1, or to RGB if it is 3."""
    if pixels.shape[-1] == channels:
        return pixels
    if channels == 3:
        return np.repeat(pixels, 3, axis=-1)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
