"""Simulates the default space on figshare's size with the real planner, and prints how busy the devices are.

    python benchmarks/schedule.py [SPACE]

No member is trained. Each profile comes from the member's operation count and a device's assumed speed.
"""

import sys
from dataclasses import dataclass, replace
from functools import cache

from tumorboard.config.loading import load_space
from tumorboard.config.members import AnyMemberConfig
from tumorboard.config.search_space import SearchSpace
from tumorboard.planning import overheads
from tumorboard.planning.best_case import count_operations
from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.fold_count import choose_fold_count
from tumorboard.planning.fold_schedule import RunSchedule, compute_makespan
from tumorboard.planning.planner import Planner
from tumorboard.planning.trial_schedule import schedule_fine_tuning_trials
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.training.profiler import Profile

TRAIN_IMAGE_COUNT, TEST_IMAGE_COUNT = 2450, 614
PREPARATION_SECONDS, FINALIZATION_SECONDS = 25, 10

get_operation_counts = cache(count_operations)


@dataclass(frozen=True)
class Device:
    """Operations per second that transformers and CNNs reach, and an attention head's seconds per image."""

    transformer_flops: float
    cnn_flops: float
    frozen_speedup: float  # of OpenVINO over torch
    head_seconds: float  # for one epoch at 224 px
    memory: int


CPU_AVX2 = Device(1.3e11, 5.5e10, 1.2, 2e-3, 16 * 10**9)  # 2 cores
CPU_BFLOAT16 = Device(2.6e11, 1.7e11, 1.7, 1.2e-3, 16 * 10**9)
SMALL_GPU = Device(3e13, 1e13, 1, 1e-4, 24 * 10**9)
LARGE_GPU = Device(2.5e14, 6e13, 1, 5e-5, 80 * 10**9)


@dataclass(frozen=True)
class Simulation:
    """The members of one simulated search, and the seconds from its plan to its last test prediction."""

    fold_count: int
    costs: list[MemberCost]
    searched_members: list[str]
    seconds: float
    busy_fraction: float  # of all devices' time in `seconds`, in which they hold a step, a fold or a trial


def simulate_search(space: SearchSpace, device: Device, workers: WorkerSpec, budget: float) -> Simulation:
    """Follow the decisions of `pipeline/training_stage.py` when every step takes its planned time."""
    seconds = budget - PREPARATION_SECONDS - FINALIZATION_SECONDS
    space = space.select_members_for_labels(by_study=False)
    planner = Planner(
        space.members,
        {name: build_profile(config, device) for name, config in space.members.items()},
        TRAIN_IMAGE_COUNT,
        TEST_IMAGE_COUNT,
        fold_count=1,
        free_memory=16 * 10**9,
        free_device_memory=device.memory,
        workers=workers,
        holdout_fraction=space.holdout,
        train_start_seconds=overheads.TRAIN_START_SECONDS,
        tune_start_seconds=overheads.TUNE_START_SECONDS + overheads.WORKER_START_SECONDS,
        pool_start_seconds=overheads.WORKER_START_SECONDS,
    )
    planner = choose_fold_count(planner, space.folds, seconds, space.fallback_sizes)
    frozen, _ = planner.split_by_kind(planner.plan_members(seconds))
    now = planner.estimate_frozen_seconds(frozen) + planner.estimate_test_seconds(frozen)
    busy_seconds = sum(
        workers.count * (cost.setup_seconds + cost.test_seconds) + len(cost.fold_indices) * cost.fold_seconds
        for cost in frozen
    )
    planner = replace(planner.with_finished(frozen), tested=frozenset(cost.member for cost in frozen))

    _, costs = planner.split_by_kind(planner.plan_members(seconds - now))
    trials = schedule_fine_tuning_trials(planner, costs, seconds - now)
    early_names = {task.member for run in trials.runs for task in run.tasks}
    early = [cost for cost in costs if cost.member in early_names]
    early_end = now + planner.train_start_seconds + compute_makespan(trials.runs) if early else now
    if trials.limits:
        now += planner.tune_start_seconds + max(limit.duration_seconds for limit in trials.limits.values())
    free_count = workers.count if early_end <= now else trials.workers.count
    later_planner = planner.with_finished(early).with_worker_count(free_count)
    _, later = planner.split_by_kind(later_planner.plan_members(seconds - now))
    later_runs = later_planner.schedule_folds(later)
    if costs:
        now = max(early_end, now + planner.train_start_seconds + compute_makespan(later_runs))
        now += planner.pool_start_seconds + planner.estimate_test_seconds(early + later)
    busy_seconds += sum(map(_count_device_seconds, [*trials.runs, *later_runs]))
    busy_seconds += sum(limit.busy_seconds for limit in trials.limits.values())
    busy_seconds += workers.count * sum(cost.test_seconds for cost in early + later)
    all_costs = frozen + early + later
    return Simulation(
        planner.fold_count, all_costs, list(trials.limits), now, busy_seconds / workers.count / now
    )


def build_profile(config: AnyMemberConfig, device: Device) -> Profile:
    size = max(config.sizes)
    flop_count, parameter_count = get_operation_counts(config.architecture, size)
    is_transformer = str(config.architecture.networks[0]).startswith("vit")
    image_seconds = flop_count / (device.transformer_flops if is_transformer else device.cnn_flops)
    head_seconds = device.head_seconds * (size / 224) ** 2
    if config.is_fine_tuned:
        epoch_seconds, epochs = 3 * image_seconds + device.head_seconds, config.get_epoch_range()
    else:
        image_seconds /= device.frozen_speedup
        epoch_seconds = head_seconds
        epochs = config.get_epoch_range() if config.head == "attention" else (0.1, 0.1)
    return Profile(
        load=0.3 + 4 * parameter_count / 1e9,
        backbone=image_seconds,
        head=head_seconds / 3,
        training=epoch_seconds * epochs[0],
        most_training=epoch_seconds * epochs[1],
        feature_bytes=0,
        working_bytes=24 * parameter_count,
    )


def _count_device_seconds(run: RunSchedule) -> float:
    return sum(task.seconds for task in run.tasks) * run.workers.count * (run.workers.gpus or 1)


def main() -> None:
    space, two_cores = load_space(sys.argv[1] if len(sys.argv) > 1 else "default", {}), WorkerSpec(1, 2, 0, 0)
    for label, device, workers, budgets in [
        ("2 cores with AVX2", CPU_AVX2, two_cores, (75, 300, 1200)),
        ("2 cores with bfloat16", CPU_BFLOAT16, two_cores, (75, 300, 1200)),
        ("1 large GPU", LARGE_GPU, WorkerSpec(1, 16, 1, 0), (300, 1200)),
        ("32 small GPUs", SMALL_GPU, WorkerSpec(32, 8, 1, 0), (300, 600, 1200)),
        ("32 large GPUs", LARGE_GPU, WorkerSpec(32, 8, 1, 0), (300,)),
    ]:
        for budget in budgets:
            result = simulate_search(space, device, workers, budget)
            used_seconds = PREPARATION_SECONDS + result.seconds + FINALIZATION_SECONDS
            print(
                f"{label}, {budget} s: {used_seconds:.0f} s used, {result.busy_fraction:.0%} busy, "
                f"{result.fold_count} folds, trials for {', '.join(result.searched_members) or 'none'}"
            )
            for cost in result.costs:
                print(
                    f"  {cost.member}: {cost.size} px, {cost.epoch_fraction:.0%} of its optional epochs, "
                    f"{cost.work_seconds:.0f} s"
                )


if __name__ == "__main__":
    main()
