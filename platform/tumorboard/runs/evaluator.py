"""Ranks the candidates on validation rows and, once the winner is fixed, scores them on the test set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tumorboard.data.manifest import Manifest, encode_patient_ids
from tumorboard.data.options import DataOptions
from tumorboard.data.splits import Split
from tumorboard.data.subgroups import build_subgroups
from tumorboard.fusion.limits import Latencies
from tumorboard.fusion.nested_validation import Candidate
from tumorboard.fusion.study_rule import split_by_case
from tumorboard.inference.model_directory import ModelInfo
from tumorboard.inference.outputs import MemberOutputs, fuse_outputs
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.scores import Objective, Scores
from tumorboard.runs.costs import MemberCosts
from tumorboard.runs.leaderboard import Row, rank_rows
from tumorboard.runs.ranking import write_losses
from tumorboard.runs.run import Run
from tumorboard.runs.stored_predictions import Subset, write_predictions


class Baseline(NamedTuple):
    """A leaderboard row that is shown for comparison, and is not a model of the run."""

    name: str
    validation: Predictions
    test: Predictions
    costs: Mapping[str, Any]  # extra fields of its `Row`, such as `latency_ms`; they override computed ones


def build_ground_truth(manifest: Manifest, groups: np.ndarray, options: DataOptions) -> GroundTruth:
    """Return the labels, groups, patients and subgroups of every row of `manifest`."""
    patients = encode_patient_ids([entry.patient for entry in manifest.entries])
    return GroundTruth(
        manifest.classes, manifest.labels, groups, patients, build_subgroups(manifest, options)
    )


@dataclass(frozen=True)
class Evaluator:
    """Scores predictions on a split. The unit is a case: a study if labels cover studies, else an image."""

    manifest: Manifest
    groups: np.ndarray  # the group of each manifest row
    split: Split
    options: DataOptions
    objective: Objective
    inferred_group_optimism: float | None = None  # see `Row`

    @cached_property
    def validation_ground_truth(self) -> GroundTruth:
        """The cases in `split.train`, which the out-of-fold predictions cover."""
        return self._select_ground_truth(self.split.train)

    def get_case_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the first manifest row of each case in `rows`, in ascending order."""
        return np.unique(self.manifest.case_ids[rows])

    def rank_candidates(self, candidates: Sequence[Candidate]) -> list[tuple[Candidate, Scores]]:
        """Return the candidates with their validation scores, best first.

        Those that violate a limit come last, smallest violation first. Ties keep their order.
        """
        scored_candidates = [
            (candidate, self.validation_ground_truth.score_predictions(candidate.predictions))
            for candidate in candidates
        ]
        return sorted(
            scored_candidates,
            key=lambda pair: (pair[0].constraint_violation, pair[1].get_loss(self.objective)),
        )

    def score_test_set(
        self,
        run: Run,
        keys: tuple[str, str],
        candidates: Sequence[tuple[Candidate, Scores]],
        models: Mapping[str, ModelInfo],
        test_outputs: MemberOutputs,
        latencies: Latencies,
        baselines: Sequence[Baseline],
    ) -> list[Row]:
        """Return the ranked leaderboard rows, and store their predictions and losses in `run`.

        Args:
            run: The run that the rows belong to. Its members must be saved.
            keys: The key of the split and the key of the test set.
            candidates: The candidates with their validation scores. The first one is the winner.
            models: The model of each candidate, by name.
            test_outputs: The members' outputs for the rows in `split.test`.
            latencies: The members' measured latencies.
            baselines: Additional rows to compare with.
        """
        split_key, test_set_key = keys
        test_ground_truth = self._select_ground_truth(self.split.test)
        test_case_ids = self.manifest.case_ids[self.split.test]
        costs = MemberCosts(run)
        create_row = partial(
            Row,
            run=run.name,
            objective=self.objective,
            split=split_key,
            test_set=test_set_key,
            split_by=self.options.split_by,
            inferred_group_optimism=self.inferred_group_optimism,
            scored_by="study" if self.manifest.by_study else "image",
        )
        rows: list[Row] = []
        predictions: dict[str, dict[Subset, Predictions]] = {}
        for rank, (candidate, validation_scores) in enumerate(candidates):
            fusion = candidate.fusion
            outputs = fuse_outputs(fusion, models[candidate.name], test_outputs, test_case_ids)
            predictions[candidate.name] = {"validation": candidate.predictions, "test": outputs.predictions}
            rows.append(
                create_row(
                    name=candidate.name,
                    kind=candidate.kind,
                    winner=rank == 0,
                    members=fusion.member_weights,
                    covariates=list(self.options.covariates if fusion.covariate_model else ()),
                    latency_ms=round(latencies.get_total_ms(fusion.members), 1),
                    size_mb=costs.compute_size_mb(fusion.members),
                    training_seconds=costs.compute_training_seconds(fusion.members),
                    within_limits=not candidate.constraint_violation,
                    validation=validation_scores,
                    test=outputs.compute_scores(test_ground_truth),
                )
            )
        for baseline in baselines:
            predictions[baseline.name] = {"validation": baseline.validation, "test": baseline.test}
            fields = {
                "validation": self.validation_ground_truth.score_predictions(baseline.validation),
                "test": test_ground_truth.score_predictions(baseline.test),
                **baseline.costs,
            }
            rows.append(create_row(name=baseline.name, kind="baseline", winner=False, members={}, **fields))
        self._store_predictions(run, predictions)
        return rank_rows(rows)

    def build_baseline(self, name: str, probabilities: np.ndarray) -> Baseline:
        """Return the baseline row `name` of a classifier with these `probabilities` [manifest row, class]."""
        return Baseline(
            name,
            validation=self._average_by_case(probabilities, self.split.train),
            test=self._average_by_case(probabilities, self.split.test),
            costs={},
        )

    @cached_property
    def _ground_truth(self) -> GroundTruth:
        return build_ground_truth(self.manifest, self.groups, self.options)

    def _select_ground_truth(self, rows: np.ndarray) -> GroundTruth:
        return self._ground_truth.select_cases(self.get_case_rows(rows))

    def _store_predictions(self, run: Run, predictions: Mapping[str, Mapping[Subset, Predictions]]) -> None:
        case_rows: dict[Subset, np.ndarray] = {
            "validation": self.get_case_rows(self.split.train),
            "test": self.get_case_rows(self.split.test),
        }
        write_predictions(run, case_rows, predictions)
        validation_predictions = {name: by_subset["validation"] for name, by_subset in predictions.items()}
        write_losses(run, self.objective, self.validation_ground_truth, validation_predictions)

    def _average_by_case(self, probabilities: np.ndarray, rows: np.ndarray) -> Predictions:
        cases = split_by_case(probabilities[rows], self.manifest.case_ids[rows])
        case_probabilities = np.array([image_probabilities.mean(0) for image_probabilities in cases])
        return Predictions(case_probabilities, case_probabilities.argmax(1))
