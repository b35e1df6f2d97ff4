from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tumorboard import TumorboardError
from tumorboard.data.manifest import Manifest, ManifestEntry
from tumorboard.data.splits import (
    assign_folds,
    assign_validation_folds,
    get_predefined_test_mask,
    split_train_test,
)

# A cohort lists, for each class, the slice count of each patient.
COHORTS = st.lists(st.lists(st.integers(1, 30), min_size=5, max_size=25), min_size=2, max_size=4)
FOLD_COUNTS = st.integers(3, 5)
SEEDS = st.integers(0, 99)


def expand_cohort(cohort):
    """Return the label and the patient index of each slice."""
    patients = [(label, count) for label, slice_counts in enumerate(cohort) for count in slice_counts]
    labels, slice_counts = np.array(patients).T
    return np.repeat(labels, slice_counts), np.repeat(np.arange(len(patients)), slice_counts)


def sample_test_set(labels, groups):
    entries = [ManifestEntry(Path(), str(label), patient="known") for label in labels]
    return split_train_test(Manifest.from_entries("source", entries), groups, np.zeros(len(labels), bool))


@given(COHORTS, FOLD_COUNTS, SEEDS)
def test_no_patient_is_in_two_folds(cohort, fold_count, seed):
    labels, groups = expand_cohort(cohort)
    folds = assign_folds(labels, groups, fold_count, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))


@given(COHORTS, FOLD_COUNTS, SEEDS)
def test_every_fold_has_every_class(cohort, fold_count, seed):
    labels, groups = expand_cohort(cohort)
    folds = assign_folds(labels, groups, fold_count, seed)
    assert len(set(zip(labels, folds, strict=True))) == len(cohort) * fold_count


@given(COHORTS, FOLD_COUNTS, SEEDS)
def test_class_counts_of_folds_differ_by_at_most_the_largest_patient(cohort, fold_count, seed):
    labels, groups = expand_cohort(cohort)
    folds = assign_folds(labels, groups, fold_count, seed)
    for label, slice_counts in enumerate(cohort):
        assert np.ptp(np.bincount(folds[labels == label])) <= max(slice_counts)


@given(COHORTS)
def test_sampled_test_set_is_a_stratified_partition_of_the_patients(cohort):
    labels, groups = expand_cohort([slice_counts * 2 for slice_counts in cohort])
    split = sample_test_set(labels, groups)
    assert sorted([*split.train, *split.test]) == list(range(len(labels)))
    assert set(groups[split.train]).isdisjoint(groups[split.test])
    assert set(labels[split.test]) == set(labels)


def test_sampled_test_set_has_one_patient_of_a_class_with_four():
    split = sample_test_set(labels="a" * 30 + "b" * 4, groups=np.arange(34))
    assert (split.test >= 30).sum() == 1


def test_class_with_three_patients_is_rejected():
    with pytest.raises(TumorboardError, match="b has too few patients: 3, and a search needs 4"):
        sample_test_set(labels="a" * 30 + "b" * 3, groups=np.arange(33))


def test_patient_in_the_predefined_test_set_is_excluded_from_training():
    entries = [ManifestEntry(Path(), "ab"[row % 2], fold=1 if row < 2 else 2) for row in range(10)]
    manifest = Manifest.from_entries("source", entries)
    groups = np.array([0, 1, 0, 3, 4, 5, 6, 7, 8, 9])  # row 2 has the patient of test row 0
    split = split_train_test(manifest, groups, get_predefined_test_mask(manifest, test_fold=1))
    assert split.test.tolist() == [0, 1]
    assert split.train.tolist() == [3, 4, 5, 6, 7, 8, 9]


def test_unknown_test_fold_is_rejected():
    entries = [ManifestEntry(Path(), "a", fold=1), ManifestEntry(Path(), "b", fold=2)]
    with pytest.raises(TumorboardError, match="no fold 7, only 1, 2"):
        get_predefined_test_mask(Manifest.from_entries("source", entries), test_fold=7)


@given(COHORTS, st.sampled_from([0.11, 0.2, 0.3, 0.5]), SEEDS)
def test_holdout_set_has_three_undivided_groups_of_each_class(cohort, holdout_fraction, seed):
    labels, groups = expand_cohort(cohort)
    folds = assign_validation_folds(
        labels, groups, fold_count=1, holdout_fraction=holdout_fraction, seed=seed
    )
    assert set(groups[folds == 0]).isdisjoint(groups[folds == -1])
    for label in range(len(cohort)):
        assert len(set(groups[(folds == 0) & (labels == label)])) >= 3
        assert len(set(groups[(folds == -1) & (labels == label)])) >= 1
