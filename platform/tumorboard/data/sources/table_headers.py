"""Finds the header row of a label table, and the column of each field of `ColumnNames`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tumorboard.data.attributes import is_site_name, normalize_column_name
from tumorboard.data.options import NO_COLUMN, ColumnNames
from tumorboard.data.sequences.layout import Selectors
from tumorboard.data.sources.sequence_columns import SequenceColumns, find_name_columns, find_path_columns
from tumorboard.data.sources.spreadsheets import WORKBOOK_SUFFIXES, NumberedRows, iter_candidate_tables
from tumorboard.data.sources.table_cells import parse_flag
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError, suggest_closest_name

_ID_SUFFIX = "(ids?|uid|identifier|no|nr|num|number|code|key)"
# For each field, the patterns of its normalized header cell. The first pattern that matches a cell applies.
_PATTERNS_BY_FIELD = {
    "path": [
        "path",
        "image|img",
        "(image|img|scan)?(file|filename|filepath)|(image|img|scan)(path|name)",
        "(image|img|scan|file)id",
        "id",
    ],
    "label": [
        "label",
        "labels|(class|label)name|class|classlabel|diagnosis|dx|target|category|tumou?r(type|class)",
    ],
    "patient": [
        "patient|patientid|pid|subject|subjectid",
        f"(patient|subject|subj|participant|person){_ID_SUFFIX}?|(pat|pt|sub){_ID_SUFFIX}|mrn|medicalrecordnumber",
    ],
    "split": ["split"],
    "fold": ["fold"],
    "mask": ["mask"],
}
_MAX_TITLE_ROWS = 20  # above a header that has other names than `path` and `label`


class MissingHeaderError(TumorboardError):
    """The file can be read, but it has no columns for paths and labels."""


@dataclass(frozen=True)
class LabelTable:
    """A table whose header has been found.

    Attributes:
        file: The file that contains the table.
        header: The cells of the header row.
        rows: The rows below the header.
        columns: The column index of each field that the table has.
        class_columns: The indices of the one-hot columns, if `columns` has no label.
        sequence_columns: The columns that name MRI sequences or hold their paths.
    """

    file: Path
    header: list[str]
    rows: NumberedRows
    columns: dict[str, int]
    class_columns: list[int]
    sequence_columns: SequenceColumns

    def get_cells(self, column: int | None) -> list[str]:
        """Return each row's cell in `column`. It is empty if the row is too short or `column` is None."""
        return ["" if column is None or column >= len(row) else row[column] for _, row in self.rows]

    @property
    def unmapped_columns(self) -> list[int]:
        """The indices of the named columns that are not used."""
        used_columns = {*self.columns.values(), *self.class_columns, *self.sequence_columns.paths.values()}
        return [column for column, name in enumerate(self.header) if name and column not in used_columns]

    def find_attribute_columns(self, names: Sequence[str]) -> dict[str, int]:
        """Return the index of the column of each attribute in `names` that the table has.

        A site column is included even if `names` lacks it, because the audit examines it.
        """
        keys = list(map(normalize_column_name, self.header))
        columns = {}
        for name in names:
            matches = [column for column, cell in enumerate(self.header) if cell == name] or [
                column for column, key in enumerate(keys) if key and key == normalize_column_name(name)
            ]
            if len(matches) > 1:
                raise TumorboardError(f"{self.file.name} has more than one column {name}. Keep one.")
            if matches:
                columns[name] = matches[0]
        for column in self.unmapped_columns:
            if is_site_name(self.header[column]) and column not in columns.values():
                columns.setdefault(keys[column], column)
        return columns


def load_label_table(
    file: Path, column_names: ColumnNames, workspace: Workspace, sequences: Selectors
) -> LabelTable:
    """Return the table in `file`, for the separator or the sheet that has a valid header.

    A header with the exact names of the path and label columns takes precedence over one with synonyms.
    `sequences` is `data.sequences`, whose names may head a column of paths.
    """
    custom_names = {field: name for field, name in column_names if name}
    if custom_names.get("patient", "").casefold() == NO_COLUMN:
        del custom_names["patient"]
    is_workbook = file.suffix.casefold() in WORKBOOK_SUFFIXES  # only a workbook can contain a second table
    candidates, tables = [], []
    for rows in iter_candidate_tables(file, workspace):
        candidates.append(rows)
        tables += _find_table(file, rows, custom_names, sequences, allow_synonyms=False)
        if tables and not is_workbook:
            break
    tables = tables or [
        table
        for rows in candidates
        for table in _find_table(file, rows, custom_names, sequences, allow_synonyms=True)
    ]
    if len(tables) > 1 and is_workbook:
        raise TumorboardError(
            f"{file.name} has {len(tables)} sheets with path and label. Merge them into one."
        )
    if not tables:
        first_rows = (row for rows in candidates for _, row in rows[:10])
        widest_row = max(first_rows, key=lambda row: sum(map(bool, row)), default=[])
        raise MissingHeaderError(
            f"{file.name} has no header row with the columns path and label. If they have other names, map "
            f"them: --set data.columns.path=NAME --set data.columns.label=NAME. Its first row is: "
            f"{', '.join(widest_row)[:200]}"
        )
    _validate_header(tables[0], custom_names)
    return tables[0]


def _match_columns(header: list[str], custom_names: dict[str, str]) -> dict[str, list[int]]:
    """Return the indices of the columns that match each field. Fields without a match are omitted."""
    keys = list(map(normalize_column_name, header))
    matches = {
        field: [column for column, key in enumerate(keys) if key == normalize_column_name(name)]
        for field, name in custom_names.items()
    }
    custom_columns = {column for columns in matches.values() for column in columns}
    for field, patterns in _PATTERNS_BY_FIELD.items():
        for pattern in patterns:
            matches[field] = matches.get(field) or [
                column
                for column, key in enumerate(keys)
                # The path column may hold the patient IDs too.
                if re.fullmatch(pattern, key)
                and (column not in custom_columns or (field == "patient" and matches["path"] == [column]))
            ]
    matches["path"] = matches["path"] or matches["patient"]  # as in the participants.tsv of BIDS
    return {field: columns for field, columns in matches.items() if columns}


def _find_table(
    file: Path, rows: NumberedRows, custom_names: dict[str, str], sequences: Selectors, allow_synonyms: bool
) -> list[LabelTable]:
    """Return the table below the first valid header in `rows`, or an empty list."""
    exact_names = [
        {field, normalize_column_name(custom_names.get(field, field))} for field in ("path", "label")
    ]
    for index, (_, header) in enumerate(rows[:_MAX_TITLE_ROWS] if allow_synonyms else rows):
        keys = list(map(normalize_column_name, header))
        if not allow_synonyms and any(names.isdisjoint(keys) for names in exact_names):
            continue
        columns = {field: matches[0] for field, matches in _match_columns(header, custom_names).items()}
        body_rows = [row for _, row in rows[index + 1 :]]
        sequence_columns = SequenceColumns()
        if "path" not in columns or not _holds_whole_paths(keys[columns["path"]], custom_names):
            sequence_columns = find_path_columns(header, body_rows, sequences, file.name)
        if sequence_columns.paths:
            columns["path"] = min(sequence_columns.paths.values())
            if sequence_columns.mask is not None:
                columns.setdefault("mask", sequence_columns.mask)
        elif "path" in columns:
            sequence_columns = find_name_columns(header, body_rows, columns)
        else:
            continue
        body = [  # concatenated tables repeat the header
            (row_number, row)
            for row_number, row in rows[index + 1 :]
            if any(
                column >= len(row) or normalize_column_name(row[column]) != keys[column]
                for column in (columns["path"], columns.get("label", columns["path"]))
            )
        ]
        table = LabelTable(file, header, body, columns, [], sequence_columns)
        if "label" in columns:
            return [table]
        if class_columns := _find_class_columns(table):
            return [replace(table, class_columns=class_columns)]
    return []


def _holds_whole_paths(key: str, custom_names: dict[str, str]) -> bool:
    """Return whether the header `key` was chosen as the path column for a better reason than holding IDs."""
    return "path" in custom_names or any(
        re.fullmatch(pattern, key) for pattern in _PATTERNS_BY_FIELD["path"][:3]
    )


def _find_class_columns(table: LabelTable) -> list[int]:
    """Return the one-hot columns: several columns of zeros and ones, with a single one in most rows.

    Beside other unmapped columns, they may be unrelated flags, so nearly all rows must have a single one.
    """
    flags_by_column = {
        column: flags
        for column in table.unmapped_columns
        if None not in (flags := list(map(parse_flag, table.get_cells(column))))
        and any(table.get_cells(column))
    }
    one_hot_count = sum(flags.count(True) == 1 for flags in zip(*flags_by_column.values(), strict=True))
    min_fraction = 0.5 if list(flags_by_column) == table.unmapped_columns else 0.9
    is_one_hot = len(flags_by_column) > 1 and one_hot_count > min_fraction * len(table.rows)
    return list(flags_by_column) if is_one_hot else []


def _validate_header(table: LabelTable, custom_names: dict[str, str]) -> None:
    keys = list(map(normalize_column_name, table.header))
    for field, name in custom_names.items():
        # Another source may need the custom name, so the default name remains valid.
        if field in _PATTERNS_BY_FIELD:
            is_optional = field in table.columns and bool(
                re.fullmatch(_PATTERNS_BY_FIELD[field][0], keys[table.columns[field]])
            )
        else:  # `sequence` or `study`, which a table without further columns does not need
            is_optional = set(table.unmapped_columns) <= table.sequence_columns.indices
        if normalize_column_name(name) not in keys and not is_optional:
            suggestion = suggest_closest_name(name, filter(None, table.header))
            error_class = MissingHeaderError if field in ("path", "label") else TumorboardError
            raise error_class(f"{table.file.name} has no column {name}. {suggestion}")
    for field, columns in _match_columns(table.header, custom_names).items():
        if len(columns) > 1:
            names = ", ".join(table.header[column] for column in columns)
            raise TumorboardError(
                f"{table.file.name} has more than one {field} column: {names}. "
                f"Keep one, or select it with --set data.columns.{field}=NAME."
            )
