"""Splits CSV and TSV text into rows, so that a stray quote does not consume the rows after it."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress

from tumorboard.data.decoder import SCAN_SUFFIXES


def iter_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row of `text`.

    A quoted cell may span lines. If it is never closed, or if it would contain a line that resembles its own
    row, its opening quote is stray and is dropped.
    """
    lines = io.StringIO(f"{text}\n", newline=None).readlines()
    index = 0
    while index < len(lines):
        cells, line_count = _split_line(lines[index], separator), 1
        if cells and cells[-1].endswith("\n"):  # a quote is still open at the end of the line
            cells[-1:] = _split_line(cells[-1].rstrip("\n"), separator)
            reader = csv.reader(
                map(lines.__getitem__, range(index, len(lines))),
                delimiter=separator,
                skipinitialspace=separator != "\t",
                strict=True,
            )
            with suppress(csv.Error):  # the quote is not closed at the end of a cell
                multiline_cells = next(reader)
                quoted_lines = lines[index + 1 : index + reader.line_num]
                if not any(_are_similar_rows(cells, _split_line(line, separator)) for line in quoted_lines):
                    cells, line_count = multiline_cells, reader.line_num
        yield index + 1, cells
        index += line_count


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))


def _are_similar_rows(first_row: list[str], second_row: list[str]) -> bool:
    """Return whether, in some column, both rows name a scan or have the same text apart from its digits."""

    def get_pattern(cell: str) -> str:
        cell = cell.strip().casefold()
        return SCAN_SUFFIXES[0] if cell.endswith(SCAN_SUFFIXES) else re.sub(r"\d+", "0", cell)

    pairs = zip(map(get_pattern, first_row), map(get_pattern, second_row), strict=False)
    return len(second_row) > 1 and any(first and first == second for first, second in pairs)
