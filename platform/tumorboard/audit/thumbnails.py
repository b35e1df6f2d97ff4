"""The grayscale thumbnails that the audit compares, and the filter that extracts their fine detail."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched, chain

import cv2
import numpy as np

from tumorboard.data.dataset import ImageView
from tumorboard.data.parallel import TaskMapper, map_in_threads
from tumorboard.data.preprocessing import Preprocessor, convert_channels

THUMBNAIL_SIZE = 96
BLANK_STD_THRESHOLD = 1.5  # gray levels out of 255; an image with a lower standard deviation is blank
THUMBNAILS_PER_TASK = 256


def get_thumbnail_view(crop_to_head: bool) -> ImageView:
    """Return the view that computes and caches the thumbnail of every image."""
    return ImageView(
        (1, crop_to_head),
        (THUMBNAIL_SIZE, THUMBNAIL_SIZE),
        np.uint8,
        lambda decoded: create_thumbnail(decoded.image, crop_to_head),
    )


def create_thumbnail(image: np.ndarray, crop_to_head: bool = True) -> np.ndarray:
    """Convert `image` [height, width, channel] to a square uint8 thumbnail, all zero if it is blank."""
    gray = convert_channels(image, 1)[..., 0]
    if min(gray.shape) >= 2 * THUMBNAIL_SIZE:
        gray = cv2.medianBlur(gray, 3)  # removes salt-and-pepper noise
    gray = gray.astype(np.float32)[..., None]
    coarse = downsample_image(gray, 32)
    scale_to_255 = 1 if image.dtype == np.uint8 else 255 / max(float(gray.max()), 1e-30)
    if coarse.std() * scale_to_255 < BLANK_STD_THRESHOLD:
        return np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
    # Subtracting about the 5th percentile makes the background of a brightened duplicate black again.
    gray -= np.partition(coarse, 50, axis=None)[50]
    return Preprocessor(THUMBNAIL_SIZE, 1, crop_to_head)(np.maximum(gray, 0, out=gray))[0][..., 0]


def map_thumbnails[Result](
    function: Callable[[np.ndarray], Result],
    thumbnails: np.ndarray,
    rows: Sequence[int],
    map_tasks: TaskMapper | None = None,
) -> list[Result]:
    """Return `function(thumbnails[row])` for each of `rows`, from `map_tasks` or else from local threads."""
    if not map_tasks:
        return map_in_threads(lambda row: function(thumbnails[row]), rows)
    tasks = (
        partial(map_thumbnails, function, np.asarray(thumbnails[list(batch)]), range(len(batch)))
        for batch in batched(rows, THUMBNAILS_PER_TASK, strict=False)
    )
    return list(chain.from_iterable(map_tasks(tasks)))


def extract_fine_detail(image: np.ndarray, noise_floor: float = 2) -> np.ndarray:
    """High-pass filter a float `image` and normalize its local contrast.

    Without the normalization, the edge of the skull alone would make any two heads correlate. Contrast well
    below `noise_floor` gray levels is not amplified.
    """
    detail = image - cv2.GaussianBlur(image, (0, 0), 1.5)
    return detail / (np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), 1.5)) + noise_floor)


def downsample_image(image: np.ndarray, size: int) -> np.ndarray:
    """Resize a grayscale `image` to float32 [size, size] by area averaging."""
    return cv2.resize(image.astype(np.float32), (size, size), interpolation=cv2.INTER_AREA)
