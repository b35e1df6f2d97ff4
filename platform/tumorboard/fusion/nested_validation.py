"""Nested validation: a fusion is scored only on folds that it was neither tuned nor fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tumorboard.fusion.limits import Constraints
from tumorboard.fusion.protocol import Fusion, OutOfFoldData
from tumorboard.fusion.study_rule import fit_study_rule
from tumorboard.metrics.ground_truth import Predictions

UNCONSTRAINED = Constraints()


@dataclass(frozen=True)
class Candidate:
    """A member or a fusion with its validation predictions: a leaderboard row before it is scored."""

    name: str
    kind: Literal["member", "fusion"]
    fusion: Fusion  # fitted on all validation rows
    probabilities: np.ndarray  # [case, class], each from the fusion that was fitted without the case's fold
    decisions: np.ndarray  # [case], predicted class indices
    constraint_violation: float  # see `Constraints.compute_violation`

    @property
    def predictions(self) -> Predictions:
        return Predictions(self.probabilities, self.decisions)


def get_fitting_subsets(data: OutOfFoldData) -> list[OutOfFoldData]:
    """Return the subsets on which a method is tuned and fitted independently.

    They are the rows outside fold 0, the rows outside fold 1 and so on, and finally all rows.
    """
    return [*(data.select_rows(data.folds != fold) for fold in range(data.folds.max() + 1)), data]


def cross_validate(
    name: str,
    kind: Literal["member", "fusion"],
    data: OutOfFoldData,
    fusions: Sequence[Fusion],
    constraints: Constraints = UNCONSTRAINED,
) -> Candidate:
    """Predict each fold of `data` with the fusion that was fitted without that fold.

    `fusions` holds one fusion for each subset in `get_fitting_subsets(data)`, in that order. A case is an
    image, or a study if `data.studies` is set.
    """
    *fold_fusions, final_fusion = (
        _fit_postprocessing(fusion, subset, constraints)
        for fusion, subset in zip(fusions, get_fitting_subsets(data), strict=True)
    )
    case_folds = data.folds[data.case_indices]
    probabilities = np.empty((len(case_folds), data.probabilities.shape[-1]))
    decisions = np.empty_like(case_folds)
    for fold, fusion in enumerate(fold_fusions):
        fold_probabilities = _predict_cases(fusion, data.select_rows(data.folds == fold))
        probabilities[case_folds == fold] = fold_probabilities
        decisions[case_folds == fold] = fusion.predict_classes(fold_probabilities)
    violation = constraints.compute_violation(final_fusion.members, data.labels[data.case_indices], decisions)
    return Candidate(name, kind, final_fusion, probabilities, decisions, violation)


def _fit_postprocessing(fusion: Fusion, data: OutOfFoldData, constraints: Constraints) -> Fusion:
    """Add the study rule, and the class weights that the recall limits require, to `fusion`."""
    if data.studies is not None:
        slice_probabilities = fusion.fuse_members(data.probabilities, data.members, data.covariate_codes)
        fusion = replace(fusion, study_rule=fit_study_rule(slice_probabilities, data.labels, data.studies))
    if constraints.recall:
        case_labels = data.labels[data.case_indices]
        fusion = constraints.apply_recall_limits(fusion, _predict_cases(fusion, data), case_labels)
    return fusion


def _predict_cases(fusion: Fusion, data: OutOfFoldData) -> np.ndarray:
    """Return the fused probabilities [case, class] of `data`."""
    return fusion.fuse_folds(data.probabilities[:, None], data.members, data.studies, data.covariate_codes)
