"""Out-of-distribution detection by the distance of pooled features from the training distribution."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

MAX_PRINCIPAL_AXES = 64
MAX_SAMPLE_COUNT = 4000
CALIBRATION_FOLD_COUNT = 3
IN_DISTRIBUTION_QUANTILE = 0.995
IN_DISTRIBUTION_Z_SCORE = 2.6  # the same quantile of a standard normal distribution


@dataclass(frozen=True)
class MahalanobisOodDetector:
    """A Mahalanobis distance with a low-rank covariance. The field names are part of the stored format.

    Each principal axis has its own variance, and all remaining directions share their mean variance.
    """

    mean: Tensor  # [feature]
    scale: Tensor  # [feature], the inverse standard deviation
    axes: Tensor  # [feature, axis]
    weights: Tensor  # [axis + 1], the inverse variance of each axis, and then of the residual

    @classmethod
    def fit(cls, features: Tensor, groups: np.ndarray) -> Self:
        """Fit to [image, feature] `features`, scaled so that images of new patients score below 1.

        The scale is calibrated by cross-validation over `groups`, which has one group ID per image.
        """
        indices = np.random.default_rng(0).permutation(len(features))[:MAX_SAMPLE_COUNT]
        features = features[indices].float().cpu()
        folds = np.unique(groups[indices], return_inverse=True)[1] % CALIBRATION_FOLD_COUNT
        held_out_distances = torch.cat(
            [cls._fit_uncalibrated(features[folds != fold])(features[folds == fold]) for fold in set(folds)]
        )
        log_distances = held_out_distances.clamp_min(1e-6).log()
        # A small sample underestimates the tail, so a log-normal fit gives a lower bound for the threshold.
        log_threshold = max(
            log_distances.quantile(IN_DISTRIBUTION_QUANTILE),
            log_distances.mean() + IN_DISTRIBUTION_Z_SCORE * log_distances.std(),
        )
        detector = cls._fit_uncalibrated(features)
        return cls(detector.mean, detector.scale, detector.axes, detector.weights / (2 * log_threshold).exp())

    @classmethod
    def _fit_uncalibrated(cls, features: Tensor) -> Self:
        std, mean = torch.std_mean(features, 0, correction=0)
        scale = 1 / (std + 0.1 * std.mean() + 1e-6)
        standardized = (features - mean) * scale
        sample_count, feature_count = features.shape
        axis_count = max(min(MAX_PRINCIPAL_AXES, sample_count // 8, feature_count // 2), 1)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            axes = torch.svd_lowrank(standardized, axis_count)[2]
        axis_variances = (standardized @ axes).square().mean(0)
        total_variance = standardized.square().mean(0).sum()
        residual_variance = (total_variance - axis_variances.sum()) / (feature_count - axis_count)
        variances = torch.cat([axis_variances, residual_variance[None]])
        return cls(mean, scale, axes, 1 / variances.clamp_min(1e-3))

    def __call__(self, features: Tensor) -> Tensor:
        """Return the distance of each row of [image, feature] `features`, on the CPU."""
        standardized = (features.float().cpu() - self.mean) * self.scale
        squared_projections = (standardized @ self.axes).square()
        squared_residuals = (standardized.square().sum(1) - squared_projections.sum(1)).clamp_min(0)
        return (torch.cat([squared_projections, squared_residuals[:, None]], 1) @ self.weights).sqrt()
