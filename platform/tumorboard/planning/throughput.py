"""Corrects the profiles with the speeds that are observed while the search runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

WorkKind = Literal["embedding", "heads", "fine_tuning"]

PRIOR_SECONDS = 2  # the weight of the profile, so that the noise of short steps changes little
DECAY = 0.7  # the weight that earlier observations keep after each new one


@dataclass(frozen=True)
class Throughput:
    """The profiled and the observed seconds of the finished steps, summed by kind of work."""

    totals: Mapping[WorkKind, tuple[float, float]] = field(default_factory=dict)

    def with_observation(
        self, kind: WorkKind, profiled_seconds: float, observed_seconds: float
    ) -> Throughput:
        """Add a step that took `observed_seconds` where its profile predicted `profiled_seconds`."""
        profiled, observed = self.totals.get(kind, (0, 0))
        total = (DECAY * profiled + profiled_seconds, DECAY * observed + observed_seconds)
        return Throughput({**self.totals, kind: total})

    def get_slowdown(self, kind: WorkKind) -> float:
        """Return the ratio of observed to profiled time, which is 1 before any observation."""
        profiled, observed = self.totals.get(kind, (0, 0))
        return (observed + PRIOR_SECONDS) / (profiled + PRIOR_SECONDS)
