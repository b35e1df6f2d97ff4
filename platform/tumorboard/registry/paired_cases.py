"""Matches the cases that two models have both predicted, for a paired comparison."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tumorboard import migrations
from tumorboard.metrics.classification import compute_case_losses
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.scores import Objective
from tumorboard.metrics.ties import sum_losses_by_block
from tumorboard.runs.run import SPLIT_FILE, Run
from tumorboard.runs.stored_predictions import StoredPredictions, Subset


class CasePredictions(NamedTuple):
    """One model's predictions for some cases."""

    keys: Sequence[str]  # identifies each case independently of the model, such as by its image's hash
    ground_truth: GroundTruth
    predictions: Predictions


class PairedCases(NamedTuple):
    """Two models' predictions for the same cases, in the same order."""

    ground_truth: GroundTruth
    first: Predictions
    second: Predictions
    omitted_count: int  # the number of cases that only one model predicted, or whose labels differ

    def select_cases(self, selection: np.ndarray) -> PairedCases:
        """Return the cases chosen by `selection`, a boolean mask or an array of indices."""
        first, second = (
            Predictions(probabilities[selection], decisions[selection])
            for probabilities, decisions in (self.first, self.second)
        )
        return self._replace(
            ground_truth=self.ground_truth.select_cases(selection), first=first, second=second
        )

    def compute_block_losses(self, metric: Objective) -> np.ndarray:
        """Return both models' losses in `metric` as [2, block], the input of `compare_with_leader`."""
        labels, groups = self.ground_truth.labels, self.ground_truth.groups
        return np.array(
            [
                sum_losses_by_block(compute_case_losses(metric, labels, *predictions), groups)
                for predictions in (self.first, self.second)
            ]
        )


def load_stored_cases(run: Run, row_name: str, subset: Subset) -> CasePredictions:
    """Return the stored predictions of the leaderboard row `row_name` for the cases in `subset`."""
    stored = StoredPredictions(run)
    split = run.directory.read_table(SPLIT_FILE)
    keys = split[migrations.get_image_key_column(split.columns)].to_numpy()[stored.get_case_rows(subset)]
    return CasePredictions(
        keys.tolist(), stored.get_ground_truth(subset), stored.get_predictions(row_name, subset)
    )


def pair_cases(first: CasePredictions, second: CasePredictions) -> PairedCases:
    """Keep the cases that have the same key and label in both, with the groups of `first`.

    A class that only one model has gets probability 0 from the other.
    """
    first_indices, second_indices = (
        {identity: index for index, identity in enumerate(_iter_identities(cases))}
        for cases in (first, second)
    )
    shared = [identity for identity in first_indices if identity in second_indices]
    first_rows, second_rows = (
        np.array([indices[identity] for identity in shared], dtype=int)
        for indices in (first_indices, second_indices)
    )
    classes = list(dict.fromkeys([*first.ground_truth.classes, *second.ground_truth.classes]))
    ground_truth = first.ground_truth.select_cases(first_rows)
    all_cases = {(key, occurrence) for key, occurrence, _ in first_indices.keys() | second_indices.keys()}
    return PairedCases(
        GroundTruth(classes, ground_truth.labels, ground_truth.groups, ground_truth.patients),
        _select_predictions(first, first_rows, classes),
        _select_predictions(second, second_rows, classes),
        omitted_count=len(all_cases) - len(shared),
    )


def _iter_identities(cases: CasePredictions) -> Iterator[tuple[str, int, str]]:
    """Yield each case's key, its occurrence number among the duplicates with that key, and its class."""
    occurrences: Counter[tuple[str, int]] = Counter()
    for key, label in zip(cases.keys, cases.ground_truth.labels.tolist(), strict=True):
        occurrences[key, label] += 1
        yield key, occurrences[key, label], cases.ground_truth.classes[label]


def _select_predictions(cases: CasePredictions, rows: np.ndarray, classes: list[str]) -> Predictions:
    """Return the predictions for `rows`, with class indices that refer to `classes`."""
    class_indices = np.array([classes.index(name) for name in cases.ground_truth.classes])
    probabilities, decisions = cases.predictions
    return Predictions(
        probabilities[rows] @ np.eye(len(classes))[class_indices], class_indices[decisions[rows]]
    )
