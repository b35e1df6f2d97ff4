"""Trains any differentiable head on full feature maps with the cross-entropy loss."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from tumorboard.config.members import FrozenMemberConfig
from tumorboard.models.heads.protocol import Head
from tumorboard.training.feature_store import FeatureStore
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.heads.protocol import HeadTrainer
from tumorboard.training.loop import TrainingResult, TrainingTask, train_model
from tumorboard.training.optimizers import create_criterion


class GradientDescentTrainer[HeadType: Head = Any](HeadTrainer[Any, HeadType]):
    """The default trainer. Its config must derive from both `FrozenMemberConfig` and `TrainingConfig`."""

    def __init__(
        self, config: FrozenMemberConfig, features: FeatureStore, data: FoldData, options: TrainingOptions
    ) -> None:
        super().__init__(config, features, data, options)
        self.criterion = create_criterion(self.config, data, self.device)
        self.model = nn.ModuleDict({"head": self.head})  # a subclass may add modules that only train

    def fit(self) -> TrainingResult:
        def predict(indices: np.ndarray) -> Tensor:
            return self.head.compute_outputs(self.features.read_batch(indices, self.device))

        task = TrainingTask(
            self.model,
            self.compute_loss,
            predict,
            self.load_batch,
            self.head.begin_epoch,
            prefetches=not self.features.is_on_gpu,
        )
        return train_model(task, self.config, self.data, self.options)

    def estimate_seconds_per_image(self) -> tuple[float, float]:
        device_config = self.options.device_config
        indices = np.resize(self.data.train_indices, self.config.batch)

        def run_step() -> None:
            with device_config.autocast():
                loss = self.compute_loss(self.load_batch(indices, np.random.default_rng(0)))
            loss.backward()

        seconds_per_epoch = device_config.measure_seconds(run_step) / len(indices)
        min_epochs, max_epochs = self.config.get_epoch_range()
        return min_epochs * seconds_per_epoch, max_epochs * seconds_per_epoch

    def load_batch(self, indices: np.ndarray, generator: np.random.Generator) -> Any:
        """Return the input of `compute_loss`: one random view's feature maps, and the targets."""
        view_index = int(generator.integers(self.features.view_count))
        dtype = self.options.device_config.dtype
        feature_maps = self.features.read_batch(indices, self.device, dtype, view_index)
        return feature_maps, self.data.get_targets(indices, self.device)

    def compute_loss(self, batch: Any) -> Tensor:
        """Return the scalar loss for the output of `load_batch`."""
        feature_maps, targets = batch
        return self.criterion(self.head.compute_logits(self.head.compute_cam_features(feature_maps)), targets)
