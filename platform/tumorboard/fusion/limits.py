"""The user's limits on latency and on per-class recall, and the steps that make a fusion meet them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from tumorboard.data.class_names import find_class_index
from tumorboard.fusion.protocol import Fusion, OutOfFoldData
from tumorboard.settings import Settings

MAX_WEIGHT_FACTOR = 1e6  # by which one step of `apply_recall_limits` can raise a class weight


class Limits(Settings):
    """The YAML key `limits`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    latency_ms: float | None = Field(None, gt=0)  # the maximum for one image
    # The minimum recall by class name.
    recall: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field(default_factory=dict)

    def get_recall_by_class_index(self, classes: Sequence[str]) -> dict[int, float]:
        """Return `recall` keyed by each class's index in `classes`."""
        return {find_class_index(name, classes): min_recall for name, min_recall in self.recall.items()}


@dataclass(frozen=True)
class Latencies:
    """The inference time of each member for one image."""

    # Member name -> component (a backbone or a head) -> milliseconds. Members can share a backbone.
    parts: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    def get_total_ms(self, members: Iterable[str]) -> float:
        """Return the latency of an ensemble of `members`, counting each shared component once."""
        component_ms: dict[str, float] = {}
        for member in members:
            component_ms.update(self.parts.get(member, {}))
        return sum(component_ms.values())


@dataclass(frozen=True)
class Constraints:
    """`Limits` resolved for one search, with measured latencies and class indices."""

    latency_ms: float = math.inf
    latencies: Latencies = Latencies()
    recall: Mapping[int, float] = field(default_factory=dict)  # the minimum recall by class index

    def select_members_within_latency(self, data: OutOfFoldData) -> OutOfFoldData:
        """Return `data` restricted to members that together meet `latency_ms`.

        Members are added greedily by the log loss of their average, for as long as one fits. If no member
        meets the limit alone, the fastest is selected.
        """
        if self.latencies.get_total_ms(data.members) <= self.latency_ms:
            return data
        label_probabilities = data.calibrated_probabilities[np.arange(len(data.labels)), :, data.labels]
        by_member = dict(zip(data.members, label_probabilities.T, strict=True))
        selected: list[str] = []

        def can_add(member: str) -> bool:
            total_ms = self.latencies.get_total_ms([*selected, member])
            return member not in selected and total_ms <= self.latency_ms

        def compute_log_likelihood(member: str) -> float:
            return np.log(sum(by_member[name] for name in [*selected, member]) + 1e-12).mean()

        while candidates := list(filter(can_add, data.members)):
            selected.append(max(candidates, key=compute_log_likelihood))
        if not selected:
            selected.append(min(data.members, key=lambda member: self.latencies.get_total_ms([member])))
        return data.select_members(selected)

    def apply_recall_limits(self, fusion: Fusion, probabilities: np.ndarray, labels: np.ndarray) -> Fusion:
        """Return `fusion` with class weights raised until each recall exceeds its limit by a standard error.

        Recall is measured on `probabilities` [case, class], the output of `fusion`, and `labels` [case].
        """
        weights = np.array(fusion.class_weights or [1.0] * probabilities.shape[1])
        # Raising one class's weight lowers the recall of the others, so the adjustment is repeated.
        for _ in range(len(self.recall)):
            for label, min_recall in self.recall.items():
                scores = probabilities[labels == label] * weights
                case_count = len(scores)
                # For each case, the factor on this class's weight at which it is predicted correctly.
                factors = np.sort(np.delete(scores, label, 1).max(1) / scores[:, label].clip(1e-12))
                target_recall = min_recall + math.sqrt(min_recall * (1 - min_recall) / case_count)
                required_count = min(math.ceil(target_recall * case_count), case_count)
                weights[label] *= np.clip(1.001 * factors[required_count - 1], 1, MAX_WEIGHT_FACTOR)
        return replace(fusion, class_weights=tuple(weights.tolist()))

    def compute_violation(self, members: Iterable[str], labels: np.ndarray, decisions: np.ndarray) -> float:
        """Return the sum of the violations, each as a fraction of its limit. It is 0 if all are met."""
        latency_violation = self.latencies.get_total_ms(members) / self.latency_ms - 1
        recall_violations = [
            1 - (decisions[labels == label] == label).mean() / min_recall
            for label, min_recall in self.recall.items()
        ]
        return float(np.clip([latency_violation, *recall_violations], 0, None).sum())
