"""Chooses the number of validation folds."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tumorboard.planning.fallbacks import apply_fallback_sizes, drop_unaffordable_views
from tumorboard.planning.planner import Planner

MIN_HOLDOUT_CASES = 50  # fewer can neither rank the rows nor fit a fusion


def choose_fold_count(
    initial: Planner,
    fold_counts: Sequence[int],
    seconds: float,
    fallback_sizes: Sequence[int] = (),
    case_count: float = math.inf,
) -> Planner:
    """Return `initial` with the largest of `fold_counts` that neither excludes nor shrinks a member.

    A single hold-out validates on fewer images. It is taken only if several folds leave no time for the
    first member, or too few epochs for the first fine-tuned one. The epochs are no reason if its share of the
    `case_count` training images or studies is below `MIN_HOLDOUT_CASES`.
    """

    def score_plan(planner: Planner, counts_epochs: bool) -> tuple[object, ...]:
        costs = planner.plan_members(seconds)
        if planner.estimate_seconds(costs) > seconds:
            return False, -planner.fold_count
        levels = {
            cost.member: (cost.size, min(cost.epoch_fraction, planner.get_resize_fraction(cost.member)))
            for cost in costs
        }
        fine_tuned = planner.split_by_kind(costs)[1]
        return (
            True,
            levels[fine_tuned[0].member][1] if fine_tuned and counts_epochs else -1,
            planner.fold_count > 1,
            not planner.uses_fallback,
            [name in levels for name in initial.members],
            list(levels.values()),
            planner.fold_count,
        )

    planners = [
        apply_fallback_sizes(replace(initial, fold_count=count), fallback_sizes, seconds)
        for count in fold_counts
    ]
    if fallback_sizes:
        planners = [drop_unaffordable_views(planner, seconds) for planner in planners]
    if len(planners) == 1:
        return planners[0]
    # Among several folds, epochs do not count first: a plan could gain them by leaving a member out.
    finalists = [planner for planner in planners if planner.fold_count == 1]
    if several := [planner for planner in planners if planner.fold_count > 1]:
        finalists.append(max(several, key=partial(score_plan, counts_epochs=False)))
    is_holdout_sufficient = case_count * initial.holdout_fraction >= MIN_HOLDOUT_CASES
    return max(finalists, key=partial(score_plan, counts_epochs=is_holdout_sufficient))
