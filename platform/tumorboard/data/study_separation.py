"""Separates the studies of patients to whom an anonymizer gave the same ID and the same UIDs.

A study has one file for each image of each series. If an image occurs twice, the files are therefore of
several studies, and they are divided by the coarsest property that leaves the fewest repetitions.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from tumorboard.data.formats.protocol import ScanMetadata
from tumorboard.data.sources.patient_ids import is_anonymous_id

_MIN_OVERLAPPING_FRACTION = 0.8  # of the parts of a partition

_Partition = dict[Path, str]  # a key for each file, equal within one study


def separate_studies(files: Mapping[Path, ScanMetadata]) -> tuple[dict[Path, ScanMetadata], int]:
    """Return DICOM `files` with a distinct `study` for each study, and the count of repeated images."""
    studies: dict[tuple[str, str], dict[Path, ScanMetadata]] = defaultdict(dict)
    for path, metadata in files.items():
        if metadata.study or metadata.series:
            studies[metadata.patient, metadata.study or metadata.series][path] = metadata
    separated_files, remaining_count = dict(files), 0
    for (patient, study_uid), study in studies.items():
        is_anonymous = is_anonymous_id(patient)
        image_keys = _list_image_keys(study, is_anonymous)
        best_count = _count_repetitions(image_keys, dict.fromkeys(study, ""))
        for partition in _iter_partitions(study) if best_count else ():
            count = _count_repetitions(image_keys, partition)
            if count < best_count and (is_anonymous or _do_parts_overlap(image_keys, partition)):
                best_count = count
                for path, key in partition.items():
                    separated_files[path] = replace(study[path], study=f"{study_uid} {key}")
        remaining_count += best_count
    return separated_files, remaining_count


def _list_image_keys(study: Mapping[Path, ScanMetadata], is_anonymous: bool) -> list[dict[Path, object]]:
    """Return two ways to identify each image: with the series' UID, and with its number and description."""
    keys_by_uid: dict[Path, object] = {}
    keys_by_name: dict[Path, object] = {}
    for path, metadata in study.items():
        index = metadata.position if metadata.instance_number is None else metadata.instance_number
        if index is None or metadata.excluded_kind:
            continue
        series_name = (metadata.series_number, metadata.description)
        keys_by_uid[path] = (metadata.series or series_name, metadata.echo_time, index)
        if metadata.series_number or is_anonymous:
            keys_by_name[path] = (series_name, metadata.echo_time, index)
    return [keys_by_uid, keys_by_name]


def _count_repetitions(image_keys: list[dict[Path, object]], partition: _Partition) -> int:
    return max(len(keys) - len({(partition[path], key) for path, key in keys.items()}) for keys in image_keys)


def _do_parts_overlap(image_keys: list[dict[Path, object]], partition: _Partition) -> bool:
    """Return whether nearly every part repeats an image of another part.

    The studies of several patients do. The series of one study do not, even if one was exported twice.
    """
    pairs = {(partition[path], key) for keys in image_keys for path, key in keys.items()}
    part_counts = Counter(key for _, key in pairs)
    overlapping_parts = {part for part, key in pairs if part_counts[key] > 1}
    return len(overlapping_parts) >= _MIN_OVERLAPPING_FRACTION * len({part for part, _ in pairs})


def _iter_partitions(study: Mapping[Path, ScanMetadata]) -> Iterator[_Partition]:
    """Yield partitions by demographics, by ever deeper directories, and by file name without its index."""
    yield {path: metadata.demographics for path, metadata in study.items()}
    common_depth = len(Path(os.path.commonpath([path.parent for path in study])).parts)
    for depth in range(common_depth + 1, max(len(path.parts) for path in study)):
        yield {path: str(Path(*path.parent.parts[:depth])) for path in study}
    yield {path: f"{path.parent} {metadata.demographics}" for path, metadata in study.items()}
    prefixes = {
        path: str(path) if metadata.frame_count > 1 else re.sub(r"\d+(\.[a-zA-Z]+)?$", "", str(path))
        for path, metadata in study.items()
    }
    if len(set(prefixes.values())) <= sum(metadata.frame_count for metadata in study.values()) / 2:
        yield prefixes
