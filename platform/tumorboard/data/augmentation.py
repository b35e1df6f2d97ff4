"""The augmentation settings, and the transforms behind the cached views of frozen members."""

import os
import threading
from typing import Any

import numpy as np
from pydantic import Field

from tumorboard.settings import Settings


class Augmentation(Settings):
    """The `augmentation` settings of a search space. Each number is the limit of a random range."""

    flip: bool = True  # horizontal
    vertical_flip: bool = False
    rotation: float = Field(12, ge=0, le=180)  # degrees in either direction
    shift: float = Field(0.06, ge=0, lt=1)  # fraction of the side length
    zoom: float = Field(0.1, ge=0, lt=1)  # the scale is drawn from 1 - zoom to 1 + zoom
    crop: float = Field(1, gt=0, le=1)  # minimum fraction of the area to keep; 1 disables cropping
    gamma: float = Field(0.25, ge=0, lt=1)  # the exponent is drawn from about 1 - gamma to 1 + gamma
    brightness: float = Field(0, ge=0, lt=1)  # maximum relative change
    contrast: float = Field(0, ge=0, lt=1)  # maximum relative change
    bias_field: float = Field(0, ge=0, le=1)  # maximum coefficient of the logarithm's quadratic polynomial
    blur: float = Field(0, ge=0, le=0.1)  # maximum standard deviation, as a fraction of the side length
    resolution: float = Field(1, gt=0, le=1)  # minimum fraction of the spatial frequencies to keep
    noise: float = Field(0, ge=0, le=1)  # maximum standard deviation, as a fraction of white

    @property
    def has_scanner_effects(self) -> bool:
        """Whether any transform simulates another scanner. `Augmenter` does not apply these."""
        return bool(self.bias_field or self.blur or self.noise or self.resolution < 1)


class Augmenter:
    """Applies a different random transform to each image of a batch."""

    def __init__(self, settings: Augmentation) -> None:
        self._settings = settings
        # An albumentations transform holds its random state, so threads cannot share one.
        self._thread_state = threading.local()

    def __call__(self, batch: np.ndarray, seed: int) -> np.ndarray:
        """Return an augmented copy of `batch`, which is uint8 [count, size, size, channels].

        The same `seed` gives the same result on any thread.
        """
        if not hasattr(self._thread_state, "transform"):
            self._thread_state.transform = _build_transform(self._settings, size=batch.shape[1])
        transform = self._thread_state.transform
        transform.set_random_seed(seed)
        return np.stack([transform(image=image)["image"] for image in batch])


def _build_transform(settings: Augmentation, size: int) -> Any:
    """Return the `albumentations.Compose` for images of `size` x `size` pixels."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # otherwise the import queries PyPI for a newer version
    import albumentations  # imported lazily because it imports torch

    transforms = [
        albumentations.HorizontalFlip(p=0.5 * settings.flip),
        albumentations.Affine(
            scale=(1 - settings.zoom, 1 + settings.zoom),
            rotate=(-settings.rotation, settings.rotation),
            translate_percent=(-settings.shift, settings.shift),
            p=0.8,
        ),
        albumentations.RandomGamma((100 - 99 * settings.gamma, 100 + 99 * settings.gamma)),
    ]
    if settings.vertical_flip:
        transforms.append(albumentations.VerticalFlip())
    if settings.crop < 1:
        transforms.append(albumentations.RandomResizedCrop((size, size), scale=(settings.crop, 1)))
    if settings.brightness or settings.contrast:
        transforms.append(
            albumentations.ColorJitter(settings.brightness, settings.contrast, saturation=0, hue=0, p=0.8)
        )
    return albumentations.Compose(transforms, strict=True)
