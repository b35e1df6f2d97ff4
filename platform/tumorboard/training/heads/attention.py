"""Trains the attention head, with an auxiliary loss on tumor masks where they exist."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from tumorboard.config.members import AttentionConfig
from tumorboard.models.backbones import FeatureMaps
from tumorboard.models.heads.attention import AttentionHead
from tumorboard.runtimes.device import copy_to_device
from tumorboard.training.feature_store import FeatureStore
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.heads.gradient_descent import GradientDescentTrainer
from tumorboard.training.loop import TrainingResult
from tumorboard.training.mask_loss import MaskAuxiliaryLoss

STANDARDIZATION_SAMPLE_SIZE = 96  # images
COLUMN_DIMENSION = 2  # of feature maps and of masks


class AttentionBatch(NamedTuple):
    """The input of `AttentionTrainer.compute_loss`."""

    indices: np.ndarray
    feature_maps: FeatureMaps
    masks: Tensor | None


class AttentionTrainer(GradientDescentTrainer[AttentionHead]):
    """Adds feature standardization, horizontal flips and the mask loss to the default trainer."""

    config: AttentionConfig

    def __init__(
        self, config: AttentionConfig, features: FeatureStore, data: FoldData, options: TrainingOptions
    ) -> None:
        super().__init__(config, features, data, options)
        if data.masks is not None:
            self.model["mask_loss"] = MaskAuxiliaryLoss(config.width, len(data.classes)).to(self.device)

    def fit(self) -> TrainingResult:
        shuffled_indices = np.random.default_rng(self.options.seed).permutation(self.data.train_indices)
        sample = self.features.read_batch(shuffled_indices[:STANDARDIZATION_SAMPLE_SIZE], "cpu")
        self.head.fit_standardizers(sample)
        return super().fit()

    def load_batch(self, indices: np.ndarray, generator: np.random.Generator) -> AttentionBatch:
        # Flipping a feature map only approximates flipping its image, but it is free and reduces overfitting.
        is_flipped = self.config.flip and generator.random() < 0.5
        view_index = int(generator.integers(self.features.view_count))
        dtype = self.options.device_config.dtype
        feature_maps = self.features.read_batch(indices, self.device, dtype, view_index)
        masks = None
        if self.data.masks is not None and self.config.uses_masks and view_index == 0:  # it is not augmented
            masks = copy_to_device(self.data.masks[indices], self.device).float()
        if is_flipped:
            feature_maps = tuple(feature_map.flip(COLUMN_DIMENSION) for feature_map in feature_maps)
            masks = None if masks is None else masks.flip(COLUMN_DIMENSION)
        return AttentionBatch(indices, feature_maps, masks)

    def compute_loss(self, batch: AttentionBatch) -> Tensor:
        cam_features = self.head.compute_cam_features(batch.feature_maps)
        loss = self.compute_class_loss(cam_features, batch.indices)
        if batch.masks is None:
            return loss
        mask_loss = self.compute_mask_loss(cam_features, batch.indices, batch.masks)
        # Only one view has masks, so this factor makes the expected weight independent of the view count.
        return loss + self.config.mask_weight * self.features.view_count * mask_loss

    def compute_class_loss(self, cam_features: FeatureMaps, indices: np.ndarray) -> Tensor:
        """Return the cross-entropy of the images at `indices`."""
        return self.criterion(
            self.head.compute_logits(cam_features), self.data.get_targets(indices, self.device)
        )

    def compute_mask_loss(self, cam_features: FeatureMaps, indices: np.ndarray, masks: Tensor) -> Tensor:
        """Return the unweighted loss of the attention against the `masks` of the images at `indices`."""
        log_attention = self.head.compute_log_attention(cam_features)
        labels = self.data.get_labels(indices, self.device)
        return self.model["mask_loss"](cam_features[0], log_attention, masks, labels)
