"""Attention pooling over patch features."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from tumorboard.config.members import AttentionConfig
from tumorboard.models.backbones import FeatureMaps, FeatureShapes
from tumorboard.models.heads.protocol import STD_FLOOR, Head, Standardizer


class AttentionHead(Head):
    """Projects all feature maps onto one patch grid, and pools the patches once per learned query."""

    def __init__(self, config: AttentionConfig, shapes: FeatureShapes, class_count: int) -> None:
        super().__init__()
        width = self.width = config.width
        self.standardise = nn.ModuleList(Standardizer(shape[-1]) for shape in shapes)
        self.project = nn.ModuleList(nn.Linear(shape[-1], width) for shape in shapes)
        self.position = nn.Parameter(torch.zeros(*shapes[0][:2], width))
        self.mix = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.attend = nn.Linear(width, config.queries)
        self._has_side_features = config.side_features
        feature_count = width * config.queries * (1 + config.side_features)
        self.output = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(feature_count, class_count))

    def fit_standardizers(self, feature_maps: FeatureMaps, floor: float = STD_FLOOR) -> None:
        """Fit each `Standardizer` to the features of a sample of training images."""
        for standardizer, feature_map in zip(self.standardise, feature_maps, strict=True):
            cast(Standardizer, standardizer).fit(feature_map, floor)

    def compute_cam_features(self, feature_maps: FeatureMaps) -> FeatureMaps:
        patches = self.position.to(feature_maps[0].dtype).permute(2, 0, 1)
        grid_size = patches.shape[-2:]
        for feature_map, standardize, project in zip(
            feature_maps, self.standardise, self.project, strict=True
        ):
            projected = project(standardize(feature_map)).permute(0, 3, 1, 2)
            if projected.shape[-2:] != grid_size:
                projected = functional.interpolate(projected, grid_size)
            patches = patches + projected
        patches = functional.gelu(patches.contiguous(memory_format=torch.channels_last))
        return ((patches + functional.gelu(self.mix(patches))).permute(0, 2, 3, 1),)

    def compute_log_attention(self, cam_features: FeatureMaps) -> Tensor:
        """Return [image, query, patch] log-probabilities, normalized over the patches."""
        return self.attend(cam_features[0].flatten(1, 2)).float().transpose(1, 2).log_softmax(2)

    def compute_logits(self, cam_features: FeatureMaps) -> Tensor:
        patches = cam_features[0].flatten(1, 2)
        attention = self.compute_log_attention(cam_features).exp().to(patches.dtype)
        if self._has_side_features:
            # The same features then count for opposite classes on the two sides, so that what the head learns
            # about a lesion on one side also holds on the other.
            row_count, column_count = cam_features[0].shape[1:3]
            signs = (torch.arange(column_count, device=patches.device) - (column_count - 1) / 2).sign()
            attention = torch.cat([attention, attention * signs.repeat(row_count).to(patches.dtype)], 1)
        return self.output((attention @ patches).flatten(1))
