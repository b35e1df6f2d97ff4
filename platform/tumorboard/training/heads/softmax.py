"""Trains a linear layer with dropout on pooled features by gradient descent."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tumorboard.config.members import SoftmaxConfig
from tumorboard.config.members.frozen import SoftmaxTrainingConfig
from tumorboard.models.heads.linear import LinearHead
from tumorboard.training.feature_store import FeatureStore
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.heads.protocol import HeadTrainer
from tumorboard.training.loop import TrainingResult, TrainingTask, train_model
from tumorboard.training.optimizers import create_criterion

SECONDS_PER_STEP = 6e-4  # mostly Python overhead, so it does not depend on the batch size


class SoftmaxTrainer(HeadTrainer[SoftmaxConfig, LinearHead]):
    """Trains the `softmax` head."""

    def fit(self) -> TrainingResult:
        return train_softmax_head(self.head, self.config, self.features, self.data, self.options)

    def estimate_seconds_per_image(self) -> tuple[float, float]:
        return estimate_softmax_seconds(self.config)


def train_softmax_head(
    head: LinearHead,
    config: SoftmaxTrainingConfig,
    features: FeatureStore,
    data: FoldData,
    options: TrainingOptions,
) -> TrainingResult:
    """Train `head`, which is on the training device, on one random view of each image per step."""
    device = options.device_config.device
    criterion = create_criterion(config, data, device)
    pooled = features.pooled.to(device)
    head.standardise.fit(pooled[:, data.train_indices])
    inputs = head.standardise(pooled)

    def compute_loss(indices: np.ndarray) -> Tensor:
        view_indices = torch.randint(features.view_count, (len(indices),))
        batch = functional.dropout(inputs[view_indices, torch.from_numpy(indices)], config.dropout)
        return criterion(head.output(batch), data.get_targets(indices, device))

    def predict(indices: np.ndarray) -> Tensor:
        return head.output(inputs[0, indices]).float().softmax(1)

    return train_model(TrainingTask(head, compute_loss, predict), config, data, options)


def estimate_softmax_seconds(config: SoftmaxTrainingConfig) -> tuple[float, float]:
    """Return the training seconds per image, at the minimum and at the maximum epoch count."""
    min_epochs, max_epochs = config.get_epoch_range()
    return min_epochs * SECONDS_PER_STEP / config.batch, max_epochs * SECONDS_PER_STEP / config.batch
