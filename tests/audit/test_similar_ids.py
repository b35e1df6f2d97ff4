from pathlib import Path
from string import ascii_uppercase

import numpy as np
import pytest

from tumorboard.audit.groups import compute_known_groups, merge_similar_id_groups
from tumorboard.audit.similar_ids import group_similar_ids, propagate_sides_to_similar_ids
from tumorboard.data.manifest import Manifest, ManifestEntry
from tumorboard.data.options import DataOptions
from tumorboard.data.splits import assign_folds, split_train_test
from tumorboard.runs.evaluator import build_ground_truth


def make_entries(patients, **fields):
    return [
        ManifestEntry(Path(), "ab"[row // 2 % 2], patient, **fields) for row, patient in enumerate(patients)
    ]


def compute_groups(entries, is_test):
    return merge_similar_id_groups(compute_known_groups(entries), entries, np.array(is_test, bool))


@pytest.mark.parametrize(
    "similar_ids",
    [
        ["007", "7"],
        ["P-01", "p1"],
        ["MR040240", "MR040240B", "MR040240C"],
        ["MR029209E", "MR029209G"],
        ["P7", "P7 (2)", "P7-rescan", "P7_3"],
        ["P7-post", "P7_pre", "P7_visit2"],
    ],
)
def test_ids_that_may_name_one_person_are_grouped(similar_ids):
    other_ids = ["70", "P11", "P77", "1-11", "11-1", "MR040241", "MR0402401", ""]
    assert group_similar_ids(similar_ids + other_ids) == [similar_ids]


@pytest.mark.parametrize(
    "patients",
    [
        [str(number) for number in range(1200)],
        [f"sub-{number:02}" for number in range(120)],
        [f"site{site}_{number}" for site in range(3) for number in range(4)],
        [f"{year}{letter}" for year in (2023, 2024) for letter in ascii_uppercase],
        ["2024", *(f"2024-{number}" for number in range(30))],
        [f"case-{letter}" for letter in "ABC"],
        ["TCGA_DU_A5TP", "TCGA_DU_A5TR", "TCGA_CS_5849", "TCGA_DU_5849"],
        [f"{number:03X}" for number in range(300)],
    ],
)
def test_sequential_ids_are_not_grouped(patients):
    assert group_similar_ids(patients) == []


def test_similar_ids_share_a_side_and_a_fold_but_remain_two_patients():
    entries = make_entries(f"MR{number:06}{suffix}" for number in range(40) for suffix in ("", "B"))
    manifest, no_rows = Manifest.from_entries("source", entries), np.zeros(80, bool)
    groups = compute_groups(entries, no_rows)
    is_test = np.isin(np.arange(80), split_train_test(manifest, groups, no_rows).test)
    assert is_test.sum() == 16
    for assignment in (is_test, assign_folds(manifest.labels, groups, 5, seed=0)):
        assert (assignment[::2] == assignment[1::2]).all()
    assert len(set(build_ground_truth(manifest, groups, DataOptions()).patients)) == 80


def test_similar_ids_do_not_remove_training_rows_from_a_predefined_split():
    entries = make_entries(["MR1", "MR1B", "MR1C", "MR1D", "MR2"])
    assert compute_groups(entries, is_test=[1, 1, 0, 0, 0]).tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(("fields", "expected_side"), [({}, "test"), ({"split": "train"}, "")])
def test_new_id_gets_the_previous_side_of_a_similar_id_unless_it_has_a_split(fields, expected_side):
    entries = make_entries(["MR1", "MR1B", "MR2", "MR3"], **fields)
    sides = propagate_sides_to_similar_ids(np.array(["test", "", "train", ""]), entries)
    assert sides.tolist() == ["test", expected_side, "train", ""]
