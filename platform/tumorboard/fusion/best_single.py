"""The `best-single` fusion: the one member with the best objective."""

from tumorboard.fusion.average import AverageRule, fit_single_member
from tumorboard.fusion.protocol import Fusion, FusionMethod, Parameters
from tumorboard.metrics.classification import compute_objective_loss


class BestSingle(FusionMethod):
    """Selects one member.

    The selection is repeated inside the nested validation. So this method's score has no selection bias,
    unlike the best of the members' leaderboard rows.
    """

    name = "best-single"
    rule_class = AverageRule

    def fit(self, parameters: Parameters) -> Fusion:
        losses = [
            compute_objective_loss(self.objective, self.data.labels, probabilities)
            for probabilities in self.data.calibrated_probabilities.swapaxes(0, 1)
        ]
        return fit_single_member(self.data, self.data.members[losses.index(min(losses))])
