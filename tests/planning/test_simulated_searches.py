"""The default space on very different hardware, in the simulation of `benchmarks/schedule.py`."""

import pytest

from benchmarks.schedule import CPU_AVX2, CPU_BFLOAT16, LARGE_GPU, SMALL_GPU, simulate_search
from tumorboard.config.loading import load_space
from tumorboard.planning.worker_spec import WorkerSpec

TWO_CORES = WorkerSpec(1, 2, 0, 0)


@pytest.fixture(scope="module")
def space():
    return load_space("default", {}).select_members_for_labels(by_study=False)


@pytest.mark.parametrize(("device", "medium_budget"), [(CPU_AVX2, 300), (CPU_BFLOAT16, 300)])
def test_two_cores_add_a_fine_tuned_member_and_then_train_longer(space, device, medium_budget):
    first = space.members["dino-attention"]
    budgets = 75, medium_budget, 4 * medium_budget
    short, medium, long = (simulate_search(space, device, TWO_CORES, budget) for budget in budgets)
    assert {space.members[cost.member].architecture for cost in short.costs} == {first.architecture}
    assert {"dino-attention", "mobilenet-finetune"} <= {cost.member for cost in medium.costs}
    assert long.seconds > 4 * medium.seconds
    assert long.searched_members == []


def test_one_large_gpu_trains_every_member(space):
    result = simulate_search(space, LARGE_GPU, WorkerSpec(1, 16, 1, 0), 300)
    assert {cost.member for cost in result.costs} == set(space.members)
    assert result.busy_fraction >= 0.8


@pytest.mark.parametrize("budget", [300, 600])
def test_folds_and_trials_keep_32_gpus_busy(space, budget):
    result = simulate_search(space, SMALL_GPU, WorkerSpec(32, 8, 1, 0), budget)
    assert bool(result.searched_members) == (budget == 600)
    assert result.busy_fraction >= 0.8
