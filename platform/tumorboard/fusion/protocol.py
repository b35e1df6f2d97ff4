"""The interfaces of a fusion, and the values that they exchange.

A contributor implements a `FusionMethod`, whose `fit` turns `OutOfFoldData` into a `Fusion`. The `Fusion`
holds a `FusionRule`: the fitted function that is saved with the model and applied at inference. A method
can reuse an existing rule, such as `AverageRule`, or define a new one in the same module.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol

import numpy as np
from pydantic import Field

from tumorboard.data.covariates import Covariate
from tumorboard.fusion.covariate_model import CovariateModel
from tumorboard.fusion.study_rule import StudyRule, split_by_case
from tumorboard.metrics.calibration import apply_temperature, fit_temperature
from tumorboard.metrics.scores import Objective
from tumorboard.ranges import Range
from tumorboard.settings import Settings

if TYPE_CHECKING:
    from optuna import Trial

# The values of a method's tunable parameters, by the names that it gives to Optuna.
Parameters = dict[str, Any]


@dataclass(frozen=True)
class OutOfFoldData:
    """The members' probabilities for rows (images) that they were not trained on, with the rows' labels."""

    members: tuple[str, ...]
    probabilities: np.ndarray  # [row, member, class]
    labels: np.ndarray  # [row], class indices
    folds: np.ndarray  # [row], validation fold indices
    studies: np.ndarray | None = None  # [row], study indices; None unless the labels apply to whole studies
    covariate_codes: np.ndarray | None = None  # [row, covariate]; only for a fusion that reads covariates
    vote_weights: Mapping[str, float] = field(default_factory=dict)  # by member; 1 for one that is not listed

    def select_rows(self, mask: np.ndarray) -> OutOfFoldData:
        """Return the rows where the boolean `mask` is true."""
        studies = None if self.studies is None else self.studies[mask]
        codes = None if self.covariate_codes is None else self.covariate_codes[mask]
        return replace(
            self,
            probabilities=self.probabilities[mask],
            labels=self.labels[mask],
            folds=self.folds[mask],
            studies=studies,
            covariate_codes=codes,
        )

    def select_members(self, members: Sequence[str]) -> OutOfFoldData:
        """Return the data of the named `members`, in that order."""
        member_indices = [self.members.index(name) for name in members]
        return replace(self, members=tuple(members), probabilities=self.probabilities[:, member_indices])

    @cached_property
    def case_indices(self) -> np.ndarray:
        """The index of the first row of each study, or of every row if `studies` is None."""
        if self.studies is None:
            return np.arange(len(self.labels))
        return np.unique(self.studies, return_index=True)[1]

    @cached_property
    def temperatures(self) -> np.ndarray:
        """The calibration temperature of each member, fitted on these rows."""
        by_member = self.probabilities.swapaxes(0, 1)
        return np.array([fit_temperature(self.labels, probabilities) for probabilities in by_member])

    @cached_property
    def calibrated_probabilities(self) -> np.ndarray:
        """`probabilities` after temperature scaling, so that overconfidence does not distort the weights."""
        return apply_temperature(self.probabilities, self.temperatures[:, None])


class FusionRule(Protocol):
    """A fitted function from the members' probabilities to calibrated class probabilities.

    Implement it as a frozen dataclass; it need not inherit from this class. The fields are saved in
    model.json under their names, so they hold only numbers, strings and tuples of those (no NumPy values),
    and renaming one breaks saved models. A long string is saved as a separate file if it is declared with
    `field(metadata={"filename": "name.txt"})`, as in `BoostedTreesRule`.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]  # identifies the class in model.json; unique among rule classes

    @property
    def shares(self) -> tuple[float, ...]:
        """The relative importance of each member, summing to 1. Reports and explanations use it."""

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """Map `probabilities` [row, member, class] to calibrated probabilities [row, class]."""


@dataclass(frozen=True)
class Fusion:
    """A fitted fusion: a rule, the members that it reads, and the steps applied to its output."""

    members: tuple[str, ...]  # in the order of the rule's member axis
    rule: FusionRule
    class_weights: tuple[float, ...] | None = None  # see `predict_classes`
    study_rule: StudyRule | None = None  # added by `cross_validate` if the labels apply to whole studies
    covariate_model: CovariateModel | None = None  # adjusts the output of `rule` for each image

    @property
    def member_weights(self) -> dict[str, float]:
        """The relative importance of each member, by name."""
        return dict(zip(self.members, self.rule.shares, strict=True))

    @property
    def covariates(self) -> tuple[Covariate, ...]:
        """The covariates that `covariate_model` reads, in the order of their codes."""
        return self.covariate_model.covariates if self.covariate_model else ()

    def fuse_members(
        self, probabilities: np.ndarray, members: tuple[str, ...], covariate_codes: np.ndarray | None = None
    ) -> np.ndarray:
        """Map `probabilities` [..., member, class] to [..., class].

        `members` names the member axis. It may be in any order and include members that are not used.
        `covariate_codes` is [..., covariate]. Without it, a `covariate_model` treats all values as missing.
        """
        member_indices = [members.index(name) for name in self.members]
        selected = probabilities[..., member_indices, :].astype(np.float64)
        fused = self.rule(selected.reshape(-1, *selected.shape[-2:]))
        fused = fused.reshape(*selected.shape[:-2], -1)
        return self.covariate_model.predict(fused, covariate_codes) if self.covariate_model else fused

    def fuse_folds(
        self,
        probabilities: np.ndarray,
        members: tuple[str, ...],
        studies: np.ndarray | None = None,
        covariate_codes: np.ndarray | None = None,
    ) -> np.ndarray:
        """Map `probabilities` [image, fold, member, class] and `covariate_codes` to [image, class].

        With a `study_rule` and `studies` (each image's study index), the result is [study, class]. The rules
        were fitted on the outputs of single folds, so they are applied to each fold before averaging.
        """
        codes = None if covariate_codes is None else covariate_codes[:, None]
        fused = self.fuse_members(probabilities, members, codes)
        if self.study_rule and studies is not None:
            fused = np.stack([self.study_rule(slices) for slices in split_by_case(fused, studies)])
        return fused.mean(1)

    def predict_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the class indices for fused `probabilities` [..., class].

        `class_weights` multiply the probabilities here only, so the reported probabilities stay calibrated.
        """
        return (probabilities * np.array(self.class_weights or 1)).argmax(-1)


class Tuning(Settings):
    """A search space's overrides for the `hyperparameters` of one method: the YAML key `tuning.NAME`."""

    start: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)  # initial values
    over: dict[str, Range] = Field(default_factory=dict)  # search ranges


class FusionMethod:
    """The base class of the algorithms that fit a `Fusion`.

    Every subclass sets `name` and `rule_class` and implements `fit`. One with tunable parameters also sets
    `default_trial_count` and implements `get_initial_parameters`, `suggest_parameters` and `compute_loss`.

    A search creates one instance for each subset of rows in the nested validation. An instance must use only
    `self.data`, give the same result for the same inputs, and be picklable, since trials run in other
    processes. Import slow libraries inside the methods: this package is imported to load any YAML file.
    """

    name: ClassVar[str]  # in a search space's `fusions` and on the leaderboard
    rule_class: ClassVar[type[FusionRule]]  # the type of the fitted `Fusion.rule`, needed to load it
    default_trial_count: ClassVar[int] = 0  # Optuna trials; 0 if there is nothing to tune
    # What `Tuning` can override: (initial value, search range) by name. `StackingMethod` applies it.
    hyperparameters: ClassVar[dict[str, tuple[Any, Range | None]]] = {}

    def __init__(self, data: OutOfFoldData, objective: Objective, tuning: Tuning | None = None) -> None:
        self.data = data
        self.objective = objective
        self.tuning = tuning or Tuning()

    def get_initial_parameters(self) -> Parameters:
        """Return the parameters of the first trial, which are also used if no time is left for tuning."""
        return {}

    def suggest_parameters(self, trial: Trial) -> None:
        """Call one of the Optuna `trial`'s `suggest_*` methods for each tunable parameter."""

    def compute_loss(self, parameters: Parameters) -> float:
        """Return the value that tuning minimizes for `parameters`."""
        raise NotImplementedError

    def fit(self, parameters: Parameters) -> Fusion:
        """Fit a fusion to `self.data`. `parameters` is empty for a method with nothing to tune."""
        raise NotImplementedError
