"""Chooses the members, image sizes, epochs and fold count that fit the time, memory and latency limits.

Members are first admitted in their order of priority, each at its cheapest. The time that is left then buys
larger sizes and more epochs, one increment at a time. So a member shrinks before another one is left out.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tumorboard.planning.cost_model import CostModel, MemberCost
from tumorboard.planning.fold_schedule import RunSchedule, compute_makespan, pack_durations, schedule_folds
from tumorboard.planning.worker_spec import WorkerSpec

EPOCH_FRACTION_STEPS = (1 / 8, 1 / 32)  # the smaller one spends the last seconds
RESIZE_EPOCH_FRACTION = 3 / 8  # a fine-tuned member gets this fraction of its optional epochs before pixels
MIN_EARLIER_SHARE = 0.5  # of a new member's minimum time, which each earlier member must be able to keep
EVEN_TRIAL_FRACTION = 0.5  # of the time that `min_epochs` leave, which an even pace reserves for trials


class Choice(NamedTuple):
    """A member's image size in pixels, and its `MemberCost.epoch_fraction`."""

    size: int
    epoch_fraction: float = 0


Choices = Mapping[str, Choice]


@dataclass(frozen=True)
class Planner(CostModel):
    """Makes choices from the cost model's estimates.

    Attributes:
        has_even_pace: Whether members get the same fraction of their epochs, instead of the same time.
    """

    has_even_pace: bool = False

    @property
    def pending_members(self) -> list[str]:
        """The members that are neither trained nor running, in order of priority."""
        return [name for name in self.members if name not in self.finished_sizes]

    def plan_members(self, seconds: float) -> list[MemberCost]:
        """Plan the pending members that fit in `seconds`, along with all test predictions.

        While no member is finished, the first is planned even if it does not fit: a search needs a model.
        """
        choices = self.admit_members(seconds)
        if self.has_even_pace and math.isfinite(seconds) and any(self.members[m].search for m in choices):
            seconds -= EVEN_TRIAL_FRACTION * (seconds - self.estimate_seconds(self._estimate_costs(choices)))
        return self._estimate_costs(self._spend_seconds(choices, seconds))

    def admit_members(self, seconds: float) -> Choices:
        """Return the cheapest choice of each pending member that fits in `seconds` beside earlier ones."""
        choices: dict[str, Choice] = {}
        for name in self.pending_members:
            cheapest = self.find_cheapest_cost(name, self._estimate_costs(choices))
            candidate = {name: Choice(cheapest.size)}
            if not choices and not self.finished_sizes:
                choices |= candidate
            elif not self.uses_fallback or self.finished_sizes or self._shares_backbone(name, choices):
                is_guarded = not self.has_even_pace and name not in self.started
                min_seconds = MIN_EARLIER_SHARE * cheapest.work_seconds if is_guarded else 0
                if self._is_within_limits(cheapest) and self._has_time(
                    self._raise_choices(choices, min_seconds) | candidate, seconds
                ):
                    choices |= candidate
        return choices

    def find_cheapest_cost(self, member: str, planned: Sequence[MemberCost] = ()) -> MemberCost:
        """Estimate `member` at its cheapest size within the limits, or at its smallest if there is none."""
        earlier = [*self._list_finished_costs(), *planned]
        options = [self.estimate_cost(member, size, earlier) for size in self._list_sizes(member, earlier)]
        return min(
            filter(self._is_within_limits, options), key=lambda cost: cost.work_seconds, default=options[0]
        )

    def estimate_seconds(self, costs: Sequence[MemberCost]) -> float:
        """Estimate the wall-clock time to train `costs`, and for all members to predict the test images."""
        frozen, fine_tuned = self.split_by_kind(costs)
        seconds = self.estimate_frozen_seconds(frozen) + self.estimate_test_seconds(costs)
        if fine_tuned:
            makespan = compute_makespan(self.schedule_folds(fine_tuned))
            seconds += self.train_start_seconds + makespan + self.pool_start_seconds
        return seconds

    def estimate_frozen_seconds(self, costs: Sequence[MemberCost]) -> float:
        """Estimate the wall-clock time in which the pool embeds, trains and saves the frozen `costs`."""
        fold_seconds = [cost.fold_seconds for cost in costs for _ in cost.fold_indices]
        return sum(cost.setup_seconds + cost.save_seconds for cost in costs) + self._estimate_makespan(
            fold_seconds
        )

    def estimate_test_seconds(self, costs: Sequence[MemberCost]) -> float:
        """Estimate the wall-clock time in which `costs` and the finished members predict the test images."""
        costs = [*self._list_finished_costs(), *costs]
        load_seconds = self._estimate_makespan(
            [cost.test_load_seconds for cost in costs], self.pool_workers.count
        )
        return load_seconds + sum(cost.test_seconds for cost in costs)

    def split_by_kind(self, costs: Sequence[MemberCost]) -> tuple[list[MemberCost], list[MemberCost]]:
        """Return the frozen and the fine-tuned members of `costs`."""
        fine_tuned = [cost for cost in costs if self.members[cost.member].is_fine_tuned]
        return [cost for cost in costs if not self.members[cost.member].is_fine_tuned], fine_tuned

    def schedule_folds(self, costs: Sequence[MemberCost]) -> list[RunSchedule]:
        """Divide the folds of the fine-tuned `costs` among Ray Train runs."""
        return schedule_folds(costs, self.workers, self.requested_world_size)

    @property
    def pool_workers(self) -> WorkerSpec:
        """The workers of the pool, for members that are small enough to share a GPU."""
        return self.workers.share_gpus(self.workers.max_workers_per_gpu)

    def get_resize_fraction(self, member: str) -> float:
        """Return the fraction of its optional epochs that `member` gets before a larger size."""
        return RESIZE_EPOCH_FRACTION if self.members[member].is_fine_tuned and not self.has_even_pace else 0

    def explain_exclusion(self, member: str) -> str | None:
        """Name the limit that excludes `member` at every size, or return None if only time can."""
        cheapest = self.find_cheapest_cost(member)
        if not self.is_within_latency(cheapest):
            return f"it exceeds limits.latency_ms at {cheapest.size} px"
        if not self.is_within_memory(cheapest):
            return f"it needs more memory than is free at {cheapest.size} px"
        return None

    def with_finished(self, costs: Collection[MemberCost]) -> Planner:
        """Plan no more training for the members of `costs`, but keep their test predictions."""
        sizes = {cost.member: cost.size for cost in costs}
        return replace(self, finished_sizes={**self.finished_sizes, **sizes})

    def with_worker_count(self, worker_count: int) -> Planner:
        """Plan for `worker_count` GPUs or nodes, but for no fewer than one DDP group needs."""
        per_worker = replace(self.workers, count=1).max_count
        min_count = math.ceil((self.requested_world_size or 1) / per_worker)
        return replace(self, workers=replace(self.workers, count=max(worker_count, min_count)))

    def without_members(self, names: Collection[str]) -> Planner:
        """Remove the members `names`, which have failed or cannot be trained."""
        return replace(
            self,
            members={name: config for name, config in self.members.items() if name not in names},
            finished_sizes={name: size for name, size in self.finished_sizes.items() if name not in names},
        )

    def with_single_student(self, max_latency_seconds: float, seconds: float) -> Planner:
        """Keep only the first member that meets `max_latency_seconds`, or the last one if none does."""
        limited = replace(self, max_latency_seconds=min(self.max_latency_seconds, max_latency_seconds))
        eligible = [name for name in self.members if name in self.finished_sizes or name in self.started] or [
            name
            for name in self.members
            if not limited.explain_exclusion(name)
            and limited.estimate_seconds([limited.find_cheapest_cost(name)]) <= seconds
        ]
        name = eligible[0] if eligible else list(self.members)[-1]
        return (limited if eligible else self).without_members(set(self.members) - {name})

    def _spend_seconds(self, choices: Choices, seconds: float) -> Choices:
        """Enlarge the member that has the least, again and again, until no increment fits in `seconds`."""
        largest = self._raise_choices(choices, math.inf)
        if self._has_time(largest, seconds):
            return largest
        growing = set(choices)
        while growing:
            neediest = min(
                (cost for cost in self._estimate_costs(choices) if cost.member in growing),
                key=lambda cost: cost.epoch_fraction if self.has_even_pace else cost.work_seconds,
            )
            increments = self._iter_increments(choices, neediest)
            if larger := next((option for option in increments if self._has_time(option, seconds)), None):
                choices = larger
            else:
                growing.remove(neediest.member)
        return choices

    def _raise_choices(self, choices: Choices, min_seconds: float) -> dict[str, Choice]:
        """Enlarge each member until it takes `min_seconds` or can grow no more."""
        for index in range(len(choices)):
            while (cost := self._estimate_costs(choices)[index]).work_seconds < min_seconds and (
                larger := next(self._iter_increments(choices, cost), None)
            ):
                choices = larger
        return dict(choices)

    def _iter_increments(self, choices: Choices, cost: MemberCost) -> Iterator[Choices]:
        """Yield the next larger choices for the member of `cost` within the limits, the best first."""
        name, fraction = cost.member, cost.epoch_fraction
        earlier = [*self._list_finished_costs(), *self._estimate_costs(choices)[: list(choices).index(name)]]
        if fraction >= self.get_resize_fraction(name):
            for size in self._list_sizes(name, earlier):
                if size > cost.size and self._is_within_limits(self.estimate_cost(name, size, earlier)):
                    yield {**choices, name: Choice(size, fraction)}
        if fraction < 1:
            for step in EPOCH_FRACTION_STEPS if cost.max_fold_seconds > cost.min_fold_seconds else (1,):
                yield {**choices, name: Choice(cost.size, min(fraction + step, 1))}

    def _estimate_costs(self, choices: Choices) -> list[MemberCost]:
        """Estimate `choices`. A member follows the size of an earlier one whose backbone it shares."""
        costs = self._list_finished_costs()
        finished_count = len(costs)
        for name, (size, epoch_fraction) in choices.items():
            sizes = self._list_sizes(name, costs)
            cost = self.estimate_cost(name, size if size in sizes else sizes[-1], costs)
            if size not in sizes and not self._is_within_limits(cost):
                cost = self.estimate_cost(name, size, costs)
            costs.append(replace(cost, epoch_fraction=epoch_fraction))
        return costs[finished_count:]

    def _list_finished_costs(self) -> list[MemberCost]:
        costs: list[MemberCost] = []
        for member in self.members:
            if member in self.finished_sizes:
                costs.append(self.estimate_cost(member, self.finished_sizes[member], costs))
        return costs

    def _list_sizes(self, member: str, earlier: Collection[MemberCost]) -> list[int]:
        """Return the sizes that `member` may take after the `earlier` members, in ascending order."""
        if member in self.started:
            return [self.started[member][0]]
        sizes = set(self.members[member].sizes)
        return sorted(self.get_shared_sizes(member, earlier) & sizes or sizes)

    def _shares_backbone(self, member: str, others: Collection[str]) -> bool:
        return self.get_backbone_id(member) in map(self.get_backbone_id, others)

    def _has_time(self, choices: Choices, seconds: float) -> bool:
        return math.isinf(seconds) or self.estimate_seconds(self._estimate_costs(choices)) <= seconds

    def _is_within_limits(self, cost: MemberCost) -> bool:
        return self.is_within_memory(cost) and self.is_within_latency(cost)

    def _estimate_makespan(self, durations: Sequence[float], slot_count: int | None = None) -> float:
        """Return the seconds in which `slot_count` workers, by default all devices, finish `durations`."""
        slots = pack_durations(durations, slot_count or self.workers.count)
        return max((sum(durations[index] for index in slot) for slot in slots), default=0)
