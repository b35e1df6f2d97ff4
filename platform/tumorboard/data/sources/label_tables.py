"""Converts label tables, which have one row per file or directory, to manifest entries.

`spreadsheets` parses a file into rows of text, `table_headers` finds its columns, and `table_cells`
interprets single cells.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tumorboard.data.attributes import normalize_value
from tumorboard.data.decoder import SCAN_SUFFIXES
from tumorboard.data.formats.sequence_names import KNOWN_SEQUENCES, normalize_sequence_name
from tumorboard.data.manifest import ManifestEntry, SourceIndex, normalize_name, parse_split_name
from tumorboard.data.options import NO_COLUMN, DataOptions
from tumorboard.data.sources.id_columns import may_hold_patient_ids
from tumorboard.data.sources.path_lookup import find_row_paths, get_subset_name
from tumorboard.data.sources.table_cells import (
    PatientColumn,
    check_formula,
    is_missing,
    parse_attribute,
    parse_flag,
    parse_fold,
    parse_label,
)
from tumorboard.data.sources.table_headers import LabelTable
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError, format_count, format_list
from tumorboard.storage.path import S3_PREFIX

_UNLABELED_COLUMNS = ("unlabeled", "unlabelled")  # Roboflow's one-hot column for images without a class


def read_label_tables(
    tables: Sequence[LabelTable], root: Path, options: DataOptions, workspace: Workspace
) -> SourceIndex:
    """Return one entry for each distinct row of `tables`, and download the files that they refer to in S3.

    If there are several tables, each one's name or directory gives its split. `root` is the directory of
    the whole dataset.

    Raises:
        TumorboardError: A table has invalid rows. A row whose file does not exist is reported in
            `read_errors` instead if `options.skip_unreadable` is set.
    """
    index = SourceIndex([], patient_column_error=_describe_id_column(tables, options))
    has_splits = len({get_table_subset(table.file, root) for table in tables}) > 1
    for table in tables:
        reader = _TableReader(table, root, options, workspace)
        split = parse_split_name(get_table_subset(table.file, root)) if has_splits else ""
        table_index = reader.read_entries()
        index.entries += [replace(entry, split=entry.split or split) for entry in table_index.entries]
        index.notes += [note for note in table_index.notes if note not in index.notes]
        index.read_errors += table_index.read_errors
        index.column_names += filter(None, table.header)
    return index


def get_table_subset(file: Path, root: Path) -> str:
    """Return "train", "val" or "test" if the name of `file`, or of its directory below `root`, has one."""
    return get_subset_name(file.stem) or get_subset_name(file.parent.relative_to(root).name)


class _TableReader:
    """Reads the rows of one table. Entries and errors are keyed by row number."""

    def __init__(self, table: LabelTable, root: Path, options: DataOptions, workspace: Workspace) -> None:
        self._table, self._root, self._options, self._workspace = table, root, options, workspace
        self._name = table.file.relative_to(root).as_posix()
        self._patient_column = PatientColumn(table.get_cells(table.columns.get("patient")))
        self._label_cells = set(table.get_cells(table.columns.get("label")))
        self._mapped_labels = set(map(normalize_name, options.classes))
        self._attribute_columns = table.find_attribute_columns(options.attribute_names)
        self._entries: dict[int, ManifestEntry] = {}
        self._row_errors: dict[int, str] = {}

    def read_entries(self) -> SourceIndex:
        """Return the table's entries, or raise `TumorboardError` with all invalid rows."""
        if not self._table.rows:
            raise TumorboardError(f"{self._name} has a header but no rows.")
        self._check_covariate_columns()
        for row_number, row in self._table.rows:
            try:
                self._entries[row_number] = self._parse_row(row)
            except ValueError as error:
                self._row_errors[row_number] = str(error)
        self._workspace.download_paths(
            path for entry in self._entries.values() for path in entry.listed_paths
        )
        self._complete_paths()
        notes = [*self._drop_unlabeled_rows(), *self._drop_duplicate_rows()]

        missing_file_errors = self._find_missing_files()
        errors = sorted((missing_file_errors | self._row_errors).items())
        messages = [f"row {number}: {error}" for number, error in errors]
        if self._row_errors or (missing_file_errors and not self._options.skip_unreadable):
            if len(messages) == 1:
                raise TumorboardError(f"{self._name}, {messages[0]}")
            raise TumorboardError(
                f"{self._name} has {len(messages)} rows that can't be used:{format_list(messages)}"
            )
        ignored_columns = [
            self._table.header[column]
            for column in self._table.unmapped_columns
            if column not in {*self._attribute_columns.values(), *self._table.sequence_columns.indices}
        ]
        if ignored_columns:
            notes.append(f"Ignored columns: {', '.join(ignored_columns)}.")
        return SourceIndex(
            entries=[entry for number, entry in self._entries.items() if number not in missing_file_errors],
            notes=notes,
            read_errors=[f"{self._name}, {message}" for message in messages],
        )

    def _check_covariate_columns(self) -> None:
        for name in self._options.covariates:
            column = self._attribute_columns.get(name)
            if column is not None and column not in self._table.unmapped_columns:
                raise TumorboardError(
                    f"data.covariates: {name} holds the label, path, patient, split, fold or mask in "
                    f"{self._name}, so a model must not read it."
                )

    def _parse_row(self, row: list[str]) -> ManifestEntry:
        """Convert `row` to an entry. Raise `ValueError` for an invalid cell."""
        header, directory = self._table.header, self._table.file.parent
        if any(row[len(header) :]):
            column_count = max(number for number, cell in enumerate(header, 1) if cell)
            raise ValueError(
                f"it has more cells than the header's {column_count}. Quote cells that contain the separator."
            )
        row = row + [""] * (len(header) - len(row))
        cells = defaultdict(str, {field: row[column] for field, column in self._table.columns.items()})
        sequence_cells, visit = self._parse_sequence_cells(row, cells["path"])
        if self._table.sequence_columns.paths:
            cells["path"] = next(iter(sequence_cells.values()), "")
        if not cells["path"]:
            raise ValueError("the path is empty.")
        if self._table.class_columns:
            label = self._parse_one_hot_label(row)
        elif cells["label"] and normalize_name(cells["label"]) in self._mapped_labels:
            label = cells["label"]
        else:
            label = parse_label(cells["label"], self._label_cells)
        split = parse_split_name(cells["split"])
        if "split" in self._table.columns and not split:
            raise ValueError(f"the split is '{cells['split']}'. Use train, val or test.")
        for name, column in self._attribute_columns.items():
            if name in self._options.attribute_names:
                check_formula(name, row[column])
        return ManifestEntry(
            path=self._workspace.resolve_path(cells["path"], directory),
            label=label,
            patient=self._patient_column.parse_id(cells["patient"]),
            split=split,
            visit=visit,
            sequence_paths=tuple(
                (name, self._workspace.resolve_path(cell, directory)) for name, cell in sequence_cells.items()
            ),
            fold=None if is_missing(cells["fold"]) else parse_fold(cells["fold"]),
            mask=None
            if is_missing(cells["mask"])
            else self._workspace.resolve_path(cells["mask"], directory),
            attributes=tuple(
                (name, value)
                for name, column in self._attribute_columns.items()
                if (value := parse_attribute(row[column]))
            ),
        )

    def _parse_sequence_cells(self, row: list[str], path_cell: str) -> tuple[dict[str, str], str]:
        """Return the path cell of each sequence that `row` names, and a key for its study."""
        columns = self._table.sequence_columns
        if columns.paths:
            cells = {
                name: row[column] for name, column in columns.paths.items() if not is_missing(row[column])
            }
            return cells, " ".join(cells.values())
        if columns.name is None or is_missing(row[columns.name]):
            return {}, ""
        study = "" if columns.study is None else normalize_value(parse_attribute(row[columns.study]))
        name = normalize_sequence_name(row[columns.name])
        return {name if name in KNOWN_SEQUENCES else name.upper(): path_cell}, study

    def _parse_one_hot_label(self, row: list[str]) -> str:
        labels = [
            self._table.header[column] for column in self._table.class_columns if parse_flag(row[column])
        ]
        if len(labels) != 1:
            raise ValueError(
                f"it marks {' and '.join(labels) or 'no class'}. Mark exactly one class in each row, "
                "or select the label column with --set data.columns.label=NAME."
            )
        return labels[0]

    def _complete_paths(self) -> None:
        """Replace each path that does not exist with the only scan or directory that its cell can name."""
        table = self._table
        if table.sequence_columns.paths:
            return
        row_numbers = [row_number for row_number, _ in table.rows]
        path_cells = dict(zip(row_numbers, table.get_cells(table.columns["path"]), strict=True))
        missing_rows = [number for number, entry in self._entries.items() if not _is_present(entry.path)]
        # If other paths exist, a missing file's name must not match a file in another directory.
        has_complete_paths = len(missing_rows) < len(self._entries)
        # If most paths are missing, an ID such as `1` equals the name of a class directory only by chance.
        is_mostly_missing = len(missing_rows) > len(self._entries) / 2
        cells = {
            number: path_cells[number]
            for number in (self._entries if is_mostly_missing else missing_rows)
            if not path_cells[number].startswith(("/", S3_PREFIX))
            and not (has_complete_paths and path_cells[number].casefold().endswith(SCAN_SUFFIXES))
        }
        if not cells:
            return
        table_subset = get_table_subset(table.file, self._root)
        subsets = {
            number: get_subset_name(cell) or table_subset
            for number, cell in zip(row_numbers, table.get_cells(table.columns.get("split")), strict=True)
        }
        for number, paths in find_row_paths(self._root, cells, subsets).items():
            if len(paths) == 1:
                entry, path = self._entries[number], self._root / paths[0]
                sequence_paths = tuple((name, path) for name, _ in entry.sequence_paths)
                self._entries[number] = replace(entry, path=path, sequence_paths=sequence_paths)
            elif paths:
                self._row_errors[number] = (
                    f"{cells[number]} matches both {paths[0]} and {paths[1]}. "
                    "Write the whole path, or select another column with --set data.columns.path=NAME."
                )

    def _drop_unlabeled_rows(self) -> list[str]:
        """Drop the rows that a one-hot table marks as unlabeled, and return a note if there are any."""
        labels = set(_UNLABELED_COLUMNS) - self._mapped_labels if self._table.class_columns else set()
        rows = [number for number, entry in self._entries.items() if entry.label.casefold() in labels]
        for number in rows:
            del self._entries[number]
        return [f"Ignored {format_count(len(rows), 'unlabeled row')} of {self._name}."] if rows else []

    def _drop_duplicate_rows(self) -> list[str]:
        """Drop the rows that repeat an earlier row, and return a note if there are any.

        A path under two labels, splits or folds is kept, because the audit reports and resolves it.
        """
        first_rows: dict[object, int] = {}
        duplicate_count = 0
        for number, entry in list(self._entries.items()):
            key = (os.path.normpath(entry.path), normalize_name(entry.label), entry.split, entry.fold)
            first_row = first_rows.setdefault(key, number)
            if first_row == number:
                continue
            first_entry = self._entries[first_row]
            if (
                normalize_name(entry.patient) != normalize_name(first_entry.patient)
                or entry.mask != first_entry.mask
            ):
                self._row_errors[number] = (
                    f"it has the path of row {first_row}, but another patient or mask. Remove one row."
                )
            elif entry.sequence_paths != first_entry.sequence_paths:
                self._row_errors[number] = (
                    f"it has a path of row {first_row}, but other sequences. Remove one row."
                )
            elif entry.attributes != first_entry.attributes:
                (name, _), *_ = sorted(set(entry.attributes) ^ set(first_entry.attributes))
                if name in self._options.attribute_names:
                    self._row_errors[number] = (
                        f"it has the path of row {first_row}, but another {name}. Remove one row."
                    )
            del self._entries[number]
            duplicate_count += 1
        return (
            [f"Ignored {format_count(duplicate_count, 'duplicate row')} of {self._name}."]
            if duplicate_count
            else []
        )

    def _find_missing_files(self) -> dict[int, str]:
        """Return an error message for each entry whose image or mask does not exist."""
        errors = {}
        prefix = f"{self._workspace.get_origin(self._table.file.parent)}/"
        for row_number, entry in self._entries.items():
            for path in reversed(entry.listed_paths):  # of several missing files, the image is reported
                if not _is_present(path):
                    name = self._workspace.get_origin(path).removeprefix(prefix)
                    errors[row_number] = (
                        f"{name} does not exist. Paths are relative to the table's directory."
                    )
        return errors


def _is_present(path: Path) -> bool:
    # os.path.exists accepts any text, even a name that is too long for the filesystem.
    return os.path.exists(path)  # noqa: PTH110


def _describe_id_column(tables: Sequence[LabelTable], options: DataOptions) -> str:
    """Return an error message if `tables` have no patient column but one that looks like it, else ""."""
    if options.columns.patient or options.split_by == "image":
        return ""
    cells_by_name: dict[str, dict[tuple[Path, str], str]] = defaultdict(dict)
    for table in tables:
        if "patient" not in table.columns:
            # Keying the cells by path keeps a duplicate row from making a unique value look repeated.
            paths = [(table.file, cell) for cell in table.get_cells(table.columns["path"])]
            attribute_columns = table.find_attribute_columns(options.attribute_names).values()
            for column in sorted(set(table.unmapped_columns) - set(attribute_columns)):
                cells_by_name[table.header[column]].update(zip(paths, table.get_cells(column), strict=True))
    for name, cells in cells_by_name.items():
        if may_hold_patient_ids(name, list(cells.values())):
            file, _ = next(iter(cells))
            return (
                f"{file.name} has no patient column, but its column {name} looks like an ID. If it "
                f"identifies patients, keep each on one side of the split with "
                f"--set 'data.columns.patient={name}'. If not, pass --set data.columns.patient={NO_COLUMN}."
            )
    return ""
