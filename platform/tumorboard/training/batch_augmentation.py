"""Augments whole batches with tensor operations, on the training device.

The random parameters are drawn on the host and applied without any data-dependent branch, so the operations
can be part of a CUDA graph. Images are float [image, channel, row, column], from 0 to 1.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tumorboard.data.augmentation import Augmentation

AFFINE_PROBABILITY = 0.8
COLOR_PROBABILITY = 0.8
EFFECT_PROBABILITY = 0.5  # of gamma and of each scanner effect
MAX_CROP_ASPECT_RATIO = 4 / 3
BIAS_TERM_COUNT = 5  # of a quadratic polynomial in two coordinates, without its constant


class _Parameters(NamedTuple):
    """The columns of the array from `draw_parameters`, shaped to broadcast against images."""

    affine: Tensor  # maps output coordinates to input coordinates
    bias: Tensor
    gamma: Tensor
    brightness: Tensor
    contrast: Tensor
    blur: Tensor
    resolution: Tensor
    noise: Tensor

    @classmethod
    def from_tensor(cls, parameters: Tensor) -> _Parameters:
        affine, bias, scalars = parameters.split([6, BIAS_TERM_COUNT, 6], 1)
        return cls(affine.unflatten(1, (2, 3)), bias, *scalars.T[..., None, None, None])


def draw_parameters(settings: Augmentation, image_count: int, generator: np.random.Generator) -> np.ndarray:
    """Return one float32 row of random parameters per image."""

    def draw(low: float, high: float, probability: float, column_count: int = 1) -> np.ndarray:
        is_applied = generator.random((image_count, 1)) < probability
        return is_applied * generator.uniform(low, high, (image_count, column_count))

    columns = [
        _draw_affine_matrices(settings, image_count, generator).reshape(image_count, 6),
        draw(-settings.bias_field, settings.bias_field, EFFECT_PROBABILITY, BIAS_TERM_COUNT),
        1 + draw(-settings.gamma, settings.gamma, EFFECT_PROBABILITY),
        1 + draw(-settings.brightness, settings.brightness, COLOR_PROBABILITY),
        1 + draw(-settings.contrast, settings.contrast, COLOR_PROBABILITY),
        draw(0, settings.blur, EFFECT_PROBABILITY),
        1 - draw(0, 1 - settings.resolution, EFFECT_PROBABILITY),
        draw(0, settings.noise, EFFECT_PROBABILITY),
    ]
    return np.hstack(columns, dtype=np.float32)


def augment_pixels(settings: Augmentation, pixels: Tensor, parameters: Tensor) -> Tensor:
    """Return float32 values from 0 to 255 for uint8 [image, row, column, channel] `pixels`."""
    values = _Parameters.from_tensor(parameters)
    with torch.autocast(pixels.device.type, enabled=False):
        images = _warp_images(pixels.permute(0, 3, 1, 2) / 255, values.affine)
        images = images.clamp(0, 1) ** values.gamma * values.brightness
        images = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, values.contrast)
        return 255 * _simulate_scanner(settings, images.clamp(0, 1), values).permute(0, 2, 3, 1)


def augment_masks(masks: Tensor, parameters: Tensor) -> Tensor:
    """Apply the geometric part of `parameters` to [image, row, column] `masks`, and return float32."""
    with torch.autocast(masks.device.type, enabled=False):
        return _warp_images(masks[:, None].float(), _Parameters.from_tensor(parameters).affine)[:, 0]


def apply_scanner_effects(settings: Augmentation, pixels: np.ndarray, seed: int) -> np.ndarray:
    """Apply only the scanner effects to uint8 [image, row, column, channel] `pixels`, on the CPU."""
    if not settings.has_scanner_effects:
        return pixels
    parameters = torch.from_numpy(draw_parameters(settings, len(pixels), np.random.default_rng(seed)))
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    generator = torch.Generator().manual_seed(seed)
    images = _simulate_scanner(settings, images, _Parameters.from_tensor(parameters), generator)
    return (255 * images).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def _draw_affine_matrices(
    settings: Augmentation, image_count: int, generator: np.random.Generator
) -> np.ndarray:
    """Return [image, 2, 3] matrices in the coordinates of `affine_grid`, where a side spans -1 to 1."""

    def draw(limit: float, column_count: int) -> np.ndarray:
        return generator.uniform(-limit, limit, (image_count, column_count))

    is_applied = generator.random((image_count, 1)) < AFFINE_PROBABILITY
    angles = np.radians(is_applied * draw(settings.rotation, 1))[:, 0]
    scales = 1 / (1 + is_applied * draw(settings.zoom, 2))
    offsets = is_applied * draw(2 * settings.shift, 2)
    if settings.crop < 1:
        areas = generator.uniform(settings.crop, 1, (image_count, 1))
        aspect_ratios = np.exp(draw(math.log(MAX_CROP_ASPECT_RATIO), 1) * [1, -1])
        sides = np.sqrt(areas * aspect_ratios).clip(max=1)
        scales, offsets = scales * sides, offsets + draw(1, 2) * (1 - sides)
    is_flipped = generator.random((image_count, 2)) < [settings.flip / 2, settings.vertical_flip / 2]
    cosines, sines = np.cos(angles), np.sin(angles)
    rotations = np.array([[cosines, -sines], [sines, cosines]]).transpose(2, 0, 1)
    linear_parts = rotations * np.where(is_flipped, -scales, scales)[:, None]
    return np.concatenate([linear_parts, offsets[..., None]], 2)


def _warp_images(images: Tensor, affine: Tensor) -> Tensor:
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def _simulate_scanner(
    settings: Augmentation, images: Tensor, values: _Parameters, generator: torch.Generator | None = None
) -> Tensor:
    """Apply a receive coil's bias field, blur, a smaller acquisition matrix and magnitude noise."""
    size, device = images.shape[-1], images.device
    if settings.bias_field:
        coordinates = torch.linspace(-1, 1, size, device=device)
        y, x = torch.meshgrid(coordinates, coordinates, indexing="ij")
        terms = torch.stack([x, y, x * y, x**2 - 1 / 3, y**2 - 1 / 3])
        images = images * torch.tensordot(values.bias, terms, 1).exp()[:, None]
    if settings.blur or settings.resolution < 1:
        # In cycles per image, so the effect is the same at every input size.
        row_frequencies = torch.fft.fftfreq(size, 1 / size, device=device).abs()[:, None]
        column_frequencies = torch.fft.rfftfreq(size, 1 / size, device=device)
        attenuation = -2 * (math.pi * values.blur) ** 2 * (row_frequencies**2 + column_frequencies**2)
        is_sampled = torch.maximum(row_frequencies, column_frequencies) <= values.resolution * (size + 1) / 2
        images = torch.fft.irfft2(torch.fft.rfft2(images) * (attenuation.exp() * is_sampled), (size, size))
    if settings.noise:
        images = images + values.noise * torch.randn(images.shape, generator=generator, device=device)
    return images.abs().clamp(max=1)
