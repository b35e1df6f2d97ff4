"""The expected rate of a flag, and the limit that chance rarely exceeds when a patient's cases correlate."""

from typing import Self

import numpy as np

from tumorboard.settings import Settings

FALSE_ALARM_PROBABILITY = 0.01  # for one rate in one window


class ReferenceRate(Settings):
    """The fraction of reference cases that have a flag. The field names are stored in card.json."""

    rate: float
    cases: int
    design_effect: float  # the number of correlated cases that carry the information of one independent case

    @classmethod
    def from_flags(cls, is_flagged: np.ndarray, groups: np.ndarray) -> Self:
        """Estimate the rate of `is_flagged` [case], and its design effect from the variance over `groups`."""
        from scipy.special import ndtri, stdtrit

        rate, design_effect = float(is_flagged.mean()), compute_max_design_effect(groups)
        degrees_of_freedom = min(len(np.unique(groups[mask])) for mask in (is_flagged, ~is_flagged)) - 1
        if degrees_of_freedom > 0:
            residual_sums = np.bincount(np.unique(groups, return_inverse=True)[1], is_flagged - rate)
            variance = residual_sums.var(ddof=1) * len(residual_sums)
            # A variance from few groups is often too low, so it is widened as Student's t widens a quantile.
            quantile = 1 - FALSE_ALARM_PROBABILITY
            variance *= (stdtrit(degrees_of_freedom, quantile) / ndtri(quantile)) ** 2
            design_effect = float(np.clip(variance / (len(groups) * rate * (1 - rate)), 1, design_effect))
        return cls(rate=rate, cases=len(groups), design_effect=design_effect)

    def compute_limit(self, case_count: int) -> float:
        """Return the rate that `case_count` new cases exceed with at most FALSE_ALARM_PROBABILITY.

        The beta-binomial distribution of the effective counts includes the uncertainty of `rate` itself.
        """
        from scipy.stats import betabinom  # slow to import, and reading a model card does not need it

        trial_count = max(round(case_count / self.design_effect), 1)
        reference_count = self.cases / self.design_effect
        # Jeffreys' prior adds half a case to each outcome, so that a rate of 0 still has a spread.
        alpha, beta = (fraction * reference_count + 0.5 for fraction in (self.rate, 1 - self.rate))
        max_count = betabinom.ppf(1 - FALSE_ALARM_PROBABILITY, trial_count, alpha, beta)
        return min(float(max_count + 0.5) / trial_count, 1.0)  # the half is a continuity correction


def compute_max_design_effect(groups: np.ndarray) -> float:
    """Return the design effect if a group's cases all have one flag: the mean size of a case's group."""
    group_sizes = np.unique(groups, return_counts=True)[1]
    return float(np.square(group_sizes).sum() / len(groups))
