"""Draws the test set and the stratified validation folds, without ever dividing a group.

A group is a patient's images together with their duplicates and the images of similar patient IDs.
Throughout, `labels` and `groups` are integer arrays with one element per row.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tumorboard.data.manifest import Manifest
from tumorboard.errors import TumorboardError

# Per class, outside the test set: a fusion is tuned, fitted and scored on three disjoint sets of groups.
MIN_GROUPS = 3


@dataclass(frozen=True)
class Split:
    """The manifest rows of the training set and of the test set. A row in neither is excluded."""

    train: np.ndarray
    test: np.ndarray


def get_predefined_test_mask(manifest: Manifest, test_fold: int | None) -> np.ndarray:
    """Return whether each row is in `test_fold` or, if that is None, in the source's test split."""
    if test_fold is not None:
        return _get_fold_mask(manifest, test_fold)
    return np.array([entry.split == "test" for entry in manifest.entries])


def split_train_test(
    manifest: Manifest,
    groups: np.ndarray,
    predefined_test_mask: np.ndarray,
    excluded_mask: np.ndarray | None = None,
    test_fraction: float = 0.2,
) -> Split:
    """Split the rows into a training set and a test set. The result does not depend on the search's seed.

    A row whose group has any test row is never a training row.

    Args:
        manifest: The data set.
        groups: The group of each row.
        predefined_test_mask: bool [row]. If any element is true, exactly these rows are the test set.
        excluded_mask: bool [row], the rows to omit from the training set and from a sampled test set.
        test_fraction: The fraction of the groups to sample if no test set is predefined.

    Raises:
        TumorboardError: A class has too few groups.
    """
    is_usable = np.ones(len(groups), bool) if excluded_mask is None else ~excluded_mask
    is_test = predefined_test_mask.copy()
    is_sampled = not predefined_test_mask.any()
    if is_sampled and is_usable.any():
        usable_labels, usable_groups = manifest.labels[is_usable], groups[is_usable]
        max_fold_count = max(compute_max_fold_count(usable_labels, usable_groups), MIN_GROUPS + 1)
        is_test[is_usable] = sample_groups(
            usable_labels, usable_groups, test_fraction, seed=0, max_fold_count=max_fold_count
        )
    is_train = is_usable & ~np.isin(groups, groups[is_test])
    split = Split(train=np.flatnonzero(is_train), test=np.flatnonzero(is_test))
    _check_group_counts(manifest, groups, split, is_sampled)
    return split


def sample_groups(
    labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int, max_fold_count: int = 20
) -> np.ndarray:
    """Return whether each row is in a stratified sample of about `fraction` of the groups.

    The sample is k of n folds, where k / n approximates `fraction` and n is at most `max_fold_count`.
    """
    fold_count = min(Fraction(fraction).limit_denominator(20).denominator, max_fold_count)
    return assign_folds(labels, groups, fold_count, seed) < max(round(fraction * fold_count), 1)


def assign_validation_folds(
    labels: np.ndarray, groups: np.ndarray, fold_count: int, holdout_fraction: float, seed: int
) -> np.ndarray:
    """Return the validation fold of each row.

    With a `fold_count` of 1, a holdout set of `holdout_fraction` is fold 0 and all other rows get -1. The
    holdout set is extended until it has `MIN_GROUPS` groups of each class, for which the data needs
    `MIN_GROUPS + 2` of each.
    """
    if fold_count > 1:
        return assign_folds(labels, groups, fold_count, seed)
    is_holdout = sample_groups(labels, groups, holdout_fraction, seed, compute_max_fold_count(labels, groups))
    for label in np.unique(labels):
        for group in np.random.default_rng(seed).permutation(np.unique(groups[labels == label])):
            if len(np.unique(groups[is_holdout & (labels == label)])) >= MIN_GROUPS:
                break
            is_holdout |= groups == group
    return np.where(is_holdout, 0, -1)


def compute_max_fold_count(labels: np.ndarray, groups: np.ndarray) -> int:
    """Return the largest fold count at which every fold can contain every class."""
    return min(len(np.unique(groups[labels == label])) for label in np.unique(labels))


def assign_folds(labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return the fold of each row, from 0 to `fold_count - 1`.

    Groups are assigned greedily, in descending order of size with random jitter, each to the fold that has
    the smallest fraction of its classes. Unlike scikit-learn's `StratifiedGroupKFold`, this gives every fold
    one group of a rare class before any fold gets two.
    """
    _, group_indices = np.unique(groups, return_inverse=True)
    # [group, class]: the fraction of the class's rows that are in the group.
    group_fractions = np.zeros((group_indices.max() + 1, labels.max() + 1))
    np.add.at(group_fractions, (group_indices, labels), 1 / np.bincount(labels)[labels])
    group_count, class_count = group_fractions.shape
    jitter = np.random.default_rng(seed).uniform(0.5, 1.5, group_count)

    fold_fractions = np.zeros((fold_count, class_count))
    group_folds = np.empty(group_count, dtype=np.int64)
    for group in np.argsort(-group_fractions.max(1) * jitter):
        class_overlap = fold_fractions @ group_fractions[group]
        fold = np.lexsort((fold_fractions.sum(1), class_overlap))[0]  # ties go to the smallest fold
        group_folds[group] = fold
        fold_fractions[fold] += group_fractions[group]
    # The first fold received the largest group. Callers hold out fold 0, so the numbering is reversed to
    # give them the more representative last fold.
    return fold_count - 1 - group_folds[group_indices]


def _get_fold_mask(manifest: Manifest, fold: int) -> np.ndarray:
    folds = sorted({entry.fold for entry in manifest.entries if entry.fold is not None})
    if not folds:
        raise TumorboardError(f"--test-fold needs a table with a fold column; {manifest.source} has none.")
    if fold not in folds:
        raise TumorboardError(f"{manifest.source} has no fold {fold}, only {', '.join(map(str, folds))}.")
    return np.array([entry.fold == fold for entry in manifest.entries])


def _check_group_counts(manifest: Manifest, groups: np.ndarray, split: Split, is_sampled: bool) -> None:
    """Raise unless each class has `MIN_GROUPS` training groups, and one more if the test set `is_sampled`."""
    required_count = MIN_GROUPS + 1 if is_sampled else MIN_GROUPS
    for label, class_name in enumerate(manifest.classes):
        train_count, test_count = (
            len(np.unique(groups[rows][manifest.labels[rows] == label])) for rows in (split.train, split.test)
        )
        if train_count >= MIN_GROUPS and train_count + test_count >= required_count:
            continue
        if any(entry.patient for entry in manifest.entries):
            unit = "patients"
        else:
            unit = "studies" if manifest.by_study else "distinct images"
        actual = f"{train_count + test_count}" if is_sampled else f"{train_count} outside the test set"
        raise TumorboardError(
            f"{manifest.source}: the class {class_name} has too few {unit}: {actual}, and a search needs "
            f"{required_count}. Duplicates and similar patient IDs count once, and an image with two labels "
            f"does not count; `tumorboard audit` lists them. Add {unit} or remove the class."
        )
