"""One member's hyperparameter search, translated between its config and Optuna's parameters."""

import itertools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution

from tumorboard.cluster.steps import TrainingContext
from tumorboard.config.hyperparameter_search import HyperparameterSearch
from tumorboard.config.members import AnyMemberConfig
from tumorboard.metrics.scores import Objective
from tumorboard.ranges import (
    Range,
    build_distribution,
    decode_parameter,
    encode_parameter,
    get_boundary_values,
)

CLASS_WEIGHT_PREFIX = "class_weights."  # a range of class weights has one Optuna parameter for each class
MEMBER_KEY = "@member"  # names the member in the config of a Ray Tune trial, beside its parameters
MAX_GRID_POINTS = 10**5


@dataclass(frozen=True)
class MemberStudy:
    """Everything that a worker needs to run a trial of one member.

    Attributes:
        context: The run and its training data.
        member: The member's name.
        config: The member's config, which has a `search`.
        size: The image size in pixels.
        objective: The metric that ranks trials.
        deadline: The elapsed seconds of the budget at which the member's whole search ends.
        max_trial_seconds: The training time of one trial.
        concurrency: The number of its trials that may run at once.
    """

    context: TrainingContext
    member: str
    config: AnyMemberConfig
    size: int
    objective: Objective
    deadline: float = math.inf
    max_trial_seconds: float = math.inf
    concurrency: int = 1

    @property
    def search(self) -> HyperparameterSearch:
        assert self.config.search
        return self.config.search

    def is_expired(self) -> bool:
        """Return whether the deadline has passed. Any process may call this."""
        return math.isfinite(self.deadline) and time.time() >= self.context.to_timestamp(self.deadline)

    def train_trial(self, parameters: Mapping[str, Any], report_loss: Callable[[float], None]) -> float:
        """Train with `parameters`, call `report_loss` after each epoch but the last, and return the loss."""
        config = self.config.get_trial_config(self._decode_parameters(parameters))
        deadline = self.context.to_timestamp(self.deadline)
        return self.context.trainer.run_trial(
            self.member, config, self.size, self.objective, deadline, self.max_trial_seconds, report_loss
        )

    def build_config(self, parameters: Mapping[str, Any]) -> AnyMemberConfig:
        """Return the member's config with `parameters` applied and nothing left to search."""
        return self.config.with_values(self._decode_parameters(parameters))

    def build_distributions(self) -> dict[str, BaseDistribution]:
        """Return Optuna's search space. A setting that takes only integers gets an integer distribution."""
        distributions: dict[str, BaseDistribution] = {}
        for key, domain in self.search.over.items():
            if key == "class_weights" and isinstance(domain, Range):
                for class_name in self.context.data.classes:
                    distributions[CLASS_WEIGHT_PREFIX + class_name] = build_distribution(
                        domain, is_integer=False
                    )
            else:
                example = self.config.with_values({key: get_boundary_values(domain)[0]}).model_dump()
                value: Any = reduce(lambda content, part: content[part], key.split("."), example)
                distributions[key] = build_distribution(domain, is_integer=type(value) is int)
        return distributions

    def list_grid_points(self) -> list[dict[str, Any]]:
        """Return the grid in a seeded random order, so that a time limit leaves an even sample of it."""
        axes = [map(encode_parameter, get_boundary_values(domain)) for domain in self.search.over.values()]
        points = list(itertools.islice(itertools.product(*axes), MAX_GRID_POINTS))
        order = np.random.default_rng(self.context.seed).permutation(len(points))
        return [dict(zip(self.search.over, points[index], strict=True)) for index in order]

    def _decode_parameters(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Convert Optuna's `parameters` to values by the config's dotted keys."""
        domains = self.search.over
        values = {
            key: decode_parameter(domains[key], parameters[key]) for key in domains if key in parameters
        }
        class_weights = {
            key.removeprefix(CLASS_WEIGHT_PREFIX): weight
            for key, weight in parameters.items()
            if key.startswith(CLASS_WEIGHT_PREFIX)
        }
        if class_weights and isinstance(domains.get("class_weights"), Range):
            values["class_weights"] = class_weights
        return values
