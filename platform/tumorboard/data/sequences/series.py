"""Divides a study's slices into series, and finds the sequence and the geometry of each."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from tumorboard.data.decoder import remove_scan_suffix
from tumorboard.data.formats.geometry import is_valid_affine
from tumorboard.data.formats.protocol import ScanMetadata
from tumorboard.data.formats.sequence_names import (
    identify_sequence,
    names_other_sequence,
    normalize_sequence_name,
)
from tumorboard.data.sequences.volume_names import read_volume_names
from tumorboard.data.studies import SliceReference, is_dicom

_POSITION_DECIMALS = 2  # of a millimeter
_MAX_FILLED_RATIO = 2  # of the evenly spaced slices to the stored ones, in a series with gaps


@dataclass(frozen=True)
class Series:
    """The slices of one acquisition, in anatomical order."""

    slices: Sequence[SliceReference]
    description: str  # of a DICOM series, or the name of a file, a directory or a 4D file's volume
    sequence: str  # as a table or a 4D file names it, else one of `KNOWN_SEQUENCES`, else ""
    volume_index: int | None = None  # in a 4D file

    @property
    def metadata(self) -> ScanMetadata:
        return self.slices[0].metadata

    @property
    def number(self) -> str:
        """The DICOM series number or the index in a 4D file, or ""."""
        return self.metadata.series_number if self.volume_index is None else str(self.volume_index)

    @property
    def is_identified(self) -> bool:
        """Whether anything says which sequence it is."""
        return bool(self.sequence) or names_other_sequence(self.description)

    @property
    def is_blank(self) -> bool:
        """Whether it is a volume without an image, which stands for a missing sequence."""
        return (self.volume_index or 0) in self.metadata.blank_volumes

    @cached_property
    def grid(self) -> tuple[Sequence[SliceReference], np.ndarray | None]:
        """The slices at even distances and their affine, which is None if the files state no usable one.

        In a series of files, the nearest slice fills a gap, and a repeated position counts once.
        """
        if self.slices[0].path == self.slices[-1].path:
            return self.slices, self.metadata.affine
        affines = [affine for item in self.slices if (affine := item.metadata.affine) is not None]
        if len(affines) < len(self.slices) or np.ptp(np.array(affines)[:, :, :2], axis=0).max() > 0.01:
            return self.slices, None
        positions = np.array([item.metadata.position for item in self.slices], float)
        steps = np.diff(np.unique(positions.round(_POSITION_DECIMALS)))
        count = round(np.ptp(positions) / np.median(steps)) + 1 if len(steps) else 0
        if not 1 < count <= _MAX_FILLED_RATIO * len(self.slices):
            return self.slices, None
        affine = affines[0].copy()
        affine[:, 2] = (affines[-1][:, 3] - affines[0][:, 3]) / (count - 1)
        indices = np.abs(np.linspace(positions[0], positions[-1], count)[:, None] - positions).argmin(1)
        return [self.slices[index] for index in indices], affine if is_valid_affine(affine) else None


def list_series(
    slices: Iterable[SliceReference],
    format_path: Callable[[Path], str],
    default_volume_names: Sequence[str] = (),
    reads_image_names: bool = False,
) -> list[Series]:
    """Return the series in the ordered `slices` of one study.

    Args:
        slices: The study's slices.
        format_path: Returns a file's path as the user knows it.
        default_volume_names: The names for a 4D file that has as many volumes, and names none.
        reads_image_names: Whether the name of a plain image may state its sequence. Otherwise only the
            directory of several images does, because `T1.png` may well be the first tumor.
    """
    slices = list(slices)
    slices_by_key: dict[object, list[SliceReference]] = defaultdict(list)
    for item in slices:
        metadata = item.metadata
        key: object = item.path
        if is_dicom(metadata) and item.frame is None:
            key = (metadata.series or item.path.parent, metadata.series_number, metadata.description)
        elif item.frame is None and metadata.volume_count == 1:
            key = (
                item.path.parent,
                reads_image_names and identify_sequence(_get_stem(format_path(item.path))),
            )
        slices_by_key[item.sequence, metadata.plane, key].append(item)

    series = []
    for items in slices_by_key.values():
        first = items[0]
        if first.metadata.volume_count > 1:
            series += _list_volumes(items, default_volume_names)
            continue
        names = []
        if reads_image_names or len(slices) > 1 or is_dicom(first.metadata):
            origin = format_path(first.path)
            names = [posixpath.basename(posixpath.dirname(origin))]
            if first.frame is not None or (reads_image_names and not is_dicom(first.metadata)):
                names.insert(0, _get_stem(origin))
        if first.metadata.description:
            names = [first.metadata.description]
        description = next(
            (name for name in names if identify_sequence(name) or names_other_sequence(name)), ""
        )
        sequence = first.sequence or first.metadata.sequence or identify_sequence(description)
        description = description or "/".join(reversed(names))
        series += [Series(echo, description, sequence) for echo in _split_echoes(items)]
    return series


def _list_volumes(slices: list[SliceReference], default_names: Sequence[str]) -> list[Series]:
    path, metadata = slices[0].path, slices[0].metadata
    names = metadata.volume_names or read_volume_names(path, metadata.volume_count)
    if not names:
        is_default_valid = len(default_names) == metadata.volume_count
        names = tuple(default_names) if is_default_valid else ("",) * metadata.volume_count
    return [
        Series(slices, name or f"volume {index}", normalize_sequence_name(name), index)
        for index, name in enumerate(names)
    ]


def _split_echoes(slices: list[SliceReference]) -> Iterator[list[SliceReference]]:
    """Yield `slices` or, if they repeat their positions, one list for each echo, with the longest first."""
    slices_by_echo: dict[str, list[SliceReference]] = defaultdict(list)
    repeats_positions = len({item.metadata.position for item in slices}) < len(slices)
    for item in slices:
        slices_by_echo[item.metadata.echo_time if repeats_positions else ""].append(item)
    for echo_time in sorted(slices_by_echo, key=lambda text: text.partition(".")[0].zfill(6), reverse=True):
        yield slices_by_echo[echo_time]


def _get_stem(origin: str) -> str:
    return remove_scan_suffix(posixpath.basename(origin))
