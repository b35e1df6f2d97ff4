"""Resolves a name that stands for a leaderboard row, a run's winner, an alias or a model directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from tumorboard import migrations
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.inference import MODEL_FILE
from tumorboard.runs.leaderboard import Row, read_rows
from tumorboard.runs.run import RUN_FILE, ModelLocation, Run, list_finished_runs, locate_model
from tumorboard.runs.source_run import find_source_run
from tumorboard.storage.path import StoragePath


@dataclass(frozen=True)
class ModelReference:
    """What a name stands for. `run` and `row` are None if the model's run is unavailable."""

    name: str  # as the user wrote it
    location: ModelLocation | None  # None for a row that did not win, which has no complete directory
    run: Run | None
    row: Row | None

    @property
    def label(self) -> str:
        """RUN/ROW, or the given name if the run is unavailable."""
        return self.row.label if self.row else self.name

    @contextmanager
    def open_directory(self) -> Iterator[ModelLocation]:
        """Yield a complete model directory, which is temporary for a row that did not win."""
        if self.location:
            yield self.location
            return
        from tumorboard.inference.model_directory import read_model, save_model  # imports torch

        assert self.run and self.row
        if self.row.kind == "baseline":
            raise TumorboardError(f"{self.label} is a baseline, which has no model. Name another row.")
        row_directory = self.run.get_row_directory(self.row.name)
        migrations.require_row_model(self.run.name, row_directory, MODEL_FILE)
        with TemporaryDirectory(prefix="tumorboard-model-") as temporary_path:
            directory = StoragePath.from_location(temporary_path)
            save_model(directory, *read_model(row_directory), self.run.directory)
            storage = locate_model(self.run.storage, self.run.name).storage
            yield ModelLocation(directory, storage, self.run)


def resolve_model_reference(storage: StoragePath, name: str) -> ModelReference:
    """Resolve `name` as RUN/ROW, as `locate_model` does, or as a row that only one run has."""
    run_name, _, row_name = name.rpartition("/")
    if row_name and _is_run(storage, run_name) and not StoragePath.from_location(name).exists(MODEL_FILE):
        run = Run.open_finished(storage, run_name)
        row = select_row(run, row_name)
        return ModelReference(name, locate_model(storage, run_name) if row.winner else None, run, row)
    try:
        location = locate_model(storage, name)
    except TumorboardError:
        labels = [
            row.label for run in list_finished_runs(storage) for row in read_rows(run) if row.name == name
        ]
        if not labels or _is_run(storage, name):
            raise
        if len(labels) > 1:
            raise TumorboardError(f"Several runs have a row {name}. Name one as {labels[0]}.") from None
        return resolve_model_reference(storage, labels[0])
    source_run = find_source_run(location)
    if source_run is None:
        return ModelReference(name, location, None, None)
    promoted_row_name = None if location.run else location.directory.read_json(MODEL_FILE)["row"]
    return ModelReference(name, location, source_run, select_row(source_run, promoted_row_name))


def select_row(run: Run, name: str | None) -> Row:
    """Return the row of `run` whose name or label is `name`, or the winner if `name` is None."""
    rows = read_rows(run)
    row = next((row for row in rows if name in (None, row.name, row.label)), None)
    if row is None:
        suggestion = suggest_closest_name(name or "", [row.name for row in rows])
        raise TumorboardError(f"The run {run.name} has no row {name}. {suggestion}".strip())
    return row


def _is_run(storage: StoragePath, name: str) -> bool:
    return bool(name) and any(
        directory.exists(RUN_FILE) for directory in (storage / name, StoragePath.from_location(name))
    )
