"""The scores of a leaderboard row. The fields are stored in leaderboard.json under these names."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from tumorboard.settings import Settings

Objective = Literal["log_loss", "accuracy", "balanced_accuracy", "macro_f1", "auc"]
AccuracyMetric = Literal["accuracy", "balanced_accuracy"]
BASELINE_ROW_NAME = "shortcuts"  # the model that sees only image size, file type and background
COVARIATE_BASELINE_ROW_NAME = "covariates"  # the model that sees only the covariates
COVARIATE_FUSION_ROW_NAME = "with-covariates"  # the fusion that sees the images and the covariates
TEACHER_ROW_PREFIX = "teacher:"  # followed by the name of the run that a student was distilled from
MIN_IMBALANCE_RATIO = 3  # a class is rare if the largest class has at least this many times its cases
CHANCE_AUC = 0.5  # replaces an undefined AUC as an objective

# The display labels of the overall metrics, by field of `Scores`.
PERCENTAGE_METRIC_LABELS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "precision": "precision",
    "recall": "recall",
    "macro_f1": "F1",
    "specificity": "specificity",
    "g_mean": "G-mean",
}
METRIC_LABELS = PERCENTAGE_METRIC_LABELS | {
    "auc": "AUC",
    "mcc": "MCC",
    "kappa": "kappa",
    "log_loss": "log loss",
    "brier": "Brier",
    "ece": "ECE",
}


def select_primary_metric(class_sizes: Iterable[int]) -> AccuracyMetric:
    """Return the metric that summaries lead with: balanced accuracy if a class is rare, and else accuracy."""
    sizes = [size for size in class_sizes if size]
    return "balanced_accuracy" if max(sizes) >= MIN_IMBALANCE_RATIO * min(sizes) else "accuracy"


class ClassScores(Settings):
    """The one-versus-rest metrics of one class. A metric is None if its denominator is 0."""

    images: int  # the number of cases of this class
    precision: float | None
    recall: float | None
    f1: float | None
    specificity: float | None
    auc: float | None
    # The 95% intervals over groups. They are None unless there are two classes, and both have cases.
    recall_interval: tuple[float, float] | None = None
    specificity_interval: tuple[float, float] | None = None
    auc_interval: tuple[float, float] | None = None


class ReviewScores(Settings):
    """How the review rule performs."""

    needs_review: float  # the fraction of cases that are flagged for review
    errors_caught: float | None  # the fraction of wrong decisions that are flagged; None without any
    unfamiliar: float  # the fraction of cases that are out of distribution
    set_size: float  # the mean number of classes in a prediction set
    set_coverage: dict[str, float]  # for each class, the fraction of its cases whose set contains it


class SubgroupScores(Settings):
    """The scores of each subgroup of one attribute, such as each site."""

    subgroups: dict[str, Scores]  # by name; those that are too small to be anonymous are merged
    worst: str | None  # the subgroup with the lowest primary metric; None if there is only one


class Scores(Settings):
    """All metrics of one model on one set of cases. Per-class metrics are macro-averaged."""

    accuracy: float
    accuracy_interval: tuple[float, float]  # 95%, from a bootstrap over groups
    wilson_interval: tuple[float, float]  # assumes independent cases, so it is often too narrow
    balanced_accuracy: float
    balanced_accuracy_interval: tuple[float, float]
    precision: float
    recall: float
    macro_f1: float
    specificity: float | None
    g_mean: float  # the geometric mean of the classes' recalls
    auc: float | None
    mcc: float  # the Matthews correlation coefficient
    kappa: float
    log_loss: float
    brier: float
    ece: float  # the expected calibration error
    images: int  # the number of cases
    groups: int  # the number of groups
    by_class: dict[str, ClassScores]
    by_patient: Scores | None = None  # None unless every case has a patient, and every patient one label
    review: ReviewScores | None = None
    by_subgroup: dict[str, SubgroupScores] = Field(default_factory=dict)  # by attribute

    @property
    def primary_metric(self) -> AccuracyMetric:
        """The metric that summaries lead with."""
        return select_primary_metric(scores.images for scores in self.by_class.values())

    def get_estimate(self, metric: AccuracyMetric) -> tuple[float, tuple[float, float]]:
        """Return the value of `metric` and its 95% interval."""
        if metric == "accuracy":
            return self.accuracy, self.accuracy_interval
        return self.balanced_accuracy, self.balanced_accuracy_interval

    def get_loss(self, objective: Objective) -> float:
        """Return `objective` as a value to minimize: the log loss, or 1 minus any other metric."""
        value: float | None = getattr(self, objective)
        if value is None:
            return 1 - CHANCE_AUC
        return value if objective == "log_loss" else 1 - value

    def is_far_above_chance(self, class_count: int) -> bool:
        """Return whether balanced accuracy is at least a third of the way from chance to 1.

        Its confidence interval must also exclude chance.
        """
        chance = 1 / class_count
        return (
            self.balanced_accuracy >= chance + (1 - chance) / 3
            and self.balanced_accuracy_interval[0] > chance
        )
