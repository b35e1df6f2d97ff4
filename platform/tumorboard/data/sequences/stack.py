"""Describes the files and the geometry of a study's sequences. `decoder.open_scan` opens it like a file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tumorboard.data.formats.protocol import ScanMetadata


class StoredSlice(NamedTuple):
    """The location of one slice of one sequence."""

    source: Path | bytes
    name: str  # the file as the user knows it
    frame: int


@dataclass(frozen=True, eq=False)
class SequenceVolume:
    """The evenly spaced slices of one sequence."""

    slices: tuple[StoredSlice, ...]
    affine: np.ndarray | None  # as in `ScanMetadata`
    volume_index: int = 0  # in a 4D file


@dataclass(frozen=True, eq=False)
class SequenceStack:
    """The sequences of one study, and the grid that they are resampled onto.

    Attributes:
        name: The study, as messages name it.
        volumes: By sequence, in the order of `SequenceLayout.names`. None for a missing sequence.
        reference: The sequence whose voxels define the grid.
        metadata: That of the reference's first file, with the grid's affine, plane and dimensions.
        is_resliced: Whether the grid's slices are in another plane than the reference's.
    """

    name: str
    volumes: dict[str, SequenceVolume | None]
    reference: str
    metadata: ScanMetadata
    is_resliced: bool = False

    @property
    def missing_sequences(self) -> tuple[str, ...]:
        return tuple(name for name, volume in self.volumes.items() if volume is None)

    @cached_property
    def files(self) -> dict[Path | bytes, str]:
        """The name of each file, by its source."""
        volumes = filter(None, self.volumes.values())
        return {stored.source: stored.name for volume in volumes for stored in volume.slices}

    @property
    def reference_volume(self) -> SequenceVolume:
        volume = self.volumes[self.reference]
        assert volume
        return volume

    def get_reference_slice(self, frame: int) -> StoredSlice:
        """Return the stored slice at the grid's `frame` or, if the stack is resliced, the first one."""
        return self.reference_volume.slices[0 if self.is_resliced else frame]

    def map_sources(self, convert: Callable[[Path | bytes, str], Path | bytes]) -> Self:
        """Return a copy that reads `convert(source, name)` in place of each file."""
        sources = {source: convert(source, name) for source, name in self.files.items()}
        volumes = {
            name: volume
            and replace(
                volume, slices=tuple(item._replace(source=sources[item.source]) for item in volume.slices)
            )
            for name, volume in self.volumes.items()
        }
        return replace(self, volumes=volumes)
