"""Chooses the batch size of fine-tuning from the device and the number of images."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tumorboard.models.backbones import Backbone
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.training.distributed import broadcast_from_rank_zero, get_world_size
from tumorboard.training.image_source import ImageSource

MIN_BATCH_SIZE = 16  # a larger batch is no faster per image on a CPU
MAX_BATCH_SIZE_PER_GPU = 128
TARGET_STEPS_PER_EPOCH = 64
MAX_ACTIVATION_FRACTION = 0.3  # of a GPU's memory, which a second fold may share


def choose_batch_size(
    backbone: Backbone, images: ImageSource, image_count: int, device_config: DeviceConfig
) -> int:
    """Return the images per step, over all DDP workers: as many as leave enough steps and fit in memory."""
    if device_config.device == "cpu":
        return MIN_BATCH_SIZE
    pixels = images.read_batch(np.zeros(MIN_BATCH_SIZE // 2, np.int64))
    backbone.requires_grad_()
    with device_config.autocast():
        # The difference cancels the weights, which are also saved.
        large, small = (count_saved_bytes(backbone, batch) for batch in (pixels, pixels[::2]))
    bytes_per_image = (large - small) / (len(pixels) / 2)
    fitting_size = MAX_ACTIVATION_FRACTION * torch.cuda.mem_get_info()[1] / bytes_per_image
    size_per_gpu = min(2 ** int(math.log2(max(fitting_size, 2))), MAX_BATCH_SIZE_PER_GPU)
    return broadcast_from_rank_zero(min(get_useful_batch_size(image_count), size_per_gpu * get_world_size()))


def get_useful_batch_size(image_count: float) -> int:
    """Return the largest batch size that leaves enough steps in an epoch of `image_count` images."""
    return int(max(2 ** round(math.log2(image_count / TARGET_STEPS_PER_EPOCH)), MIN_BATCH_SIZE))


def count_saved_bytes[T](function: Callable[[T], object], argument: T) -> int:
    """Call `function`, and return the bytes of the tensors that it saves for the backward pass."""
    byte_counts = []

    def record_size(tensor: Tensor) -> Tensor:
        byte_counts.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        function(argument)
    return sum(byte_counts)
