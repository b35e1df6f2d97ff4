"""The review queue as a table, for the terminal and for spreadsheets."""

import csv
import io
from collections.abc import Sequence

from tumorboard.reports.csv_cells import escape_formula
from tumorboard.serving.review_case import ReviewCase

CSV_COLUMNS = (
    "id",
    "time",
    "case_id",
    "model",
    "input_sha256",
    "label",
    "probability",
    "review_reasons",
    "settled_time",
    "settled_label",
    "note",
)


def format_row(case: ReviewCase) -> list[str]:
    """Return the values of `case` in the order of `CSV_COLUMNS`."""
    prediction = case.reviewed_prediction
    settlement = case.settled
    return [
        case.id,
        case.time.isoformat(timespec="seconds"),
        case.case_id or "",
        prediction.model,
        case.input_sha256,
        prediction.label,
        f"{prediction.probabilities[prediction.label]:.4f}",
        " ".join(case.prediction.review_reasons),
        case.settled_time.isoformat(timespec="seconds") if case.settled_time else "",
        (settlement and settlement.label) or "",
        settlement.note if settlement else "",
    ]


def encode_csv(cases: Sequence[ReviewCase]) -> bytes:
    """Encode `cases` as CSV, with an apostrophe before any cell that a spreadsheet would evaluate."""
    buffer = io.StringIO()
    rows = (map(escape_formula, format_row(case)) for case in cases)
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows([CSV_COLUMNS, *rows])
    return buffer.getvalue().encode("utf-8-sig")
