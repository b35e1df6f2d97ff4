"""Detects the type of each `--data` source, reads it, and merges the results into one manifest."""

import os
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path

from tumorboard.data.attributes import check_attributes_exist
from tumorboard.data.class_names import merge_classes
from tumorboard.data.decoder import SUPPORTED_FORMATS, is_scan
from tumorboard.data.manifest import Manifest, ManifestEntry, SourceIndex
from tumorboard.data.options import DataOptions
from tumorboard.data.parallel import raise_read_errors
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.sequences.layout_inference import merge_layouts
from tumorboard.data.sequences.study_files import parse_segmentation_name
from tumorboard.data.sources.archives import is_zip
from tumorboard.data.sources.directories import (
    describe_other_files,
    find_scans,
    find_visible_files,
    read_class_directories,
    select_scans,
)
from tumorboard.data.sources.directory_labels import read_directory_tables
from tumorboard.data.sources.label_tables import read_label_tables
from tumorboard.data.sources.patient_ids import (
    find_classes_with_patient_directories,
    find_id_in_name,
    find_placeholder_ids,
)
from tumorboard.data.sources.pseudonyms import resolve_pseudonyms
from tumorboard.data.sources.slicing import expand_into_slices
from tumorboard.data.sources.table_headers import load_label_table
from tumorboard.data.sources.workspace import Workspace
from tumorboard.data.subgroups import assign_subgroup_folds, check_subgroup_counts, suggest_dicom_subgroups
from tumorboard.errors import TumorboardError, format_count

Location = str | os.PathLike[str]  # a local path or an S3 URL
FIGSHARE_FOLDS_FILE = "cvind.mat"


def read_manifest(
    sources: Sequence[Location],
    options: DataOptions,
    workspace: Workspace,
    optional_attributes: Container[str] = (),
    layout: SequenceLayout | None = None,
) -> Manifest:
    """Read labeled `sources` into one manifest. The first source names the classes.

    A source is a directory of class directories, a label table or a directory of them, the figshare download,
    or a zip of any of these. The entries' paths may point into `workspace`, so they are valid only while it
    is open. Every attribute that `options` names must have values, unless it is in `optional_attributes`.
    `layout` has the sequences of a model. If it is None, they are inferred.
    """
    paths = [workspace.materialize_source(source).absolute() for source in sources]
    names = [_get_source_name(path, workspace) for path in paths]
    indexes = [_read_source(paths[0], options, workspace, layout)]
    shared_layout = layout or (indexes[0].sequences if indexes[0].sequences.is_stacked else None)
    indexes += [_read_source(path, options, workspace, shared_layout) for path in paths[1:]]
    for source, index in zip(sources, indexes, strict=True):
        if not index.entries:
            raise_read_errors(index.read_errors)
            raise TumorboardError(
                f"{os.fspath(source)} has no class directories with images ({SUPPORTED_FORMATS}). "
                f"Use one directory for each class, or pass a label table. {' '.join(index.notes)}".strip()
            )

    named_indexes = list(zip(names, indexes, strict=True))
    entries, class_notes = merge_classes(
        [(name, index.entries) for name, index in named_indexes], options.classes
    )
    if not entries:
        raise TumorboardError("data.classes maps every class to null. Keep at least two classes.")
    notes = [
        f"{name}: {note}" if len(sources) > 1 else note
        for name, index in named_indexes
        for note in index.notes
    ]
    notes += class_notes

    placeholder_ids = find_placeholder_ids(entries)
    entries = [replace(entry, patient="") if entry.patient in placeholder_ids else entry for entry in entries]
    if labels := find_classes_with_patient_directories([entry for entry in entries if not entry.patient]):
        entries = [
            replace(entry, patient=entry.subdirectory)
            if entry.label in labels and not entry.patient
            else entry
            for entry in entries
        ]
        scope = (
            "a class directory" if labels == {entry.label for entry in entries} else ", ".join(sorted(labels))
        )
        notes.append(
            f"Each directory inside {scope} is treated as one patient. "
            "To assign patients differently, pass a label table."
        )
    named_entries = _assign_ids_from_names(entries, workspace)
    if named_entries != entries:
        entries = named_entries
        notes.append("Patient IDs were read from names such as sub-01. To override them, pass a label table.")
    entries = resolve_pseudonyms(entries)
    paths_without_patient = {entry.path for entry in entries if not entry.patient}
    for index in indexes:
        if index.patient_column_error and any(entry.path in paths_without_patient for entry in index.entries):
            raise TumorboardError(index.patient_column_error)
    if len({entry.visit for entry in entries}) == 1:  # an anonymizer gave every file the same study UID
        entries = [replace(entry, visit="") for entry in entries]
    manifest = replace(
        Manifest.from_entries(" + ".join(names), entries, notes),
        read_errors=tuple(message for index in indexes for message in index.read_errors),
        placeholder_ids=tuple(sorted(placeholder_ids)),
        sequences=layout
        or merge_layouts([(name, index.sequences) for name, index in named_indexes], entries),
    )
    column_names = [name for index in indexes for name in index.column_names]
    for setting, names_in_setting in (("subgroups", options.subgroups), ("covariates", options.covariates)):
        required_names = [name for name in names_in_setting if name not in optional_attributes]
        check_attributes_exist(manifest, required_names, f"data.{setting}", column_names)
    check_subgroup_counts(manifest, options.subgroups)
    if options.folds_by:
        check_attributes_exist(manifest, [options.folds_by], "data.folds_by (--by)", column_names)
        manifest = assign_subgroup_folds(manifest, options.folds_by)
    return replace(manifest, notes=(*notes, *suggest_dicom_subgroups(manifest, options.subgroup_names)))


def read_unlabeled_manifest(source: Location, options: DataOptions, workspace: Workspace) -> Manifest:
    """List every slice of a table, or of a directory with any layout. The labels may be meaningless."""
    path = workspace.materialize_source(source).absolute()
    options = options.model_copy(update={"labels_of": "image"})
    files, notes = select_scans(path, skip_masks=True) if path.is_dir() else ([], [])
    if files:
        entries = [
            ManifestEntry(file, file.parent.name) for file in files if file.name != FIGSHARE_FOLDS_FILE
        ]
        index = expand_into_slices(SourceIndex(entries, notes), options, workspace, is_table=False)
    else:
        index = _read_source(path, options, workspace)
    if not index.entries:
        raise TumorboardError(f"{os.fspath(source)} contains no images.")
    manifest = Manifest.from_entries(_get_source_name(path, workspace), index.entries, index.notes)
    return replace(manifest, read_errors=tuple(index.read_errors))


def _assign_ids_from_names(entries: list[ManifestEntry], workspace: Workspace) -> list[ManifestEntry]:
    """Give each entry without a patient the ID in its path, below the directory that all entries share."""
    if all(entry.patient for entry in entries):
        return entries
    origins = [workspace.get_origin(entry.path) for entry in entries]
    shared_length = os.path.commonprefix(origins).rfind("/") + 1  # noqa: RUF071 (origins may be URLs)
    patients = [find_id_in_name(origin[shared_length:]) for origin in origins]
    if len(set(patients) - {""}) < 2:  # a single match is the name of a source
        return entries
    return [
        replace(entry, patient=patient) if patient and not entry.patient else entry
        for entry, patient in zip(entries, patients, strict=True)
    ]


def _get_source_name(path: Path, workspace: Workspace) -> str:
    return workspace.get_origin(path).rpartition("/")[2]


def _read_source(
    path: Path, options: DataOptions, workspace: Workspace, layout: SequenceLayout | None = None
) -> SourceIndex:
    """Read a local table or directory into one entry per slice."""
    if not path.is_dir():
        if is_scan(path):
            raise TumorboardError(
                f"{path.name} is a single scan. Pass a directory of class directories, a zip or a table."
            )
        table = load_label_table(path, options.columns, workspace, options.sequences)
        index = read_label_tables([table], path.parent, options, workspace)
        return expand_into_slices(index, options, workspace, is_table=True, layout=layout)
    if mat_files := _find_figshare_files(path, workspace):
        index = _build_figshare_index(mat_files)
        index.notes += describe_other_files(
            [file for file in find_visible_files(path) if file.suffix.casefold() not in (".mat", ".zip")]
        )
        return expand_into_slices(index, options, workspace, is_table=False, layout=layout)

    index = read_class_directories(path, options)
    if table_index := read_directory_tables(path, index, options, workspace):
        table_index.notes += _describe_unlisted_scans(path, table_index)
        return expand_into_slices(table_index, options, workspace, is_table=True, layout=layout)
    return expand_into_slices(index, options, workspace, is_table=False, layout=layout)


def _describe_unlisted_scans(directory: Path, index: SourceIndex) -> list[str]:
    """Return a note that counts the scans under `directory` to which no row of its tables refers."""
    listed_paths = {os.path.normpath(path) for entry in index.entries for path in entry.listed_paths}
    count = sum(
        listed_paths.isdisjoint(map(os.path.normpath, (file, *file.parents)))
        for file in find_scans(directory)
        if not parse_segmentation_name(file.name)
    )
    return [f"Ignored {format_count(count, 'scan file')} without a labeled row."] if count else []


def _find_figshare_files(directory: Path, workspace: Workspace) -> list[Path]:
    """Return the `.mat` files under `directory`, or none if it has a scan in another format.

    The figshare data set is published as zips inside a zip, so zips in `directory` are extracted too.
    """
    files = find_visible_files(directory)
    if any(file.suffix.casefold() != ".mat" and is_scan(file) for file in files):
        return []
    for archive in list(filter(is_zip, files)):
        files += find_visible_files(workspace.extract_archive(archive))
    return [file for file in files if file.suffix.casefold() == ".mat"]


def _build_figshare_index(files: list[Path]) -> SourceIndex:
    """List `files` in numeric order, with their folds. `expand_into_slices` reads their labels later."""
    from tumorboard.data.formats.figshare import read_folds  # imported lazily because h5py is slow to import

    folds_by_stem: dict[str, int] = {}
    scans = []
    for file in files:
        if file.name != FIGSHARE_FOLDS_FILE:
            scans.append(file)
            continue
        try:
            folds_by_stem = {str(number): fold for number, fold in enumerate(read_folds(file), 1)}
        except (OSError, ValueError) as error:
            raise TumorboardError(f"{file.name} can't be read: {error}. Replace or remove it.") from None
    scans.sort(key=lambda file: file.stem.zfill(12))
    return SourceIndex([ManifestEntry(file, label="", fold=folds_by_stem.get(file.stem)) for file in scans])
