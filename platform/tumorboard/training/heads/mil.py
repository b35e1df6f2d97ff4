"""Trains the head that pools a study's slices, on frozen features."""

from typing import cast

import numpy as np
from torch import Tensor

from tumorboard.config.members import MilConfig
from tumorboard.models.backbones import FeatureMaps
from tumorboard.models.heads.mil import MilHead
from tumorboard.training.bags import BagTraining
from tumorboard.training.feature_store import FeatureStore
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.heads.attention import AttentionBatch, AttentionTrainer


class MilTrainer(AttentionTrainer):
    """Replaces the attention trainer's batches by bags, and its loss by theirs."""

    def __init__(
        self, config: MilConfig, features: FeatureStore, data: FoldData, options: TrainingOptions
    ) -> None:
        super().__init__(config, features, data, options)
        self._bags = BagTraining(config, config.batch, cast(MilHead, self.head), self.criterion, data)

    def load_batch(self, indices: np.ndarray, generator: np.random.Generator) -> AttentionBatch:
        return super().load_batch(self._bags.sample_bags(indices, generator), generator)

    def compute_class_loss(self, cam_features: FeatureMaps, indices: np.ndarray) -> Tensor:
        data, device = self.data, self.device
        return self._bags.compute_loss(
            cam_features, data.get_targets(indices, device), data.get_labels(indices, device)
        )

    def compute_mask_loss(self, cam_features: FeatureMaps, indices: np.ndarray, masks: Tensor) -> Tensor:
        patch_loss = super().compute_mask_loss(cam_features, indices, masks)
        return patch_loss + self._bags.compute_mask_loss(cam_features, masks)
