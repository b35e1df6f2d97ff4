"""Backbones: one or more networks as a function from preprocessed pixels to feature maps.

Attribute names of the modules are keys of saved state dicts, and must not change.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from tumorboard.config.architecture import Architecture
from tumorboard.data.preprocessing import resize_image
from tumorboard.storage.path import StoragePath

FEATURES_VERSION = 1  # part of cache keys: increment it when a backbone's output changes

# Each map is [image, row, column, feature]. A network's shallowest map is first and its deepest is last.
FeatureMaps = tuple[Tensor, ...]
FeatureShapes = tuple[tuple[int, ...], ...]  # [row, column, feature] of each map


class Backbone(nn.Module):
    """The base class of a module that maps [image, size, size, channel] pixels to `FeatureMaps`."""

    def __init__(self, architecture: Architecture, size: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.size = size

    @property
    def networks(self) -> list[SingleBackbone]:
        """One module per name in `architecture.networks`."""
        return [module for module in self.modules() if isinstance(module, SingleBackbone)]

    def to_input_tensor(self, images: np.ndarray) -> Tensor:
        """Resize preprocessed `images` to this backbone's input size, as a uint8 tensor on the CPU."""
        return create_input_tensor(self.size, images)


class ConcatBackbone(Backbone):
    """Runs several networks on the same pixels, and concatenates their tuples of feature maps."""

    def __init__(self, architecture: Architecture, size: int, cache: StoragePath | None) -> None:
        super().__init__(architecture, size)
        self.parts = nn.ModuleList(
            SingleBackbone(replace(architecture, networks=(name,)), size, cache)
            for name in architecture.networks
        )

    def forward(self, pixels: Tensor) -> FeatureMaps:
        return tuple(feature_map for part in self.parts for feature_map in part(pixels))


class SingleBackbone(Backbone):
    """One timm network with its input normalization."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, architecture: Architecture, size: int, cache: StoragePath | None) -> None:
        # Importing timm takes seconds, and a model that runs from cached OpenVINO graphs never needs it.
        from tumorboard.models.pretrained import create_network, get_normalization

        super().__init__(architecture, size)
        (name,) = architecture.networks
        self.network = create_network(name, size, 1 if architecture.grey else 3, cache)
        if architecture.depths == "last" and hasattr(self.network, "pre_logits"):
            self.network.pre_logits = nn.Identity()  # unused, and 90% of a VGG's parameters
        self._is_truncated = architecture.depths == "early" and self._is_isotropic()
        if self._is_truncated:
            block_count = 2 * len(self.network.feature_info) // 3
            self.network.prune_intermediate_layers([block_count - 1], prune_head=False)
            self.network.feature_info = self.network.feature_info[:block_count]
        mean, std = get_normalization(name, architecture.grey)
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("deviation", 255 * torch.tensor(std))

    def forward(self, pixels: Tensor) -> FeatureMaps:
        intensities = pixels.float().mean(3, keepdim=True) if self.architecture.grey else pixels.float()
        # One input channel broadcasts against a three-channel mean.
        normalized = ((intensities - self.mean) / self.deviation).permute(0, 3, 1, 2)
        stage_index = self._get_intermediate_stage_index()
        if self.architecture.uses_intermediates_only:
            indices = [-1] if stage_index is None else [stage_index, -1]
            stages = self.network.forward_intermediates(normalized, indices=indices, intermediates_only=True)
            return tuple(stage.permute(0, 2, 3, 1) for stage in stages)
        if stage_index is None:
            return (self.to_feature_map(self.network.forward_features(normalized)),)
        final, (intermediate,) = self.network.forward_intermediates(
            normalized, indices=[stage_index], norm=self._is_truncated
        )
        return intermediate.permute(0, 2, 3, 1), self.to_feature_map(final)

    def list_stage_names(self) -> list[str]:
        """Return the names of the submodules of `network` that end its stages or blocks."""
        return [stage["module"] for stage in getattr(self.network, "feature_info", [])]

    def to_feature_map(self, features: Tensor | list[Tensor]) -> Tensor:
        """Convert a stage's output (tokens, NCHW or NHWC) to [image, row, column, feature]."""
        if not isinstance(features, Tensor):  # one output per branch or stage
            features = features[-1]
        if features.ndim == 3:
            side = math.isqrt(int(features.shape[1]) - getattr(self.network, "num_prefix_tokens", 0))
            return features[:, -(side**2) :].unflatten(1, (side, side))
        is_channels_last = features.shape[1] == features.shape[2] != features.shape[3]
        return features if is_channels_last else features.movedim(1, 3)

    def _get_intermediate_stage_index(self) -> int | None:
        """Return the negative index of the stage that gives the first of two feature maps, if there is one.

        For an isotropic transformer it is the block at two thirds of the depth, or at half if the network is
        truncated. For a hierarchical network it is the penultimate stage.
        """
        if self.architecture.depths == "last" or not self._has_intermediate_stages():
            return None
        if not self._is_isotropic():
            return -2
        return -1 - max(len(self.network.feature_info) // (2 if self._is_truncated else 3), 1)

    def _has_intermediate_stages(self) -> bool:
        stages = getattr(self.network, "feature_info", None) or []
        return len(stages) > 1 and hasattr(self.network, "forward_intermediates")

    def _is_isotropic(self) -> bool:
        """Return whether all stages have the same resolution, as in a plain vision transformer."""
        if not self._has_intermediate_stages():
            return False
        return self.network.feature_info[0]["reduction"] == self.network.feature_info[-1]["reduction"]


def build_backbone(architecture: Architecture, size: int, cache: StoragePath | None = None) -> Backbone:
    """Build a backbone for images of `size` pixels, in evaluation mode on the CPU.

    Pretrained weights are read from `cache`. Without it they are left uninitialized, for a caller that then
    loads a state dict.
    """
    backbone_class = SingleBackbone if len(architecture.networks) == 1 else ConcatBackbone
    return backbone_class(architecture, size, cache).eval()


def create_input_tensor(size: int, images: np.ndarray) -> Tensor:
    """Resize preprocessed square `images` to a uint8 tensor of shape [image, size, size, channel]."""
    if images.shape[1] != size:
        images = np.stack([resize_image(image, size) for image in images])
    return torch.from_numpy(np.array(images))


def pool_features(feature_maps: FeatureMaps) -> Tensor:
    """Average each feature map over its positions, and concatenate the results to [image, feature]."""
    return torch.cat([feature_map.mean((1, 2)) for feature_map in feature_maps], 1)


def get_feature_shapes(feature_maps: FeatureMaps) -> FeatureShapes:
    """Return each feature map's shape without the batch dimension."""
    return tuple(tuple(feature_map.shape[1:]) for feature_map in feature_maps)
