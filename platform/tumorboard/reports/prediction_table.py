"""Writes predictions as a CSV or Parquet table, with a row for each image, slice and study."""

import csv
import os
from collections.abc import Iterable, Iterator
from itertools import batched, chain
from pathlib import Path
from typing import Any

from tumorboard.errors import TumorboardError
from tumorboard.inference.predictions import PredictionResult
from tumorboard.reports.csv_cells import escape_formula
from tumorboard.storage.path import S3_PREFIX, StoragePath

ROWS_PER_GROUP = 10_000  # of a Parquet file; bounds the memory use
LIST_SEPARATOR = "; "  # in a CSV cell

TableRow = dict[str, Any]


class PredictionTable:
    """An output file, which is replaced atomically once all its rows are known."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        """Raise TumorboardError unless `location` is a writable path or S3 URL ending in .csv or .parquet."""
        text = os.fspath(location)
        parent, _, self._filename = text.rpartition("/")
        self._suffix = Path(self._filename).suffix.casefold()
        if self._suffix not in (".csv", ".parquet"):
            raise TumorboardError(f"The output file {text} must end in .csv or .parquet.")
        self._directory = StoragePath.from_location(parent if "://" in text else Path(text).parent)
        if not text.startswith(S3_PREFIX) and Path(self._directory.url, self._filename).is_dir():
            raise TumorboardError(f"The output file {text} is a directory. Choose another name.")
        self._directory.check_writable()

    def write_results(self, results: Iterable[PredictionResult]) -> int:
        """Write `results` and return the row count. Without any result, an existing file is kept."""
        rows = _iter_rows(results)
        if (first_row := next(rows, None)) is None:
            return 0
        write_rows = _write_csv if self._suffix == ".csv" else _write_parquet
        with self._directory.write_atomically(self._filename) as path:
            return write_rows(path, first_row, chain([first_row], rows))


def _iter_rows(results: Iterable[PredictionResult]) -> Iterator[TableRow]:
    """Yield the fields of each prediction, with a column such as `probabilities.glioma` for each class."""
    for result in results:
        for prediction, caption in result.list_predictions():
            # A file name that is not valid UTF-8 contains surrogates, which neither format can store.
            path = prediction.path and prediction.path.encode(errors="backslashreplace").decode()
            row: TableRow = {"path": path, "unit": caption.partition(" ")[0] or "image"}
            for name, value in prediction.model_dump(exclude={"path"}).items():
                if isinstance(value, dict):
                    row |= {f"{name}.{class_name}": number for class_name, number in value.items()}
                elif name != "decision_thresholds":  # a model without thresholds has no such columns
                    row[name] = value
            yield row


def _write_csv(path: Path, example_row: TableRow, rows: Iterable[TableRow]) -> int:
    def format_cell(value: Any) -> Any:
        if isinstance(value, list):
            value = LIST_SEPARATOR.join(value)
        return escape_formula(value) if isinstance(value, str) else value

    row_count = 0
    # Without the byte order mark, Excel misreads non-ASCII text.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, list(example_row), quoting=csv.QUOTE_STRINGS)
        writer.writeheader()
        for row in rows:
            writer.writerow({name: format_cell(value) for name, value in row.items()})
            row_count += 1
    return row_count


def _write_parquet(path: Path, example_row: TableRow, rows: Iterable[TableRow]) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # The types of these columns cannot be inferred from a row in which they are null or empty.
    explicit_types = {
        "path": pa.string(),
        "slice": pa.int64(),
        "unfamiliarity": pa.float64(),
        "prediction_set": pa.list_(pa.string()),
        "review_reasons": pa.list_(pa.string()),
        "sequences": pa.list_(pa.string()),
        "missing_sequences": pa.list_(pa.string()),
    }
    schema = pa.schema(
        (name, explicit_types.get(name, pa.scalar(value).type)) for name, value in example_row.items()
    )
    row_count = 0
    with pq.ParquetWriter(path, schema) as writer:
        for group in batched(rows, ROWS_PER_GROUP, strict=False):
            writer.write_table(pa.Table.from_pylist(group, schema))
            row_count += len(group)
    return row_count
