"""How folds and trials are spread over the workers, and how a run divides its time."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tumorboard.config.members import FinetuneConfig
from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.fold_schedule import (
    FoldTask,
    allocate_fold_seconds,
    compute_makespan,
    schedule_folds,
)
from tumorboard.planning.planner import Planner
from tumorboard.planning.trial_schedule import schedule_fine_tuning_trials
from tumorboard.planning.worker_spec import WorkerSpec, divide_workers
from tumorboard.training.profiler import Profile


def build_cost(name, seconds, fold_count=3, **fields):
    folds = tuple(range(fold_count))
    return MemberCost(
        name, 224, fold_indices=folds, min_fold_seconds=seconds, max_fold_seconds=seconds, **fields
    )


@given(
    st.lists(st.floats(5, 500), min_size=1, max_size=6), st.integers(1, 5), st.integers(1, 40), st.booleans()
)
def test_each_fold_is_scheduled_once_within_the_cluster(durations, fold_count, worker_count, has_gpus):
    costs = [
        build_cost(str(index), seconds, fold_count, idle_seconds=3, max_world_size=4)
        for index, seconds in enumerate(durations)
    ]
    runs = schedule_folds(costs, WorkerSpec(worker_count, 8, int(has_gpus), 0))
    scheduled = Counter((task.member, task.fold_index) for run in runs for task in run.tasks)
    assert scheduled == Counter((cost.member, fold) for cost in costs for fold in range(fold_count))
    assert sum(run.workers.count * run.workers.cpus for run in runs) <= 8 * worker_count
    assert sum(run.workers.count * run.workers.gpus for run in runs) <= worker_count + 1e-9
    # Graham's bound for list scheduling
    assert compute_makespan(runs) <= sum(durations) * fold_count / worker_count + max(durations) + 1e-9


def test_one_worker_trains_all_members_in_one_run_in_their_order():
    (run,) = schedule_folds([build_cost("short", 1), build_cost("long", 9)], WorkerSpec(1, 2, 0, 0))
    assert [task.member for task in run.tasks] == ["short"] * 3 + ["long"] * 3


@pytest.mark.parametrize(("memory_fraction", "cpus", "expected"), [(0.2, 16, 2), (0.6, 16, 1), (0.2, 2, 1)])
def test_folds_share_a_gpu_as_its_memory_and_cpus_allow(memory_fraction, cpus, expected):
    costs = [build_cost(name, 20, idle_seconds=4, device_memory_fraction=memory_fraction) for name in "ab"]
    runs = schedule_folds(costs, WorkerSpec(1, cpus, 1, 0))
    assert [run.workers.gpus for run in runs] == [1 / expected] * expected


def test_only_the_long_member_gets_ddp():
    costs = [build_cost("long", 400, max_world_size=4), build_cost("short", 30, max_world_size=4)]
    runs = schedule_folds(costs, WorkerSpec(14, 8, 1, 0))
    assert {(task.member, run.workers.world_size) for run in runs for task in run.tasks} == {
        ("long", 4),
        ("short", 1),
    }


@pytest.mark.parametrize(
    ("seconds", "expected"), [(120, 40), (60, 20), (45, 15), (20, 20), (4, 4), (math.inf, math.inf)]
)
def test_fold_gets_its_share_and_keeps_its_minimum_at_the_expense_of_later_members(seconds, expected):
    tasks = [FoldTask("first", 0, 10, 20), FoldTask("second", 0, 20, 40)]
    assert allocate_fold_seconds(tasks, seconds) == expected


def schedule_trials(seconds, gpu_count, has_even_pace=False):
    """Each of the three folds of both members takes from 12 to 102 s."""
    plain = FinetuneConfig(backbone="plain_cnn", head="finetune", batch=8)
    searched = FinetuneConfig(**plain.model_dump(exclude={"search"}), search={"over": {"rate": [0.1, 0.2]}})
    members, profile = {"plain": plain, "searched": searched}, Profile(0, 0, 0, 0.01, 0.1, 0, 1)
    planner = Planner(
        members, dict.fromkeys(members, profile), 1500, 0, 3, 10, 10, WorkerSpec(gpu_count, 2, 1, 0)
    )
    planner = replace(planner, has_even_pace=has_even_pace)
    return schedule_fine_tuning_trials(planner, planner.plan_members(seconds), seconds)


def test_trials_get_only_spare_time_unless_the_pace_is_even():
    assert schedule_trials(500, 1).limits == {}
    assert list(schedule_trials(500, 1, has_even_pace=True).limits) == ["searched"]
    assert schedule_trials(800, 1).seconds == pytest.approx(800 - 6 * 102)


def test_other_members_train_beside_the_trials():
    schedule = schedule_trials(320, 5)
    assert (schedule.workers.count, schedule.limits["searched"].concurrency) == (4, 4)
    assert [[task.member for task in run.tasks] for run in schedule.runs] == [["plain"] * 3]


@pytest.mark.parametrize(
    ("worker_count", "world_size", "expected"),
    [(32, 1, (5, 6)), (2, 1, (2, 1)), (1, 1, (1, 1)), (6, 2, (3, 2))],
)
def test_outer_folds_get_equal_shares_that_hold_a_ddp_group(worker_count, world_size, expected):
    concurrency, share = divide_workers(WorkerSpec(worker_count, 8, 1, 0), 5, world_size)
    assert (concurrency, share.count) == expected
