"""Builds cases from grouped slices, with the sequences that a model reads."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tumorboard.data.cases import Case, CaseSlice
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.sequences.selection import StudySelection, select_sequences
from tumorboard.data.sequences.series import list_series
from tumorboard.data.sequences.study_files import join_study_groups, name_study
from tumorboard.data.studies import (
    SliceReference,
    is_dicom,
    select_slice_indices,
)
from tumorboard.errors import TumorboardError


@dataclass(frozen=True)
class CaseBuilder:
    """Builds cases with the sequences of `layout`, and appends to `notes` and `errors`.

    A file with an unreadable header may belong to any study of several files in its directory.
    `incomplete_directories` holds the directories of such files.
    """

    layout: SequenceLayout
    format_path: Callable[[Path], str]
    incomplete_directories: set[Path]
    notes: list[str]
    errors: list[str]

    def build_cases(self, groups: list[list[SliceReference]], by_study: bool) -> list[Case]:
        """Return the cases of `groups`, which are the result of `group_into_studies`."""
        layout = self.layout
        if not layout.is_selective:
            return list(map(self._build_case, groups))
        cases = []
        for study in join_study_groups(groups, layout, by_study, self.format_path):
            references = [reference for group in study for reference in group]
            name = self._get_name(references)
            try:
                series = list_series(references, self.format_path, layout.volume_names, layout.is_stacked)
                selection = select_sequences(name, series, layout, self.format_path)
            except TumorboardError as error:
                self.errors.append(str(error))
                continue
            self.notes.extend(note for note in selection.describe_series(series) if note not in self.notes)
            cases += [
                replace(case, sequences=selection.sequences, is_other_plane=selection.is_other_plane)
                for case in self._build_selected_cases(study, selection)
            ]
        return cases

    def _build_selected_cases(
        self, study: list[list[SliceReference]], selection: StudySelection
    ) -> list[Case]:
        if not (stack := selection.stack):
            paths = {reference.path for reference in selection.slices}
            groups = ([reference for reference in group if reference.path in paths] for group in study)
            return [self._build_case(group) for group in groups if group]
        frame_count = stack.metadata.frame_count
        frames = select_slice_indices(frame_count, self.layout.max_slices or frame_count).tolist()
        slices = [CaseSlice(stack, stack.name, frame, frame) for frame in frames]
        is_complete = self._is_complete([reference for group in study for reference in group])
        return [Case(stack.name, slices, is_complete, missing_sequences=stack.missing_sequences)]

    def _build_case(self, references: list[SliceReference]) -> Case:
        slices = []
        series_lengths = Counter[str]()
        for reference in references:
            series = reference.metadata.series
            slice_number = series_lengths[series] if reference.frame is None else reference.frame
            slices.append(
                CaseSlice(
                    reference.path, self.format_path(reference.path), reference.frame or 0, slice_number
                )
            )
            series_lengths[series] += 1
        return Case(self._get_name(references, keeps_prefix=False), slices, self._is_complete(references))

    def _get_name(self, references: list[SliceReference], keeps_prefix: bool = True) -> str:
        """Return the files' common path. With `keeps_prefix`, `name_study` completes it."""
        paths = list({reference.path for reference in references})
        name = self.format_path(Path(os.path.commonpath(paths)))
        if len(paths) == 1 or not keeps_prefix or is_dicom(references[0].metadata):
            return name
        return name_study(name, list(map(self.format_path, paths)))

    def _is_complete(self, references: list[SliceReference]) -> bool:
        paths = {reference.path for reference in references}
        return len(paths) == 1 or self.incomplete_directories.isdisjoint(path.parent for path in paths)
