"""Distance-weighted k-nearest neighbors on average-pooled features."""

import torch
from torch import Tensor

from tumorboard.config.members import KnnConfig
from tumorboard.models.backbones import FeatureMaps, FeatureShapes, pool_features
from tumorboard.models.heads.linear import LinearHead
from tumorboard.models.heads.protocol import Head, Standardizer

SMOOTHING = 0.02  # the weight of a uniform distribution, so that no class has probability 0


class KnnHead(Head):
    """Stores the training set, and weights each neighbor's vote by its inverse distance."""

    known: Tensor  # [training image, feature], standardized
    labels: Tensor  # [training image]

    def __init__(self, config: KnnConfig, shapes: FeatureShapes, class_count: int) -> None:
        super().__init__()
        feature_count = sum(shape[-1] for shape in shapes)
        self._class_count = class_count
        self._neighbor_count = config.neighbours
        self.standardise = Standardizer(feature_count)
        self.auxiliary = LinearHead(config, shapes, class_count) if config.auxiliary else None
        self.surrogate_description = "its auxiliary head" if config.auxiliary else "closeness to each class"
        self.register_buffer("known", torch.zeros(1, feature_count))
        self.register_buffer("labels", torch.zeros(1, dtype=torch.long))

    def forward(self, feature_maps: FeatureMaps) -> Tensor:
        distances, indices = self._select_nearest(self._compute_distances(feature_maps))
        votes = distances.new_zeros(len(distances), self._class_count)
        votes.scatter_add_(1, self.labels[indices], 1 / distances.clamp_min(1e-6))
        return (1 - SMOOTHING) * votes / votes.sum(1, keepdim=True) + SMOOTHING / self._class_count

    def compute_logits(self, cam_features: FeatureMaps) -> Tensor:
        """Return a differentiable surrogate for the vote.

        It is the auxiliary head's output, or else the negative mean distance to each class's neighbors.
        """
        if self.auxiliary:
            return self.auxiliary.compute_logits(cam_features)
        distances = self._compute_distances(cam_features)
        mean_distances = [
            self._select_nearest(distances[:, self.labels == label])[0].mean(1)
            for label in range(self._class_count)
        ]
        return -torch.stack(mean_distances, 1)

    def _compute_distances(self, feature_maps: FeatureMaps) -> Tensor:
        return torch.cdist(self.standardise(pool_features(feature_maps)), self.known)

    def _select_nearest(self, distances: Tensor) -> tuple[Tensor, Tensor]:
        return distances.topk(min(self._neighbor_count, distances.shape[1]), largest=False)
