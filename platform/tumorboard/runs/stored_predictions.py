"""Writes and reads the predictions of every leaderboard row, for the validation and the test cases."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from tumorboard.data.manifest import encode_patient_ids
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.subgroups import Subgroups
from tumorboard.runs.run import PREDICTIONS_FILE, SPLIT_FILE, SUBGROUP_COLUMN_PREFIX, Run

Subset = Literal["validation", "test"]  # stored in the column `side`
SUBSETS: tuple[Subset, ...] = ("validation", "test")


def write_predictions(
    run: Run,
    case_rows: Mapping[Subset, np.ndarray],
    predictions: Mapping[str, Mapping[Subset, Predictions]],
) -> None:
    """Store `predictions`, which are by leaderboard row name and subset.

    `case_rows` gives, for each subset, the first row of each case in split.parquet.
    """
    tables = [
        pd.DataFrame(
            {
                "name": row_name,
                "side": subset,
                "row": case_rows[subset],
                "decision": by_subset[subset].decisions,
                "probabilities": list(by_subset[subset].probabilities),
            }
        )
        for row_name, by_subset in predictions.items()
        for subset in SUBSETS
    ]
    run.directory.write_table(PREDICTIONS_FILE, pd.concat(tables))


class StoredPredictions:
    """A finished run's predictions and their ground truth."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._tables = dict(iter(run.directory.read_table(PREDICTIONS_FILE).groupby(["name", "side"])))

    @cached_property
    def full_ground_truth(self) -> GroundTruth:
        """The labels, groups, patients and subgroups of every row of split.parquet."""
        split = self.run.directory.read_table(SPLIT_FILE)
        record = self.run.read_record()
        options = record.data_options
        labels = pd.Index(record.classes).get_indexer(split["label"])
        patients = encode_patient_ids(split["patient"].tolist())
        values = {name: split[SUBGROUP_COLUMN_PREFIX + name].to_numpy() for name in options.subgroup_names}
        subgroups = Subgroups(values, options.min_subgroup_size)
        return GroundTruth(record.classes, labels, split["group"].to_numpy(), patients, subgroups)

    def get_predictions(self, row_name: str, subset: Subset) -> Predictions:
        """Return a leaderboard row's predictions for the cases in `subset`."""
        table = self._tables[row_name, subset]
        return Predictions(np.stack(table["probabilities"].tolist()), table["decision"].to_numpy())

    def get_case_rows(self, subset: Subset) -> np.ndarray:
        """Return the first row in split.parquet of each case in `subset`."""
        table = next(table for (_, table_subset), table in self._tables.items() if table_subset == subset)
        return table["row"].to_numpy()

    def get_ground_truth(self, subset: Subset) -> GroundTruth:
        """Return the ground truth of the cases in `subset`, in the order of their predictions."""
        return self.full_ground_truth.select_cases(self.get_case_rows(subset))
