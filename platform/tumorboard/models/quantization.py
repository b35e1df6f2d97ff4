"""Symmetric int8 quantization of weights with one scale per output channel, for smaller model files."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

SCALE_SUFFIX = ":scale"  # appended to a weight's key in a quantized state dict
MIN_QUANTIZED_ELEMENTS = 4096  # smaller layers, such as depthwise ones, save little and lose most accuracy
MAX_PREDICTION_CHANGE = 0.01


def quantize_tensor(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values and scales whose product approximates `weight`."""
    scale = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp_min(1e-12) / 127
    return (weight / scale).round().to(torch.int8), scale


def quantize_state_dict(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a copy of `state` in which each large weight is replaced by int8 values and their scales."""
    quantized_state = dict(state)
    for key, tensor in state.items():
        if key.endswith("weight") and tensor.ndim > 1 and tensor.numel() >= MIN_QUANTIZED_ELEMENTS:
            quantized_state[key], quantized_state[key + SCALE_SUFFIX] = quantize_tensor(tensor)
    return quantized_state


def dequantize_state_dict(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert the quantized tensors in `state` back to floating point, and keep the others unchanged."""
    return {
        key: tensor * state[key + SCALE_SUFFIX] if key + SCALE_SUFFIX in state else tensor
        for key, tensor in state.items()
        if not key.endswith(SCALE_SUFFIX)
    }


def is_within_tolerance(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Return whether two [image, class] probability arrays differ by at most `MAX_PREDICTION_CHANGE`.

    The limit applies to the fraction of changed predictions, which bounds the loss of accuracy without
    labels, and to the mean total variation distance.
    """
    changed_fraction = (expected.argmax(1) != actual.argmax(1)).mean()
    mean_total_variation = (np.abs(expected - actual).sum(1) / 2).mean()
    return bool(max(changed_fraction, mean_total_variation) <= MAX_PREDICTION_CHANGE)
