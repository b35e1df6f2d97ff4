"""Gives the hyperparameter searches the time and the workers that the members' folds do not need."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tumorboard.config.hyperparameter_search import HyperparameterSearch
from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.fold_schedule import RunSchedule, compute_makespan
from tumorboard.planning.planner import Planner
from tumorboard.planning.worker_spec import WorkerSpec

MIN_TPE_ROUNDS = 3
MIN_TRIAL_COUNT = 3  # the best of fewer trials is unlikely to beat the member's own settings
TRIAL_IMAGE_FRACTION = 0.8  # of a fold's training images; the others validate the trial


@dataclass(frozen=True)
class TrialLimits:
    """How one member's trials run.

    Attributes:
        concurrency: The number of trials at once.
        max_seconds: The training time of one trial.
        busy_seconds: The expected time of all trials, summed over their workers.
        duration_seconds: The expected wall-clock time until the last trial ends.
    """

    concurrency: int
    max_seconds: float
    busy_seconds: float
    duration_seconds: float


@dataclass(frozen=True)
class TrialSchedule:
    """Trials that run at once, and the folds of other members that run beside them.

    Attributes:
        workers: The workers of the trials.
        seconds: The time after which the trials end, excluding the start of Ray Tune.
        limits: The limits of each member that gets trials.
        runs: The Ray Train runs on the other workers.
    """

    workers: WorkerSpec
    seconds: float = 0
    limits: Mapping[str, TrialLimits] = field(default_factory=dict)
    runs: Sequence[RunSchedule] = ()


def choose_concurrency(search: HyperparameterSearch, workers: WorkerSpec, requested: int | None) -> int:
    """Return how many trials run at once: as many as `workers` hold, up to the `requested` number.

    TPE learns only from finished trials, so by default at most a third of its trials run at once.
    """
    capacity = workers.split_cpus(search.workers).count // search.workers
    default = math.ceil(search.trial_count / MIN_TPE_ROUNDS) if search.method == "tpe" else capacity
    return min(capacity, requested or default)


def schedule_frozen_trials(
    planner: Planner, costs: Sequence[MemberCost], seconds: float, requested_concurrency: int | None = None
) -> TrialSchedule:
    """Give the searches of frozen members their share of the `seconds` that all planned `costs` leave."""
    searched = _list_searched(planner, costs)
    frozen, _ = planner.split_by_kind(searched)
    if not frozen:
        return TrialSchedule(planner.workers)
    spare_seconds = (seconds - planner.estimate_seconds(costs)) * len(frozen) / len(searched)
    spare_seconds -= planner.tune_start_seconds + planner.pool_start_seconds
    workers = choose_pool_workers(planner, frozen)
    limits = _limit_trials(planner, frozen, workers, spare_seconds, requested_concurrency)
    return TrialSchedule(workers, spare_seconds, limits)


def schedule_fine_tuning_trials(
    planner: Planner, costs: Sequence[MemberCost], seconds: float, requested_concurrency: int | None = None
) -> TrialSchedule:
    """Plan the searches among the fine-tuned `costs`, so that all their folds still end within `seconds`.

    The workers are divided in two. One part trains the members that get no trials from the start. The other
    part runs the trials, and then the folds of the searched members. The division with the most time for
    trials is chosen. Searches are given up from the lowest priority if their folds leave too little time.
    """
    seconds -= planner.estimate_test_seconds(costs) + planner.pool_start_seconds + planner.train_start_seconds
    all_searched = _list_searched(planner, costs)
    options: list[tuple[tuple[float, float], TrialSchedule]] = [((0, 0), TrialSchedule(planner.workers))]
    for searched in (all_searched[: index + 1] for index in range(len(all_searched))):
        others = [cost for cost in costs if cost not in searched]
        for other_count in range(planner.workers.count if others and not planner.requested_world_size else 1):
            trial_planner = planner.with_worker_count(planner.workers.count - other_count)
            workers = trial_planner.workers
            runs = planner.with_worker_count(other_count).schedule_folds(others) if other_count else []
            later_seconds = compute_makespan(trial_planner.schedule_folds(searched if other_count else costs))
            trial_seconds = seconds - later_seconds - planner.tune_start_seconds
            limits = _limit_trials(planner, searched, workers, trial_seconds, requested_concurrency)
            if len(limits) == len(searched) and compute_makespan(runs) <= seconds:
                duration = max(limit.duration_seconds for limit in limits.values())
                end_seconds = max(duration + later_seconds, compute_makespan(runs))
                score = round(sum(limit.busy_seconds for limit in limits.values()), 3), -end_seconds
                options.append((score, TrialSchedule(workers, trial_seconds, limits, runs)))
    return max(options, key=lambda option: option[0])[1]


def choose_pool_workers(planner: Planner, costs: Sequence[MemberCost]) -> WorkerSpec:
    """Return workers that share each GPU if its memory holds the frozen `costs` that often."""
    count_per_gpu = planner.workers.max_workers_per_gpu
    can_share = all(count_per_gpu * cost.device_memory_fraction <= 1 for cost in costs)
    return planner.pool_workers if can_share else planner.workers


def _list_searched(planner: Planner, costs: Sequence[MemberCost]) -> list[MemberCost]:
    return [cost for cost in costs if planner.members[cost.member].search]


def _limit_trials(
    planner: Planner,
    costs: Sequence[MemberCost],
    workers: WorkerSpec,
    seconds: float,
    requested_concurrency: int | None,
) -> dict[str, TrialLimits]:
    """Divide `workers` for `seconds` among the searches of `costs`. Those with too few trials get none."""
    if not costs:
        return {}
    limits = {}
    searches = {cost.member: search for cost in costs if (search := planner.members[cost.member].search)}
    if max(search.workers for search in searches.values()) > workers.max_count:
        return {}
    concurrencies = {
        name: choose_concurrency(search, workers, requested_concurrency) for name, search in searches.items()
    }
    demand = sum(concurrencies[name] * search.workers for name, search in searches.items())
    for cost in costs:
        search, concurrency = searches[cost.member], concurrencies[cost.member]
        slot_count = concurrency * min(workers.count / demand, 1)  # a fraction if searches take turns
        start_seconds = planner.train_start_seconds if search.workers > 1 else 0  # a Ray Train run each
        min_seconds = start_seconds + TRIAL_IMAGE_FRACTION * cost.min_fold_seconds
        if slot_count * seconds < min(search.trial_count, MIN_TRIAL_COUNT) * min_seconds or (
            seconds <= min_seconds
        ):
            return _limit_trials(planner, costs[:-1], workers, seconds, requested_concurrency)
        round_count = max(search.trial_count / slot_count, math.ceil(search.trial_count / concurrency))
        max_seconds = max(min_seconds, seconds / round_count)
        trial_seconds = min(max_seconds, start_seconds + TRIAL_IMAGE_FRACTION * cost.max_fold_seconds)
        duration = min(round_count * trial_seconds, seconds)
        busy_seconds = min(search.trial_count * trial_seconds, slot_count * duration)
        limits[cost.member] = TrialLimits(concurrency, max_seconds - start_seconds, busy_seconds, duration)
    return limits
