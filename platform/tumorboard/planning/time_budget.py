"""Tracks how much of a search's time budget has been used."""

import math
import time
from dataclasses import dataclass


@dataclass
class TimeBudget:
    """A wall-clock budget.

    Plans state their deadlines in elapsed seconds, which stay valid when time is excluded from the budget.

    Attributes:
        start_time: The `time.time()` value at which the elapsed time was zero.
        total_seconds: The budget, or None for no limit.
    """

    start_time: float
    total_seconds: float | None

    @property
    def elapsed_seconds(self) -> float:
        return time.time() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        return math.inf if self.total_seconds is None else self.total_seconds - self.elapsed_seconds

    def exclude_time(self, seconds: float) -> None:
        """Leave `seconds` of downloading or of waiting for a node out of the elapsed time."""
        self.start_time += seconds

    def include_time(self, seconds: float) -> None:
        """Add the `seconds` that an interrupted search used to the elapsed time."""
        self.start_time -= seconds
