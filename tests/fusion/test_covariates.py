"""The encoding of covariates, their LightGBM member and the meta-learner, on planted data."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

from tumorboard.audit.confounders import find_confounders
from tumorboard.data.covariates import encode_manifest, fit_covariates
from tumorboard.data.manifest import Manifest, ManifestEntry
from tumorboard.data.options import DataOptions
from tumorboard.errors import TumorboardError
from tumorboard.explain.shapley import compute_fusion_shapley_values, get_member_players
from tumorboard.fusion.average import fit_single_member
from tumorboard.fusion.covariate_fusion import CovariateTrainer
from tumorboard.fusion.limits import Constraints
from tumorboard.fusion.nested_validation import cross_validate, get_fitting_subsets
from tumorboard.fusion.protocol import OutOfFoldData
from tumorboard.fusion.serialization import deserialize_fusion, serialize_fusion
from tumorboard.metrics.classification import compute_log_loss

PATIENT_COUNT = 400


def build_manifest(labels, slice_count=1, **columns):
    """Returns a manifest with `slice_count` rows for each of `labels`, its groups and its options."""
    entries = [
        ManifestEntry(
            Path(), str(label), attributes=tuple((name, str(cells[row])) for name, cells in columns.items())
        )
        for row, label in enumerate(labels)
        for _ in range(slice_count)
    ]
    groups = np.arange(len(entries)) // slice_count
    return Manifest.from_entries("table", entries), groups, DataOptions(covariates=tuple(columns))


def fit_encoding(**columns):
    manifest, groups, options = build_manifest([0] * len(next(iter(columns.values()))), **columns)
    return fit_covariates(manifest, groups, groups, options)


def train_candidate(labels, image_logits, slice_count=1, by_study=False, **columns):
    """Returns the validated fusion, and the data and the trainer that it comes from."""
    manifest, groups, options = build_manifest(labels, slice_count, **columns)
    covariates = fit_covariates(manifest, np.arange(len(groups)), groups, options)
    probabilities = expit(image_logits[groups, None, None] * [-1, 1])
    codes = encode_manifest(covariates, manifest)
    studies = groups if by_study else None
    data = OutOfFoldData(("image",), probabilities, manifest.labels, groups % 4, studies, codes)
    trainer = CovariateTrainer(data, covariates, groups)
    return trainer.build_candidate(Constraints()), data, trainer


def compute_image_loss(data):
    """Returns the validation log loss of the calibrated image member alone."""
    fusions = [fit_single_member(subset, "image") for subset in get_fitting_subsets(data)]
    probabilities = cross_validate("image", "member", data, fusions).probabilities
    return compute_log_loss(data.labels[data.case_indices], probabilities)


@pytest.fixture(scope="module")
def cohort():
    """Labels whose log-odds are the sum of an image term, a U-shaped age term and a sex term."""
    rng = np.random.default_rng(0)
    image_logits, ages = rng.normal(0, 1.5, PATIENT_COUNT), rng.integers(20, 80, PATIENT_COUNT)
    sexes = rng.choice(["F", "M"], PATIENT_COUNT)
    true_logits = image_logits + np.where(abs(ages - 50) > 15, 2, -2) + np.where(sexes == "F", 1, -1)
    labels = (rng.random(PATIENT_COUNT) < expit(true_logits)).astype(int)
    return labels, image_logits, true_logits, {"age": ages, "sex": sexes}


@pytest.mark.parametrize("by_study", [False, True])
def test_fusion_approaches_the_true_model_and_beats_both_of_its_inputs(cohort, by_study):
    labels, image_logits, true_logits, columns = cohort
    slice_count = 3 if by_study else 1
    candidate, data, trainer = train_candidate(labels, image_logits, slice_count, by_study, **columns)
    loss = compute_log_loss(labels, candidate.probabilities)
    image_loss = compute_image_loss(data)
    possible_gain = image_loss - compute_log_loss(labels, expit(true_logits[:, None] * [-1, 1]))
    assert image_loss - loss > 2 / 3 * possible_gain > 0.1
    assert loss < compute_log_loss(data.labels, trainer.predict_baseline(data.covariate_codes)[0]) - 0.05


def test_value_that_identifies_a_patient_is_not_memorized(cohort):
    labels, image_logits = (values[:80] for values in cohort[:2])
    numbers = np.random.default_rng(1).random(80)
    candidate, data, _ = train_candidate(labels, image_logits, slice_count=20, number=numbers)
    assert compute_log_loss(data.labels, candidate.probabilities) < compute_image_loss(data) + 0.04


def test_labels_of_a_fold_do_not_affect_its_predictions(cohort):
    labels, image_logits, _, columns = cohort
    is_first_fold = np.arange(PATIENT_COUNT) % 4 == 0
    first, second = (
        train_candidate(values, image_logits, **columns)[0].probabilities[is_first_fold]
        for values in (labels, np.where(is_first_fold, 1 - labels, labels))
    )
    assert first == pytest.approx(second)


def test_missing_value_is_no_evidence_but_the_audit_reports_it(cohort):
    labels, _, _, columns = cohort
    ages = np.where(labels == 0, "", np.random.default_rng(1).permutation(columns["age"]).astype(str))
    candidate, _, _ = train_candidate(labels, np.zeros(PATIENT_COUNT), age=ages)
    assert (candidate.decisions == labels).mean() < 0.6

    manifest, groups, options = build_manifest(labels, age=ages)
    assert find_confounders(manifest, groups, groups, options)[0].scores.balanced_accuracy == 1


def test_stored_fusion_predicts_the_same_and_its_shapley_values_sum_to_its_output(cohort):
    labels, image_logits, _, columns = cohort
    candidate, data, _ = train_candidate(labels, image_logits, **columns)
    content, files = serialize_fusion(candidate.fusion)
    fusion = deserialize_fusion(json.loads(json.dumps(content)), files.__getitem__)
    inputs, codes = data.probabilities[:1], np.array([22, np.nan])
    base, (_, age_value, sex_value) = result = compute_fusion_shapley_values(
        fusion, inputs, data.probabilities[:40], 1, get_member_players(inputs), covariate_codes=codes
    )
    assert base + result[1].sum() == pytest.approx(
        candidate.fusion.fuse_members(inputs, data.members, codes)[0, 1]
    )
    assert age_value > 0.1
    assert sex_value == pytest.approx(0)
    assert replace(fusion, covariate_model=None) == replace(candidate.fusion, covariate_model=None)


def test_encoding_stores_no_rare_category_and_no_extreme_number():
    age, origin = fit_encoding(age=[*range(30, 79), 104], origin=["North"] * 30 + ["south"] * 19 + ["Nauru"])
    assert (age.low, age.high, max(age.background)) == (34, 75, 75)
    assert origin.categories == ("North", "south")
    assert [origin.encode_value(" SOUTH"), age.encode_value("54,5"), age.encode_value(54)] == [1, 54.5, 54]
    assert np.isnan([origin.encode_value(None), age.encode_value("NA"), age.encode_value(np.nan)]).all()
    for covariate, value, message in [
        (origin, "West", "one of North, south"),
        (age, "old", "a number"),
        (age, "1,000", "may be 1000 or 1.000"),
    ]:
        with pytest.raises(TumorboardError, match=message):
            covariate.encode_value(value)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*range(30, 50), ">89"], "has numbers, but also '>89'"),
        (["900", "1,200"], "may be 1200 or 1.200"),
        ([f"note {row}" for row in range(20)], "at least 5 training patients"),
    ],
)
def test_ambiguous_column_is_rejected(cells, message):
    with pytest.raises(TumorboardError, match=message):
        fit_encoding(value=cells)
