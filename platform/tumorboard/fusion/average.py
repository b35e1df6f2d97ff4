"""The weighted average of calibrated members: the rule that most fusion methods produce."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tumorboard.fusion.protocol import Fusion, OutOfFoldData
from tumorboard.metrics.calibration import apply_temperature, fit_temperature


@dataclass(frozen=True)
class AverageRule:
    """Calibrates each member, takes the weighted average, and calibrates the result."""

    kind: ClassVar[str] = "average"

    shares: tuple[float, ...]  # the members' weights, summing to 1
    member_temperatures: tuple[float, ...]
    temperature: float  # applied to the average

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        calibrated = apply_temperature(probabilities, np.array(self.member_temperatures)[:, None])
        return apply_temperature(np.array(self.shares) @ calibrated, self.temperature)


def fit_weighted_average(data: OutOfFoldData, weights: np.ndarray) -> Fusion:
    """Fit the temperatures of an average with the given unnormalized `weights` [member].

    Members with weight 0 are left out of the fusion, so the saved model does not include them.
    """
    member_indices = np.flatnonzero(weights)
    normalized_weights = weights[member_indices] / weights.sum()
    temperature = 1.0
    if len(member_indices) > 1:
        average = normalized_weights @ data.calibrated_probabilities[:, member_indices]
        temperature = fit_temperature(data.labels, average)
    rule = AverageRule(
        shares=tuple(normalized_weights.tolist()),
        member_temperatures=tuple(data.temperatures[member_indices].tolist()),
        temperature=temperature,
    )
    return Fusion(tuple(data.members[index] for index in member_indices), rule)


def fit_single_member(data: OutOfFoldData, member: str) -> Fusion:
    """Return a fusion that consists of `member` alone, calibrated on `data`."""
    return fit_weighted_average(data, np.array([float(name == member) for name in data.members]))
