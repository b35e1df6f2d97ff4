"""Joins the labeled slices of a source into studies, and gives each study its sequences and its mask."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from tumorboard.data.manifest import ManifestEntry, normalize_name
from tumorboard.data.options import DataOptions
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.sequences.layout_inference import find_common_sequence, infer_stacked_layout, rank_planes
from tumorboard.data.sequences.selection import (
    MAX_NAMED_SERIES,
    NoSequenceError,
    StudySelection,
    select_sequences,
)
from tumorboard.data.sequences.series import Series, list_series
from tumorboard.data.sequences.stack import SequenceStack
from tumorboard.data.sequences.study_files import (
    StudyKey,
    assign_study_keys,
    parse_file_name,
    parse_segmentation_name,
)
from tumorboard.data.sources.directories import list_files
from tumorboard.data.studies import SliceReference, get_study_key, is_dicom
from tumorboard.errors import TumorboardError, format_count

LabeledSlice = tuple[ManifestEntry, SliceReference]  # a slice, with the listed entry that it came from
LabelGroup = list[LabeledSlice]  # the slices that one label covers, in anatomical order
PathFormatter = Callable[[Path], str]


@dataclass
class SequenceGroups:
    """The result of `select_group_sequences`."""

    groups: list[LabelGroup]
    layout: SequenceLayout
    notes: list[str] = field(default_factory=list)
    read_errors: list[str] = field(default_factory=list)


def select_group_sequences(
    groups: list[LabelGroup], options: DataOptions, layout: SequenceLayout | None, format_path: PathFormatter
) -> SequenceGroups:
    """Replace the `groups` that are the sequences of one study with a stack, and drop the unused series.

    `layout` is that of a model or of an earlier source. If it is None, it is inferred from `groups`.
    """
    search_texts = (layout or options.sequence_layout).list_search_texts()
    reads_image_names = (layout or options.sequence_layout).is_stacked
    studies = _join_groups(groups, search_texts, reads_image_names, format_path)
    volume_names = layout.volume_names if layout else ()
    series_lists = [
        list_series(
            (item for group in study for _, item in group), format_path, volume_names, reads_image_names
        )
        for study in studies
    ]
    is_inferred = layout is None
    layout = layout or infer_stacked_layout(series_lists, options.sequence_layout)
    if layout.is_selective:
        drops_studies = is_inferred and bool(options.sequences)
        return _select_studies(studies, series_lists, layout, drops_studies, format_path)

    for study, series in zip(studies, series_lists, strict=True):
        if volume_count := sum(item.volume_index is not None for item in series):
            raise TumorboardError(
                f"{_get_study_name(study, format_path)} has {volume_count} volumes, and no names for them. "
                "Map each sequence to its index from 0, as in "
                "--set 'data.sequences={T1: 0, FLAIR: 1}'."
            )
    if not is_inferred:
        return SequenceGroups(groups, layout)
    planes = rank_planes(item.metadata.plane for series in series_lists for item in series)
    layout = SequenceLayout(names=find_common_sequence(series_lists), planes=planes)
    notes = [f"Found the sequence {layout.names[0]}, which the model will select."] if layout.names else []
    return SequenceGroups(groups, layout, notes)


def attach_segmentations(
    groups: list[LabelGroup], format_path: PathFormatter
) -> tuple[list[LabelGroup], set[Path]]:
    """Give each volume or stack the `_seg` file beside it as its mask. Return the groups and the masks."""

    @cache
    def list_segmentations(directory: Path) -> dict[StudyKey | None, Path]:
        return {parse_segmentation_name(format_path(file)): file for file in list_files(directory)}

    study_counts = Counter(group[0][1].path.parent for group in groups)
    masked_groups, masks = [], set()
    for group in groups:
        first, last = group[0][1], group[-1][1]
        mask = None
        if first.frame is not None and first.path == last.path and not is_dicom(first.metadata):
            key = parse_file_name(format_path(first.path)).key
            keys = [key, key._replace(stem="")] if study_counts[first.path.parent] == 1 else [key]
            # The key has the parent directory if each sequence has its own.
            is_nested = key.directory != os.path.dirname(format_path(first.path))  # noqa: PTH120
            files = list_segmentations(first.path.parent.parent) if is_nested else {}
            files = files | list_segmentations(first.path.parent)
            mask = next((files[key] for key in keys if key in files and files[key] != first.path), None)
        if mask:
            masks.add(mask)
        masked_groups.append([(replace(entry, mask=mask), item) for entry, item in group] if mask else group)
    return masked_groups, masks


def _join_groups(
    groups: list[LabelGroup], search_texts: Sequence[str], reads_image_names: bool, format_path: PathFormatter
) -> list[list[LabelGroup]]:
    """Return the groups of each study. A single image is a study of its own unless `reads_image_names`."""
    origins = {
        index: format_path(group[0][1].path)
        for index, group in enumerate(groups)
        if len(group) > 1 or reads_image_names
    }
    file_keys = assign_study_keys(
        (origin for index, origin in origins.items() if not is_dicom(groups[index][0][1].metadata)),
        search_texts,
    )

    def get_scope(entry: ManifestEntry) -> tuple[object, ...]:
        return normalize_name(entry.label), normalize_name(entry.patient), entry.split, entry.fold

    # A patient's rows are one study if none of them repeats a sequence.
    row_counts = Counter(
        (get_scope(entry), entry.visit, entry.sequence_paths[0][0])
        for entry in {group[0][0] for group in groups}
        if entry.sequence_paths
    )
    repeating_scopes = {(scope, visit) for (scope, visit, _), count in row_counts.items() if count > 1}

    studies: dict[object, list[LabelGroup]] = defaultdict(list)
    for index, group in enumerate(groups):
        entry, first = group[0]
        scope = get_scope(entry)
        key: object
        if len(entry.sequence_paths) > 1 or index not in origins:
            key = index
        elif (
            first.sequence and (entry.patient or entry.visit) and (scope, entry.visit) not in repeating_scopes
        ):
            key = "row"
        elif is_dicom(first.metadata):
            key = (len(group) > 1 and get_study_key(first, group_by_directory=False)) or index
        elif len({item.path for _, item in group}) > 1 or first.path != entry.path:
            key = file_keys[origins[index]].directory
        else:
            key = file_keys[origins[index]]
        studies[scope, entry.visit, key].append(group)
    return list(studies.values())


def _select_studies(
    studies: list[list[LabelGroup]],
    series_lists: list[list[Series]],
    layout: SequenceLayout,
    drops_studies: bool,
    format_path: PathFormatter,
) -> SequenceGroups:
    """Apply `layout` to each study. With `drops_studies`, one without any of its sequences is no error."""
    result = SequenceGroups([], layout)
    selections: list[StudySelection] = []
    unused_series: list[Series] = []
    dropped_errors: list[str] = []
    composed_count = 0
    for study, series in zip(studies, series_lists, strict=True):
        if layout.is_stacked and len(series) == 1 and series[0].metadata.format.endswith(" RGB"):
            result.groups += study  # as `review export` writes a stack
            composed_count += 1
            continue
        try:
            selection = select_sequences(_get_study_name(study, format_path), series, layout, format_path)
        except TumorboardError as error:
            is_dropped = drops_studies and isinstance(error, NoSequenceError)
            (dropped_errors if is_dropped else result.read_errors).append(str(error))
            continue
        selections.append(selection)
        unused_series += [item for item in series if all(item is not used for _, used in selection.series)]
        result.groups += _build_groups(study, selection)
    if dropped_errors and not result.groups:
        raise TumorboardError(f"data.sequences matches no study. {dropped_errors[0]}")
    _check_divided_studies(result.groups, format_path)
    if layout.names:
        result.notes += _describe_selections(selections, layout)
    if unused_series:
        counts = Counter(
            "blank " * item.is_blank + (item.sequence or item.description or "unnamed")
            for item in unused_series
        )
        names = [f"{name} ({count:,})" for name, count in counts.most_common(MAX_NAMED_SERIES)]
        result.notes.append(f"Left out {len(unused_series):,} series, such as {', '.join(names)}.")
    if dropped_errors:
        result.notes.append(
            f"Left out {format_count(len(dropped_errors), 'study')} without any of these sequences."
        )
    if composed_count:
        channels = ", ".join(layout.channel_names)
        result.notes.append(
            f"The colors of {format_count(composed_count, 'RGB volume')} are read as {channels}."
        )
    planes = rank_planes(selection.plane for selection in selections)
    if layout.accepted_missing is None:  # the first plane stays first, because the stacks were built for it
        result.layout = layout.model_copy(update={"planes": tuple(dict.fromkeys(layout.planes + planes))})
    elif count := sum(selection.is_other_plane for selection in selections):
        result.notes.append(
            f"Found {format_count(count, 'study')} in a plane that the model was not trained on."
        )
    return result


def _check_divided_studies(groups: list[LabelGroup], format_path: PathFormatter) -> None:
    """Raise `TumorboardError` if conflicting table rows have divided one study into incomplete stacks."""
    stacks_by_key: dict[object, list[SequenceStack]] = defaultdict(list)
    has_patients = any(group[0][0].patient for group in groups)
    for entry, first in (group[0] for group in groups):
        if not (stack := first.stack) or not stack.missing_sequences or len(entry.sequence_paths) > 1:
            continue
        if first.sequence and has_patients and not (entry.patient or entry.visit):
            raise TumorboardError(
                f"The row of {stack.name} has no patient, so its study's other sequences are unknown. "
                "Fill in its patient."
            )
        keys: list[object] = [(entry.patient, entry.visit)] if entry.patient and first.sequence else []
        if not is_dicom(first.metadata):
            keys.append((parse_file_name(format_path(first.path)).key, entry.visit))
        elif first.metadata.study:
            keys.append((get_study_key(first, group_by_directory=False), entry.visit))
        for key in keys:
            for other in stacks_by_key[key]:
                if {*stack.missing_sequences, *other.missing_sequences} == set(stack.volumes):
                    raise TumorboardError(
                        f"{other.name} and {stack.name} are sequences of one study, but differ in their "
                        "label, patient, split or fold. Correct that, or add a column `study`."
                    )
            stacks_by_key[key].append(stack)


def _build_groups(study: list[LabelGroup], selection: StudySelection) -> list[LabelGroup]:
    if not selection.stack:
        used_slices = {(item.path, item.sequence) for item in selection.slices}
        groups = (
            [pair for pair in group if (pair[1].path, pair[1].sequence) in used_slices] for group in study
        )
        return list(filter(None, groups))
    entries = {item.path: entry for group in study for entry, item in group}
    entry = entries[selection.slices[0].path]
    # With one row for each sequence, any of the rows may have the mask or a value.
    rows = [entry, *(group[0][0] for group in study)]
    attributes = {name: value for row in reversed(rows) for name, value in row.attributes}
    mask = next((row.mask for row in rows if row.mask), None)
    entry = replace(entry, mask=mask, attributes=tuple(attributes.items()))
    return [[(entry, item) for item in selection.slices]]


def _describe_selections(selections: Sequence[StudySelection], layout: SequenceLayout) -> list[str]:
    """Return a note for each sequence, with the number of studies that have it and the commonest names."""
    notes = []
    for name in layout.names:
        series = [item for selection in selections for sequence, item in selection.series if sequence == name]
        count = sum(name in selection.sequences for selection in selections)
        descriptions = [
            text for text, _ in Counter(item.description for item in series).most_common(1) if text
        ]
        examples = f", such as {' and '.join(descriptions)}" if descriptions else ""
        total = format_count(len(selections), "study")
        if count or layout.is_stacked:
            notes.append(f"Found the sequence {name} in {count:,} of {total}{examples}.")
    if layout.is_stacked:
        notes.append(f"A slice has the channels {', '.join(layout.channel_names)}.")
    return notes


def _get_study_name(study: list[LabelGroup], format_path: PathFormatter) -> str:
    """Return the study's directory if it is listed, or else its first file."""
    entry, first = study[0][0]
    return format_path(
        first.path.parent if is_dicom(first.metadata) and entry.path == first.path else entry.path
    )
