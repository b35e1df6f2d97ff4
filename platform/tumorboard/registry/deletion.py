"""Deletes a run, and the cached scans that no other run has used."""

from tumorboard import migrations
from tumorboard.errors import TumorboardError
from tumorboard.inference import MODEL_FILE
from tumorboard.runs.aliases import Alias, list_alias_names
from tumorboard.runs.run import LEADERBOARD_FILE, RUN_FILE, Run, list_runs
from tumorboard.runs.status import read_heartbeat, remove_heartbeat
from tumorboard.settings import Settings
from tumorboard.storage.leases import acquire_lease, is_leased
from tumorboard.storage.path import StoragePath
from tumorboard.storage.pruning import release_scan_entries


class Deletion(Settings):
    """The result of `tumorboard delete`. The field names are public."""

    name: str
    run_bytes: int
    cache_bytes: int
    aliases: list[str]  # the aliases whose current model is a copy from this run
    notes: list[str]


def delete_run(run: Run) -> Deletion:
    """Delete `run`. Aliases keep their own copies of its models, and its test set stays recorded as used.

    RUN_FILE is removed last, so an interrupted deletion can be repeated.

    Raises:
        TumorboardError: The directory is not a run, it is running, or an unfinished search reads from it.
    """
    if run.name in (".", "..") or "/" in run.name:  # leases and usage markers need the plain name
        parent_url, _, name = StoragePath.from_location(run.directory.url).url.rpartition("/")
        run = Run(StoragePath(parent_url), name)
    if is_leased(run.storage, run.name):
        raise TumorboardError(f"The run {run.name} is running. Stop its search before you delete it.")
    try:
        is_untracked = not migrations.has_usage_markers(run.read_record().format)
    except (ValueError, KeyError, TypeError) as error:  # other programs also write files with that name
        raise TumorboardError(
            f"{run.directory / RUN_FILE} is not the record of a run, so its directory was not deleted."
        ) from error
    other_runs = [other for other in list_runs(run.storage) if other.name != run.name]
    _reject_dependent_runs(run, other_runs)
    with acquire_lease(run.storage, run.name):
        aliases = [
            name for name in list_alias_names(run.storage) if _is_from_run(Alias(run.storage, name), run)
        ]
        run_bytes = sum(file.size for file in run.directory.list_files())
        is_last_untracked = is_untracked and all(map(_has_usage_markers, other_runs))
        entries = release_scan_entries(
            run.cache_directory, run.name, [other.name for other in other_runs], is_last_untracked
        )
        run.directory.remove(LEADERBOARD_FILE)  # a partly deleted run must not count as finished
        for name in run.directory.list_names():
            if name != RUN_FILE:
                run.directory.remove(name)
        remove_heartbeat(run)
        run.storage.remove(run.name)
    notes = [
        f"The alias {name} keeps its copy of the model. Without the run's patient IDs, `evaluate` and "
        "`compare --data` detect only duplicates of its training images."
        for name in aliases
    ]
    if is_untracked and not is_last_untracked:
        notes.append(
            "This run's version did not record which cached scans it used. They are removed with the last "
            "such run, or by: tumorboard cache --keep 0"
        )
    cache_bytes = sum(entry.size for entry in entries)
    return Deletion(name=run.name, run_bytes=run_bytes, cache_bytes=cache_bytes, aliases=aliases, notes=notes)


def _reject_dependent_runs(run: Run, other_runs: list[Run]) -> None:
    for other in other_runs:
        if (
            not other.is_finished
            and (heartbeat := read_heartbeat(other))
            and run.name in heartbeat.source_runs
        ):
            raise TumorboardError(
                f"The unfinished run {other.name} needs {run.name}. Finish or delete {other.name} first."
            )


def _is_from_run(alias: Alias, run: Run) -> bool:
    """Return whether the alias's current model was promoted from `run`, and not from an earlier namesake."""
    event = alias.read_current_event()
    return event is not None and any(
        directory.exists(MODEL_FILE) and directory.read_json(MODEL_FILE)["name"] == event.model
        for directory in (run.model_directory, run.get_row_directory(event.row))
    )


def _has_usage_markers(run: Run) -> bool:
    """Return whether the version that created `run` marked cache entries with the run's name."""
    try:
        return migrations.has_usage_markers(run.directory.read_json(RUN_FILE)["format"])
    except FileNotFoundError, ValueError, KeyError, TypeError:  # a search that is starting, or a damaged run
        return True
