"""The `review` command."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tumorboard.cli.options import JsonOption, StorageOption
from tumorboard.errors import TumorboardError, format_count, format_list

if TYPE_CHECKING:
    from tumorboard.serving.review_case import ReviewCase, SettleRequest
    from tumorboard.serving.review_queue import ReviewQueue

HIDDEN_COLUMNS = ("input_sha256", "settled_time", "note")  # Omitted from the terminal table.


def run_review(
    record_id: Annotated[
        str | None, Option("--settle", metavar="ID", help="Settle this case. Requires --label or --no-class.")
    ] = None,
    label: Annotated[str | None, Option(metavar="CLASS", help="The settled case's correct class.")] = None,
    no_class: Annotated[
        bool, Option("--no-class", help="The settled case belongs to none of the model's classes.")
    ] = False,
    note: Annotated[str, Option(metavar="TEXT", help="A note to store with the settled case.")] = "",
    slice_index: Annotated[
        int | None,
        Option("--slice", metavar="N", help="The slice that --label describes, if the model labels slices."),
    ] = None,
    patient: Annotated[
        str, Option(metavar="ID", help="The settled case's patient. Only a pseudonym of it is stored.")
    ] = "",
    undo_id: Annotated[str | None, Option("--undo", metavar="ID", help="Reopen this settled case.")] = None,
    include_settled: Annotated[bool, Option("--all", help="Also list the settled cases.")] = False,
    csv_path: Annotated[
        Path | None, Option("--csv", metavar="FILE", help="List every case, open or settled, as CSV.")
    ] = None,
    output_directory: Annotated[
        Path | None,
        Option("--export", metavar="DIR", help="Write the settled cases as a source for search --data."),
    ] = None,
    as_json: JsonOption = False,
    storage_location: StorageOption = None,
) -> None:
    """List, settle or export the served cases that need review."""
    from tumorboard.serving.review_queue import ReviewQueue
    from tumorboard.serving.review_table import encode_csv
    from tumorboard.storage.path import open_storage

    if (label is not None) + no_class != (record_id is not None):
        raise TumorboardError("Use --settle ID together with exactly one of --label and --no-class.")
    if record_id is None and (note or patient or slice_index is not None):
        raise TumorboardError("--note, --patient and --slice require --settle ID.")
    if sum(action is not None for action in (record_id, undo_id, output_directory)) > 1:
        raise TumorboardError("Use only one of --settle, --undo and --export.")

    queue = ReviewQueue(open_storage(storage_location))
    if record_id is not None:
        request = _build_settle_request(label=label, note=note, slice=slice_index, patient=patient)
        _print_cases([queue.settle_case(record_id, request)], as_json)
    elif undo_id is not None:
        _print_cases([queue.reopen_case(undo_id)], as_json)
    elif output_directory is not None:
        _export_cases(queue, output_directory)
    else:
        _print_cases(queue.list_cases("all" if include_settled else "open"), as_json)
    if csv_path:
        csv_path.write_bytes(encode_csv(queue.list_cases("all")))
        print(f"Wrote {csv_path}.", file=sys.stderr)
    if damaged_files := queue.damaged_files:
        print(
            f"Skipped {format_count(len(damaged_files), 'damaged file')}. Restore or delete each one:"
            f"{format_list(damaged_files)}",
            file=sys.stderr,
        )


def _build_settle_request(**fields: Any) -> SettleRequest:
    from pydantic import ValidationError

    from tumorboard.serving.review_case import SettleRequest

    try:
        return SettleRequest(**fields)
    except ValidationError as error:
        field_error = error.errors()[0]
        raise TumorboardError(f"--{field_error['loc'][0]}: {field_error['msg']}.") from None


def _export_cases(queue: ReviewQueue, output_directory: Path) -> None:
    import shlex

    from tumorboard.serving.review_export import export_settled_cases

    summary = export_settled_cases(queue, output_directory)
    print(
        f"Wrote {format_count(summary.exported_count, 'settled case')} to {output_directory}.",
        *summary.describe_omissions(),
        "To train on them, name the served run and its data:",
        f"  tumorboard search --from RUN --data DATA --data {shlex.quote(str(output_directory))}",
        sep="\n",
    )


def _print_cases(cases: Sequence[ReviewCase], as_json: bool) -> None:
    if as_json:
        for case in cases:
            print(case.model_dump_json(ensure_ascii=True))
    elif cases:
        _print_table(cases)
    else:
        print("No case is waiting for review.")


def _print_table(cases: Sequence[ReviewCase]) -> None:
    from tumorboard.reports.score_tables import format_table
    from tumorboard.serving.review_table import CSV_COLUMNS, format_row

    column_indices = [index for index, name in enumerate(CSV_COLUMNS) if name not in HIDDEN_COLUMNS]
    header = [CSV_COLUMNS[index] for index in column_indices]
    # `repr` escapes control characters, which a client could send in a case ID.
    rows = [[repr(row[index])[1:-1] for index in column_indices] for row in map(format_row, cases)]
    print(*format_table([header], rows, len(header)), sep="\n")
