"""Ranks the rows of several runs together where they are comparable, and finds the statistical ties."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from tumorboard import migrations
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.metrics.classification import compute_case_losses
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.metrics.majority_baseline import list_baseline_warnings
from tumorboard.metrics.scores import Objective
from tumorboard.metrics.ties import compare_with_leader, sum_losses_by_block
from tumorboard.runs.leaderboard import Row, rank_rows, read_rows
from tumorboard.runs.run import LOSSES_FILE, Run, list_finished_runs
from tumorboard.runs.test_set_usage import list_scored_models
from tumorboard.storage.path import StoragePath

GROUPS_KEY = "/groups"  # the other keys of LOSSES_FILE are row names


@dataclass(frozen=True)
class Ranking:
    """Rows with the same objective and the same split, best validation score first."""

    runs: Mapping[str, Run]  # by name
    rows: list[Row]

    @property
    def leader(self) -> Row:
        """The best row."""
        return self.rows[0]

    def load_losses(self, rows: Sequence[Row]) -> np.ndarray:
        """Return the validation losses of `rows` as [row, block], summed over blocks of the leader's groups.

        A run's losses are recomputed if it stored none, or if its version grouped the images differently.
        """
        run_names = {row.run for row in [self.leader, *rows]}
        losses_by_run = {run_name: _read_losses(self.runs[run_name]) for run_name in run_names}
        leader_groups = losses_by_run[self.leader.run].get(GROUPS_KEY)
        for run_name, losses in losses_by_run.items():
            if leader_groups is None or not np.array_equal(losses.get(GROUPS_KEY, ()), leader_groups):
                row_names = [row.name for row in rows if row.run == run_name]
                losses_by_run[run_name] = self._recompute_losses(run_name, row_names)
        return np.array([losses_by_run[row.run][row.name] for row in rows])

    def _recompute_losses(self, run_name: str, row_names: Sequence[str]) -> dict[str, np.ndarray]:
        from tumorboard.runs.stored_predictions import StoredPredictions  # imports pandas

        stored = StoredPredictions(self.runs[run_name])
        ground_truth = StoredPredictions(self.runs[self.leader.run]).get_ground_truth("validation")
        predictions = {name: stored.get_predictions(name, "validation") for name in row_names}
        return _compute_block_losses(self.leader.objective, ground_truth, predictions)


def select_runs(storage: StoragePath, names: Sequence[str]) -> list[Run]:
    """Return the finished runs with these names or paths, or all in `storage` if `names` is empty."""
    if not names:
        return list_finished_runs(storage)
    runs_by_name: dict[str, Run] = {}
    for run in [Run.open_finished(storage, name) for name in names]:
        if runs_by_name.setdefault(run.name, run) != run:
            raise TumorboardError(f"Two of these runs are named {run.name}. Rename the directory of one.")
    return list(runs_by_name.values())


def build_rankings(runs: Sequence[Run]) -> list[Ranking]:
    """Return a ranking for each combination of split and objective in `runs`."""
    runs_by_name = {run.name: run for run in runs}
    comparable_rows: dict[tuple[str, Objective], list[Row]] = {}
    for run in runs:
        for row in read_rows(run):
            comparable_rows.setdefault((row.split, row.objective), []).append(row)
    return [
        _annotate_rows(Ranking({row.run: runs_by_name[row.run] for row in rows}, rank_rows(rows)))
        for rows in comparable_rows.values()
    ]


def find_row(rankings: Sequence[Ranking], name: str) -> tuple[Ranking, Row]:
    """Return a row and its ranking.

    `name` is RUN/NAME, a row name that only one run has, or a run's name, which selects its winner.
    """
    entries = [(ranking, row) for ranking in rankings for row in ranking.rows]
    matches = [(ranking, row) for ranking, row in entries if name in (row.label, row.name)]
    if not matches:
        matches = [(ranking, row) for ranking, row in entries if row.winner and row.run == name]
    if len(matches) > 1:
        _, example_row = matches[0]
        raise TumorboardError(f"Several runs have a row {name}. Name one as {example_row.label}.")
    if not matches:
        known_names = {row.label if "/" in name else row.name for _, row in entries}
        raise TumorboardError(f"There is no row {name}. {suggest_closest_name(name, known_names)}".strip())
    return matches[0]


def write_losses(
    run: Run, objective: Objective, ground_truth: GroundTruth, predictions: Mapping[str, Predictions]
) -> None:
    """Store each row's validation losses, so that finding ties across runs need not read predictions."""
    losses = _compute_block_losses(objective, ground_truth, predictions)
    run.directory.write_bytes(LOSSES_FILE, safetensors.numpy.save(losses))


def _read_losses(run: Run) -> dict[str, np.ndarray]:
    content = migrations.read_format2_file(run.directory, LOSSES_FILE)
    return {} if content is None else safetensors.numpy.load(content)


def _compute_block_losses(
    objective: Objective, ground_truth: GroundTruth, predictions: Mapping[str, Predictions]
) -> dict[str, np.ndarray]:
    """Return the content of LOSSES_FILE: each case's group, and each row's losses by block."""
    losses = {GROUPS_KEY: ground_truth.groups.astype(np.int32)}
    for row_name, (probabilities, decisions) in predictions.items():
        case_losses = compute_case_losses(objective, ground_truth.labels, probabilities, decisions)
        losses[row_name] = sum_losses_by_block(case_losses, ground_truth.groups)
    return losses


def _annotate_rows(ranking: Ranking) -> Ranking:
    """Return `ranking` with `to_leader`, `cheapest_tie`, `times_scored` and `warnings` set in its rows."""
    differences = compare_with_leader(ranking.load_losses(ranking.rows))
    tied_rows = [
        row
        for row, difference in zip(ranking.rows, differences, strict=True)
        if difference.tied and row.within_limits and row.kind != "baseline"
    ]
    cheapest_row = None
    if len(tied_rows) > 1:
        cheapest_row = min(tied_rows, key=lambda row: (row.latency_ms or math.inf, row.size_mb))
    times_scored = _count_test_set_uses(ranking)
    rows = [
        row.model_copy(
            update={
                "to_leader": difference,
                "cheapest_tie": row is cheapest_row,
                "times_scored": times_scored,
                "warnings": None if row.kind == "baseline" else list_baseline_warnings(row.validation),
            }
        )
        for row, difference in zip(ranking.rows, differences, strict=True)
    ]
    return Ranking(ranking.runs, rows)


def _count_test_set_uses(ranking: Ranking) -> int:
    """Count the recorded models, and one for each run without a record, such as a run that was copied in."""
    test_sets = {(ranking.runs[row.run].storage, row.test_set) for row in ranking.rows}
    models = {model for storage, test_set in test_sets for model in list_scored_models(storage, test_set)}
    recorded_runs = {model.rpartition("@")[0] for model in models}
    return len(models) + len(ranking.runs.keys() - recorded_runs)
