"""Decodes a `SequenceStack`: resamples its sequences onto one grid, and composes them into three channels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tumorboard.data.decoder import open_scan, translate_decoding_errors
from tumorboard.data.formats.masks import MaskMismatchError, has_real_affine, iter_aligned_masks
from tumorboard.data.formats.protocol import Scan, check_byte_limit
from tumorboard.data.sequences.alignment import describe_misalignment
from tumorboard.data.sequences.layout import assign_channels
from tumorboard.data.sequences.stack import SequenceStack, SequenceVolume, StoredSlice
from tumorboard.data.studies import select_slice_indices
from tumorboard.errors import TumorboardError

if TYPE_CHECKING:
    from tumorboard.data.sequences.resampling import VolumeResampler

SAMPLE_SLICE_COUNT = 8  # from which the brightness and the alignment are judged
MIN_ALIGNMENT_SLICES = 3  # a single slice may show too little of the head
TISSUE_LEVEL = 85  # of 255, for each sequence's median tissue; it leaves room for lesions and fluid
_GRID_TOLERANCE = 1e-3  # for the elements of a transform between two equal grids


class StackScan(Scan):
    """An open stack. Its volume files stay open in `exit_stack`, so that each is decompressed once."""

    has_orientation = True

    def __init__(self, stack: SequenceStack, exit_stack: ExitStack) -> None:
        self.metadata = stack.metadata
        self._stack, self._exit_stack = stack, exit_stack
        self._volumes = {name: volume for name, volume in stack.volumes.items() if volume}
        self._volume_scans: dict[Path | bytes, Scan] = {}
        self._resamplers: dict[str, VolumeResampler] = {}
        self._sampled_slices: dict[tuple[str, int], np.ndarray] = {}  # by sequence and frame

    def read_frame(self, index: int) -> np.ndarray:
        """Return uint8 [height, width, 3] or, for a single sequence, its unscaled [height, width, 1]."""
        names = list(self._stack.volumes)
        if len(names) == 1:
            return self._read_sequence(names[0], index).clip(0)[..., None]
        images = {name: self._read_sequence(name, index) * scale for name, scale in self._scales.items()}
        pixels = np.zeros((*self._shape, 3), np.uint8)
        for channel, indices in enumerate(assign_channels(len(names))):
            if parts := [images[names[index]].clip(0, 255) for index in indices if names[index] in images]:
                pixels[..., channel] = np.rint(sum(parts) / len(parts))
        return pixels

    def iter_masks(self, mask: Scan, frames: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the part of `mask` that covers each of `frames`, as `iter_aligned_masks` does."""
        stored_slices = [self._stack.get_reference_slice(frame) for frame in frames]
        is_one_file = len({stored.source for stored in self._stack.reference_volume.slices}) == 1
        is_one_grid = all(self._get_transform(volume) is None for volume in self._volumes.values())
        if has_real_affine(mask) and self.metadata.affine is not None and not (is_one_file and is_one_grid):
            yield from iter_aligned_masks(mask, self, frames)
        elif self._stack.is_resliced or (not is_one_file and mask.metadata.frame_count > 1):
            raise MaskMismatchError("can't be aligned with its study. Save both as volumes with an affine.")
        else:
            first_slice = stored_slices[0]
            with open_scan(first_slice.source, first_slice.name) as image:
                yield from iter_aligned_masks(mask, image, [stored.frame for stored in stored_slices])

    @cached_property
    def _shape(self) -> tuple[int, int]:
        """The height and width of the grid. The header of a plain image has not been read."""
        if self._stack.is_resliced:
            return self.metadata.pixel_count // self.metadata.width, self.metadata.width
        volume = self._stack.reference_volume
        height, width = self._read_stored_slice(volume, volume.slices[0]).shape
        return height, width

    @cached_property
    def _scales(self) -> dict[str, np.float32]:
        """Each sequence's factor to `TISSUE_LEVEL`. Computing it checks the alignment too."""
        frames = select_slice_indices(self.metadata.frame_count, SAMPLE_SLICE_COUNT)
        samples = {
            name: np.stack([self._read_sequence(name, int(frame)) for frame in frames])
            for name in self._volumes
        }
        for name, sample in samples.items():
            self._sampled_slices |= {
                (name, int(frame)): pixels for frame, pixels in zip(frames, sample, strict=True)
            }
        reference = self._stack.reference
        for name, sample in samples.items() if len(frames) >= MIN_ALIGNMENT_SLICES else ():
            if name != reference and (deviation := describe_misalignment(samples[reference], sample)):
                raise TumorboardError(
                    f"{self._stack.name}: {name} is not aligned with {reference}: {deviation}. Sequences are "
                    "combined by the positions in their headers. Register them to each other first."
                )
        return {name: _compute_scale(sample) for name, sample in samples.items()}

    def _get_transform(self, volume: SequenceVolume) -> np.ndarray | None:
        """Return the matrix from the grid's indices to those of `volume`, or None if they are equal."""
        if volume.affine is None or self.metadata.affine is None:
            return None
        transform = np.linalg.solve(volume.affine, self.metadata.affine)
        is_identity = np.allclose(transform, np.eye(4), rtol=0, atol=_GRID_TOLERANCE)
        return None if is_identity and len(volume.slices) == self.metadata.frame_count else transform

    def _read_sequence(self, name: str, frame: int) -> np.ndarray:
        """Return float32 [height, width], which is negative outside the sequence's field of view."""
        if (name, frame) in self._sampled_slices:
            return self._sampled_slices[name, frame]
        volume, transform = self._volumes[name], None
        if name not in self._resamplers and (transform := self._get_transform(volume)) is None:
            pixels = self._read_stored_slice(volume, volume.slices[frame])
            if pixels.shape == self._shape:
                return pixels
            if volume.affine is None or self.metadata.affine is None:
                raise TumorboardError(
                    f"{self._stack.name}: the slices of {name} and {self._stack.reference} differ in size, "
                    "and their files state no positions. Resample them to one size."
                )
        if name not in self._resamplers:
            from tumorboard.data.sequences.resampling import VolumeResampler  # SimpleITK is slow to import

            first_pixels = self._read_stored_slice(volume, volume.slices[0])
            check_byte_limit(first_pixels.nbytes * len(volume.slices))
            voxels = np.stack([self._read_stored_slice(volume, stored) for stored in volume.slices])
            self._resamplers[name] = VolumeResampler(voxels, np.eye(4) if transform is None else transform)
        return self._resamplers[name].resample_frame(frame, *self._shape)

    def _read_stored_slice(self, volume: SequenceVolume, stored: StoredSlice) -> np.ndarray:
        if len(volume.slices) == 1 or volume.slices[0].source != volume.slices[-1].source:
            with open_scan(stored.source, stored.name) as scan:  # thousands of slice files can't stay open
                return _read_gray_frame(scan, volume.volume_index, stored.frame)
        if stored.source not in self._volume_scans:
            scan = self._exit_stack.enter_context(open_scan(stored.source, stored.name))
            self._volume_scans[stored.source] = scan
        with translate_decoding_errors(stored.name):
            return _read_gray_frame(self._volume_scans[stored.source], volume.volume_index, stored.frame)


def _read_gray_frame(scan: Scan, volume_index: int, frame: int) -> np.ndarray:
    pixels = scan.select_volume(volume_index).read_frame(frame)
    return pixels[..., 0].astype(np.float32) if pixels.shape[-1] == 1 else pixels.mean(-1, np.float32)


def _compute_scale(sample: np.ndarray) -> np.float32:
    values = sample[:, ::2, ::2].clip(0)
    tissue = values[values > values.mean()]
    return np.float32(TISSUE_LEVEL / np.median(tissue) if tissue.size else 1)
