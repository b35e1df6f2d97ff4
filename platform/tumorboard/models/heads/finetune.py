"""The classifier on top of a fine-tuned network."""

import math

from torch import Tensor, nn

from tumorboard.config.members import TunedMemberConfig
from tumorboard.models.backbones import FeatureMaps, FeatureShapes
from tumorboard.models.heads.protocol import Head


class FinetunedHead(Head):
    """Pools the last feature map, and applies an optional hidden layer, dropout and a linear layer.

    `branch_index` selects the branch of `config` that defines the pooling and the hidden layer.
    """

    def __init__(
        self, config: TunedMemberConfig, shapes: FeatureShapes, class_count: int, branch_index: int = 0
    ) -> None:
        super().__init__()
        branch = config.list_branches()[branch_index]
        self._pooling = branch.pooling
        feature_count = math.prod(shapes[-1]) if branch.pooling == "flatten" else shapes[-1][-1]
        self.hidden = (
            nn.Sequential(nn.Linear(feature_count, branch.hidden), nn.ReLU())
            if branch.hidden
            else nn.Identity()
        )
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(branch.hidden or feature_count, class_count)
        nn.init.zeros_(self.output.weight)  # gradients through a random layer would degrade the backbone

    def compute_cam_features(self, feature_maps: FeatureMaps) -> FeatureMaps:
        return feature_maps[-1:]

    def compute_logits(self, cam_features: FeatureMaps) -> Tensor:
        (feature_map,) = cam_features
        match self._pooling:
            case "flatten":
                features = feature_map.flatten(1)
            case "max":
                features = feature_map.amax((1, 2))
            case "mean":
                features = feature_map.mean((1, 2))
        return self.output(self.dropout(self.hidden(features)))
