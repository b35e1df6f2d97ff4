"""A planner bound to one search's time budget."""

import math
from dataclasses import dataclass

from tumorboard.errors import TumorboardError
from tumorboard.planning.overheads import estimate_finalization_seconds
from tumorboard.planning.planner import Planner
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.runtimes.device import DeviceConfig

MIN_BUDGET_MARGIN = 1.15  # the budget that an error suggests must pass the next, slightly different, profile
MAX_OVERRUN_RATIO = 1.1  # a slightly late model is better than a rejection after decoding and the audit


@dataclass
class Plan:
    """The state from which a search decides what to train next. Stages replace `planner` as they learn more.

    Attributes:
        planner: Chooses each member's size and epochs.
        budget: The search's time budget.
        deadline: The elapsed seconds by which training and test predictions must end.
        device_config: One worker's device and precision, which all workers use so that their features agree.
        unprofiled: The members whose profile in `planner` is still a best case instead of a measurement.
        exclusions: Why each member that was removed from `planner` is left out.
    """

    planner: Planner
    budget: TimeBudget
    deadline: float
    device_config: DeviceConfig
    unprofiled: set[str]
    exclusions: dict[str, str]

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - self.budget.elapsed_seconds

    @property
    def profiled_planner(self) -> Planner:
        """The planner without the members that have not been profiled."""
        return self.planner.without_members(self.unprofiled)

    def exclude_member(self, name: str, cause: str) -> None:
        """Leave out the member `name` for `cause`, which completes the phrase "left out, because"."""
        self.planner = self.planner.without_members([name])
        self.unprofiled.discard(name)
        self.exclusions[name] = cause


def check_minimum_budget(budget: TimeBudget, planner: Planner, preparation_seconds: float = 0) -> None:
    """Reject a `budget` that is too small for the first member at its smallest size.

    `preparation_seconds` is the work that must still be done before training starts.
    """
    image_count = planner.train_image_count + planner.test_image_count
    required_seconds = (
        budget.elapsed_seconds
        + preparation_seconds
        + planner.estimate_seconds([planner.find_cheapest_cost(next(iter(planner.members)))])
        + estimate_finalization_seconds(image_count)
    )
    if budget.total_seconds is not None and MAX_OVERRUN_RATIO * budget.total_seconds < required_seconds:
        raise TumorboardError(
            f"A time budget of {budget.total_seconds:g} s is too small for {image_count} images on this "
            f"machine. Use at least {math.ceil(required_seconds * MIN_BUDGET_MARGIN)} s."
        )
