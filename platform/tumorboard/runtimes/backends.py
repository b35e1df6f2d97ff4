"""The runtime interface, its torch implementation, and the selection of the fastest accurate runtime."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.models.backbones import FEATURES_VERSION, Backbone, FeatureMaps
from tumorboard.models.serialization import BackboneState, read_state_dict, write_state_dict
from tumorboard.runtimes.device import DeviceConfig, copy_to_device
from tumorboard.runtimes.openvino_runtime import OpenVinoRuntime
from tumorboard.storage.cache import compute_digest, record_usage
from tumorboard.storage.path import StoragePath

MIN_COSINE_SIMILARITY = 0.995  # between a runtime's features and those of float32 torch

logger = logging.getLogger(__name__)


class Runtime(Protocol):
    """A backbone that is ready for inference."""

    name: str

    def __call__(self, images: np.ndarray) -> FeatureMaps:
        """Return float32 feature maps, on the runtime's device, for preprocessed `images` of any size."""


class TorchRuntime:
    """Runs a backbone in eager torch, after moving it to the device and to evaluation mode in place."""

    def __init__(self, backbone: Backbone, device_config: DeviceConfig) -> None:
        self.name = f"torch-{device_config.device}-{device_config.precision}"
        self._backbone = move_to_device(backbone, device_config).eval()
        self._device_config = device_config

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> FeatureMaps:
        pixels = copy_to_device(self._backbone.to_input_tensor(images), self._device_config.device)
        with self._device_config.autocast():
            feature_maps = self._backbone(pixels)
        return tuple(feature_map.float() for feature_map in feature_maps)


def select_fastest_runtime(
    state: BackboneState, device_config: DeviceConfig, channels: int, cache: StoragePath | None = None
) -> Runtime:
    """Return the first candidate runtime whose features match float32 torch on synthetic images.

    A candidate that raises or falls below `MIN_COSINE_SIMILARITY` is skipped. The fallback is float32 torch.
    """
    reference_config = replace(device_config, precision="float32", use_openvino=False, int8=False)
    images = generate_sample_pixels(2, state.size, channels)
    expected = _get_reference_features(state, reference_config, images, cache)
    for candidate in _list_candidate_configs(device_config):
        try:
            runtime = (
                OpenVinoRuntime(state, candidate, channels, cache)
                if candidate.use_openvino
                else TorchRuntime(state.backbone, candidate)
            )
            similarity = compute_min_similarity(runtime(images), expected)
        except Exception:  # some architectures fail to convert, or use operations without a bfloat16 kernel
            logger.info("%s failed to run with %s", state.architecture, candidate, exc_info=True)
            continue
        logger.info("%s in %s has similarity %.5f to float32", state.architecture, runtime.name, similarity)
        if similarity >= MIN_COSINE_SIMILARITY:
            return runtime
    return TorchRuntime(state.backbone, reference_config)


def compute_min_similarity(actual: FeatureMaps, expected: FeatureMaps) -> float:
    """Return the minimum cosine similarity over all images and feature maps."""
    similarities = [
        torch.cosine_similarity(actual_map.flatten(1), expected_map.flatten(1))
        for actual_map, expected_map in zip(actual, expected, strict=True)
    ]
    return float(torch.cat(similarities).min())


def move_to_device(backbone: Backbone, device_config: DeviceConfig) -> Backbone:
    """Move `backbone` in place, in channels-last layout, which matches the pixels and fast convolutions."""
    return backbone.to(device_config.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _list_candidate_configs(device_config: DeviceConfig) -> list[DeviceConfig]:
    """Return the configurations that may be faster than float32 torch, fastest first."""
    unquantized = replace(device_config, int8=False)
    candidates = [
        device_config,
        unquantized,
        replace(unquantized, use_openvino=False),
        replace(unquantized, precision="float32"),
    ]
    return [
        candidate
        for candidate in dict.fromkeys(candidates)
        if candidate.use_openvino or (candidate.precision != "float32" and not candidate.int8)
    ]


def _get_reference_features(
    state: BackboneState, reference_config: DeviceConfig, images: np.ndarray, cache: StoragePath | None
) -> FeatureMaps:
    """Return the float32 features of `images`. They are cached, so checking a graph needs no torch module."""
    key = compute_digest(FEATURES_VERSION, state.content_hash, hashlib.sha256(images.tobytes()).hexdigest())
    file_key = f"compiled/{key}.safetensors"
    if cache and cache.exists(file_key):
        record_usage(cache / "compiled", key)
        tensors = read_state_dict(cache, file_key)
        return tuple(tensors[str(index)].to(reference_config.device) for index in range(len(tensors)))
    feature_maps = TorchRuntime(state.backbone, reference_config)(images)
    if cache:
        with suppress(OSError):  # the cache may be read-only
            write_state_dict(
                cache, file_key, {str(index): tensor for index, tensor in enumerate(feature_maps)}
            )
    return feature_maps
