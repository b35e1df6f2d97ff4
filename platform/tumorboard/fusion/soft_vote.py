"""The `soft-vote` fusion: the average of the calibrated members, with weights that are not fitted."""

import numpy as np

from tumorboard.fusion.average import AverageRule, fit_weighted_average
from tumorboard.fusion.protocol import Fusion, FusionMethod, Parameters


class SoftVote(FusionMethod):
    """Uses the space's `vote_weights`, which a small validation set cannot distort."""

    name = "soft-vote"
    rule_class = AverageRule

    def fit(self, parameters: Parameters) -> Fusion:
        weights = np.array([self.data.vote_weights.get(member, 1.0) for member in self.data.members])
        return fit_weighted_average(self.data, weights if weights.any() else np.ones(len(weights)))
