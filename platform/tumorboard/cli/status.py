"""The `status` command."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument

import tumorboard
from tumorboard.cli.options import JsonOption, StorageOption
from tumorboard.errors import format_count

if TYPE_CHECKING:
    from tumorboard.runs.status import RunStatus


def show_status(
    run_name: Annotated[
        str | None, Argument(metavar="[RUN]", help="The run to show. Default: every run in the storage.")
    ] = None,
    as_json: JsonOption = False,
    storage_location: StorageOption = None,
) -> None:
    """Show the stage, progress and remaining time of searches."""
    if run_name is not None:
        status = tumorboard.get_status(run_name, storage=storage_location)
        print(json.dumps(status.model_dump(mode="json"), indent=1) if as_json else _format_details(status))
        return
    statuses = tumorboard.list_statuses(storage=storage_location)
    if as_json:
        print(json.dumps([status.model_dump(mode="json") for status in statuses], indent=1))
    elif statuses:
        print(*_format_overview(statuses), sep="\n")
    else:
        print("There is no run in this storage. Start one with: tumorboard search")


def _format_details(status: RunStatus) -> str:
    values = {
        "stage": _format_stage(status),
        "trained members": ", ".join(status.trained_members) or "none",
        "winner": status.winner,
        "best score": _format_score(status) and f"{_format_score(status)} on validation",
        "device": status.device,
        "elapsed": _format_duration(status.elapsed_seconds),
        "time left": _format_remaining_time(status),
        "updated": status.updated and f"{status.updated:%Y-%m-%d %H:%M:%S} UTC",
    }
    lines = [f"{status.name} is {status.state}."]
    lines += [f"  {label:17}{value}" for label, value in values.items() if value]
    if status.state == "interrupted":
        lines.append(f"To resume it, repeat its command with --name {status.name}.")
    return "\n".join(lines)


def _format_overview(statuses: Sequence[RunStatus]) -> Iterator[str]:
    from tumorboard.reports.score_tables import format_table

    header = ["run", "state", "validation score", "device", "time left", "stage"]
    rows = [
        [
            status.name,
            status.state,
            _format_score(status),
            status.device,
            _format_remaining_time(status),
            _format_stage(status),
        ]
        for status in statuses
    ]
    return format_table([header], [[cell or "-" for cell in row] for row in rows], text_columns=len(header))


def _format_stage(status: RunStatus) -> str | None:
    if progress := status.progress:
        return f"{status.stage} ({progress.completed:,} of {format_count(progress.total, progress.unit)})"
    return status.stage


def _format_score(status: RunStatus) -> str | None:
    if status.best_score is None:
        return None
    return f"{status.best_score:.1%} {status.metric.replace('_', ' ')}"


def _format_remaining_time(status: RunStatus) -> str | None:
    if status.remaining_seconds is None:
        return None if status.state == "finished" else "no limit"
    return _format_duration(status.remaining_seconds)


def _format_duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {whole_seconds} s" if minutes else f"{whole_seconds} s"
