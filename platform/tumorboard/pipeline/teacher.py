"""The finished run whose winner `distill` trains a student from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tumorboard.errors import TumorboardError
from tumorboard.fusion.protocol import Fusion
from tumorboard.inference.model_directory import read_model
from tumorboard.inference.outputs import MemberOutputs
from tumorboard.metrics.ground_truth import Predictions
from tumorboard.metrics.scores import TEACHER_ROW_PREFIX
from tumorboard.pipeline.warm_start import SourceRun
from tumorboard.runs.evaluator import Baseline
from tumorboard.runs.leaderboard import read_rows
from tumorboard.runs.run import RunRecord, get_out_of_fold_file
from tumorboard.runs.stored_predictions import StoredPredictions


@dataclass(frozen=True)
class Teacher(SourceRun):
    """Gives a student its split, its soft targets and a leaderboard row to be compared with."""

    @cached_property
    def model_name(self) -> str:
        """The winner's name, with its version."""
        return read_model(self.run.model_directory)[0].name

    @cached_property
    def fusion(self) -> Fusion:
        return read_model(self.run.model_directory)[1]

    def get_student_settings(self) -> dict[str, Any]:
        """Return the settings that a student inherits."""
        keys = {"data", "objective", "limits", "review_share"}
        return self.space.model_dump(mode="json", exclude_defaults=True, include=keys)

    def check_same_data(self, record: RunRecord) -> None:
        """Reject a student's `record` that describes other data."""
        if not self.has_same_data(record) or record.split_by != self.record.split_by:
            raise TumorboardError(
                f"The data, or a `data` setting, is not that of the run {self.run.name}. A student needs its "
                "teacher's data. Pass it as --data, or search the new data first."
            )

    def compute_soft_targets(
        self, rows: np.ndarray, predict: Callable[[np.ndarray], MemberOutputs]
    ) -> np.ndarray:
        """Return the teacher's probabilities for `rows`, as [row, class].

        They are out-of-fold probabilities, because on its training rows a model only repeats the labels.
        A teacher with a single hold-out has none for its other rows, so `predict` runs its members on those.
        """
        members = self.fusion.members
        tables = [self.run.directory.read_table(get_out_of_fold_file(name)) for name in members]
        out_of_fold = np.stack([np.stack(table["probabilities"]) for table in tables], 1)
        targets = np.empty((len(rows), out_of_fold.shape[2]), np.float32)
        is_validated = np.isin(rows, tables[0]["row"])
        targets[is_validated] = self.fusion.fuse_members(out_of_fold, members)
        if not is_validated.all():
            outputs = predict(rows[~is_validated])
            targets[~is_validated] = self.fusion.fuse_folds(outputs.probabilities, outputs.members)
        return targets

    def build_baseline(self, validation_rows: np.ndarray, latency_ms: float) -> Baseline:
        """Build the teacher's row from its stored predictions on `validation_rows` and on the test set."""
        winner, stored = read_rows(self.run)[0], StoredPredictions(self.run)
        is_selected = np.isin(stored.get_case_rows("validation"), validation_rows)
        validation = stored.get_predictions(winner.name, "validation")
        return Baseline(
            TEACHER_ROW_PREFIX + self.run.name,
            Predictions(validation.probabilities[is_selected], validation.decisions[is_selected]),
            stored.get_predictions(winner.name, "test"),
            winner.model_dump(include={"size_mb", "training_seconds"}) | {"latency_ms": round(latency_ms, 1)},
        )
