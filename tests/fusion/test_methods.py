"""The contract of `FusionMethod`, tested on every method in `FUSION_METHODS`, and individual methods."""

import json
import math
import pickle
import sys
from dataclasses import replace
from typing import get_args

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fusion.synthetic import fit_fusion, generate_out_of_fold_data, predict_probabilities
from tests.processes import run_command
from tumorboard.fusion.average import fit_single_member
from tumorboard.fusion.greedy import compute_greedy_weights
from tumorboard.fusion.majority import MajorityRule
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.serialization import deserialize_fusion, serialize_fusion
from tumorboard.fusion.stacking import StackingMethod
from tumorboard.metrics.classification import compute_log_loss
from tumorboard.metrics.scores import Objective

TUNED_METHODS = [name for name, method in FUSION_METHODS.items() if method.default_trial_count]


@pytest.fixture(params=FUSION_METHODS)
def method_name(request):
    return request.param


@pytest.fixture(params=[2, 3], ids="{}-classes".format)
def class_count(request):
    return request.param


@pytest.fixture
def train_data(class_count):
    return generate_out_of_fold_data(seed=0, class_count=class_count)


@pytest.fixture
def new_data(class_count):
    return generate_out_of_fold_data(seed=1, class_count=class_count)


@pytest.fixture
def fusion(method_name, train_data):
    return fit_fusion(method_name, train_data)


def test_fusion_returns_a_probability_distribution_for_each_row(fusion, new_data, class_count):
    probabilities = predict_probabilities(fusion, new_data)
    assert probabilities.shape == (len(new_data.labels), class_count)
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(1), 1)


def test_fusion_has_a_lower_log_loss_than_chance_on_new_rows(fusion, new_data, class_count):
    assert compute_log_loss(new_data.labels, predict_probabilities(fusion, new_data)) < math.log(class_count)


def test_rule_has_one_weight_per_member_and_they_sum_to_one(fusion):
    assert len(fusion.rule.shares) == len(fusion.members)
    assert sum(fusion.rule.shares) == pytest.approx(1)


def test_fusion_is_applied_to_each_fold_and_finds_its_members_by_name(fusion, new_data, class_count):
    members = new_data.members
    probabilities = new_data.probabilities[:12].reshape(4, 3, len(members), class_count)
    expected = np.mean([fusion.fuse_members(probabilities[:, fold], members) for fold in range(3)], 0)
    np.testing.assert_allclose(fusion.fuse_folds(probabilities[:, :, ::-1], members[::-1]), expected)


def test_method_declares_the_class_of_its_rule(method_name, fusion):
    assert type(fusion.rule) is FUSION_METHODS[method_name].rule_class


def test_fusion_is_unchanged_by_serialization(fusion, new_data):
    content, files = serialize_fusion(fusion)
    restored = deserialize_fusion(json.loads(json.dumps(content)), files.__getitem__)
    assert restored == fusion
    np.testing.assert_array_equal(
        predict_probabilities(restored, new_data), predict_probabilities(fusion, new_data)
    )


def test_pickled_method_fits_the_same_fusion(method_name, train_data, fusion):
    method = pickle.loads(pickle.dumps(FUSION_METHODS[method_name](train_data, "log_loss")))
    assert method.fit(method.get_initial_parameters()) == fusion


@pytest.mark.parametrize("name", TUNED_METHODS)
def test_initial_parameters_are_a_point_in_the_search_space(name):
    method = FUSION_METHODS[name](generate_out_of_fold_data(), "log_loss")
    trial = optuna.trial.FixedTrial(method.get_initial_parameters())
    method.suggest_parameters(trial)
    assert trial.params == method.get_initial_parameters()
    # `create_trial` raises ValueError for a value outside its distribution.
    optuna.trial.create_trial(params=trial.params, distributions=trial.distributions, value=0)


@pytest.mark.parametrize("objective", get_args(Objective))
@pytest.mark.parametrize("name", TUNED_METHODS)
def test_suggested_parameters_have_a_finite_loss(name, objective):
    method = FUSION_METHODS[name](generate_out_of_fold_data(row_count=150), objective)
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0)).ask()
    method.suggest_parameters(trial)
    assert math.isfinite(method.compute_loss(trial.params))


def test_importing_the_methods_loads_no_slow_library():
    code = "import sys, tumorboard.fusion.serialization; print(*sys.modules)"
    modules = run_command(sys.executable, "-c", code).stdout.split()
    assert not {"torch", "ray", "optuna", "lightgbm", "sklearn"}.intersection(modules)


@pytest.mark.parametrize(
    "name", ["soft-vote", "greedy", "weighted", "class-weighted", "logistic", "lightgbm"]
)
def test_fusion_has_a_lower_log_loss_than_an_informative_member(name, train_data, new_data):
    fused = predict_probabilities(fit_fusion(name, train_data), new_data)
    single = predict_probabilities(fit_single_member(train_data, "a"), new_data)
    assert compute_log_loss(new_data.labels, fused) < compute_log_loss(new_data.labels, single)


@given(seed=st.integers(0, 999))
def test_greedy_selection_gives_the_noise_member_the_lowest_weight(seed):
    data = generate_out_of_fold_data(seed)
    assert data.members[compute_greedy_weights(data).argmin()] == "noise"


def test_class_weights_change_decisions_but_not_probabilities():
    data = generate_out_of_fold_data()
    unweighted = fit_fusion("greedy", data)
    weighted = replace(unweighted, class_weights=(1, 1, 3))
    np.testing.assert_array_equal(
        predict_probabilities(weighted, data), predict_probabilities(unweighted, data)
    )
    assert weighted.predict_classes(np.array([[0.6, 0.1, 0.3], [0.7, 0.1, 0.2]])).tolist() == [2, 0]


@given(seed=st.integers(0, 999))
def test_majority_wins_and_the_leader_breaks_ties(seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.full(4, 0.3), (50, 3))
    expected = [
        np.bincount(votes).argmax() if len(set(votes)) < 3 else votes[1] for votes in probabilities.argmax(2)
    ]
    assert MajorityRule(voters=3, leader=1)(probabilities).argmax(1).tolist() == expected


def test_majority_vote_makes_the_most_accurate_member_the_leader():
    data = generate_out_of_fold_data().select_members(["noise", "a"])
    assert fit_fusion("majority-vote", data).rule.leader == 1


def test_best_single_selects_the_best_member():
    data = generate_out_of_fold_data().select_members(["noise", "a"])
    assert fit_fusion("best-single", data).members == ("a",)


def test_only_stacking_methods_declare_hyperparameters():
    # Any other method would accept `tuning` settings and ignore them.
    declaring = [method for method in FUSION_METHODS.values() if method.hyperparameters]
    assert [method.name for method in declaring if not issubclass(method, StackingMethod)] == []


@pytest.mark.parametrize(
    ("weights", "expected_shares"),
    [([3, 0, None], {0: 0.75, 2: 0.25}), ([0, 0, 0], {0: 1 / 3, 1: 1 / 3, 2: 1 / 3})],
)
def test_soft_vote_uses_the_vote_weights_on_any_subset_of_rows(weights, expected_shares):
    data = generate_out_of_fold_data()
    members = data.members[:3]
    vote_weights = {name: weight for name, weight in zip(members, weights, strict=True) if weight is not None}
    data = replace(data, vote_weights=vote_weights).select_members(members).select_rows(data.folds > 0)
    expected = {members[index]: share for index, share in expected_shares.items()}
    assert fit_fusion("soft-vote", data).member_weights == pytest.approx(expected)
