"""Fusion tuning on synthetic out-of-fold probabilities."""

import math
from dataclasses import replace

import numpy as np
import optuna
import pytest

from tests.fusion.synthetic import generate_out_of_fold_data
from tumorboard.config.loading import load_space
from tumorboard.fusion.limits import Constraints
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.metrics.classification import compute_log_loss
from tumorboard.storage.path import StoragePath
from tumorboard.tuning.fusion_tuning import search_fusions

TRIAL_COUNTS = {"weighted": 10, "class-weighted": 10, "logistic": 5, "lightgbm": 7}
FUSIONS = ["soft-vote", "greedy", *TRIAL_COUNTS]
SPACE = load_space("quick", {"fusions": FUSIONS, "trials": TRIAL_COUNTS})


def search_candidates(data, directory, max_seconds):
    candidates = search_fusions(
        data,
        SPACE,
        Constraints(),
        StoragePath.from_location(directory),
        seed=0,
        max_seconds=max_seconds,
        concurrency=1,
        report_progress=lambda completed, total: None,
        check_health=lambda: None,
    )
    return {candidate.name: candidate for candidate in candidates}


def test_without_time_every_fusion_is_fitted_with_its_initial_parameters(tmp_path):
    data = generate_out_of_fold_data()
    candidates = search_candidates(data, tmp_path, max_seconds=0)
    assert list(candidates) == [*data.members, *FUSIONS]
    for name in FUSIONS:
        method = FUSION_METHODS[name](data, "log_loss")
        expected = method.fit(method.get_initial_parameters()).fuse_members(data.probabilities, data.members)
        np.testing.assert_allclose(
            candidates[name].fusion.fuse_members(data.probabilities, data.members), expected
        )
    losses = {
        name: compute_log_loss(data.labels, candidate.probabilities) for name, candidate in candidates.items()
    }
    assert losses["greedy"] < min(losses[name] for name in data.members)


@pytest.mark.shared_ray
def test_fusion_uses_its_best_trial_and_never_sees_the_fold_that_scores_it(tmp_path):
    data = generate_out_of_fold_data(row_count=300)
    in_fold = data.folds == 0
    relabeled = replace(data, labels=np.where(in_fold, data.probabilities[:, 2].argmax(1), data.labels))
    changed = search_candidates(relabeled, tmp_path / "relabeled", math.inf)
    original = search_candidates(data, tmp_path, math.inf)

    for name, count in TRIAL_COUNTS.items():
        study = optuna.load_study(study_name=name, storage=f"sqlite:///{tmp_path}/study.db")
        assert len(study.trials) == count
        expected = FUSION_METHODS[name](data, "log_loss").fit(study.best_params)
        assert original[name].fusion.class_weights == expected.class_weights
        np.testing.assert_allclose(
            original[name].fusion.fuse_members(data.probabilities, data.members),
            expected.fuse_members(data.probabilities, data.members),
        )
    for name in original:
        np.testing.assert_array_equal(
            original[name].probabilities[in_fold], changed[name].probabilities[in_fold]
        )
        np.testing.assert_array_equal(original[name].decisions[in_fold], changed[name].decisions[in_fold])
        assert not np.array_equal(
            original[name].probabilities[~in_fold], changed[name].probabilities[~in_fold]
        )
