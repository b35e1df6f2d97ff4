"""Expands the volumes and directories that a source lists into slices, and decides what each label covers."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import median

from tumorboard.data.attributes import DICOM_ATTRIBUTES
from tumorboard.data.manifest import ManifestEntry, SourceIndex
from tumorboard.data.options import DataOptions
from tumorboard.data.sequences.layout import ANY_SEQUENCES, SequenceLayout
from tumorboard.data.sources.directories import exclude_masks, filter_scans, find_visible_files
from tumorboard.data.sources.sequence_studies import LabelGroup, attach_segmentations, select_group_sequences
from tumorboard.data.sources.workspace import Workspace
from tumorboard.data.studies import (
    HeaderIndex,
    SliceReference,
    get_study_key,
    group_into_studies,
    is_dicom,
    select_slice_indices,
)
from tumorboard.errors import TumorboardError, format_count

# If the typical series in class directories has fewer slices, they were selected and labeled individually.
MIN_COMPLETE_SERIES_SLICES = 16

_ExpandedEntry = tuple[ManifestEntry, list[SliceReference]]  # an entry as listed, with all its slices


def expand_into_slices(
    index: SourceIndex,
    options: DataOptions,
    workspace: Workspace,
    is_table: bool,
    layout: SequenceLayout | None = None,
) -> SourceIndex:
    """Return `index` with one entry per slice, with the fields `frame`, `visit` and `study` filled in.

    An entry's label, patient, mask and attributes take precedence over those in its file. If `is_table` is
    true, an entry's path may be a directory, which is then one study. `layout` prescribes the sequences and
    planes. If it is None, they are inferred.
    """
    notes, read_errors = list(index.notes), list(index.read_errors)
    files_per_entry: list[list[tuple[str, list[Path]]]] = []  # (sequence or "", files) for each path
    ignored_files = set(index.segmentations)
    requested_layout = layout or options.sequence_layout
    headers = HeaderIndex(options.series, requested_layout.list_search_texts())
    if not is_table:
        headers.exclude_volumes([entry.path for entry in index.entries])
    for entry in index.entries:
        files_per_entry.append([])
        for sequence, path in entry.sequence_paths or [("", entry.path)]:
            files = [] if not is_table and path in headers.skipped_volumes else [path]
            if is_table and path.is_dir():
                scans, other_files = filter_scans(find_visible_files(path))
                files = exclude_masks(scans, path)
                ignored_files |= {*scans, *other_files} - set(files)
                files = headers.exclude_volumes(files)
                if not files:
                    read_errors.append(f"{workspace.get_origin(path)} contains no scans.")
            files_per_entry[-1].append((sequence, files))

    all_files = (file for parts in files_per_entry for _, files in parts for file in files)
    headers.read_headers(all_files, workspace.get_origin)
    expanded_entries = [
        (entry, [item for sequence, files in parts for item in headers.list_slices(files, sequence)])
        for entry, parts in zip(index.entries, files_per_entry, strict=True)
    ]
    series_descriptions = {
        metadata.description.casefold()
        for metadata in headers.metadata.values()
        if is_dicom(metadata) and not headers.get_skip_reason(metadata)
    }
    if options.series and headers.skipped_counts and not series_descriptions:
        raise TumorboardError(
            f"No series matches {', '.join(options.series)}. `tumorboard series` lists them."
        )
    groups = list(map(_sort_group, _group_by_label_scope(expanded_entries, options, is_table)))
    notes += headers.describe_skipped_files()
    if options.find_sequences and groups:
        selected = select_group_sequences(groups, options, layout, workspace.get_origin)
        groups, layout = selected.groups, selected.layout
        notes += selected.notes
        read_errors += selected.read_errors
        if not any(entry.mask for entry in index.entries):
            groups, masks = attach_segmentations(groups, workspace.get_origin)
            ignored_files -= masks
            notes += [f"Using {format_count(len(masks), 'segmentation')} as masks."] if masks else []
    entries = [entry for group in groups for entry in _build_group_entries(group, options)]

    if ignored_files:
        count = format_count(len(ignored_files), "file")
        notes.append(
            f"Ignored {count} in the table's directories (masks or non-scans)."
            if is_table
            else f"Ignored {count} with a segmentation of no study. A label table can pair masks with images."
        )
    if len(series_descriptions) > 1 and not (layout and layout.names):
        notes.append(
            f"Using DICOM series with {len(series_descriptions)} descriptions. "
            "`tumorboard series` lists them."
        )
    if dropped_patients := _find_dropped_patients(headers, expanded_entries):
        notes.append(f"No image remains for {format_count(len(dropped_patients), 'patient')}.")
    if dropped_labels := {entry.label for entry in index.entries} - {entry.label for entry in entries} - {""}:
        notes.append(f"No image remains in the class {', '.join(sorted(dropped_labels))}.")
    return replace(
        index,
        entries=entries,
        notes=notes,
        read_errors=read_errors + headers.read_errors,
        sequences=layout or ANY_SEQUENCES,
    )


def _find_dropped_patients(headers: HeaderIndex, expanded_entries: list[_ExpandedEntry]) -> set[str]:
    """Return the patient IDs that occur only in skipped files."""
    all_patients = {metadata.patient for metadata in headers.metadata.values()}
    used_patients = {reference.metadata.patient for _, slices in expanded_entries for reference in slices}
    return all_patients - used_patients - {""}


def _group_by_label_scope(
    expanded_entries: list[_ExpandedEntry], options: DataOptions, is_table: bool
) -> Iterable[LabelGroup]:
    """Group the slices that one label covers together.

    By default a group never spans listed entries. It does if the entries are the files of one study, and
    either `data.labels_of` is "study" or class directories contain complete series.
    """
    labels_studies = options.labels_of == "study"
    merges_entries = labels_studies or (not is_table and _has_complete_series(expanded_entries))
    groups: dict[object, LabelGroup] = {}
    for entry_index, (entry, slices) in enumerate(expanded_entries):
        for reference in slices:
            is_directory_entry = reference.path != entry.path
            study_key = get_study_key(reference, group_by_directory=is_directory_entry or labels_studies)
            if is_directory_entry and not is_dicom(reference.metadata):
                study_key = str(reference.path.parent)  # its volumes are the sequences of one study
            scope: object = entry_index
            if len(entry.sequence_paths) > 1:  # the row has a column for each sequence
                study_key = ""
            elif merges_entries and study_key:
                scope = (entry.label, entry.patient, entry.split, entry.fold)
            groups.setdefault((scope, study_key), []).append((entry, reference))
    return groups.values()


def _sort_group(group: LabelGroup) -> LabelGroup:
    """Return `group` by series, and then in anatomical order."""
    if len(group) == 1:
        return group
    entries_by_path = {reference.path: entry for entry, reference in group}
    studies = group_into_studies((reference for _, reference in group), group_by_directory=True)
    return [(entries_by_path[reference.path], reference) for study in studies for reference in study]


def _build_group_entries(group: LabelGroup, options: DataOptions) -> list[ManifestEntry]:
    """Return the entries of one group. A study is limited to `options.max_slices`."""
    study_id = ""
    if len(group) > 1 and options.labels_of != "image":
        first_entry, first_slice = group[0]
        study_id = f"{first_slice.path} {first_entry.label}"
        group = [group[index] for index in select_slice_indices(len(group), options.max_slices)]
    return [_build_slice_entry(entry, reference, study_id) for entry, reference in group]


def _build_slice_entry(
    listed_entry: ManifestEntry, reference: SliceReference, study_id: str
) -> ManifestEntry:
    metadata = reference.metadata
    listed_paths = [path for _, path in listed_entry.sequence_paths] or [listed_entry.path]
    is_directory_entry = reference.path not in listed_paths
    is_volume = reference.frame is not None
    if listed_entry.mask and is_directory_entry and (not is_volume or listed_entry.mask.is_dir()):
        mask: Path | None = _find_mask_file(listed_entry.mask, reference.path)
    else:
        mask = listed_entry.mask or (reference.path if metadata.has_mask else None)
    if is_directory_entry:
        visit = str(listed_entry.path)
    elif study_id or listed_entry.patient:
        visit = study_id
    else:
        visit = get_study_key(reference, group_by_directory=False)
    header_attributes = {name: value for name in DICOM_ATTRIBUTES if (value := getattr(metadata, name))}
    return replace(
        listed_entry,
        path=reference.path,
        label=listed_entry.label or metadata.label,
        patient=listed_entry.patient or metadata.patient,
        mask=mask,
        frame=reference.frame,
        visit=visit,
        study=study_id,
        sequence_paths=(),
        stack=reference.stack,
        attributes=tuple((header_attributes | dict(listed_entry.attributes)).items()),
    )


def _find_mask_file(mask_directory: Path, image_path: Path) -> Path:
    """Return the file in `mask_directory` that has the image's name, or its stem and the suffix `.png`.

    A mask volume is not accepted for a single series of files, because their slice order may differ.
    """
    for suffix in (image_path.suffix, ".png"):
        mask_path = mask_directory / f"{image_path.stem}{suffix}"
        if mask_path.is_file():
            return mask_path
    raise TumorboardError(
        f"{mask_directory.name} has no mask for {image_path.name}. "
        "If a row's path is a directory, its mask must be a directory of files with the same names."
    )


def _has_complete_series(expanded_entries: list[_ExpandedEntry]) -> bool:
    """Return whether the DICOM files are complete series, judged by the longest series of each study.

    The result is False if a study occurs under two labels, because it was then labeled slice by slice.
    """
    series_lengths = Counter(
        (entry.label, get_study_key(reference, group_by_directory=False), reference.metadata.series)
        for entry, slices in expanded_entries
        for reference in slices
        if is_dicom(reference.metadata)
    )
    max_lengths: dict[tuple[str, str], int] = {}
    for (label, study_key, _), length in series_lengths.items():
        max_lengths[label, study_key] = max(length, max_lengths.get((label, study_key), 0))
    study_keys = {study_key for _, study_key in max_lengths}
    if not study_keys or "" in study_keys or len(study_keys) != len(max_lengths):
        return False
    return median(max_lengths.values()) >= MIN_COMPLETE_SERIES_SLICES
