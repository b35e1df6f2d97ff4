"""Decides which series are classified: the anatomical ones, or those that `data.series` selects."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_low

from tumorboard.data.decoder import VOLUME_SUFFIXES
from tumorboard.data.formats import series_kinds
from tumorboard.data.formats.protocol import ScanMetadata
from tumorboard.data.formats.series_kinds import MIN_TIME_POINTS, classify_name

UNSELECTED = "unselected file"

# Selectors that only name a sequence or a plane. `T1` is no request for `T1 localizer`.
_GENERIC_SELECTOR_PATTERN = re.compile(
    r"(t1|t2|flair|mprage|ax(ial)?|tra|sag|cor|post|pre|gd|ce?|w|3d|[\W_])+"
)
_KINDS_BY_BIDS_DIRECTORY = {
    "dwi": series_kinds.DIFFUSION,
    "perf": series_kinds.PERFUSION,
    "func": series_kinds.TIME_SERIES,
    "fmap": series_kinds.PARAMETER_MAP,
}


class SeriesSelection:
    """Applies selectors, each a series number or a part of a description, to a set of DICOM files."""

    def __init__(
        self, selectors: Sequence[str], files: Iterable[ScanMetadata], keeping_selectors: Sequence[str] = ()
    ) -> None:
        """`keeping_selectors` keep the non-anatomical series that they match, and leave out no other."""
        self._selectors = [selector.casefold() for selector in selectors]
        self._all_selectors = [selector.casefold() for selector in (*selectors, *keeping_selectors)]
        anatomical_files = [metadata for metadata in files if not metadata.excluded_kind]
        self._unmatched_selectors = {
            selector
            for selector in self._all_selectors
            if not any(_matches_series(selector, metadata) for metadata in anatomical_files)
        }

    def get_skip_reason(self, metadata: ScanMetadata) -> str:
        """Return a noun that says why a file is skipped, such as "screen capture", or "" if it is used."""
        kind = metadata.excluded_kind
        if kind:
            is_kept = any(self._keeps_excluded_file(selector, metadata) for selector in self._all_selectors)
            return "" if is_kept and kind not in series_kinds.UNREADABLE_KINDS else kind
        is_selected = any(_matches_series(selector, metadata) for selector in self._selectors)
        return "" if is_selected or not self._selectors else UNSELECTED

    def _keeps_excluded_file(self, selector: str, metadata: ScanMetadata) -> bool:
        """Return whether `selector` names the file's kind, or can only mean an excluded series."""
        if selector in (metadata.excluded_kind, metadata.excluded_kind.removesuffix(" image")):
            return True
        if not _matches_series(selector, metadata):
            return False
        is_specific = selector == metadata.description.casefold() or not _GENERIC_SELECTOR_PATTERN.fullmatch(
            selector
        )
        return bool(classify_name(selector)) or (is_specific and selector in self._unmatched_selectors)


def classify_series(files: Mapping[Path, ScanMetadata]) -> dict[Path, ScanMetadata]:
    """Return DICOM `files` with the kinds that are evident only from the other files of a series or study."""
    series: dict[object, list[Path]] = defaultdict(list)
    for path, file in files.items():
        series[
            file.patient, file.study, file.series or path.parent, file.series_number, file.description
        ].append(path)
    acquired_studies = {
        (file.patient, file.study)
        for file in files.values()
        if file.study and not file.is_secondary_capture and not file.excluded_kind
    }
    classified_files = dict(files)
    for paths in series.values():
        first_file = files[paths[0]]
        anatomical_paths = [path for path in paths if not files[path].excluded_kind]
        # Converters write secondary captures too, so they are left out only beside acquired images.
        if first_file.is_secondary_capture and (first_file.patient, first_file.study) in acquired_studies:
            kind = series_kinds.SCREEN_CAPTURE
        elif any(files[path].excluded_kind == series_kinds.DIFFUSION for path in paths):
            kind = series_kinds.DIFFUSION  # the images with b = 0 have no diffusion elements
        elif first_file.series and _has_time_points([files[path] for path in anatomical_paths]):
            kind = series_kinds.TIME_SERIES
        else:
            continue
        classified_files |= {path: replace(files[path], excluded_kind=kind) for path in anatomical_paths}
    return classified_files


def classify_volume_names(files: Iterable[Path], selectors: Sequence[str]) -> dict[Path, str]:
    """Return the kind of each volume whose name marks it as non-anatomical, unless that is true of all."""
    volumes = [file for file in files if file.name.casefold().endswith(VOLUME_SUFFIXES)]
    prefix_length = len(re.sub(r"[^\W_]*$", "", os.path.commonprefix([file.name for file in volumes])))  # noqa: RUF071
    kinds = {file: _classify_volume(file, prefix_length) for file in volumes}
    if all(kinds.values()):
        return {}
    return {
        file: kind
        for file, kind in kinds.items()
        if kind
        and not any(classify_name(text) and text.casefold() in file.name.casefold() for text in selectors)
    }


def _classify_volume(file: Path, prefix_length: int) -> str:
    """Return the kind of `file`, ignoring its BIDS subject and the prefix that it shares with the others."""
    if file.name.startswith("sub-") and file.parent.name in _KINDS_BY_BIDS_DIRECTORY:
        return _KINDS_BY_BIDS_DIRECTORY[file.parent.name]
    kind = classify_name(re.sub(r"^sub-[^\W_]+", "", file.name[prefix_length:]))
    return "" if kind == series_kinds.SEGMENTATION else kind  # `exclude_masks` handles these


def _has_time_points(files: Sequence[ScanMetadata]) -> bool:
    """Return whether one series' `files` show the same stack of slices at `MIN_TIME_POINTS` or more times."""
    # Copies of a file have one instance number, and count once.
    images = {
        (index if file.instance_number is None else file.instance_number): (
            round(file.position, 2),
            file.echo_time,
        )
        for index, file in enumerate(files)
        if file.position is not None
    }
    counts = Counter(images.values())
    is_stack = len({position for position, _ in counts}) > 1 or (bool(counts) and files[0].frame_count > 1)
    return is_stack and median_low(counts.values()) >= MIN_TIME_POINTS


def _matches_series(selector: str, metadata: ScanMetadata) -> bool:
    if selector.isdecimal():
        return selector.lstrip("0") == metadata.series_number.lstrip("0")
    return selector in metadata.description.casefold()
