"""The fusion rules as torch modules, so that they become part of the exported graph.

Each module maps [row, member, class] probabilities to [row, class], as its rule does with NumPy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tumorboard.errors import TumorboardError
from tumorboard.fusion.average import AverageRule
from tumorboard.fusion.boosted_trees import BoostedTreesRule
from tumorboard.fusion.logistic import MIN_PROBABILITY, LogisticRule
from tumorboard.fusion.majority import MajorityRule
from tumorboard.fusion.protocol import FusionRule


class AverageModule(nn.Module):
    """Computes `AverageRule`."""

    def __init__(self, rule: AverageRule) -> None:
        super().__init__()
        self.shares = nn.Buffer(torch.tensor(rule.shares).float()[:, None])
        self.member_temperatures = nn.Buffer(torch.tensor(rule.member_temperatures).float()[:, None])
        self.temperature = rule.temperature

    def forward(self, probabilities: Tensor) -> Tensor:
        calibrated = _apply_temperature(probabilities, self.member_temperatures)
        return _apply_temperature((self.shares * calibrated).sum(1), self.temperature)


class MajorityModule(nn.Module):
    """Computes `MajorityRule`."""

    def __init__(self, rule: MajorityRule) -> None:
        super().__init__()
        self.rule = rule

    def forward(self, probabilities: Tensor) -> Tensor:
        votes = (probabilities.argmax(2, keepdim=True) == torch.arange(probabilities.shape[2])).float()
        return (self.rule.compute_scores(votes, probabilities) / self.rule.temperature).softmax(1)


class LogisticModule(nn.Module):
    """Computes `LogisticRule`."""

    def __init__(self, rule: LogisticRule) -> None:
        super().__init__()
        self.weights = nn.Buffer(torch.tensor(rule.weights).reshape(-1, len(rule.biases)))
        self.biases = nn.Buffer(torch.tensor(rule.biases))

    def forward(self, probabilities: Tensor) -> Tensor:
        features = probabilities.clamp_min(MIN_PROBABILITY).log().flatten(1)
        return (features @ self.weights + self.biases).softmax(1)


class BoostedTreesModule(nn.Module):
    """Computes `BoostedTreesRule`, by descending all trees at once. A leaf is its own child."""

    def __init__(self, rule: BoostedTreesRule) -> None:
        super().__init__()
        nodes: list[tuple[int, float, int, int, float]] = []
        self.depth = 0

        def add_node(node: dict[str, Any], depth: int) -> int:
            self.depth = max(self.depth, depth)
            if "leaf_value" in node:
                nodes.append((0, 0.0, len(nodes), len(nodes), node["leaf_value"]))
            else:
                left, right = (add_node(node[side], depth + 1) for side in ("left_child", "right_child"))
                nodes.append((node["split_feature"], _round_down(node["threshold"]), left, right, 0.0))
            return len(nodes) - 1

        trees = rule.booster.dump_model()["tree_info"]  # ordered by iteration, then by class
        self.roots = nn.Buffer(torch.tensor([add_node(tree["tree_structure"], 0) for tree in trees]))
        columns = [nn.Buffer(torch.tensor(column)) for column in zip(*nodes, strict=True)]
        self.features, self.thresholds, self.left_children, self.right_children, self.values = columns

    def forward(self, probabilities: Tensor) -> Tensor:
        features = probabilities.flatten(1)
        nodes = self.roots.expand(features.shape[0], -1)
        for _ in range(self.depth):
            is_left = features.gather(1, self.features[nodes]) <= self.thresholds[nodes]
            nodes = torch.where(is_left, self.left_children[nodes], self.right_children[nodes])
        return self.values[nodes].float().unflatten(1, (-1, probabilities.shape[2])).sum(1).softmax(1)


RULE_MODULES: dict[str, Callable[[Any], nn.Module]] = {
    AverageRule.kind: AverageModule,
    MajorityRule.kind: MajorityModule,
    LogisticRule.kind: LogisticModule,
    BoostedTreesRule.kind: BoostedTreesModule,
}


def build_rule_module(rule: FusionRule) -> nn.Module:
    """Return the module that computes `rule`. Raise TumorboardError if its kind has none."""
    if rule.kind not in RULE_MODULES:
        raise TumorboardError(
            f"The fusion rule {rule.kind} cannot be exported to ONNX. Export another row as RUN/ROW."
        )
    return RULE_MODULES[rule.kind](rule)


def _apply_temperature(probabilities: Tensor, temperature: Tensor | float) -> Tensor:
    return (probabilities.clamp_min(1e-12).log() / temperature).softmax(-1)


def _round_down(threshold: float) -> float:
    """Return the largest float32 that is at most `threshold`, which splits float32 values identically."""
    rounded = np.float32(threshold)
    return float(rounded if float(rounded) <= threshold else np.nextafter(rounded, np.float32(-np.inf)))
