"""The `weighted` fusion: a weighted average whose weights Optuna tunes."""

from typing import TYPE_CHECKING

import numpy as np

from tumorboard.fusion.average import AverageRule, fit_weighted_average
from tumorboard.fusion.greedy import compute_greedy_weights
from tumorboard.fusion.protocol import Fusion, FusionMethod, Parameters
from tumorboard.metrics.classification import compute_objective_loss

if TYPE_CHECKING:
    from optuna import Trial

# A member below this fraction of the largest weight is dropped: it adds latency for little benefit.
MIN_WEIGHT_FRACTION = 0.1


class Weighted(FusionMethod):
    """Tunes one weight for each member, starting from the weights of greedy selection."""

    name = "weighted"
    rule_class = AverageRule
    default_trial_count = 40

    def get_initial_parameters(self) -> Parameters:
        return dict(zip(self.data.members, compute_greedy_weights(self.data).tolist(), strict=True))

    def suggest_parameters(self, trial: Trial) -> None:
        for member in self.data.members:
            trial.suggest_float(member, 0, 1)

    def compute_loss(self, parameters: Parameters) -> float:
        fused = self.fit(parameters).fuse_members(self.data.probabilities, self.data.members)
        return compute_objective_loss(self.objective, self.data.labels, fused)

    def fit(self, parameters: Parameters) -> Fusion:
        weights = np.array([parameters[member] for member in self.data.members]) + 1e-9
        weights[weights < MIN_WEIGHT_FRACTION * weights.max()] = 0
        return fit_weighted_average(self.data, weights)
