"""Scores by subgroup, and the merging of subgroups that are too small to be anonymous."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.subgroups import MERGED_SUBGROUP, Subgroups
from tumorboard.reports.subgroup_tables import describe_worst_subgroups, format_subgroup_tables


def score_sites(sites, labels, decisions, patients=None, groups=None):
    groups = np.arange(len(labels)) if groups is None else groups
    probabilities = 0.1 + 0.6 * np.eye(2)[decisions] + np.linspace([0.2, 0], [0, 0.2], len(labels))
    subgroups = Subgroups({"site": np.array(sites, object)}, min_size=5)
    ground_truth = GroundTruth(("no_tumor", "tumor"), labels, groups, patients, subgroups)
    return ground_truth.score_predictions(Predictions(probabilities, decisions)), probabilities


def test_each_subgroup_matches_scikit_learn_and_the_planted_one_is_worst():
    rng = np.random.default_rng(0)
    sites, labels = rng.choice(["A", "B", "C"], 300), rng.integers(2, size=300)
    decisions = np.where(rng.random(300) < np.where(sites == "B", 0.4, 0.1), 1 - labels, labels)
    scores, probabilities = score_sites(sites, labels, decisions)

    assert scores.by_subgroup["site"].worst == "B"
    for site in "ABC":
        actual, mask = scores.by_subgroup["site"].subgroups[site], sites == site
        assert actual.accuracy == pytest.approx(metrics.accuracy_score(labels[mask], decisions[mask]))
        assert actual.auc == pytest.approx(metrics.roc_auc_score(labels[mask], probabilities[mask, 1]))
        assert actual.accuracy_interval == pytest.approx(actual.wilson_interval, abs=0.03)
    assert "the worst test subgroup is B: accuracy" in describe_worst_subgroups(scores, "test")[0]


def test_subgroup_with_one_class_has_no_auc():
    labels = np.array([0] * 8 + [0, 1] * 4)
    scores, _ = score_sites(["A"] * 8 + ["B"] * 8, labels, labels)
    assert [subgroup.auc for subgroup in scores.by_subgroup["site"].subgroups.values()] == [None, 1]
    assert len(list(format_subgroup_tables({"test": scores}))) == 5


def test_many_slices_of_one_patient_are_merged_with_the_next_smallest_subgroup():
    patients = np.array([0] * 30 + list(range(1, 15)))
    sites, labels = ["rare"] * 30 + ["small"] * 6 + ["large"] * 8, np.arange(44) % 2
    scores, _ = score_sites(sites, labels, labels, patients)  # each image is a group, as in an image split
    subgroups = scores.by_subgroup["site"].subgroups
    assert {name: subgroup.images for name, subgroup in subgroups.items()} == {
        "large": 8,
        MERGED_SUBGROUP: 36,
    }
    assert "rare" not in scores.model_dump_json()


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.integers(1, 8))
def test_reported_subgroups_partition_the_cases_and_have_the_minimum_size(sizes, min_size):
    sites = np.repeat([f"site {index}" for index in range(len(sizes))], sizes).astype(object)
    masks = Subgroups({"site": sites}, min_size).build_masks("site", [np.arange(len(sites))])
    assert (np.sum(list(masks.values()), axis=0) == 1).all()
    assert all(mask.sum() >= min(min_size, len(sites)) for mask in masks.values())
    assert (MERGED_SUBGROUP in masks) == (min(sizes) < min_size)
    assert len(masks) >= sum(size >= min_size for size in sizes)
