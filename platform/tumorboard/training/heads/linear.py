"""Fits L2-regularized logistic regression with L-BFGS."""

import torch
from torch import Tensor
from torch.nn import functional

from tumorboard.config.members import LinearConfig
from tumorboard.models.heads.linear import LinearHead
from tumorboard.training.heads.protocol import HeadTrainer


class LinearTrainer(HeadTrainer[LinearConfig, LinearHead]):
    """Trains on the pooled features of all views as one batch."""

    def fit(self) -> None:
        head, indices = self.head, self.data.train_indices
        pooled = self.features.pooled[:, indices].flatten(0, 1).to(self.device)
        head.standardise.fit(pooled)
        inputs = head.standardise(pooled)
        labels = self.data.get_labels(indices, self.device).repeat(self.features.view_count)
        class_weights = self.data.compute_class_weights(self.config.class_weights, self.device)
        optimizer = torch.optim.LBFGS(
            head.parameters(), max_iter=50, history_size=10, line_search_fn="strong_wolfe"
        )

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = functional.cross_entropy(head.output(inputs), labels, class_weights)
            loss = loss + self.config.penalty * head.output.weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
