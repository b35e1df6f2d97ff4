"""The `class-weighted` fusion: greedy selection with class weights that Optuna tunes."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tumorboard.fusion.greedy import Greedy
from tumorboard.fusion.protocol import Fusion, FusionMethod, Parameters
from tumorboard.metrics.classification import DECISION_METRICS, compute_balanced_accuracy, count_outcomes

if TYPE_CHECKING:
    from optuna import Trial


class ClassWeighted(FusionMethod):
    """Tunes one weight for each class on top of the `greedy` fusion.

    Class weights change the predicted class but not the probabilities. They cannot affect the log loss or
    the AUC, so under those objectives they are tuned for balanced accuracy.
    """

    name = "class-weighted"
    rule_class = Greedy.rule_class
    default_trial_count = 30

    def get_initial_parameters(self) -> Parameters:
        return dict.fromkeys(self._parameter_names, 1.0)

    def suggest_parameters(self, trial: Trial) -> None:
        for name in self._parameter_names:
            trial.suggest_float(name, 0.2, 5, log=True)

    def compute_loss(self, parameters: Parameters) -> float:
        decisions = self.fit(parameters).predict_classes(self._fused_probabilities)
        counts = count_outcomes(self.data.labels, decisions, len(self._parameter_names))
        compute_metric = DECISION_METRICS.get(self.objective, compute_balanced_accuracy)
        return 1 - float(compute_metric(counts))

    def fit(self, parameters: Parameters) -> Fusion:
        class_weights = tuple(parameters[name] for name in self._parameter_names)
        return replace(self._greedy_fusion, class_weights=class_weights)

    @property
    def _parameter_names(self) -> list[str]:
        return [f"class-{label}" for label in range(self.data.probabilities.shape[-1])]

    @cached_property
    def _greedy_fusion(self) -> Fusion:
        return Greedy(self.data, self.objective).fit({})

    @cached_property
    def _fused_probabilities(self) -> np.ndarray:
        return self._greedy_fusion.fuse_members(self.data.probabilities, self.data.members)
