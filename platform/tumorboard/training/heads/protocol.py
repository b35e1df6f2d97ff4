"""The interface of a trainer for a head on frozen features."""

from typing import Any

import numpy as np
import torch

from tumorboard.config.members import FrozenMemberConfig
from tumorboard.models.heads import build_head
from tumorboard.models.heads.protocol import Head
from tumorboard.training.feature_store import FeatureStore, split_into_batches
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.loop import TrainingResult

POOLED_SECONDS_PER_IMAGE = 2e-4  # per view; heads on pooled features are too fast to be worth timing


class HeadTrainer[ConfigType: FrozenMemberConfig = Any, HeadType: Head = Any]:
    """Builds and trains one fold's head. Building draws from torch's global random generator."""

    def __init__(
        self, config: ConfigType, features: FeatureStore, data: FoldData, options: TrainingOptions
    ) -> None:
        self.config = config
        self.features = features
        self.data = data
        self.options = options
        self.device = options.device_config.device
        head: Any = build_head(config, features.shapes, len(data.classes))
        self.head: HeadType = head.to(self.device)

    def fit(self) -> TrainingResult | None:
        """Train `head` in place. Return the loop's result, or None if the head is not trained in epochs."""
        raise NotImplementedError

    def estimate_seconds_per_image(self) -> tuple[float, float]:
        """Return the training seconds per image and fold, at the minimum and at the maximum epoch count."""
        seconds = POOLED_SECONDS_PER_IMAGE * self.config.views
        return seconds, seconds

    @torch.no_grad()
    def predict(self, indices: np.ndarray) -> np.ndarray:
        """Return the trained head's [image, class] probabilities for the images at `indices`."""
        self.head.eval()
        batches = (self.features.read_batch(batch, self.device) for batch in split_into_batches(indices))
        outputs = torch.cat([self.head.compute_outputs(feature_maps) for feature_maps in batches])
        return self.data.pool_outputs(indices, outputs)
