"""Trains heads on frozen features on the actor pool, and plans again after every step."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from tumorboard.cluster import steps
from tumorboard.pipeline.embedding import submit_embedding
from tumorboard.pipeline.training_state import TrainingState, describe_failure
from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.fallbacks import apply_fallback_sizes
from tumorboard.planning.planner import Planner
from tumorboard.planning.throughput import Throughput
from tumorboard.planning.trial_schedule import choose_pool_workers
from tumorboard.training.folds import MemberInProgress

RESIZE_SLOWDOWN_RATIO = 1.15  # a smaller change of speed is not worth discarding embedded shards
MAX_DISCARDED_FRACTION = 0.25  # of a member's shards, for a change to a larger size


@dataclass(eq=False)
class ActiveMember:
    """A member that is being trained. Times are elapsed seconds of the budget.

    Attributes:
        planned_slowdown: The slowdown of embedding at which its size was chosen.
        observed_futures: The embedding steps whose speed has been recorded.
    """

    cost: MemberCost
    member: MemberInProgress
    start_seconds: float
    planned_slowdown: float
    futures: list[Future[Any]]
    phase: Literal["embedding", "training its folds", "saving"] = "embedding"
    observed_futures: set[Future[Any]] = field(default_factory=set)
    expected_end_seconds: float = math.inf
    failure: str = ""


class FrozenStage:
    """Starts each frozen member when a worker would otherwise be idle.

    Args:
        state: The search's training.
        prepare_next_stage: Called with the seconds for which the pool is still needed, once no further
            member is planned. If it returns True, the next stage has taken the remaining time.
    """

    def __init__(self, state: TrainingState, prepare_next_stage: Callable[[float], bool]) -> None:
        self._state, self._prepare_next_stage = state, prepare_next_stage
        self._plan, self._executor = state.plan, state.session.executor
        self._active: list[ActiveMember] = []
        self._workers = self._executor.workers
        self._has_later_members = True  # whether the last plan held a frozen member that has not started
        self._is_closed = False

    def run(self) -> None:
        """Train frozen members until the plan holds no more of them."""
        while self._try_start_member() or self._active:
            if running := self._list_running_futures():
                self._executor.wait_for_any(running)
            for active in list(self._active):
                self._advance_member(active)
            self._show_progress()

    def _list_running_futures(self) -> list[Future[Any]]:
        return [future for active in self._active for future in active.futures if not future.done()]

    def _get_busy_seconds(self, ignored: ActiveMember | None = None) -> float:
        """Return the expected time until the active members, except `ignored`, have been saved."""
        now = self._plan.budget.elapsed_seconds
        return max([now, *(a.expected_end_seconds for a in self._active if a is not ignored)]) - now

    def _try_start_member(self) -> bool:
        """Start the plan's next frozen member, unless there is none or it must wait for the active ones."""
        # Steps run in submission order, so a member waits until the active ones have submitted their folds.
        if self._is_closed or any(active.phase == "embedding" for active in self._active):
            return False
        busy_seconds = self._get_busy_seconds()
        if self._active and not self._has_later_members:
            self._is_closed = self._prepare_next_stage(busy_seconds)
        is_pool_full = len(self._list_running_futures()) >= self._executor.pool_size
        if self._active and (is_pool_full or not self._has_later_members):
            return False
        planner = self._state.get_planner()
        costs, _ = planner.split_by_kind(planner.plan_members(self._plan.remaining_seconds - busy_seconds))
        self._has_later_members = bool(costs)
        workers = choose_pool_workers(planner.with_worker_count(self._executor.workers.count), costs[:1])
        if not costs or (self._active and workers != self._workers):
            return False
        self._workers = workers
        self._executor.start_workers(workers)
        self._active.append(self._start_embedding(costs[0], self._plan.budget.elapsed_seconds))
        return True

    def _start_embedding(self, cost: MemberCost, start_seconds: float) -> ActiveMember:
        planner = self._plan.planner
        deadline = self._plan.deadline if planner.finished_sizes else math.inf  # a search needs a model
        member = self._state.start_member(cost)
        futures = submit_embedding(self._executor, self._state.context, member.config, member.size, deadline)
        return ActiveMember(cost, member, start_seconds, planner.get_slowdown("embedding"), list(futures))

    def _advance_member(self, active: ActiveMember) -> None:
        """Submit the next phase once the current one is done. End after the last phase or an error."""
        done = [future for future in active.futures if future.done()]
        errors = (future.exception() for future in done if not future.cancelled())
        if not active.failure and (error := next(filter(None, errors), None)):
            active.failure = describe_failure(active.member.name, error)
            self._executor.cancel_futures(active.futures)
        is_embedding = active.phase == "embedding" and not active.failure
        has_new_speeds = is_embedding and self._record_shard_speeds(active, done)
        if has_new_speeds and len(done) < len(active.futures) and self._try_resize_member(active, len(done)):
            return
        if len(done) < len(active.futures):  # also after a failure: running steps still write files
            return
        if active.failure or active.phase == "saving":
            self._end_member(active)
        elif active.phase == "embedding":
            active.phase, active.futures = "training its folds", self._submit_folds(active)
        else:
            step = partial(steps.save_member, self._state.context, active.member)
            active.phase, active.futures = "saving", [self._executor.submit_step(step)]

    def _record_shard_speeds(self, active: ActiveMember, done: list[Future[Any]]) -> bool:
        """Record the speed of the shards that have just been embedded, and return whether there were any."""
        new_futures = set(done) - active.observed_futures
        active.observed_futures |= new_futures
        profiled = replace(self._plan.planner, throughput=Throughput())
        image_seconds = profiled.estimate_backbone_seconds(active.member.name, active.member.size)
        for future in new_futures:
            image_count, seconds = future.result()
            device_seconds = seconds * (self._workers.gpus or 1)
            self._state.record_observation("embedding", image_count * image_seconds, device_seconds)
        return bool(new_futures)

    def _try_resize_member(self, active: ActiveMember, done_count: int) -> bool:
        """Start `active` again at another size or with fewer views, if the observed speed calls for that."""
        name, plan = active.member.name, self._plan
        slowdown = plan.planner.get_slowdown("embedding")
        ratio = slowdown / active.planned_slowdown
        may_grow = 1 / ratio > RESIZE_SLOWDOWN_RATIO and done_count <= MAX_DISCARDED_FRACTION * len(
            active.futures
        )
        if not (ratio > RESIZE_SLOWDOWN_RATIO or may_grow):
            return False
        active.planned_slowdown = slowdown
        self._state.refresh_progress()
        seconds = plan.remaining_seconds - self._get_busy_seconds(active)
        planner = self._reopen_member(name)
        planner = replace(planner, started={k: value for k, value in planner.started.items() if k != name})
        planner = apply_fallback_sizes(planner, self._state.session.space.fallback_sizes, seconds)
        cost = next((cost for cost in planner.plan_members(seconds) if cost.member == name), None)
        size = active.member.size
        is_cheaper = not cost or cost.size < size or planner.uses_fallback != plan.planner.uses_fallback
        if not (cost and cost.size > size if may_grow else is_cheaper):
            return False
        self._executor.cancel_futures(active.futures)
        self._active.remove(active)
        self._state.reset_member(name)
        if cost:
            members = {**plan.planner.members, **planner.members}
            plan.planner = replace(plan.planner, members=members, uses_fallback=planner.uses_fallback)
            change = "faster" if may_grow else "slower"
            self._state.session.progress.log_message(
                f"  {name}: now at {cost.size} px, because embedding is {change} than planned"
            )
            self._active.append(self._start_embedding(cost, active.start_seconds))
        else:
            self._state.drop_member(name, "left out, because embedding is slower than planned")
        return True

    def _reopen_member(self, name: str) -> Planner:
        """Return a planner in which the active member `name` is pending, with the highest priority."""
        planner = self._state.get_planner()
        return replace(
            planner,
            members={name: planner.members[name], **planner.members},
            finished_sizes={key: size for key, size in planner.finished_sizes.items() if key != name},
        )

    def _submit_folds(self, active: ActiveMember) -> list[Future[Any]]:
        """Give the folds all the time that the plan does not need for the members after them."""
        self._state.refresh_progress()
        member, context, plan = active.member, self._state.context, self._plan
        planner, busy_seconds = self._reopen_member(member.name), self._get_busy_seconds(active)
        seconds = plan.remaining_seconds - busy_seconds
        costs = planner.plan_members(seconds)
        later = [cost for cost in costs if cost.member != member.name]
        self._has_later_members = bool(planner.split_by_kind(later)[0])
        cost = next((cost for cost in costs if cost not in later), planner.find_cheapest_cost(member.name))
        deadline = plan.deadline - planner.with_finished([cost]).estimate_seconds(later) - cost.save_seconds
        expected_seconds = planner.estimate_frozen_seconds([replace(cost, setup_seconds=0)])
        active.expected_end_seconds = min(
            plan.budget.elapsed_seconds + busy_seconds + expected_seconds, deadline + cost.save_seconds
        )
        folds, pool_size = member.list_missing_folds(context.data.fold_count), self._executor.pool_size
        return [
            self._executor.submit_step(
                partial(
                    steps.train_fold,
                    context,
                    member,
                    fold,
                    deadline,
                    math.ceil((len(folds) - index) / pool_size),
                ),
                progress_directory=member.directory,
            )
            for index, fold in enumerate(folds)
        ]

    def _end_member(self, active: ActiveMember) -> None:
        self._active.remove(active)
        if active.failure:
            self._state.drop_member(active.member.name, active.failure)
        else:
            self._state.complete_member(active.cost, active.start_seconds, 1 / (self._workers.gpus or 1))
        self._state.context.run.work_directory.remove(active.member.name)

    def _show_progress(self) -> None:
        if are_done := [future.done() for active in self._active for future in active.futures]:
            description = "; ".join(f"{active.member.name}: {active.phase}" for active in self._active)
            self._state.session.progress.set_stage_counts(description, "step", sum(are_done), len(are_done))
