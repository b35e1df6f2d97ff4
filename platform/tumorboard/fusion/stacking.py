"""The base class of fusion methods that train a meta-learner on the members' probabilities."""

from typing import TYPE_CHECKING

import numpy as np

from tumorboard.fusion.protocol import Fusion, FusionMethod, FusionRule, OutOfFoldData, Parameters
from tumorboard.metrics.classification import compute_objective_loss
from tumorboard.ranges import Range

if TYPE_CHECKING:
    from optuna import Trial


class StackingMethod(FusionMethod):
    """Tunes a meta-learner's hyperparameters by two-fold cross-validation.

    A subclass sets `name`, `rule_class`, `default_trial_count` and `hyperparameters`, and implements
    `fit_rule`. The type of a hyperparameter's initial value, int or float, is the type that is searched. One
    without a range keeps its initial value.

    The meta-learner minimizes the log loss and is tuned on held-out rows, so it needs no temperature.
    """

    def fit_rule(self, data: OutOfFoldData, parameters: Parameters) -> FusionRule:
        """Train the meta-learner on `data`. `parameters` has a value for every hyperparameter."""
        raise NotImplementedError

    def get_initial_parameters(self) -> Parameters:
        return {
            name: type(default)(
                np.clip(self.tuning.start.get(name, default), search_range.low, search_range.high)
            )
            for name, (default, _) in self.hyperparameters.items()
            if (search_range := self._search_ranges.get(name))
        }

    def suggest_parameters(self, trial: Trial) -> None:
        for name, search_range in self._search_ranges.items():
            default, _ = self.hyperparameters[name]
            if isinstance(default, int):
                trial.suggest_int(name, int(search_range.low), int(search_range.high), log=search_range.log)
            else:
                trial.suggest_float(name, search_range.low, search_range.high, log=search_range.log)

    def compute_loss(self, parameters: Parameters) -> float:
        """Return the loss of predicting the odd folds from the even folds, and the even from the odd."""
        is_odd_fold = np.unique(self.data.folds, return_inverse=True)[1] % 2 == 1
        fused = np.empty(self.data.probabilities[:, 0].shape)
        for is_held_out in (is_odd_fold, ~is_odd_fold):
            rule = self.fit_rule(self.data.select_rows(~is_held_out), self._add_defaults(parameters))
            fused[is_held_out] = rule(self.data.probabilities[is_held_out])
        return compute_objective_loss(self.objective, self.data.labels, fused)

    def fit(self, parameters: Parameters) -> Fusion:
        return Fusion(self.data.members, self.fit_rule(self.data, self._add_defaults(parameters)))

    @property
    def _search_ranges(self) -> dict[str, Range]:
        default_ranges = {
            name: search_range for name, (_, search_range) in self.hyperparameters.items() if search_range
        }
        return default_ranges | self.tuning.over

    def _add_defaults(self, parameters: Parameters) -> Parameters:
        """Return `parameters` with the initial value of every hyperparameter that it lacks."""
        initial_values = {
            name: type(default)(self.tuning.start.get(name, default))
            for name, (default, _) in self.hyperparameters.items()
        }
        return initial_values | parameters
