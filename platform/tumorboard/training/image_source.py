"""The images that a backbone is fine-tuned on, at its input size and on its device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tumorboard.models.backbones import create_input_tensor
from tumorboard.runtimes.device import DeviceConfig, copy_to_device
from tumorboard.training.feature_store import split_into_batches

ImageReader = Callable[[np.ndarray], np.ndarray]  # image indices to preprocessed images


class ImageSource:
    """Keeps all images in GPU memory if they fit. Otherwise it reads and resizes each batch on demand."""

    def __init__(
        self, read_images: ImageReader, image_count: int, size: int, device_config: DeviceConfig
    ) -> None:
        self._read_images, self.size, self._device = read_images, size, device_config.device
        self._pixels: Tensor | None = None
        if device_config.can_keep_on_gpu(image_count * self.read_batch(np.arange(1)).nbytes):
            self._pixels = torch.cat([*map(self.read_batch, split_into_batches(np.arange(image_count)))])

    @property
    def is_on_gpu(self) -> bool:
        return self._pixels is not None

    def read_batch(self, indices: np.ndarray) -> Tensor:
        """Return the images at `indices` as uint8 [image, size, size, channel]. It is thread-safe."""
        if self._pixels is not None:
            return self._pixels[copy_to_device(indices, self._device)]
        return copy_to_device(create_input_tensor(self.size, self._read_images(indices)), self._device)
