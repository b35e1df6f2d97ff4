"""The status of a run, which any machine that can read the storage can show."""

from datetime import datetime
from typing import Any, Literal

from tumorboard.metrics.scores import AccuracyMetric
from tumorboard.runs.leaderboard import read_rows
from tumorboard.runs.run import OUT_OF_FOLD_DIRECTORY, RUN_FILE, Run
from tumorboard.settings import Settings
from tumorboard.storage.leases import is_leased

# It is outside the run's directory, which must stay empty until the search has been planned.
STATUS_DIRECTORY = "@status"

State = Literal["running", "interrupted", "finished"]


class StageProgress(Settings):
    """How much of a stage is complete. The field names are public, and are stored."""

    completed: int
    total: int
    unit: str  # a singular noun, such as `trial`


class Heartbeat(Settings):
    """What a running search stores in STATUS_DIRECTORY. The field names are part of the stored format."""

    updated: datetime
    stage: str
    progress: StageProgress | None
    metric: AccuracyMetric
    best_accuracy: float | None  # in `metric` on validation, from 0 to 1
    device: str | None  # None until the workers are known
    elapsed_seconds: float
    budget_seconds: float | None
    source_runs: list[str]  # the names of the runs that the search reads members or predictions from


class RunStatus(Settings):
    """The result of `tumorboard status`. The field names are public."""

    name: str
    state: State
    stage: str | None = None
    progress: StageProgress | None = None
    trained_members: list[str]
    metric: AccuracyMetric = "accuracy"
    best_score: float | None = None  # in `metric` on validation: the best so far, or the winner's
    winner: str | None = None
    device: str | None = None
    elapsed_seconds: float
    remaining_seconds: float | None = None  # of the time budget; None without one, or if finished
    updated: datetime | None = None  # the time of the last heartbeat


def write_heartbeat(run: Run, heartbeat: Heartbeat) -> None:
    """Replace the stored heartbeat of `run`."""
    (run.storage / STATUS_DIRECTORY).write_json(f"{run.name}.json", heartbeat.model_dump(mode="json"))


def read_heartbeat(run: Run) -> Heartbeat | None:
    """Return the last heartbeat of `run`, or None if it has none, as after copying it from elsewhere."""
    try:
        return Heartbeat.model_validate((run.storage / STATUS_DIRECTORY).read_json(f"{run.name}.json"))
    except FileNotFoundError:
        return None


def remove_heartbeat(run: Run) -> None:
    """Remove the stored heartbeat of `run`, if there is one."""
    (run.storage / STATUS_DIRECTORY).remove(f"{run.name}.json")


def read_status(run: Run) -> RunStatus:
    """Return the status of `run`. An unfinished run is `running` while its lease is valid."""
    # A search releases its lease after it finishes, so this order never shows a finished run as interrupted.
    state: State = "running" if is_leased(run.storage, run.name) else "interrupted"
    heartbeat = read_heartbeat(run)
    filenames = (run.directory / OUT_OF_FOLD_DIRECTORY).list_names()
    fields: dict[str, Any] = {
        "name": run.name,
        "trained_members": [filename.removesuffix(".parquet") for filename in filenames],
        "device": heartbeat and heartbeat.device,
        "elapsed_seconds": heartbeat.elapsed_seconds if heartbeat else run.read_elapsed_seconds(),
        "updated": heartbeat and heartbeat.updated,
    }
    if run.is_finished:
        winner = next(row for row in read_rows(run) if row.winner)
        metric = winner.validation.primary_metric
        score, _ = winner.validation.get_estimate(metric)
        return RunStatus(state="finished", metric=metric, best_score=score, winner=winner.name, **fields)
    budget_seconds = None
    if heartbeat:
        fields |= {
            "stage": heartbeat.stage,
            "progress": heartbeat.progress,
            "metric": heartbeat.metric,
            "best_score": heartbeat.best_accuracy,
        }
        budget_seconds = heartbeat.budget_seconds
    elif run.directory.exists(RUN_FILE):
        budget_seconds = run.read_record().settings.get("time_budget")
    if budget_seconds is not None:
        fields["remaining_seconds"] = round(max(budget_seconds - fields["elapsed_seconds"], 0), 1)
    return RunStatus(state=state, **fields)
