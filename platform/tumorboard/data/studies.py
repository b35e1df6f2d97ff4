"""Groups files into the units that are classified: an image, a volume, or all series of a DICOM study."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tumorboard.data.decoder import SINGLE_IMAGE_SUFFIXES, read_metadata
from tumorboard.data.formats.protocol import ScanMetadata
from tumorboard.data.formats.series_kinds import UNREADABLE_KINDS
from tumorboard.data.parallel import map_capturing_errors
from tumorboard.data.sequences.stack import SequenceStack
from tumorboard.data.series_selection import (
    UNSELECTED,
    SeriesSelection,
    classify_series,
    classify_volume_names,
)
from tumorboard.data.sources.patient_ids import is_anonymous_id
from tumorboard.data.study_separation import separate_studies
from tumorboard.errors import TumorboardError, format_count

SINGLE_IMAGE_METADATA = ScanMetadata(format="image")


@dataclass(frozen=True)
class SliceReference:
    """One slice of a file whose header has been read."""

    path: Path
    frame: int | None  # None if the file has only one frame
    metadata: ScanMetadata
    sequence: str = ""  # as a label table names it
    stack: SequenceStack | None = None  # as in `ManifestEntry`


@dataclass
class HeaderIndex:
    """The metadata of a set of files, and the selection of their slices by DICOM series."""

    series: Sequence[str]  # to keep, each a series number or a substring of a description; empty keeps all
    sequence_texts: Sequence[str] = ()  # these keep a non-anatomical series too, but exclude no other
    metadata: dict[Path, ScanMetadata] = field(default_factory=dict)
    read_errors: list[str] = field(default_factory=list)
    skipped_counts: Counter[str] = field(default_factory=Counter)  # files, by `get_skip_reason`
    skipped_frame_counts: Counter[str] = field(default_factory=Counter)  # in the files that are used
    skipped_volumes: dict[Path, str] = field(default_factory=dict)  # with their kinds
    repeated_image_count: int = 0  # files that could not be told apart from another file of their study

    def __post_init__(self) -> None:
        self._selection = SeriesSelection(self.series, ())

    def exclude_volumes(self, files: Sequence[Path]) -> list[Path]:
        """Return `files` without the volumes that their names mark as diffusion, perfusion and the like."""
        kinds = classify_volume_names(files, [*self.series, *self.sequence_texts])
        self.skipped_volumes |= kinds
        return [file for file in files if file not in kinds]

    def read_headers(self, files: Iterable[Path], format_path: Callable[[Path], str]) -> None:
        """Add each of `files` to `metadata`, or its error message to `read_errors`.

        A file with one of the `SINGLE_IMAGE_SUFFIXES` is not opened, because it has no relevant metadata.
        """
        unread_files = []
        for file in dict.fromkeys(files):
            if file.suffix.casefold() in SINGLE_IMAGE_SUFFIXES:
                self.metadata[file] = SINGLE_IMAGE_METADATA
            elif file not in self.metadata:
                unread_files.append(file)
        results = map_capturing_errors(lambda file: read_metadata(file, format_path(file)), unread_files)
        for file, result in zip(unread_files, results, strict=True):
            if isinstance(result, TumorboardError):
                self.read_errors.append(str(result))
            else:
                self.metadata[file] = result
        dicom_files = {file: metadata for file, metadata in self.metadata.items() if is_dicom(metadata)}
        dicom_files, self.repeated_image_count = separate_studies(dicom_files)
        dicom_files = classify_series(dicom_files)
        self.metadata |= dicom_files
        self._selection = SeriesSelection(self.series, dicom_files.values(), self.sequence_texts)

    def list_slices(self, files: Iterable[Path], sequence: str = "") -> list[SliceReference]:
        """Return the slices of the readable, selected `files`, and count the skipped ones."""
        slices = []
        for file in files:
            metadata = self.metadata.get(file)
            if metadata is None:
                continue
            if reason := self.get_skip_reason(metadata):
                self.skipped_counts[reason] += 1
                continue
            self.skipped_frame_counts.update(metadata.skipped_frame_kinds)
            if metadata.frame_count > 1:
                slices += [
                    SliceReference(file, frame, metadata, sequence) for frame in range(metadata.frame_count)
                ]
            else:
                slices.append(SliceReference(file, None, metadata, sequence))
        return slices

    def get_skip_reason(self, metadata: ScanMetadata) -> str:
        """Return a noun that says why a file is skipped, such as "screen capture", or "" if it is used."""
        return self._selection.get_skip_reason(metadata) if is_dicom(metadata) else ""

    def describe_skipped_files(self) -> list[str]:
        """Return the notes on everything that was skipped or could not be separated."""
        notes = []
        if self.skipped_counts:
            notes.append(f"Left out of the DICOM files: {_format_counts(self.skipped_counts)}.")
        if self.skipped_frame_counts:
            notes.append(f"Left out of the multi-frame files: {_format_counts(self.skipped_frame_counts)}.")
        if self.skipped_volumes:
            counts = _format_counts(Counter(self.skipped_volumes.values()))
            notes.append(
                f"Left out of the volumes by name: {counts}, such as {min(self.skipped_volumes).name}."
            )
        if self.skipped_volumes or set(self.skipped_counts) - {UNSELECTED, *UNREADABLE_KINDS}:
            notes[-1] += " To use such a series, select it with data.series or --series."
        if self.repeated_image_count:
            notes.append(
                f"Found {format_count(self.repeated_image_count, 'DICOM file')} with the study, series and "
                "image number of another file. If they are of other patients, use one directory for each."
            )
        return notes


def is_dicom(metadata: ScanMetadata) -> bool:
    """Return whether `metadata` was read from a DICOM file."""
    return metadata.format.startswith("DICOM")


def get_study_key(reference: SliceReference, group_by_directory: bool) -> str:
    """Return a key that is equal for the slices of one study, or "" for a standalone image.

    With `group_by_directory`, images that have no study metadata form one study per directory.
    """
    metadata = reference.metadata
    if is_dicom(metadata) and (metadata.study or metadata.series):
        return f"{metadata.patient} {metadata.study or metadata.series}"
    if reference.frame is not None:
        return str(reference.path)
    if is_dicom(metadata) and not is_anonymous_id(metadata.patient):  # an anonymizer removed the UIDs
        return f"{metadata.patient} {reference.path.parent}"
    return str(reference.path.parent) if group_by_directory else ""


def group_into_studies(
    slices: Iterable[SliceReference], group_by_directory: bool
) -> list[list[SliceReference]]:
    """Group `slices` by `get_study_key`, in order of first occurrence.

    Each study is sorted by series, and then by anatomical position.
    """
    studies: dict[str | int, list[SliceReference]] = {}
    for index, reference in enumerate(slices):
        studies.setdefault(get_study_key(reference, group_by_directory) or index, []).append(reference)
    return [sorted(study, key=_get_sort_key) if len(study) > 1 else study for study in studies.values()]


def select_slice_indices(slice_count: int, max_slices: int) -> np.ndarray:
    """Return at most `max_slices` evenly spaced indices, the same in training and in prediction."""
    selected_count = min(slice_count, max_slices)
    return ((np.arange(selected_count) + 0.5) * slice_count / selected_count).astype(int)


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(format_count(count, noun) for noun, count in sorted(counts.items()))


def _get_sort_key(reference: SliceReference) -> tuple[object, ...]:
    metadata = reference.metadata
    # Zero padding gives a natural sort order: slice 9 precedes slice 10.
    padded_name = re.sub(r"\d+", lambda digits: digits[0].zfill(12), reference.path.name)
    return (
        metadata.series_number.zfill(12),
        metadata.series,
        metadata.plane if metadata.series else "",
        (metadata.instance_number or 0) if metadata.position is None else metadata.position,
        padded_name,
        reference.frame or 0,
    )
