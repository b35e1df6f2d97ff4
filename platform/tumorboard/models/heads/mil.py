"""Attention pooling over the slices of a study, after Ilse et al. (2018)."""

import torch
from torch import Tensor

from tumorboard.models.backbones import FeatureMaps
from tumorboard.models.heads.attention import AttentionHead


class MilHead(AttentionHead):
    """Gives each slice logits and an attention score.

    A study's logits are the mean of its slices' logits, weighted by the softmax of their scores. Both depend
    on one slice only, so slices can be processed in any batches and pooled afterward.
    """

    def compute_slice_scores(self, cam_features: FeatureMaps) -> Tensor:
        """Return [image] scores: the logarithm of the total unnormalized attention on the patches.

        One layer thus selects both the patches of a slice and the slices of a study.
        """
        return self.attend(cam_features[0]).float().flatten(1).logsumexp(1)

    def compute_outputs(self, feature_maps: FeatureMaps) -> Tensor:
        cam_features = self.compute_cam_features(feature_maps)
        probabilities = self.compute_logits(cam_features).float().softmax(1)
        return torch.cat([probabilities, self.compute_slice_scores(cam_features)[:, None]], 1)
