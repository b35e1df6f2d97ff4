"""Reads JPEG, PNG, TIFF, BMP, WebP, GIF and AVIF with Pillow."""

import warnings
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from tumorboard.data.formats.black_level import to_non_negative_image
from tumorboard.data.formats.protocol import (
    MAX_FRAMES,
    Scan,
    ScanMetadata,
    check_image_limits,
    drop_redundant_channels,
)

PILLOW_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "AVIF")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
_TIFF_SUBFILE_TYPE_TAG = 254
_TIFF_PREVIEW_FLAG = 1

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is stricter


class RasterScan(Scan):
    """A raster image. A multi-page TIFF is a volume with one slice per page."""

    def __init__(self, file: IO[bytes]) -> None:
        self._image = image = Image.open(file, formats=PILLOW_FORMATS)
        # MPO is a camera's JPEG, whose additional frames are only previews.
        if image.format not in ("TIFF", "MPO") and getattr(image, "is_animated", False):
            raise ValueError("it is an animation. Save each slice as a separate file")
        pixel_counts = (
            _count_page_pixels(image) if image.format == "TIFF" else {0: image.width * image.height}
        )
        self._pages = list(pixel_counts)
        check_image_limits(*image.size, frame_count=len(self._pages), bytes_per_pixel=len(image.getbands()))
        self.metadata = ScanMetadata(
            format=f"{image.format} {image.mode}",
            frame_count=len(self._pages),
            pixel_count=max(pixel_counts.values()),
        )

    def read_frame(self, index: int) -> np.ndarray:
        """Return page `index` with its EXIF rotation applied and any transparency composited on black."""
        self._image.seek(self._pages[index])
        check_image_limits(*self._image.size)  # the pages of a TIFF may differ in size
        image = ImageOps.exif_transpose(self._image)
        if image.mode.startswith(("I", "F")):  # more than 8 bits, which `convert` would clip to white
            return to_non_negative_image(np.asarray(image))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
        if image.mode in ("L", "1"):
            return np.asarray(image.convert("L"))[..., None]
        return drop_redundant_channels(np.asarray(image.convert("RGB")))

    def read_mask(self, index: int) -> np.ndarray:
        """Return page `index`, without the faint artifacts of lossy compression."""
        pixels = self.read_frame(index)
        return pixels * (pixels > pixels.max() / 8) if self._image.format in _LOSSY_FORMATS else pixels


def _count_page_pixels(tiff: Image.Image) -> dict[int, int]:
    """Return the pixel count by page index, skipping previews and stopping just beyond `MAX_FRAMES`."""
    pixel_counts = {0: tiff.width * tiff.height}
    for page in range(1, MAX_FRAMES + 1):
        try:
            tiff.seek(page)
        except EOFError:
            break
        if not tiff.getexif().get(_TIFF_SUBFILE_TYPE_TAG, 0) & _TIFF_PREVIEW_FLAG:
            pixel_counts[page] = tiff.width * tiff.height
    tiff.seek(0)
    return pixel_counts
