"""A linear classifier on average-pooled features, for the `linear` and `softmax` heads."""

from torch import Tensor, nn

from tumorboard.config.members import FrozenMemberConfig
from tumorboard.models.backbones import FeatureMaps, FeatureShapes, pool_features
from tumorboard.models.heads.protocol import Head, Standardizer


class LinearHead(Head):
    """Standardizes the pooled features and applies one linear layer."""

    def __init__(self, config: FrozenMemberConfig, shapes: FeatureShapes, class_count: int) -> None:
        super().__init__()
        feature_count = sum(shape[-1] for shape in shapes)
        self.standardise = Standardizer(feature_count)
        self.output = nn.Linear(feature_count, class_count)
        nn.init.zeros_(self.output.weight)

    def compute_logits(self, cam_features: FeatureMaps) -> Tensor:
        return self.output(self.standardise(pool_features(cam_features)))
