"""The interface of a head, and the feature standardization that several heads share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tumorboard.models.backbones import FeatureMaps

STD_FLOOR = 0.01


class Head(nn.Module):
    """The base class of a head. A subclass implements at least `compute_logits`."""

    # Names what `compute_logits` computes, in a head whose probabilities are not the softmax of it.
    surrogate_description = ""

    def compute_cam_features(self, feature_maps: FeatureMaps) -> FeatureMaps:
        """Return the head's last spatial features, from which class activation maps are computed."""
        return feature_maps

    def compute_logits(self, cam_features: FeatureMaps) -> Tensor:
        """Return differentiable [image, class] logits for the output of `compute_cam_features`."""
        raise NotImplementedError

    def forward(self, feature_maps: FeatureMaps) -> Tensor:
        """Return float32 [image, class] probabilities."""
        return self.compute_logits(self.compute_cam_features(feature_maps)).float().softmax(1)

    def compute_outputs(self, feature_maps: FeatureMaps) -> Tensor:
        """Return the probabilities. A head that pools slices appends a column with their attention scores."""
        return self(feature_maps)

    def begin_epoch(self, epoch: int) -> None:
        """Update any state that follows a schedule. The training loop calls it with the zero-based epoch."""

    def list_branch_modules(self) -> Sequence[nn.Module]:
        """Return, for each network of a fine-tuned backbone, the layers that share its learning rate."""
        return [self]


class Standardizer(nn.Module):
    """Scales each feature to mean 0 and standard deviation 1, using statistics of the training images."""

    scale: Tensor
    shift: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(feature_count))
        self.register_buffer("shift", torch.zeros(feature_count))

    def fit(self, features: Tensor, floor: float = STD_FLOOR) -> None:
        """Compute the statistics of `features` over all dimensions but the last.

        `floor` times the mean standard deviation is added to each feature's own.
        """
        std, mean = torch.std_mean(features.flatten(0, -2).float(), 0, correction=0)
        # The floor bounds the scale of a feature that is constant in the training set. Rounding to bfloat16
        # gives mixed-precision training and float32 inference the same transform.
        scale = (1 / (std + floor * std.mean() + 1e-6)).bfloat16().float()
        self.scale.copy_(scale)
        self.shift.copy_((-mean * scale).bfloat16())

    def forward(self, features: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(features.dtype), features, self.scale.to(features.dtype))
