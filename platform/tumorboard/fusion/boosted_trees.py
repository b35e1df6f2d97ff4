"""The `lightgbm` fusion: gradient-boosted trees on the members' probabilities."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from tumorboard.fusion.protocol import OutOfFoldData, Parameters
from tumorboard.fusion.stacking import StackingMethod
from tumorboard.ranges import Range

if TYPE_CHECKING:
    from lightgbm import Booster


@dataclass(frozen=True)
class BoostedTreesRule:
    """A LightGBM model with one input feature for each member and class."""

    kind: ClassVar[str] = "lightgbm"

    text: str = field(metadata={"filename": "lightgbm.txt"})  # the model in LightGBM's text format

    @cached_property
    def booster(self) -> Booster:
        """The parsed model."""
        # Importing LightGBM also imports scikit-learn, which takes a second that other rules do not need.
        import lightgbm

        return lightgbm.Booster(model_str=self.text)

    @property
    def shares(self) -> tuple[float, ...]:
        """Each member's fraction of the total split gain."""
        class_count = self.booster.num_model_per_iteration()
        member_gains = self.booster.feature_importance("gain").reshape(-1, class_count).sum(1) + 1e-12
        return tuple((member_gains / member_gains.sum()).tolist())

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        features = probabilities.reshape(len(probabilities), -1)
        return np.asarray(self.booster.predict(features, num_threads=1))


class LightGbm(StackingMethod):
    """Trains a LightGBM meta-learner. The hyperparameters have LightGBM's names."""

    name = "lightgbm"
    rule_class = BoostedTreesRule
    default_trial_count = 12
    hyperparameters: ClassVar = {
        "num_leaves": (4, Range(low=2, high=16, log=True)),
        "learning_rate": (0.08, Range(low=0.02, high=0.2, log=True)),
        "num_iterations": (50, Range(low=20, high=100, log=True)),
        "min_child_samples": (20, Range(low=3, high=60, log=True)),
        "reg_alpha": (0.0, None),
        "reg_lambda": (5.0, Range(low=0.1, high=50, log=True)),
        "subsample": (1.0, None),
        "colsample_bytree": (0.5, Range(low=0.3, high=1)),
    }

    def fit_rule(self, data: OutOfFoldData, parameters: Parameters) -> BoostedTreesRule:
        import lightgbm

        row_count, _, class_count = data.probabilities.shape
        fixed_parameters = {
            "objective": "multiclass",
            "num_class": class_count,
            "max_bin": 63,
            "subsample_freq": 1,
            "num_threads": 1,
            "verbosity": -1,
            "force_col_wise": True,
        }
        dataset = lightgbm.Dataset(data.probabilities.reshape(row_count, -1), data.labels)
        return BoostedTreesRule(lightgbm.train(fixed_parameters | parameters, dataset).model_to_string())
