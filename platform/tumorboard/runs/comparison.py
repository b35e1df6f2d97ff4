"""Compares leaderboard rows: paired significance tests, and the settings in which the rows differ."""

import json
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from tumorboard.data.splits import assign_folds
from tumorboard.inference import MODEL_FILE
from tumorboard.metrics import significance
from tumorboard.metrics.ground_truth import GroundTruth
from tumorboard.metrics.significance import FriedmanResult, PairedTestResult
from tumorboard.metrics.ties import LossDifference, compare_with_leader
from tumorboard.runs.costs import MemberCosts
from tumorboard.runs.leaderboard import Row
from tumorboard.runs.ranking import Ranking
from tumorboard.runs.stored_predictions import StoredPredictions

# The tests pair accuracies on this many partitions of the groups. With the five folds that papers use,
# the Wilcoxon test can never reach p < 0.05.
PARTITION_COUNT = 10


class Comparison:
    """Compares the rows of one ranking on their validation cases.

    `load_predictions(run_name)` and `load_costs(run_name)` read each run once.
    """

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self.load_predictions = cache(lambda run_name: StoredPredictions(ranking.runs[run_name]))
        self.load_costs = cache(lambda run_name: MemberCosts(ranking.runs[run_name]))
        self._load_record = cache(lambda run_name: ranking.runs[run_name].read_record())
        self._get_correct_mask = cache(self._compute_correct_mask)

    @cached_property
    def ground_truth(self) -> GroundTruth:
        """The validation cases, grouped as in the leader's run."""
        return self.load_predictions(self._ranking.leader.run).get_ground_truth("validation")

    def compare_pairs(
        self, rows: Sequence[Row]
    ) -> Iterator[tuple[Row, Row, LossDifference, PairedTestResult]]:
        """Yield every pair of `rows`, earlier row first. A positive difference favors the earlier row."""
        losses = self._ranking.load_losses(rows)
        for second_index, second in enumerate(rows):
            for first_index, first in enumerate(rows[:second_index]):
                _, difference = compare_with_leader(losses[[first_index, second_index]])
                test_result = significance.run_paired_tests(
                    self._get_correct_mask(first.run, first.name),
                    self._get_correct_mask(second.run, second.name),
                    self._partitions,
                )
                yield first, second, difference, test_result

    def run_friedman_test(self, rows: Sequence[Row]) -> FriedmanResult | None:
        """Test whether the accuracies of `rows` differ across the partitions."""
        correct_masks = [self._get_correct_mask(row.run, row.name) for row in rows]
        accuracies = [
            significance.compute_partition_accuracies(is_correct, self._partitions)
            for is_correct in correct_masks
        ]
        return significance.run_friedman_test(np.array(accuracies))

    def flatten_settings(self, row: Row) -> dict[str, str]:
        """Return the settings of the row's run, its members as trained and its fusion, by dotted key."""
        settings = {
            key: value for key, value in self._load_record(row.run).settings.items() if key != "members"
        }
        settings |= {"row": row.name, "members": {}}
        for name, weight in row.members.items():
            metadata = self.load_costs(row.run).read_metadata(name)
            settings["members"][name] = {
                "share": round(weight, 3),
                "size": metadata["size"],
                "folds": len(metadata["backbones"]),
                **metadata["settings"],
            }
        row_directory = self._ranking.runs[row.run].get_row_directory(row.name)
        if row_directory.exists(MODEL_FILE):
            class_weights = row_directory.read_json(MODEL_FILE)["fusion"]["class_weights"]
            settings["class_weights"] = class_weights and np.round(class_weights, 3).tolist()
        return dict(flatten_mapping(settings))

    @cached_property
    def _partitions(self) -> np.ndarray:
        """The partition of each validation case, numbered from 0 without gaps."""
        folds = assign_folds(self.ground_truth.labels, self.ground_truth.groups, PARTITION_COUNT, seed=0)
        return np.unique(folds, return_inverse=True)[1]

    def _compute_correct_mask(self, run_name: str, row_name: str) -> np.ndarray:
        predictions = self.load_predictions(run_name).get_predictions(row_name, "validation")
        return predictions.decisions == self.ground_truth.labels


def flatten_mapping(content: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the text of each value in a nested mapping, except those that are None."""
    for key, value in content.items():
        if isinstance(value, dict):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
