"""What a Ray Train run does with its tasks, on a stand-in for the training of one fold."""

import time
from types import SimpleNamespace

import pytest
import ray.train
import torch

from tumorboard.cluster import fine_tuning, steps
from tumorboard.config.members import FinetuneConfig
from tumorboard.planning.fold_schedule import FoldTask
from tumorboard.runs.run import Run
from tumorboard.storage.path import StoragePath
from tumorboard.training.folds import MemberInProgress

TASKS = [FoldTask(name, fold, 1000, 2000) for name in ("first", "second") for fold in (0, 1)]


@pytest.fixture
def run(tmp_path):
    return Run(StoragePath.from_location(tmp_path), "run")


@pytest.fixture
def members(run):
    config = FinetuneConfig(head="finetune", backbone="plain_cnn")
    return {name: MemberInProgress(name, config, 64, run.work_directory) for name in ("first", "second")}


@pytest.fixture
def run_tasks(run, members, monkeypatch):
    """`run_tasks(deadline, fold_seconds)` runs TASKS on a simulated clock, and returns the calls."""

    def run_tasks(deadline, fold_seconds):
        calls, clock = [], [0]

        def train_fold(context, member, fold_index, fold_deadline, *arguments):
            calls.append((member.name, fold_index, round(fold_deadline, -2)))
            member.directory.write_bytes(f"{fold_index}.safetensors", b"")
            clock[0] += fold_seconds

        monkeypatch.setattr(steps, "train_fold", train_fold)
        monkeypatch.setattr(steps, "save_member", lambda context, member: calls.append(member.name))
        context = SimpleNamespace(
            run=run,
            data=SimpleNamespace(fold_count=2),
            to_timestamp=lambda elapsed_seconds: time.time() + elapsed_seconds - clock[0],
        )
        fine_tuning.fine_tune_folds(context, members, TASKS, deadline, {"first"})
        return calls

    return run_tasks


def test_later_folds_get_the_time_that_earlier_ones_left(run_tasks):
    assert run_tasks(8000, 500) == [
        *[("first", 0, 2000), ("first", 1, 3000), "first"],
        *[("second", 0, 4500), ("second", 1, 8000), "second"],
    ]


def test_member_without_time_is_cancelled_unless_it_is_required(run_tasks, members):
    assert [call[:2] for call in run_tasks(600, 500)[:2]] == [("first", 0), ("first", 1)]
    assert fine_tuning.read_cancellation(members["first"]) is None
    assert "took longer than planned" in fine_tuning.read_cancellation(members["second"])


def test_finished_folds_and_cancelled_members_take_no_time(run_tasks, members):
    fine_tuning.cancel_member(members["first"], "failed")
    members["second"].directory.write_bytes("0.safetensors", b"")
    assert run_tasks(8000, 500) == [("second", 1, 8000), "second"]


def test_new_run_resumes_from_an_earlier_runs_intact_checkpoint_of_the_same_fold(run, members, monkeypatch):
    monkeypatch.setattr(ray.train, "get_checkpoint", lambda: None)
    store, directory = (
        fine_tuning.TrainCheckpointStore(run, members["first"], 1),
        run.work_directory / ".train",
    )
    store._get_file(directory / "1/checkpoint_0").save({"model": {"weight": torch.ones(1)}}, {"step": 7})
    truncated = store._get_file(directory / "1/checkpoint_1")
    truncated.directory.write_bytes(truncated.file_name, b"\0" * 4)
    assert store.load()[1] == {"step": 7}
    assert fine_tuning.TrainCheckpointStore(run, members["first"], 0).load() is None
    assert fine_tuning.TrainCheckpointStore(run, members["second"], 1).load() is None
