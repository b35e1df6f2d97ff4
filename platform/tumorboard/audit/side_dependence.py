"""Tests whether a left-right flip turns one class into another, as it does if the label is a tumor's side.

A ridge classifier reads coarse intensity statistics. Its score is the sum of a symmetric part, which a flip
keeps, and an antisymmetric part, which a flip negates. Labels depend on the side if the antisymmetric part
separates two classes on validation rows, and does so better than the symmetric part: the mirror images of
one class then score like the other.
"""

from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from tumorboard.data.studies import select_slice_indices

MAX_IMAGE_COUNT = 1500
MAX_IMAGES_PER_SAMPLE = 20
GRID_SIZE = 8  # cells along each side of an image
CELL_SIZE = 6  # sampled pixels along each side of a cell
FOLD_COUNT = 5
PENALTY_PER_FEATURE = 1.0
MIN_SAMPLES_PER_CLASS = 4
SIGNIFICANCE_LEVEL = 0.005  # over all pairs of classes


def find_side_dependent_classes(
    images: np.ndarray, rows: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> tuple[int, int] | None:
    """Return two classes that a left-right flip confuses, or None if flips preserve the labels.

    Args:
        images: Preprocessed uint8 [row, size, size, channel] images. It may be a memory map.
        rows: The rows to use. A decision about training may not use those of the test set.
        labels: The class index of each of `rows`.
        groups: The group of each of `rows`. Cross-validation keeps each group whole.
    """
    samples = _select_samples(rows, labels, groups)
    sample_labels = samples["label"].to_numpy()
    classes = np.flatnonzero(np.bincount(sample_labels) >= MIN_SAMPLES_PER_CLASS)
    folds = np.unique(samples["group"], return_inverse=True)[1] % FOLD_COUNT
    if len(classes) < 2 or folds.max() == 0:
        return None
    features = np.stack([_compute_cell_statistics(images, sample_rows) for sample_rows in samples["rows"]])
    scores = _cross_validate_parts(features, sample_labels, folds)
    p_values = {}
    for first, second in combinations(classes.tolist(), 2):
        margins = scores[..., first] - scores[..., second]
        first_margins, second_margins = margins[sample_labels == first], margins[sample_labels == second]
        symmetric_gap, antisymmetric_gap = first_margins.mean(0) - second_margins.mean(0)
        if antisymmetric_gap > max(symmetric_gap, 0):
            test = stats.mannwhitneyu(first_margins[:, 1], second_margins[:, 1], alternative="greater")
            p_values[first, second] = test.pvalue * len(classes) * (len(classes) - 1) / 2
    pair = min(p_values, key=p_values.__getitem__, default=None)
    return pair if pair and p_values[pair] < SIGNIFICANCE_LEVEL else None


def _select_samples(rows: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> pd.DataFrame:
    """Return one sample for each `group` and `label`, with its `rows`, up to `MAX_IMAGE_COUNT` in all.

    A patient's slices are not independent, so they form one sample. The classes take turns.
    """
    table = pd.DataFrame({"group": groups, "label": labels})
    samples = pd.DataFrame(
        [
            (group, label, rows[indices][select_slice_indices(len(indices), MAX_IMAGES_PER_SAMPLE)])
            for (group, label), indices in table.groupby(["group", "label"]).indices.items()
        ],
        columns=["group", "label", "rows"],
    ).sample(frac=1, random_state=0)
    samples = samples.iloc[np.argsort(samples.groupby("label").cumcount().to_numpy(), stable=True)]
    return samples[samples["rows"].map(len).cumsum() <= MAX_IMAGE_COUNT]


def _compute_cell_statistics(images: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each cell's mean and standard deviation, averaged over `rows`, as [row, column, statistic]."""
    point_count = GRID_SIZE * CELL_SIZE
    positions = ((np.arange(point_count) + 0.5) * images.shape[1] / point_count).astype(int)
    pixels = np.stack([images[row][positions][:, positions] for row in rows]).astype(np.float32)
    cells = pixels.reshape(len(rows), GRID_SIZE, CELL_SIZE, GRID_SIZE, CELL_SIZE, -1)
    cells = cells.transpose(0, 1, 3, 5, 2, 4).reshape(len(rows), GRID_SIZE, GRID_SIZE, -1, CELL_SIZE**2)
    return np.concatenate([cells.mean(-1), cells.std(-1)], -1).mean(0)


def _cross_validate_parts(features: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the out-of-fold scores as [sample, part, class]. The symmetric part is first."""
    left, right = features[:, :, : GRID_SIZE // 2], features[:, :, ::-1][:, :, : GRID_SIZE // 2]
    parts = np.stack([left + right, left - right], 1).reshape(len(features), 2, -1).astype(np.float64)
    parts = (parts - parts.mean(0)) / (parts.std(0) + 1)  # the floor is one gray level
    targets = np.eye(labels.max() + 1)[labels]
    scores = np.empty((len(labels), 2, targets.shape[1]))
    for fold in np.unique(folds):
        is_training = folds != fold
        inputs = parts[is_training].reshape(is_training.sum(), -1)
        covariance = inputs.T @ inputs + PENALTY_PER_FEATURE * inputs.shape[1] * np.eye(inputs.shape[1])
        weights = np.linalg.solve(
            covariance, inputs.T @ (targets - targets[is_training].mean(0))[is_training]
        )
        scores[~is_training] = np.einsum(
            "spf,pfc->spc", parts[~is_training], weights.reshape(2, -1, targets.shape[1])
        )
    return scores
