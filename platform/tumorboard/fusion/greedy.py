"""The `greedy` fusion: forward selection of members with replacement.

See Caruana et al., Ensemble Selection from Libraries of Models.
"""

import numpy as np

from tumorboard.fusion.average import AverageRule, fit_weighted_average
from tumorboard.fusion.protocol import Fusion, FusionMethod, OutOfFoldData, Parameters

ROUND_COUNT = 12


class Greedy(FusionMethod):
    """Averages the members, each weighted by how often greedy selection chose it."""

    name = "greedy"
    rule_class = AverageRule

    def fit(self, parameters: Parameters) -> Fusion:
        return fit_weighted_average(self.data, compute_greedy_weights(self.data))


def compute_greedy_weights(data: OutOfFoldData) -> np.ndarray:
    """Return the weights [member] of the round with the lowest log loss.

    Each round adds the member that gives the average the lowest log loss. A member can be added repeatedly.
    """
    label_probabilities = data.calibrated_probabilities[np.arange(len(data.labels)), :, data.labels]
    selection_counts = np.zeros(len(data.members))
    round_losses, round_weights = [], []
    for ensemble_size in range(1, ROUND_COUNT + 1):
        # [row, member]: the sum of the true label's probabilities if that member were added next.
        candidate_sums = (label_probabilities @ selection_counts)[:, None] + label_probabilities
        losses = -np.log(candidate_sums / ensemble_size + 1e-12).mean(0)
        selection_counts[losses.argmin()] += 1
        round_losses.append(losses.min())
        round_weights.append(selection_counts / ensemble_size)
    return round_weights[np.argmin(round_losses)]
