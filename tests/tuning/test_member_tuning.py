"""Ray Tune's handling of a member's trials, with a formula in place of training."""

import os
import sys
import time
from statistics import median
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import ray
import ray.cloudpickle
import torch
from ray import tune

from tests.processes import wait_until
from tumorboard.cluster.failures import WorkerError
from tumorboard.config.hyperparameter_search import HyperparameterSearch
from tumorboard.config.members import FinetuneConfig
from tumorboard.planning.trial_schedule import choose_concurrency
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.runs.run import Run
from tumorboard.storage.path import StoragePath
from tumorboard.tuning.member_study import MEMBER_KEY, MemberStudy
from tumorboard.tuning.member_tuning import MemberPruner, run_trials
from tumorboard.tuning.trainables import DistributedTrial
from tumorboard.tuning.trial_records import TrialRecord, read_trials

TWO_WORKERS = WorkerSpec(2, 1, 0, 0)
EPOCH_COUNT = 5
BEST_DROPOUT = 0.7


class FormulaStudy(MemberStudy):
    """The loss is the distance of `dropout` from BEST_DROPOUT. `hidden` selects a fault."""

    def train_trial(self, parameters, report_loss):
        match parameters.get("hidden"):
            case 1:
                torch.empty(10**15)
            case 2:
                raise FloatingPointError("Training diverged")
            case 3:
                os._exit(1)
            case 4:
                raise ValueError("a bug")
        loss = abs(parameters.get("dropout", 0) - BEST_DROPOUT)
        for _ in range(EPOCH_COUNT - 1):
            report_loss(loss)
        return loss


class EndlessStudy(MemberStudy):
    """Reports one loss and then never returns."""

    def train_trial(self, parameters, report_loss):
        report_loss(1.0)
        time.sleep(3600)


ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers can't import this module


def build_study(directory, search, study_class=FormulaStudy, name="member", concurrency=1):
    context = SimpleNamespace(run=Run(StoragePath.from_location(directory), "run"), seed=0)
    config = FinetuneConfig(head="finetune", backbone="plain_cnn", search=search)
    return study_class(context, name, config, 64, "log_loss", concurrency=concurrency)


def run_study(directory, concurrency, **search):
    study = build_study(directory, search, concurrency=concurrency)
    run_trials([study], TWO_WORKERS, concurrency, lambda: 0, lambda completed, total: None, lambda: None)
    return read_trials(study.context.run, "member")


@pytest.mark.parametrize(
    ("search", "requested", "expected"),
    [
        ({"trials": 12}, None, 4),
        ({"trials": 100}, None, 16),
        ({"trials": 12}, 12, 12),
        ({"method": "grid"}, None, 16),
        ({"trials": 100, "workers": 4}, None, 4),
    ],
)
def test_tpe_gets_at_least_three_rounds_of_trials_on_a_large_cluster(search, requested, expected):
    search = HyperparameterSearch(over={"batch": list(range(2, 22))}, **search)
    assert choose_concurrency(search, WorkerSpec(16, 8, 1, 0), requested) == expected


def test_pruner_judges_by_the_stored_trials_of_the_same_member_only():
    record = TrialRecord(parameters={}, state="complete", loss=0.1, curve=(0.2,), started=0)
    pruner = MemberPruner({"resumed": [record] * 3})
    decisions = [
        pruner.on_trial_result(None, Mock(config={MEMBER_KEY: name}), {"training_iteration": 1, "loss": loss})
        for name, loss in [("resumed", 0.3), ("resumed", 0.15), ("unpruned", 0.3)]
    ]
    assert decisions == ["STOP", "CONTINUE", "CONTINUE"]


@pytest.mark.shared_ray
def test_searches_of_two_members_share_one_experiment(tmp_path):
    grids = {"first": [0.1, 0.2, 0.3], "second": [0.5, 0.6]}
    studies = [
        build_study(tmp_path, {"method": "grid", "over": {"dropout": grid}}, name=name)
        for name, grid in grids.items()
    ]
    run_trials(studies, TWO_WORKERS, 2, lambda: 0, lambda completed, total: None, lambda: None)
    for name, grid in grids.items():
        assert (
            sorted(record.parameters["dropout"] for record in read_trials(studies[0].context.run, name))
            == grid
        )


@pytest.mark.shared_ray
def test_scheduler_stops_trials_that_are_worse_than_the_median(tmp_path):
    over = {"dropout": [index / 10 for index in range(10)]}
    records = run_study(tmp_path, 1, method="grid", over=over)
    assert sorted(record.parameters["dropout"] for record in records) == over["dropout"]
    for index, record in enumerate(records):
        is_poor = index >= 3 and record.loss > median(earlier.loss for earlier in records[:index])
        if is_poor:
            assert (record.state, len(record.curve)) == ("pruned", 1)
    assert any(record.state == "pruned" for record in records)
    best = min(records, key=lambda record: record.loss)
    assert (best.state, best.parameters["dropout"], len(best.curve)) == (
        "complete",
        BEST_DROPOUT,
        EPOCH_COUNT - 1,
    )


@pytest.mark.shared_ray
def test_tpe_learns_from_concurrent_trials(tmp_path):
    records = run_study(tmp_path, 2, trials=40, prune=False, over={"dropout": {"low": 0, "high": 0.99}})
    assert [record.state for record in records] == ["complete"] * 40
    assert median(record.loss for record in records[10:]) < 0.15  # uniform sampling gives 0.25


@pytest.mark.shared_ray
def test_trial_fails_alone_after_running_out_of_memory_diverging_or_dying(tmp_path):
    records = run_study(tmp_path, 1, method="grid", over={"hidden": [0, 1, 2, 3]})
    by_fault = {record.parameters["hidden"]: record for record in records}
    assert [by_fault[fault].state for fault in range(4)] == ["complete", "failed", "failed", "failed"]
    assert "allocate memory" in by_fault[1].cause
    assert (by_fault[2].cause, by_fault[3].cause) == ("Training diverged", "its worker died")


@pytest.mark.shared_ray
def test_any_other_exception_stops_the_search(tmp_path):
    with pytest.raises(WorkerError, match="ValueError: a bug"):
        run_study(tmp_path, 1, method="grid", over={"hidden": [4]})
    assert read_trials(Run(StoragePath.from_location(tmp_path), "run"), "member") == []


@pytest.mark.shared_ray
def test_stopped_distributed_trial_frees_its_workers(tmp_path):
    study = build_study(tmp_path, {"workers": 2, "over": {"dropout": [0.1]}}, EndlessStudy)
    trainable = tune.with_parameters(
        DistributedTrial, studies={"member": study}, workers=WorkerSpec(2, 1, 0, 0, world_size=2)
    )
    run_config = tune.RunConfig(
        storage_path=str(tmp_path),
        stop={"training_iteration": 1},
        verbose=0,
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
    )
    (result,) = tune.Tuner(
        tune.with_resources(trainable, {"memory": 2**20}),
        param_space={MEMBER_KEY: "member"},
        run_config=run_config,
    ).fit()
    assert result.metrics["loss"] == 1
    (tmp_path / "log").touch()
    wait_until(
        lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], tmp_path / "log"
    )
