"""Scoring of predictions against the ground truth, with confidence intervals from a group bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tumorboard.metrics import classification
from tumorboard.metrics.scores import (
    AccuracyMetric,
    ClassScores,
    Scores,
    SubgroupScores,
    select_primary_metric,
)
from tumorboard.metrics.subgroups import Subgroups

RESAMPLE_COUNT = 2000
DRAWS_PER_BATCH = 2**18  # of groups; bounds the bootstrap's memory use


class Predictions(NamedTuple):
    """A model's output. With class weights, a decision can differ from the most probable class."""

    probabilities: np.ndarray  # [case, class]
    decisions: np.ndarray  # [case], predicted class indices


@dataclass(frozen=True)
class GroundTruth:
    """The labels and the grouping of the cases that are scored."""

    classes: Sequence[str]
    labels: np.ndarray  # [case], indices into `classes`
    groups: np.ndarray  # [case]; the bootstrap resamples groups, since a group's cases are correlated
    patients: np.ndarray | None = None  # [case], patient indices; None unless every case has a patient ID
    subgroups: Subgroups = field(default_factory=Subgroups)

    def select_cases(self, selection: np.ndarray) -> GroundTruth:
        """Return the cases chosen by `selection`, a boolean mask or an array of indices."""
        patients = None if self.patients is None else self.patients[selection]
        subgroups = self.subgroups.select_cases(selection)
        return GroundTruth(self.classes, self.labels[selection], self.groups[selection], patients, subgroups)

    def score_predictions(self, predictions: Predictions) -> Scores:
        """Compute every metric of `predictions`: overall, by class, by subgroup and by patient."""
        labels = self.labels
        probabilities, decisions = predictions
        counts = classification.count_outcomes(labels, decisions, len(self.classes))
        resampled_counts = self._bootstrap_counts(decisions)
        class_metrics = self._compute_class_metrics(counts, probabilities)
        class_intervals = self._compute_binary_intervals(resampled_counts, probabilities)
        correct_counts, true_counts, predicted_counts = counts
        is_present = true_counts > 0
        group_count = len(np.unique(self.groups))
        balanced_accuracy = float(classification.compute_balanced_accuracy(counts))
        return Scores(
            accuracy=float(classification.compute_accuracy(counts)),
            accuracy_interval=_compute_interval(
                classification.compute_accuracy(resampled_counts), group_count
            ),
            wilson_interval=classification.compute_wilson_interval(int(correct_counts.sum()), len(labels)),
            balanced_accuracy=balanced_accuracy,
            balanced_accuracy_interval=_compute_interval(
                classification.compute_balanced_accuracy(resampled_counts), group_count
            ),
            precision=float(
                np.nan_to_num(class_metrics["precision"])[true_counts + predicted_counts > 0].mean()
            ),
            recall=balanced_accuracy,
            macro_f1=float(classification.compute_macro_f1(counts)),
            specificity=_to_optional_float(class_metrics["specificity"][is_present].mean()),
            g_mean=float(np.prod(class_metrics["recall"][is_present] ** (1 / is_present.sum()))),
            auc=_to_optional_float(class_metrics["auc"][is_present].mean()),
            mcc=classification.compute_mcc(counts),
            kappa=classification.compute_kappa(counts),
            log_loss=classification.compute_log_loss(labels, probabilities),
            brier=classification.compute_brier_score(labels, probabilities),
            ece=classification.compute_calibration_error(labels, probabilities),
            images=len(labels),
            groups=group_count,
            by_class={
                class_name: ClassScores(
                    images=int(true_counts[label]),
                    **{metric: _to_optional_float(values[label]) for metric, values in class_metrics.items()},
                    **{name: intervals[label] for name, intervals in class_intervals.items()},
                )
                for label, class_name in enumerate(self.classes)
            },
            by_patient=None if self.patients is None else self._score_patients(self.patients, predictions),
            by_subgroup={
                attribute: self._score_subgroups(attribute, predictions, select_primary_metric(true_counts))
                for attribute in self.subgroups.values
            },
        )

    def _score_subgroups(
        self, attribute: str, predictions: Predictions, metric: AccuracyMetric
    ) -> SubgroupScores:
        """Score each subgroup of `attribute`. The worst has the lowest `metric`; the log loss breaks ties."""
        person_ids = [self.groups] if self.patients is None else [self.groups, self.patients]
        scores = {
            name: GroundTruth(self.classes, self.labels[mask], self.groups[mask]).score_predictions(
                Predictions(predictions.probabilities[mask], predictions.decisions[mask])
            )
            for name, mask in self.subgroups.build_masks(attribute, person_ids).items()
        }
        worst = min(scores, key=lambda name: (getattr(scores[name], metric), -scores[name].log_loss))
        return SubgroupScores(subgroups=scores, worst=worst if len(scores) > 1 else None)

    def _compute_class_metrics(self, counts: np.ndarray, probabilities: np.ndarray) -> dict[str, np.ndarray]:
        """Return each one-versus-rest metric of `ClassScores` as [class], with NaN where it is undefined."""
        correct_counts, true_counts, predicted_counts = counts
        negative_counts = len(self.labels) - true_counts
        aucs = [
            classification.compute_auc(self.labels == label, scores)
            for label, scores in enumerate(probabilities.T)
        ]
        with np.errstate(invalid="ignore"):
            return {
                "precision": correct_counts / predicted_counts,
                "recall": correct_counts / true_counts,
                "f1": 2 * correct_counts / (true_counts + predicted_counts),
                "specificity": (negative_counts - predicted_counts + correct_counts) / negative_counts,
                "auc": np.array(aucs),
            }

    def _compute_binary_intervals(
        self, resampled_counts: np.ndarray, probabilities: np.ndarray
    ) -> dict[str, list[Any]]:
        """Return each interval of `ClassScores` by class, or nothing unless both of two classes occur."""
        group_counts = [len(np.unique(self.groups[self.labels == label])) for label in range(2)]
        if len(self.classes) != 2 or not all(group_counts):
            return {}
        recall_intervals, auc_intervals = [], []
        for label, group_count in enumerate(group_counts):
            correct_counts, true_counts, _ = resampled_counts[:, label]
            recalls = correct_counts[true_counts > 0] / true_counts[true_counts > 0]
            recall_intervals.append(_compute_interval(recalls, group_count))
            low, high = classification.compute_auc_interval(
                self.labels == label, probabilities[:, label], self.groups
            )
            # The smaller class limits the number of independent pairs of a positive and a negative case.
            auc_intervals.append(_widen_interval(low, high, min(group_counts)))
        return {
            "recall_interval": recall_intervals,
            "specificity_interval": recall_intervals[::-1],
            "auc_interval": auc_intervals,
        }

    def _score_patients(self, patients: np.ndarray, predictions: Predictions) -> Scores | None:
        """Score each patient by the mean probabilities and the most frequent decision of their cases.

        Return None if any patient has several labels. Pooling that patient's cases by label would use the
        ground truth, and scoring only the other patients would select them by it.
        """
        class_count = len(self.classes)
        _, first_cases, patient_indices = np.unique(patients, return_index=True, return_inverse=True)
        if (self.labels != self.labels[first_cases][patient_indices]).any():
            return None
        probability_sums, vote_counts = np.zeros((2, len(first_cases), class_count))
        np.add.at(probability_sums, patient_indices, predictions.probabilities)
        np.add.at(vote_counts, (patient_indices, predictions.decisions), 1)
        mean_probabilities = probability_sums / np.bincount(patient_indices)[:, None]
        decisions = (vote_counts + mean_probabilities / 2).argmax(1)  # the probabilities only break ties
        ground_truth = GroundTruth(self.classes, self.labels[first_cases], self.groups[first_cases])
        return ground_truth.score_predictions(Predictions(mean_probabilities, decisions))

    def _bootstrap_counts(self, decisions: np.ndarray) -> np.ndarray:
        """Return the outcome counts [3, class, resample] of a seeded bootstrap over groups."""
        group_ids, group_indices = np.unique(self.groups, return_inverse=True)
        group_count, class_count = len(group_ids), len(self.classes)
        # Treating each (class, group) pair as a class counts all groups in one call.
        group_outcomes = classification.count_outcomes(
            self.labels * group_count + group_indices,
            decisions * group_count + group_indices,
            class_count * group_count,
        )
        group_outcomes = group_outcomes.reshape(3, class_count, group_count).astype(np.float32)
        rng = np.random.default_rng(0)
        batch_count = min(RESAMPLE_COUNT * group_count // DRAWS_PER_BATCH + 1, RESAMPLE_COUNT)
        batches = []
        for resamples in np.array_split(np.arange(RESAMPLE_COUNT), batch_count):
            draws = rng.integers(group_count, size=(len(resamples), group_count))
            draws += group_count * np.arange(len(resamples))[:, None]  # separate bins for each resample
            draw_counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
            batches.append(group_outcomes @ draw_counts.T.astype(np.float32))
        return np.concatenate(batches, -1).astype(np.float64)


def _to_optional_float(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _compute_interval(resampled_values: np.ndarray, group_count: int) -> tuple[float, float]:
    """Return the 95% percentile interval of a metric in [0, 1]."""
    low, high = np.quantile(resampled_values, [0.025, 0.975])
    return _widen_interval(low, high, group_count)


def _widen_interval(low: float, high: float, group_count: int) -> tuple[float, float]:
    """Correct an interval that is estimated from few errors, and is therefore too narrow.

    `low` is capped at the Clopper-Pearson bound for `group_count` groups without any error, and `high`
    symmetrically.
    """
    zero_error_bound = 0.025 ** (1 / group_count)
    return float(min(low, zero_error_bound)), float(max(high, 1 - zero_error_bound))
