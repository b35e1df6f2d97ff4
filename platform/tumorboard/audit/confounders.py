"""Measures how well an attribute, such as the site, predicts the label without any image."""

from dataclasses import dataclass

import numpy as np

from tumorboard.audit.shortcuts import MAX_FOLDS
from tumorboard.data.attributes import get_attribute_values, list_attribute_names, parse_number
from tumorboard.data.manifest import Manifest
from tumorboard.data.options import DataOptions
from tumorboard.data.splits import assign_folds, compute_max_fold_count
from tumorboard.data.subgroups import assign_subgroups, is_measurement
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.scores import Scores

QUANTILE_BIN_COUNT = 10  # for a numeric covariate, which a model reads more finely than subgroups divide it


@dataclass(frozen=True)
class Confounder:
    """An attribute, with the cross-validated scores of predicting the label from its subgroups alone."""

    attribute: str
    subgroup_count: int
    scores: Scores
    is_covariate: bool


def find_confounders(
    manifest: Manifest, groups: np.ndarray, rows: np.ndarray, options: DataOptions
) -> list[Confounder]:
    """Score each attribute of `manifest` that varies in the training `rows`, with folds of whole `groups`.

    The result is empty if `rows` has fewer than two classes, or too few groups for two folds.
    """
    case_rows = np.unique(manifest.case_ids[rows])
    ground_truth = GroundTruth(manifest.classes, manifest.labels, groups).select_cases(case_rows)
    labels, names = ground_truth.labels, list_attribute_names(manifest)
    if not names or len(np.unique(labels)) < 2:
        return []
    fold_count = min(MAX_FOLDS, compute_max_fold_count(labels, ground_truth.groups))
    if fold_count < 2:
        return []
    folds = assign_folds(labels, ground_truth.groups, fold_count, seed=0)
    confounders = []
    for name in names:
        is_covariate, values = name in options.covariates, get_attribute_values(manifest, name)
        if is_covariate and is_measurement(name, values):
            row_subgroups = _assign_quantile_bins(values)
        else:
            row_subgroups = assign_subgroups(manifest, name)
        subgroups, indices = np.unique(row_subgroups[case_rows], return_inverse=True)
        if len(subgroups) > 1:
            probabilities = _predict_out_of_fold(indices, labels, folds, len(manifest.classes))
            scores = ground_truth.score_predictions(Predictions(probabilities, probabilities.argmax(1)))
            confounders.append(Confounder(name, len(subgroups), scores, is_covariate))
    return confounders


def _assign_quantile_bins(values: list[str]) -> np.ndarray:
    """Return the bin of each of `values`. Those that are not numbers share the last one."""
    numbers = np.array(list(map(parse_number, values)), float)
    return np.nanquantile(numbers, np.arange(1, QUANTILE_BIN_COUNT + 1) / QUANTILE_BIN_COUNT).searchsorted(
        numbers
    )


def _predict_out_of_fold(
    subgroup_indices: np.ndarray, labels: np.ndarray, folds: np.ndarray, class_count: int
) -> np.ndarray:
    """Return [case, class] from the fraction of each class's cases, in other folds, in the case's subgroup.

    All classes have the same prior, so that a subgroup with an excess of a rare class predicts that class.
    """
    probabilities = np.empty((len(labels), class_count))
    for fold in np.unique(folds):
        counts = np.zeros((subgroup_indices.max() + 1, class_count))
        np.add.at(counts, (subgroup_indices[folds != fold], labels[folds != fold]), 1)
        likelihoods = counts / np.maximum(counts.sum(0), 1) + 1e-6
        probabilities[folds == fold] = likelihoods[subgroup_indices[folds == fold]]
    return probabilities / probabilities.sum(1, keepdims=True)
