"""Lists, ranks and deletes runs."""

from __future__ import annotations  # so that inspect.signature works without the typing-only imports

from typing import TYPE_CHECKING

from tumorboard.api.arguments import Location, to_location

if TYPE_CHECKING:
    from tumorboard.registry.deletion import Deletion
    from tumorboard.runs.leaderboard import Row, SearchResult
    from tumorboard.runs.status import RunStatus


def get_status(run: Location | SearchResult, *, storage: Location | None = None) -> RunStatus:
    """Return the state, stage, progress and remaining time of a running, interrupted or finished `run`."""
    from tumorboard.runs.run import Run
    from tumorboard.runs.status import read_status
    from tumorboard.storage.path import open_storage

    return read_status(Run.open_existing(open_storage(storage), to_location(run)))


def list_statuses(*, storage: Location | None = None) -> list[RunStatus]:
    """Return the status of every run in `storage`, by name."""
    from tumorboard.runs.run import list_runs
    from tumorboard.runs.status import read_status
    from tumorboard.storage.path import open_storage

    return [read_status(run) for run in list_runs(open_storage(storage))]


def delete_run(run: Location | SearchResult, *, storage: Location | None = None) -> Deletion:
    """Delete `run` and the cached scans that only it used. Aliases keep their copies of its models."""
    from tumorboard.registry import deletion
    from tumorboard.runs.run import Run
    from tumorboard.storage.path import open_storage

    return deletion.delete_run(Run.open_existing(open_storage(storage), to_location(run)))


def leaderboard(*runs: Location | SearchResult, storage: Location | None = None) -> list[Row]:
    """Return the leaderboard rows of `runs`, or of every finished run if none is given."""
    from tumorboard.runs.ranking import build_rankings, select_runs
    from tumorboard.storage.path import open_storage

    rankings = build_rankings(select_runs(open_storage(storage), list(map(to_location, runs))))
    return [row for ranking in rankings for row in ranking.rows]
