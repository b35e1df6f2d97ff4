"""Finds the cases to classify in a file, a directory or an upload."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tumorboard.data.case_builder import CaseBuilder
from tumorboard.data.cases import Case, CaseSlice
from tumorboard.data.decoder import (
    SINGLE_IMAGE_SUFFIXES,
    ScanSource,
    describe_excluded_file,
    read_metadata,
)
from tumorboard.data.parallel import raise_read_errors
from tumorboard.data.sequences.layout import ANY_SEQUENCES, SequenceLayout
from tumorboard.data.sequences.volume_names import NO_PATH
from tumorboard.data.series_selection import SeriesSelection
from tumorboard.data.sources.directories import select_scans
from tumorboard.data.sources.workspace import Workspace
from tumorboard.data.studies import (
    SINGLE_IMAGE_METADATA,
    HeaderIndex,
    SliceReference,
    group_into_studies,
)
from tumorboard.errors import TumorboardError

logger = logging.getLogger(__name__)


def find_cases(
    source: ScanSource,
    workspace: Workspace,
    series: Sequence[str],
    by_study: bool,
    notes: list[str] | None = None,
    errors: list[str] | None = None,
    layout: SequenceLayout = ANY_SEQUENCES,
) -> list[Case]:
    """Return the cases in `source`: a file, a directory, a zip, an S3 URL or the content of a file.

    Args:
        source: What to classify.
        workspace: Holds downloaded and extracted files. It must stay open while the cases are used.
        series: The DICOM series to keep, as in `DataOptions.series`. Empty keeps all.
        by_study: Whether to skip masks and to treat the plain images of each directory as one study, as a
            label table does.
        notes: Receives the notes on skipped files. If it is None, they are logged with the source's name.
        errors: Receives a message for each unreadable file or unusable study in a directory. If it is None,
            they are raised.
        layout: The sequences and planes to select from each study.
    """
    if isinstance(source, bytes):
        return [read_file_case(source, None, series, notes, layout)]
    path = workspace.materialize_source(source)
    if not path.is_dir():
        return [read_file_case(path, os.fspath(source), series, notes, layout)]

    name = workspace.get_origin(path)
    files, skip_notes = select_scans(path, skip_masks=by_study or bool(layout.names))
    headers = HeaderIndex(series, layout.list_search_texts())
    files = headers.exclude_volumes(files)
    headers.read_headers(files, workspace.get_origin)
    studies = group_into_studies(headers.list_slices(files), by_study and not layout.is_stacked)
    skip_notes += headers.describe_skipped_files()
    incomplete_directories = {file.parent for file in files if file not in headers.metadata}
    builder = CaseBuilder(
        layout, workspace.get_origin, incomplete_directories, skip_notes, headers.read_errors
    )
    cases = builder.build_cases(studies, by_study)
    if errors is None:
        raise_read_errors(headers.read_errors)
    else:
        errors.extend(headers.read_errors)
    if not studies and not headers.read_errors:
        selection = f" of the series {', '.join(series)}" if series and headers.skipped_counts else ""
        raise TumorboardError(" ".join([f"{name} contains no images{selection}.", *skip_notes]))
    _report_notes(name, skip_notes, notes)
    return cases


def read_file_case(
    source: Path | bytes,
    name: str | None,
    series: Sequence[str] = (),
    notes: list[str] | None = None,
    layout: SequenceLayout = ANY_SEQUENCES,
) -> Case:
    """Return the case that consists of the frames of one file.

    A non-anatomical DICOM file is rejected unless `series` selects it. See `find_cases` for the rest.
    """
    metadata = SINGLE_IMAGE_METADATA
    if isinstance(source, bytes) or source.suffix.casefold() not in SINGLE_IMAGE_SUFFIXES:
        metadata = read_metadata(source, name or "")
        selection = SeriesSelection(series, (), layout.list_search_texts())
        if metadata.excluded_kind and selection.get_skip_reason(metadata):
            raise TumorboardError(describe_excluded_file(source, name or "", metadata.excluded_kind))
        headers = HeaderIndex(series, skipped_frame_counts=Counter(metadata.skipped_frame_kinds))
        _report_notes(name or "The image", headers.describe_skipped_files(), notes)
    frames = range(metadata.frame_count)
    if not layout.is_selective:
        return Case(name, [CaseSlice(source, name, frame, frame) for frame in frames])

    # The content of a file has no directory, so no JSON file can name its volumes.
    path = source if isinstance(source, Path) else NO_PATH
    references = [SliceReference(path, frame if len(frames) > 1 else None, metadata) for frame in frames]
    new_notes, errors = list[str](), list[str]()
    cases = CaseBuilder(layout, lambda _: name or "The image", set(), new_notes, errors).build_cases(
        [references], False
    )
    raise_read_errors(errors)
    _report_notes(name or "The image", new_notes, notes)
    case = cases[0].map_sources(lambda *_: source)
    return replace(case, name=name, slices=[replace(item, name=name) for item in case.slices])


def _report_notes(name: str, new_notes: list[str], notes: list[str] | None) -> None:
    """Append `new_notes` to `notes` or, if that is None, log them with the source's `name`."""
    if notes is None:
        for note in new_notes:
            logger.warning("%s: %s", name, note)
    else:
        notes.extend(new_notes)
