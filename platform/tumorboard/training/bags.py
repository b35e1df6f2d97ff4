"""The batches and the loss of multiple-instance learning. A bag is a sample of one study's slices."""

import numpy as np
from torch import Tensor, nn

from tumorboard.config.members.mil import BagConfig
from tumorboard.fusion.study_rule import split_by_case
from tumorboard.models.backbones import FeatureMaps
from tumorboard.models.heads.mil import MilHead
from tumorboard.training.fold_data import FoldData


class BagTraining:
    """Turns the training loop's batches of `batch_size` slices into bags, and computes their loss.

    A batch keeps about its number of slices, so an epoch costs as much as it does for any other member.
    """

    def __init__(
        self, config: BagConfig, batch_size: int, head: MilHead, criterion: nn.Module, data: FoldData
    ) -> None:
        self._bag_size = min(config.bag_size, batch_size)
        self._slice_weight = config.slice_weight
        self._head, self._criterion = head, criterion
        self._studies = data.get_studies()
        indices = np.unique(data.train_indices)
        self._indices_by_study = {
            self._studies[study_indices[0]]: study_indices
            for study_indices in split_by_case(indices, self._studies[indices])
        }

    def sample_bags(self, indices: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return the slice indices of consecutive bags, from the studies of the first of `indices`.

        A bag has one random slice from each of `bag_size` equal sections, so it covers the whole study.
        """
        bags = []
        for study in self._studies[indices[: max(len(indices) // self._bag_size, 1)]]:
            study_indices = self._indices_by_study[study]
            fractions = (np.arange(self._bag_size) + generator.random(self._bag_size)) / self._bag_size
            bags.append(study_indices[(fractions * len(study_indices)).astype(int)])
        return np.concatenate(bags)

    def compute_loss(self, cam_features: FeatureMaps, slice_targets: Tensor, study_labels: Tensor) -> Tensor:
        """Return the loss of the pooled logits plus that of each slice. All inputs have one row per slice."""
        logits = self._head.compute_logits(cam_features).float()
        weights = self._compute_log_weights(cam_features).exp()
        bag_logits = (weights[..., None] * logits.unflatten(0, weights.shape)).sum(1)
        bag_loss = self._criterion(bag_logits, study_labels[:: self._bag_size])
        return bag_loss + self._slice_weight * self._criterion(logits, slice_targets)

    def compute_mask_loss(self, cam_features: FeatureMaps, masks: Tensor) -> Tensor:
        """Return the cross-entropy between the slices' weights and their fractions of the bag's mask area."""
        areas = masks.float().mean((1, 2)).view(-1, self._bag_size)
        fractions = areas / areas.sum(1, keepdim=True).clamp_min(1e-6)
        return -(fractions * self._compute_log_weights(cam_features)).sum(1).mean()

    def _compute_log_weights(self, cam_features: FeatureMaps) -> Tensor:
        """Return [bag, slice] log-probabilities, normalized over the slices."""
        return self._head.compute_slice_scores(cam_features).view(-1, self._bag_size).log_softmax(1)
