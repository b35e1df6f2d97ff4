"""The `search` section of a member: which settings are searched, and how."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from tumorboard.ranges import Domain, Range
from tumorboard.settings import Settings

DEFAULT_TPE_TRIALS = 12
MAX_TRIALS = 1000


class HyperparameterSearch(Settings):
    """A TPE or grid search over some of a member's settings."""

    over: dict[str, Domain] = Field(min_length=1)  # by the member's dotted keys
    method: Literal["tpe", "grid"] = "tpe"
    trials: int | None = Field(None, ge=1, le=MAX_TRIALS)  # defaults to DEFAULT_TPE_TRIALS or the full grid
    prune: bool = True
    workers: int = Field(1, ge=1)  # per trial; more than one train it with DDP

    @property
    def trial_count(self) -> int:
        """The number of trials to run, which for a grid never exceeds its number of points."""
        if self.method == "tpe":
            return self.trials or DEFAULT_TPE_TRIALS
        point_count = math.prod(len(domain) for domain in self.over.values() if not isinstance(domain, Range))
        return min(self.trials or point_count, point_count)

    @model_validator(mode="after")
    def _validate_grid(self) -> Self:
        for key, domain in self.over.items():
            if self.method == "grid" and isinstance(domain, Range):
                raise ValueError(f"a grid needs a list of values for {key}")
        if self.trial_count > MAX_TRIALS:
            raise ValueError(f"the grid has {self.trial_count} points, and the limit is {MAX_TRIALS}")
        return self
