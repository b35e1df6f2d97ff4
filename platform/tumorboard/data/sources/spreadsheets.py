"""Parses CSV, TSV, JSON Lines, Parquet and Excel files into rows of text."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tumorboard.data.sources.delimited_text import iter_rows
from tumorboard.data.sources.text_decoding import decode_text
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods")  # these are rejected with advice, and not overlooked
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", *WORKBOOK_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
MAX_TABLE_BYTES = 2**28  # applies to the decompressed content, without a Parquet file's embedded images
_SEPARATORS = ",;\t|"
_XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"  # also that of a workbook with a password
_ZIP_SIGNATURE = b"PK\x03\x04"

NumberedRows = list[tuple[int, list[str]]]  # (the row number that the user sees, cells)
_RawRows = Iterator[tuple[int, list]]  # the same, before the cells are converted to text


def iter_candidate_tables(file: Path, workspace: Workspace) -> Iterator[NumberedRows]:
    """Yield the non-empty rows of `file` once per possible separator, or once per visible sheet.

    The caller selects the candidate that has a valid header. Embedded images are written to `workspace`.
    """
    try:
        for raw_rows in _read_candidates(file, workspace):
            rows = ((row_number, list(map(_format_cell, row))) for row_number, row in raw_rows)
            yield [(row_number, cells) for row_number, cells in rows if any(cells)]
    except Exception as error:  # csv, pyarrow and openpyxl raise unrelated exception types
        raise TumorboardError(f"{file.name} can't be read as a table: {str(error).rstrip('.')}.") from None


def _read_candidates(file: Path, workspace: Workspace) -> Iterator[_RawRows]:
    suffix = file.suffix.casefold()
    if suffix == ".parquet":
        from tumorboard.data.sources import (
            parquet_tables,
        )  # imported lazily because pyarrow is slow to import

        _check_size(parquet_tables.compute_text_size(file))
        yield enumerate(parquet_tables.read_parquet_rows(file, workspace))  # the first data row is number 1
        return
    _check_size(file.stat().st_size)
    content = file.read_bytes()
    if content.startswith(_XLS_SIGNATURE):
        raise ValueError(
            "it is an Excel 97-2003 workbook (.xls) or has a password. "
            "Save it as .xlsx without a password, or as CSV"
        )
    if suffix in WORKBOOK_SUFFIXES:
        yield from _read_workbook(content)
    elif content.startswith(_ZIP_SIGNATURE):
        raise ValueError(
            "it is a workbook, and only .xlsx and .xlsm workbooks are supported. Save it as .xlsx or CSV"
        )
    elif suffix == ".jsonl":
        yield _read_json_lines(decode_text(content))
    else:
        text = decode_text(content)
        yield from (iter_rows(text, separator) for separator in _SEPARATORS)


def _read_json_lines(text: str) -> _RawRows:
    records = {number: json.loads(line) for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    yield 0, header
    yield from ((number, list(map(record.get, header))) for number, record in records.items())


def _read_workbook(content: bytes) -> Iterator[_RawRows]:
    import zipfile

    import openpyxl
    from openpyxl.utils import range_boundaries

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
        formulas = openpyxl.load_workbook(io.BytesIO(content), read_only=True)
        for sheet in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True):
            if sheet.sheet_state != "visible":
                continue
            sheet.reset_dimensions()  # some writers declare too few rows
            rows = [[_get_displayed_value(cell) for cell in row] for row in sheet.iter_rows()]
            # openpyxl lists merged ranges only in read-write mode, which allocates every cell of every range.
            sheet_xml = archive.read(sheet._worksheet_path).decode()  # type: ignore[attr-defined]
            if re.search(r"<(\w+:)?f[ >]", sheet_xml):
                _fill_uncalculated_formulas(rows, sheet, formulas[sheet.title])
            for merged_range in re.findall(r'mergeCell ref="(.*?)"', sheet_xml):
                _fill_merged_cells(rows, *range_boundaries(merged_range))
            yield enumerate(rows, 1)


def _fill_uncalculated_formulas(rows: list[list], value_sheet: Any, formula_sheet: Any) -> None:
    """Put the text of each formula without a stored value in `rows`, where it would otherwise look empty."""
    formula_sheet.reset_dimensions()
    for row, value_cells, formula_cells in zip(
        rows, value_sheet.iter_rows(), formula_sheet.iter_rows(), strict=True
    ):
        for column, (value_cell, formula_cell) in enumerate(zip(value_cells, formula_cells, strict=True)):
            # The type "str" marks a formula whose stored value is empty text.
            if formula_cell.data_type == "f" and value_cell.value is None and value_cell.data_type != "str":
                row[column] = getattr(formula_cell.value, "text", formula_cell.value)


def _fill_merged_cells(rows: list[list], left: Any, top: Any, right: Any, bottom: Any) -> None:
    """Copy the value of a single-column merged range to all its rows. Bounds are 1-based and inclusive."""
    if left == right and top <= len(rows) and left <= len(rows[top - 1]):
        for row in rows[top:bottom]:
            row += [None] * (left - len(row))
            row[left - 1] = rows[top - 1][left - 1]


def _get_displayed_value(cell: object) -> object:
    """Return the cell's value, with the leading zeros that a number format such as `000` displays."""
    value = getattr(cell, "value", None)
    number_format = getattr(cell, "number_format", None) or ""
    if isinstance(value, int | float) and set(number_format) == {"0"}:
        return _format_cell(value).zfill(len(number_format))
    return value


def _format_cell(value: object) -> str:
    """Return `value` as stripped text: "" for None and NaN, and "7" for 7.0.

    A stray quote at either end is removed, and so is the formula in `="007"`, which protects leading zeros.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_nan = value != value
    text = "" if value is None or is_nan else str(value).strip()
    if '"' not in text:
        return text
    return text.strip('" ') if text.count('"') == 1 else re.sub(r'^="([^"]*)"$', r"\1", text)


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_TABLE_BYTES:
        raise ValueError(f"its size exceeds the limit of {MAX_TABLE_BYTES // 2**20} MiB")
