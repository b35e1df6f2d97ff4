"""The leaderboard row that adds covariates to the members' greedy fusion, with nested validation."""

from dataclasses import replace
from functools import cache

import numpy as np

from tumorboard.data.covariates import Covariate
from tumorboard.fusion.average import fit_weighted_average
from tumorboard.fusion.covariate_model import CovariateMember, fit_covariate_member, fit_meta_learner
from tumorboard.fusion.greedy import compute_greedy_weights
from tumorboard.fusion.limits import Constraints
from tumorboard.fusion.nested_validation import Candidate, cross_validate, get_fitting_subsets
from tumorboard.fusion.protocol import Fusion, OutOfFoldData
from tumorboard.metrics.scores import COVARIATE_FUSION_ROW_NAME


class CovariateTrainer:
    """Fits the covariate member and the meta-learner on subsets of the validation folds of `data`.

    `data.covariate_codes` holds the codes of `covariates`, and `groups` the group of each row.
    """

    def __init__(self, data: OutOfFoldData, covariates: tuple[Covariate, ...], groups: np.ndarray) -> None:
        assert data.covariate_codes is not None
        self._data, self._codes, self._covariates = data, data.covariate_codes, covariates
        self._group_size = len(groups) / len(np.unique(groups))
        self._all_folds = frozenset(data.folds.tolist())
        self._get_member = cache(self._fit_member)

    def build_candidate(self, constraints: Constraints) -> Candidate:
        """Return the fusion of images and covariates, with its validation predictions."""
        subsets = map(constraints.select_members_within_latency, get_fitting_subsets(self._data))
        fusions = list(map(self._fit_fusion, subsets))
        return cross_validate(COVARIATE_FUSION_ROW_NAME, "fusion", self._data, fusions, constraints)

    def predict_baseline(self, test_codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the member's own probabilities: out of fold for the rows of `data`, and for `test_codes`."""
        test_probabilities = self._get_member(self._all_folds).predict(test_codes)
        return self._predict_out_of_fold(self._all_folds), test_probabilities

    def _fit_fusion(self, subset: OutOfFoldData) -> Fusion:
        assert subset.covariate_codes is not None
        folds = frozenset(subset.folds.tolist())
        fusion = fit_weighted_average(subset, compute_greedy_weights(subset))
        covariate_model = fit_meta_learner(
            self._get_member(folds),
            fusion.fuse_members(subset.probabilities, subset.members),
            self._predict_out_of_fold(folds),
            subset.covariate_codes,
            subset.labels,
            self._group_size,
        )
        return replace(fusion, covariate_model=covariate_model)

    def _predict_out_of_fold(self, folds: frozenset[int]) -> np.ndarray:
        """Predict the rows in `folds`, each by a member that was trained on the others of these folds."""
        probabilities = np.empty(self._data.probabilities[:, 0].shape)
        for fold in folds:
            mask = self._data.folds == fold
            probabilities[mask] = self._get_member(folds - {fold}).predict(self._codes[mask])
        return probabilities[np.isin(self._data.folds, list(folds))]

    def _fit_member(self, folds: frozenset[int]) -> CovariateMember:
        mask, class_count = np.isin(self._data.folds, list(folds)), self._data.probabilities.shape[-1]
        return fit_covariate_member(
            self._covariates, self._codes[mask], self._data.labels[mask], class_count, self._group_size
        )
