"""The `leaderboard` command."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tumorboard.cli.options import StorageOption
from tumorboard.errors import TumorboardError

if TYPE_CHECKING:
    from tumorboard.runs.ranking import Ranking
    from tumorboard.storage.path import StoragePath


def show_leaderboard(
    run_names: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="The runs to rank. Default: every finished run.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the rows as a JSON list, best first.")] = False,
    csv_path: Annotated[
        Path | None, Option("--csv", metavar="FILE", help="Write every field as CSV. Use - to print it.")
    ] = None,
    html_path: Annotated[
        Path | None, Option("--html", metavar="FILE", help="Write a self-contained HTML page.")
    ] = None,
    include_scans: Annotated[
        bool, Option("--scans", help="Include the scans of the worst errors in the HTML page.")
    ] = False,
    row_names: Annotated[
        list[str] | None,
        Option("--row", metavar="[RUN/]NAME", help="Show this row in detail. Give it twice to compare two."),
    ] = None,
    max_row_count: Annotated[
        int | None, Option("--top", metavar="N", min=1, help="List only the best N rows of each ranking.")
    ] = None,
    storage_location: StorageOption = None,
) -> None:
    """Rank the members and fusions of runs."""
    from tumorboard.reports.leaderboard_table import format_leaderboard, format_leaderboard_csv
    from tumorboard.runs.leaderboard import ROW_LIST_ADAPTER
    from tumorboard.runs.ranking import find_row
    from tumorboard.storage.path import open_storage

    if include_scans and not html_path:
        raise TumorboardError("--scans requires --html FILE.")
    storage = open_storage(storage_location)
    rankings = _load_rankings(storage, run_names or [])
    if not rankings and (html_path or not as_json):
        message = f"There is no finished run in {storage}. Start one with: tumorboard search"
        if html_path or csv_path or row_names:
            raise TumorboardError(message)
        print(message)
        return
    if row_names:
        rows = [find_row(rankings, name)[1] for name in row_names]
    else:
        rows = [row for ranking in rankings for row in ranking.rows[:max_row_count]]
    if html_path:
        from tumorboard.reports.leaderboard_page import render_leaderboard_page

        _write_output(html_path, render_leaderboard_page(rankings, include_scans), "utf-8")
    if csv_path:
        # Without the byte order mark, Excel misreads non-ASCII text.
        _write_output(csv_path, format_leaderboard_csv(rows), "utf-8-sig")
    if as_json:
        print(ROW_LIST_ADAPTER.dump_json(rows, ensure_ascii=True).decode())
    elif row_names and not csv_path:
        from tumorboard.reports.row_details import format_row_details

        print(format_row_details(rankings, row_names))
    elif not (html_path or csv_path):
        print(format_leaderboard(rankings, max_row_count), end="")


def _load_rankings(storage: StoragePath, run_names: list[str]) -> list[Ranking]:
    from tumorboard.runs.ranking import build_rankings, select_runs

    # With many runs, most of the time would go to garbage collection passes over rows that all stay alive.
    gc.disable()
    try:
        return build_rankings(select_runs(storage, run_names))
    finally:
        gc.freeze()
        gc.enable()


def _write_output(path: Path, text: str, encoding: str) -> None:
    """Write `text` to `path`, or to standard output if `path` is `-`."""
    if str(path) == "-":
        print(text, end="")
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)
    print(f"Wrote {path}.", file=sys.stderr)
