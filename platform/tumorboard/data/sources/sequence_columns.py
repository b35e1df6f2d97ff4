"""Finds the columns of a label table that has one row or one column for each MRI sequence."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tumorboard.data.attributes import normalize_column_name
from tumorboard.data.decoder import SCAN_SUFFIXES
from tumorboard.data.formats.sequence_names import (
    identify_sequence,
    names_other_sequence,
    remove_sequence_words,
)
from tumorboard.data.sequences.layout import Selectors
from tumorboard.data.sources.table_cells import is_missing
from tumorboard.errors import TumorboardError

_NAME_COLUMN_PATTERN = re.compile(r"(mri?|series)?(sequence|seq|modality|contrast)(name|type)?")
_STUDY_COLUMN_PATTERN = re.compile(r"(study|session|visit|exam|timepoint)(id|uid|date|no|number)?")
_MASK_COLUMN_PATTERN = re.compile(r"(seg|segmentation|mask)(path|file|filename)?")
_PATH_WORDS_PATTERN = re.compile(
    r"[\W_]*(path|file(name)?|image|img|scan|dir(ectory)?|folder)[\W_]*", re.IGNORECASE
)


@dataclass(frozen=True)
class SequenceColumns:
    """The indices of a table's columns. It has either `paths`, or `name` and optionally `study`."""

    paths: Mapping[str, int] = field(default_factory=dict)  # by sequence
    mask: int | None = None  # a column such as `seg` beside `paths`
    name: int | None = None  # has each row's sequence
    study: int | None = None  # tells a patient's studies apart

    @property
    def indices(self) -> set[int]:
        return {
            *self.paths.values(),
            *(index for index in (self.mask, self.name, self.study) if index is not None),
        }


def find_path_columns(
    header: Sequence[str], rows: Sequence[Sequence[str]], selectors: Selectors, table_name: str
) -> SequenceColumns:
    """Return the columns that are named after a sequence, as in `t1ce` or `flair_path`, and hold paths."""
    paths: dict[str, int] = {}
    mask = None
    for column, cell in enumerate(header):
        name = _parse_sequence_header(cell, selectors)
        is_mask = bool(_MASK_COLUMN_PATTERN.fullmatch(normalize_column_name(cell)))
        if not (name or is_mask) or not _holds_paths(_get_cells(rows, column)):
            continue
        if is_mask:
            mask = column
        elif paths.setdefault(name, column) != column:
            raise TumorboardError(
                f"{table_name} has two columns for {name}: {header[paths[name]]}, {cell}. Keep one."
            )
    return SequenceColumns(paths, mask) if paths else SequenceColumns()


def find_name_columns(
    header: Sequence[str], rows: Sequence[Sequence[str]], mapped_columns: Mapping[str, int]
) -> SequenceColumns:
    """Return the column with each row's sequence, and that of its study. `mapped_columns` is by field."""
    keys = {
        column: normalize_column_name(cell)
        for column, cell in enumerate(header)
        if column not in mapped_columns.values()
    }
    name_columns = (
        column
        for column, key in keys.items()
        if _NAME_COLUMN_PATTERN.fullmatch(key) and any(map(identify_sequence, set(_get_cells(rows, column))))
    )
    name = mapped_columns.get("sequence", next(name_columns, None))
    study_columns = (column for column, key in keys.items() if _STUDY_COLUMN_PATTERN.fullmatch(key))
    study = mapped_columns.get("study", next(study_columns, None))
    return SequenceColumns() if name is None else SequenceColumns(name=name, study=study)


def _parse_sequence_header(cell: str, selectors: Selectors) -> str:
    text = _PATH_WORDS_PATTERN.sub(" ", cell).strip()
    keys = {normalize_column_name(cell), normalize_column_name(text)} - {""}
    for name, texts in selectors.items():
        if not keys.isdisjoint(map(normalize_column_name, [name, *texts])):
            return name
    if remove_sequence_words(text):  # such as `t1_mask`
        return ""
    return identify_sequence(text) or (text.upper() if names_other_sequence(text) else "")


def _get_cells(rows: Sequence[Sequence[str]], column: int) -> list[str]:
    return [row[column] for row in rows if column < len(row) and not is_missing(row[column])]


def _holds_paths(cells: Sequence[str]) -> bool:
    """Return whether most `cells` are paths. A clinical table may have measurements or dates under `T1`."""
    path_count = sum(
        cell.casefold().endswith(SCAN_SUFFIXES)
        or bool(re.search(r"[/\\]", cell) and re.search(r"[^\W\d]", cell))
        for cell in cells
    )
    return path_count > len(cells) / 2
