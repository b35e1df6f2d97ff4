"""The `majority-vote` fusion: a majority vote in which the most accurate member breaks ties."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax

from tumorboard.fusion.protocol import Fusion, FusionMethod, Parameters
from tumorboard.metrics.calibration import fit_temperature


@dataclass(frozen=True)
class MajorityRule:
    """Counts the members' votes and converts the counts to probabilities with a softmax."""

    kind: ClassVar[str] = "majority"

    voters: int  # the number of members
    leader: int  # the index of the member that breaks ties
    temperature: float = 1

    @property
    def shares(self) -> tuple[float, ...]:
        return (1 / self.voters,) * self.voters

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        votes = np.eye(probabilities.shape[2])[probabilities.argmax(2)]
        return softmax(self.compute_scores(votes, probabilities) / self.temperature, axis=1)

    def compute_scores(self, votes: Any, probabilities: Any) -> Any:
        """Map one-hot `votes` and `probabilities` [row, member, class], arrays or tensors, to scores."""
        # The last two terms sum to less than one vote, so they can only break ties.
        return votes.sum(1) + votes[:, self.leader] / 2 + probabilities.mean(1) / 4


class MajorityVote(FusionMethod):
    """Selects the tie-breaking member by accuracy and calibrates the vote counts."""

    name = "majority-vote"
    rule_class = MajorityRule

    def fit(self, parameters: Parameters) -> Fusion:
        data = self.data
        accuracies = (data.probabilities.argmax(2) == data.labels[:, None]).mean(0)
        rule = MajorityRule(voters=len(data.members), leader=int(accuracies.argmax()))
        temperature = fit_temperature(data.labels, rule(data.probabilities))
        return Fusion(data.members, replace(rule, temperature=temperature))
