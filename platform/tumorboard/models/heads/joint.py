"""A weighted sum of the probabilities of several networks, which are trained jointly through it.

It follows "Advanced dynamic ensemble framework with explainability driven insights".
"""

from typing import cast

import torch
from torch import Tensor, nn

from tumorboard.config.members import JointConfig
from tumorboard.models.backbones import FeatureMaps, FeatureShapes
from tumorboard.models.heads.finetune import FinetunedHead
from tumorboard.models.heads.protocol import Head


class JointHead(Head):
    """Has one classifier per branch, and mixes their probabilities with scheduled or learned weights."""

    def __init__(self, config: JointConfig, shapes: FeatureShapes, class_count: int) -> None:
        super().__init__()
        self._config = config
        self.tops = nn.ModuleList(
            FinetunedHead(config, (shape,), class_count, branch_index)
            for branch_index, shape in enumerate(shapes)
        )
        self.log_weights = nn.Parameter(
            self._get_scheduled_log_weights(0), requires_grad=config.weights == "learned"
        )

    def begin_epoch(self, epoch: int) -> None:
        if self._config.weights == "scheduled":
            self.log_weights.data.copy_(self._get_scheduled_log_weights(epoch))

    def list_branch_modules(self) -> list[FinetunedHead]:
        return cast(list[FinetunedHead], list(self.tops))

    def compute_logits(self, cam_features: FeatureMaps) -> Tensor:
        log_probabilities = [
            classifier.compute_logits((feature_map,)).float().log_softmax(1)
            for classifier, feature_map in zip(self.list_branch_modules(), cam_features, strict=True)
        ]
        log_mixture = (torch.stack(log_probabilities, 2) + self.log_weights.log_softmax(0)).logsumexp(2)
        return log_mixture.exp() if self._config.softmax_again else log_mixture

    def _get_scheduled_log_weights(self, epoch: int) -> Tensor:
        return torch.tensor(
            [float(branch.get_weight(epoch)) for branch in self._config.list_branches()]
        ).log()
