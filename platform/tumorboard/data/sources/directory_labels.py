"""Decides whether a directory's labels are the names of its subdirectories or are in its tables."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tumorboard.data.class_names import find_class_index
from tumorboard.data.manifest import ManifestEntry, SourceIndex, normalize_name
from tumorboard.data.options import DataOptions
from tumorboard.data.sources.directories import list_files, list_subdirectories, skip_wrapper_directories
from tumorboard.data.sources.id_columns import is_id_name
from tumorboard.data.sources.label_tables import get_table_subset, read_label_tables
from tumorboard.data.sources.path_lookup import get_id_key, get_subset_name
from tumorboard.data.sources.patient_ids import MIN_PATIENT_DIRECTORIES, find_id_in_name
from tumorboard.data.sources.spreadsheets import TABLE_SUFFIXES, iter_candidate_tables
from tumorboard.data.sources.table_headers import LabelTable, MissingHeaderError, load_label_table
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError

_SHARD_SUFFIX_PATTERN = re.compile(r"(^|-)\d+(-of-\d+.*)?$")


def read_directory_tables(
    root: Path, directory_index: SourceIndex, options: DataOptions, workspace: Workspace
) -> SourceIndex | None:
    """Return the entries of the label tables in `root`, or None if its subdirectories are the classes.

    `directory_index` is the result of reading `root` as class directories. It gets a note on unused tables.

    Raises:
        TumorboardError: The subdirectories are splits or patients and no table is valid, or it is
            ambiguous which labels apply.
    """
    entries = directory_index.entries
    names = {entry.label for entry in entries}
    files = _find_table_files(root, names, TABLE_SUFFIXES)
    is_explicit = not set(map(normalize_name, names)).isdisjoint(map(normalize_name, options.classes))
    kind = "" if is_explicit else _describe_non_classes(entries)

    table_index = None
    if (
        kind
        or len(names) < 2
        or (not is_explicit and any(_lists_ids(file, names, workspace) for file in files))
    ):
        # Directories of a single class can't be trained on, so the choice among several tables can wait.
        if kind or len(names) != 1 or len(files) == 1 or any(get_table_subset(file, root) for file in files):
            table_index = _read_tables(files, root, options, workspace)
        if not files:
            with suppress(MissingHeaderError):  # most text files are not tables
                table_index = _read_tables(
                    _find_table_files(root, names, (".txt",)), root, options, workspace
                )
    elif not is_explicit:
        table_index = _read_contradicting_tables(files, root, entries, options, workspace)
    if table_index:
        return table_index

    if kind:
        raise TumorboardError(
            f"{root.name} has no label table, and its directories ({_format_names(names)}) are {kind}, not "
            "classes. Pass a label table or, if they are classes, "
            f"--set data.classes.{min(names)}={min(names)}."
        )
    if files:
        table_names = ", ".join(_get_name(file, root) for file in files)
        directory_index.notes.append(
            f"Read the class directories, not {table_names}. To use a table, pass it instead."
        )
    return None


def _find_table_files(root: Path, class_names: set[str], suffixes: Sequence[str]) -> list[Path]:
    """Return the tables in `root`, in its wrapper directories, and in their children that are not classes.

    Tables in children are used only if they belong to a split or if there are no others.
    """
    inner_root = skip_wrapper_directories(root)
    directories = [path for path in (inner_root, *inner_root.parents) if path.is_relative_to(root)]

    def list_tables(parents: list[Path]) -> list[Path]:
        return [
            file
            for parent in parents
            for file in list_files(parent)
            # Kaggle's sample submission has the columns of a label table, and constant labels.
            if file.suffix.casefold() in suffixes and "submission" not in file.name.casefold()
        ]

    children = [
        child
        for child in list_subdirectories(inner_root)
        if child.name not in class_names or len(class_names) == 1 or get_subset_name(child.name)
    ]
    files, nested_files = list_tables(directories), list_tables(children)
    return files + [file for file in nested_files if not files or get_table_subset(file, root)]


def _describe_non_classes(entries: list[ManifestEntry]) -> str:
    """Return "splits" or "patients" if the labels of `entries` name those, else ""."""
    names = {entry.label for entry in entries}
    if len(names) < 2:
        return ""
    if all(map(get_subset_name, names)):
        return "splits"
    test_names = {entry.label for entry in entries if entry.split == "test"}
    training_names = {entry.label for entry in entries if entry.split == "train"}
    is_partitioned = bool(test_names and training_names) and test_names.isdisjoint(training_names)
    id_count = sum(bool(find_id_in_name(name)) for name in names)  # BIDS also has `derivatives` and others
    return "patients" if id_count > len(names) / 2 or (is_partitioned and _are_numbered(names)) else ""


def _lists_ids(file: Path, names: set[str], workspace: Workspace) -> bool:
    """Return whether `file` has a column of IDs that are the directory `names`."""
    if all(len(name) == 1 or name.isalpha() for name in names):  # class indices or class names
        return False
    keys = set(map(get_id_key, names))
    with suppress(TumorboardError):
        for rows in iter_candidate_tables(file, workspace):
            id_columns = {
                column for _, row in rows[:5] for column, cell in enumerate(row) if is_id_name(cell)
            }
            for column in id_columns:
                ids = {get_id_key(row[column]) for _, row in rows if column < len(row)}
                matches = {key for key in ids & keys if any(map(str.isdigit, key))}
                if len(matches) > max(len(keys) / 2, 1):
                    return True
    return False


def _read_contradicting_tables(
    files: list[Path], root: Path, entries: list[ManifestEntry], options: DataOptions, workspace: Workspace
) -> SourceIndex | None:
    """Return the tables' entries if they show that the directories are not classes, else None."""
    names = {entry.label for entry in entries}
    try:
        table_index = _read_tables(files, root, options, workspace)
    except TumorboardError:
        if _are_numbered(names) and len(names) >= MIN_PATIENT_DIRECTORIES:
            raise
        return None  # a table beside class directories may have any purpose
    if table_index is None:
        return None
    names_by_path = {
        path: entry.label
        for entry in entries
        for path in (entry.path, *entry.path.parents)
        if entry.label in path.parts[len(root.parts) :]
    }
    pairs = {
        (names_by_path[entry.path], normalize_name(entry.label))
        for entry in table_index.entries
        if entry.path in names_by_path
    }
    labels, listed_names = sorted({label for _, label in pairs}), {name for name, _ in pairs}
    if len(pairs) == len(labels) == len(listed_names) or any(_is_class(name, labels) for name in names):
        return None
    if _are_numbered(names) or len(listed_names) == 1:
        return table_index
    is_nested = len(pairs) in (len(labels), len(listed_names))  # one set of classes subdivides the other
    if is_nested and len(names) < MIN_PATIENT_DIRECTORIES:
        return None
    raise TumorboardError(
        f"{_get_name(files[0], root)} has other labels ({_format_names(set(labels))}) than the directories "
        f"beside it ({_format_names(names)}). Pass the table, or use the directories as classes with "
        f"--set data.classes.{min(names)}={min(names)}."
    )


def _read_tables(
    files: list[Path], root: Path, options: DataOptions, workspace: Workspace
) -> SourceIndex | None:
    """Read those of `files` that have labels: one table, or one for each split. Return None for no files."""
    tables: list[LabelTable] = []
    header_errors = []
    for file in sorted(
        files, key=lambda file: ("train", "", "val", "test").index(get_table_subset(file, root))
    ):
        try:
            table = load_label_table(file, options.columns, workspace, options.sequences)
        except MissingHeaderError as error:
            if get_table_subset(file, root) == "train" and not tables:
                raise
            header_errors.append(error)
            continue
        is_unlabeled = not table.class_columns and not any(table.get_cells(table.columns["label"]))
        if not (tables and is_unlabeled):  # a competition withholds its test labels
            tables.append(table)
    if not tables:
        if header_errors:
            raise header_errors[0]
        return None

    table_files = [table.file for table in tables]
    # The shards of one Parquet table differ only in a number.
    subsets = [
        subset
        for subset, _ in {
            (get_table_subset(file, root), file.parent / _SHARD_SUFFIX_PATTERN.sub("", file.stem))
            if file.suffix == ".parquet"
            else (get_table_subset(file, root), file)
            for file in table_files
        }
    ]
    if len(subsets) > 1 and ("" in subsets or len(set(subsets)) < len(subsets)):
        table_names = ", ".join(_get_name(file, root) for file in table_files)
        raise TumorboardError(f"{root.name} has several label tables: {table_names}. Pass one of them.")
    index = read_label_tables(tables, root, options, workspace)
    if unused_names := [_get_name(file, root) for file in files if file not in table_files]:
        index.notes.append(f"Ignored tables without labels: {', '.join(unused_names)}.")
    return index


def _is_class(name: str, classes: Sequence[str]) -> bool:
    with suppress(TumorboardError):
        find_class_index(name, classes)
        return True
    return False


def _are_numbered(names: set[str]) -> bool:
    """Return whether `names` differ only in their digits, or all contain a long number."""
    patterns = {re.sub(r"\d+", "0", name) for name in names}
    is_sequence = len(patterns) == 1 and any(len(name) > 1 for name in names)  # 0 to 9 are class indices
    return is_sequence or all(re.search(r"\d{3}", name) for name in names)


def _get_name(file: Path, root: Path) -> str:
    return file.relative_to(root).as_posix()


def _format_names(names: set[str]) -> str:
    return ", ".join(sorted(names)[:4] + ["..."] * (len(names) > 4))
