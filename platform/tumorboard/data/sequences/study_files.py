"""Decides from their names which files are the sequences of one study, and which file is its mask."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tumorboard.data.decoder import VOLUME_SUFFIXES, remove_scan_suffix
from tumorboard.data.formats.sequence_names import (
    find_name_prefix,
    identify_sequence,
    remove_sequence_words,
    to_words,
)
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.studies import SliceReference, group_into_studies, is_dicom

_SEGMENTATION_PATTERN = re.compile(
    r"(^|[\W_])((tumou?r|lesion)[\W_]?(mask|seg|segmentation)|seg|segmentation)$", re.IGNORECASE
)


class StudyKey(NamedTuple):
    """Equal for the files of one study."""

    directory: str  # without the name of a sequence, so it need not exist
    stem: str  # the words of the file names that are not about the sequence


class FileName(NamedTuple):
    """What a file's path says."""

    key: StudyKey
    sequence: str  # a known sequence, the search text that the path contains, or ""
    prefix: str  # the part of the stem that most likely is an ID


def parse_file_name(origin: str, search_texts: Sequence[str] = ()) -> FileName:
    """Parse `origin`, a path as the user knows it. `search_texts` is `SequenceLayout.list_search_texts()`."""
    directory, name = posixpath.split(origin)
    stem, sequence = _split_name(remove_scan_suffix(name), search_texts)
    parent, directory_name = posixpath.split(directory)
    directory_stem, directory_sequence = _split_name(directory_name, search_texts)
    if directory_sequence:
        directory = posixpath.join(parent, directory_stem).rstrip("/")
    return FileName(
        StudyKey(directory, stem),
        sequence or directory_sequence,
        stem and find_name_prefix(remove_scan_suffix(name)),
    )


def assign_study_keys(origins: Iterable[str], search_texts: Sequence[str]) -> dict[str, StudyKey]:
    """Return the study of each of `origins`: a directory's files whose names differ only in the sequence.

    A converter may name each file after its series instead. A directory is therefore one study if it has no
    sequence twice, and its names do not identify studies.
    """
    names_by_directory: dict[str, dict[str, FileName]] = defaultdict(dict)
    for origin in origins:
        name = parse_file_name(origin, search_texts)
        names_by_directory[name.key.directory][origin] = name
    keys = {}
    for directory, names in names_by_directory.items():
        recognized = [name for name in names.values() if name.sequence]
        stems = [name.key.stem for name in recognized if name.key.stem]
        is_one_study = (
            len({name.sequence for name in recognized}) == len(recognized) > 1
            and len(set(stems)) == len(stems)
            and len({name.prefix for name in recognized} - {""}) <= 1
        )
        for origin, name in names.items():
            keys[origin] = (
                StudyKey(directory, "") if is_one_study and (name.sequence or not stems) else name.key
            )
    return keys


def join_study_groups(
    groups: Sequence[list[SliceReference]],
    layout: SequenceLayout,
    by_study: bool,
    format_path: Callable[[Path], str],
) -> list[list[list[SliceReference]]]:
    """Return the `groups` of each unlabeled study. With `by_study`, a directory's images are one series.

    Each group is a DICOM study, a volume, or plain images, which are single if `layout.is_stacked`.
    """
    origins = {
        index: format_path(group[0].path)
        for index, group in enumerate(groups)
        if not is_dicom(group[0].metadata) and (len(group) > 1 or layout.is_stacked)
    }
    keys = assign_study_keys(origins.values(), layout.list_search_texts())
    studies: dict[object, list[list[SliceReference]]] = defaultdict(list)
    for index, group in enumerate(groups):
        if index not in origins:
            studies[index].append(group)
        elif by_study and group[0].frame is None and group[0].metadata.volume_count == 1:
            studies[keys[origins[index]].directory].append(group)
        else:
            studies[keys[origins[index]]].append(group)
    return [
        group_into_studies((item for group in study for item in group), group_by_directory=True)
        if len(study) > 1
        else study
        for study in studies.values()
    ]


def name_study(directory: str, origins: Sequence[str]) -> str:
    """Return `directory`, which contains the files `origins`, followed by a pattern if it has others."""
    stems = {parse_file_name(origin).key.stem for origin in origins}
    if len(stems) > 1 or f" {min(stems)} " in f" {to_words(directory)} " or not min(stems):
        return directory
    prefix = re.sub(r"[^\W_]*$", "", os.path.commonprefix(list(map(posixpath.basename, origins))))  # noqa: RUF071
    if remove_sequence_words(prefix) == min(stems):
        return f"{directory}/{prefix}*"
    return f"{directory}/*{min(stems).replace(' ', '*')}*"


def parse_segmentation_name(origin: str) -> StudyKey | None:
    """Return the study of a volume with a name such as `p1_seg.nii.gz`, or None for any other file."""
    if not origin.casefold().endswith(VOLUME_SUFFIXES):
        return None
    directory, name = posixpath.split(origin)
    stem, count = _SEGMENTATION_PATTERN.subn("", remove_scan_suffix(name))
    if stem.startswith("sub-"):
        stem += "_seg"  # a BIDS name needs its suffix
    return parse_file_name(posixpath.join(directory, stem)).key if count else None


def _split_name(name: str, search_texts: Sequence[str]) -> tuple[str, str]:
    """Return the words of `name` that may identify a study, and its sequence."""
    for text in sorted(search_texts, key=len, reverse=True):
        pattern = rf"\b{re.escape(to_words(text))}\b"
        if not text.isdecimal() and re.search(pattern, to_words(name)):
            remainder = name if name.startswith("sub-") else re.sub(pattern, "", to_words(name))
            return remove_sequence_words(remainder), text
    return remove_sequence_words(name), identify_sequence(name)
