from dataclasses import replace

import numpy as np

from tumorboard.fusion.average import fit_single_member
from tumorboard.fusion.nested_validation import cross_validate, get_fitting_subsets
from tumorboard.fusion.protocol import OutOfFoldData

STUDY_COUNT = 60
SLICES_PER_STUDY = 20
STUDY_FOLDS = np.arange(STUDY_COUNT) // 2 % 3


def generate_study_data():
    """Return shuffled slices. Odd studies are positive, but only two of their slices show it."""
    rng = np.random.default_rng(0)
    studies = np.repeat(np.arange(STUDY_COUNT), SLICES_PER_STUDY)
    labels = studies % 2
    tumor_probabilities = rng.uniform(0.05, 0.4, len(studies))
    tumor_probabilities[(labels == 1) & (np.arange(len(studies)) % SLICES_PER_STUDY < 2)] = 0.9
    order = rng.permutation(len(studies))
    probabilities = np.stack([1 - tumor_probabilities, tumor_probabilities], -1)[order, None]
    return OutOfFoldData(
        ("member",), probabilities, labels[order], STUDY_FOLDS[studies[order]], studies[order]
    )


def cross_validate_member(data):
    fusions = [fit_single_member(subset, "member") for subset in get_fitting_subsets(data)]
    return cross_validate("member", "member", data, fusions)


def test_study_rule_detects_a_label_that_few_slices_show():
    candidate = cross_validate_member(generate_study_data())
    assert candidate.decisions.tolist() == [0, 1] * (STUDY_COUNT // 2)
    assert candidate.fusion.study_rule.share < 0.4


def test_predictions_for_a_fold_do_not_depend_on_its_labels():
    data = generate_study_data()
    relabeled_data = replace(data, labels=np.where(data.folds == 0, 1 - data.labels, data.labels))
    original = cross_validate_member(data).probabilities
    relabeled = cross_validate_member(relabeled_data).probabilities
    np.testing.assert_array_equal(original[STUDY_FOLDS == 0], relabeled[STUDY_FOLDS == 0])
    assert not np.allclose(original[STUDY_FOLDS != 0], relabeled[STUDY_FOLDS != 0])
