"""Divides the folds of fine-tuned members among Ray Train runs, and a run's time among its folds.

Starting a run takes many seconds, so there is one run for each worker or DDP group, and it trains several
folds of several members in turn.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.worker_spec import WorkerSpec

GPU_BUSY_FRACTION = 0.95  # of the time that one fold trains; a second fold on that GPU can use only the rest
DDP_EFFICIENCY = 0.85
MIN_DDP_FOLD_SECONDS = 20  # a shorter fold gains too little from more workers
MIN_SPEEDUP = 1.02  # for which a schedule with more processes is preferred
MIN_TIME_FRACTION = 0.5  # of `min_epochs`, which training runs even after its deadline


@dataclass(frozen=True)
class FoldTask:
    """One fold of `member` in a run. Its seconds allow for DDP and for other runs on the same GPU.

    Attributes:
        member: The member's name.
        fold_index: The fold to train.
        min_seconds: The time for `min_epochs`.
        seconds: The time for the planned epochs.
        save_seconds: The time that the run reserves for saving the member.
    """

    member: str
    fold_index: int
    min_seconds: float
    seconds: float
    save_seconds: float = 0


@dataclass(frozen=True)
class RunSchedule:
    """The `tasks` of one Ray Train run in their order, and the size and number of its `workers`."""

    workers: WorkerSpec
    tasks: tuple[FoldTask, ...]

    @property
    def seconds(self) -> float:
        return sum(task.seconds + task.save_seconds for task in self.tasks)


def schedule_folds(
    costs: Sequence[MemberCost], workers: WorkerSpec, world_size: int | None = None
) -> list[RunSchedule]:
    """Return the runs that finish the folds of `costs` soonest when they all start at once on `workers`.

    A fold gets part of a GPU, a whole worker, or several workers with DDP. `world_size` fixes the last.
    """
    if not costs:
        return []
    if world_size and world_size > 1:
        return _assign_to_equal_groups(costs, workers, world_size)
    best = _assign_folds(costs, replace(workers, count=1), workers.count)
    options = list(_iter_shared_schedules(costs, workers))
    if not world_size and max(cost.fold_seconds for cost in costs) >= MIN_DDP_FOLD_SECONDS:
        options += _iter_ddp_schedules(costs, workers)
        max_world_size = min(workers.count, *(cost.max_world_size for cost in costs))
        options += [_assign_to_equal_groups(costs, workers, size) for size in range(2, max_world_size + 1)]
    for runs in options:
        if MIN_SPEEDUP * compute_makespan(runs) < compute_makespan(best):
            best = runs
    return best


def compute_makespan(runs: Sequence[RunSchedule]) -> float:
    """Return the seconds until the last of `runs` ends."""
    return max((run.seconds for run in runs), default=0)


def pack_durations(durations: Sequence[float], slot_count: int) -> list[list[int]]:
    """Return the indices of `durations` in each slot. The longest goes first, to the emptiest slot."""
    slots: list[list[int]] = [[] for _ in range(min(slot_count, len(durations)))]
    loads = [(0.0, 0, slot_index) for slot_index in range(len(slots))]
    for index in sorted(range(len(durations)), key=lambda index: -durations[index]):
        seconds, item_count, slot_index = loads[0]
        heapq.heapreplace(loads, (seconds + durations[index], item_count + 1, slot_index))
        slots[slot_index].append(index)
    return [sorted(slot) for slot in slots]


def allocate_fold_seconds(tasks: Sequence[FoldTask], seconds: float) -> float:
    """Return the time for the first of a run's remaining `tasks`, when `seconds` are left for all of them.

    A run calls this before each fold, so later folds absorb what earlier ones saved or overran. If even
    `min_epochs` no longer fit, the members with the lowest priority get no time.
    """
    if math.isinf(seconds):
        return seconds
    first = tasks[0]
    while tasks[-1].member != first.member and sum(t.min_seconds + t.save_seconds for t in tasks) > seconds:
        tasks = [task for task in tasks if task.member != tasks[-1].member]
    seconds -= sum(task.save_seconds for task in tasks)
    min_total, total = sum(task.min_seconds for task in tasks), sum(task.seconds for task in tasks)
    if min_total <= seconds < total:
        return first.min_seconds + (first.seconds - first.min_seconds) * (seconds - min_total) / (
            total - min_total
        )
    return seconds * first.seconds / total if total else seconds


def has_time_for_member(tasks: Sequence[FoldTask], seconds: float) -> bool:
    """Return whether the member of the first of `tasks` can finish its folds in this run in `seconds`."""
    member_tasks = [task for task in tasks if task.member == tasks[0].member]
    return sum(MIN_TIME_FRACTION * task.min_seconds + task.save_seconds for task in member_tasks) <= seconds


def _iter_shared_schedules(costs: Sequence[MemberCost], workers: WorkerSpec) -> Iterator[list[RunSchedule]]:
    """Yield a schedule for each number of runs that the CPUs and the memory of a GPU can hold."""
    task_count = sum(len(cost.fold_indices) for cost in costs)
    memory_fraction = max(cost.device_memory_fraction for cost in costs)
    for run_count in range(2, workers.max_workers_per_gpu + 1):
        # Ray fills one GPU before it uses the next, so fewer tasks would leave GPUs idle.
        if run_count * memory_fraction <= 1 and run_count * workers.count <= task_count:
            shared = workers.share_gpus(run_count)
            yield _assign_folds(costs, replace(shared, count=1), shared.count, run_count * GPU_BUSY_FRACTION)


def _assign_to_equal_groups(
    costs: Sequence[MemberCost], workers: WorkerSpec, world_size: int
) -> list[RunSchedule]:
    """Train every fold with DDP on `world_size` workers."""
    split = workers.split_cpus(world_size)
    stretch = workers.cpus / split.cpus / world_size / DDP_EFFICIENCY
    group = replace(split, count=world_size, world_size=world_size)
    return _assign_folds(costs, group, split.count // world_size, stretch)


def _iter_ddp_schedules(costs: Sequence[MemberCost], workers: WorkerSpec) -> Iterator[list[RunSchedule]]:
    """Give the member with the longest folds one more worker for each, for as long as there are workers."""
    world_sizes = {cost.member: 1 for cost in costs}
    while True:
        longest = max(costs, key=lambda cost: _stretch_fold(cost, _get_ddp_stretch(world_sizes, cost))[1])
        world_sizes[longest.member] += 1
        distributed = [cost for cost in costs if world_sizes[cost.member] > 1]
        others = [cost for cost in costs if world_sizes[cost.member] == 1]
        free_count = workers.count - sum(
            world_sizes[cost.member] * len(cost.fold_indices) for cost in distributed
        )
        is_useful = longest.fold_seconds >= MIN_DDP_FOLD_SECONDS
        if not is_useful or world_sizes[longest.member] > longest.max_world_size or free_count < bool(others):
            return
        runs = []
        for cost in distributed:
            group = replace(workers, count=world_sizes[cost.member], world_size=world_sizes[cost.member])
            runs += _assign_folds([cost], group, len(cost.fold_indices), _get_ddp_stretch(world_sizes, cost))
        yield runs + _assign_folds(others, replace(workers, count=1), free_count)


def _get_ddp_stretch(world_sizes: Mapping[str, int], cost: MemberCost) -> float:
    return 1 / (world_sizes[cost.member] * DDP_EFFICIENCY) if world_sizes[cost.member] > 1 else 1


def _stretch_fold(cost: MemberCost, stretch: float, is_shared: bool = False) -> tuple[float, float]:
    """Return a fold's minimum and planned seconds if its computation takes `stretch` times as long.

    On a shared GPU, one fold's idle time overlaps with the computation of the others.
    """

    def stretch_seconds(seconds: float) -> float:
        busy_seconds = (seconds - cost.idle_seconds) * stretch
        return max(busy_seconds, seconds) if is_shared else busy_seconds + cost.idle_seconds

    return stretch_seconds(cost.min_fold_seconds), stretch_seconds(cost.fold_seconds)


def _assign_folds(
    costs: Sequence[MemberCost], workers: WorkerSpec, run_count: int, stretch: float = 1
) -> list[RunSchedule]:
    """Balance the folds over at most `run_count` runs. In each run, members keep their order of priority."""
    folds = [(cost, fold_index) for cost in costs for fold_index in cost.fold_indices]
    fold_seconds = {cost.member: _stretch_fold(cost, stretch, 0 < workers.gpus < 1) for cost in costs}
    runs = []
    for indices in pack_durations([fold_seconds[cost.member][1] for cost, _ in folds], run_count):
        tasks = []
        for index in indices:
            # Whichever run finishes a member's last fold saves it. At a run's end, that delays the search.
            cost, fold_index = folds[index]
            save_seconds = cost.save_seconds / (1 if index == indices[-1] else len(cost.fold_indices))
            tasks.append(FoldTask(cost.member, fold_index, *fold_seconds[cost.member], save_seconds))
        runs.append(RunSchedule(workers, tuple(tasks)))
    return runs
