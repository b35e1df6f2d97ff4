"""Fills a KNN head with the training set, and trains its auxiliary head."""

from tumorboard.config.members import KnnConfig
from tumorboard.models.heads.knn import KnnHead
from tumorboard.training.heads.protocol import HeadTrainer
from tumorboard.training.heads.softmax import estimate_softmax_seconds, train_softmax_head
from tumorboard.training.loop import TrainingResult


class KnnTrainer(HeadTrainer[KnnConfig, KnnHead]):
    """Stores every view of every training image as a neighbor."""

    def fit(self) -> TrainingResult | None:
        head, indices = self.head, self.data.train_indices
        pooled = self.features.pooled[:, indices].flatten(0, 1).to(self.device)
        if self.config.standardise:
            head.standardise.fit(pooled)
        head.known = head.standardise(pooled)
        head.labels = self.data.get_labels(indices, self.device).repeat(self.features.view_count)
        if not (self.config.auxiliary and head.auxiliary):
            return None
        return train_softmax_head(
            head.auxiliary, self.config.auxiliary, self.features, self.data, self.options
        )

    def estimate_seconds_per_image(self) -> tuple[float, float]:
        seconds = super().estimate_seconds_per_image()[0]
        if not self.config.auxiliary:
            return seconds, seconds
        min_seconds, max_seconds = estimate_softmax_seconds(self.config.auxiliary)
        return seconds + min_seconds, seconds + max_seconds
