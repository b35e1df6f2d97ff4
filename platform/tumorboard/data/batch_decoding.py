"""Decodes manifest entries and their masks, from their files or from contents in memory."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from tumorboard.data.decoder import ScanSource, open_scan
from tumorboard.data.formats.masks import MaskMismatchError, iter_aligned_masks
from tumorboard.data.formats.protocol import Scan, ScanMetadata
from tumorboard.data.manifest import ManifestEntry
from tumorboard.data.parallel import map_capturing_errors
from tumorboard.data.sequences.stack_scan import StackScan
from tumorboard.errors import TumorboardError

# Returns the name of a local path for error messages, as `Workspace.get_origin` does.
PathFormatter = Callable[[Path], str]


@dataclass(frozen=True)
class DecodedSlice:
    """One manifest entry at full resolution. Both arrays are [height, width, channels]."""

    image: np.ndarray
    metadata: ScanMetadata
    mask: np.ndarray | None


def suppress_decoder_warnings() -> AbstractContextManager[object]:
    """Return a context manager that suppresses all warnings.

    Use it wherever output is written to a run's log: a decoder's warning may quote a path or patient data.
    """
    return warnings.catch_warnings(action="ignore")


def decode_entries(
    entries: Sequence[ManifestEntry],
    format_path: PathFormatter,
    on_decoded: Callable[[int, DecodedSlice], object],
    contents: Mapping[Path, bytes] | None = None,
) -> dict[int, str]:
    """Decode `entries` and return the error messages by row.

    `on_decoded(row, decoded)` is called from several threads, in no fixed order. A volume is opened once for
    all its slices, and an error in one of them is reported for all of them. A file in `contents` is not read
    from the disk.
    """
    rows_by_file: dict[object, list[int]] = {}
    for row, entry in enumerate(entries):
        rows_by_file.setdefault(entry.stack or (entry.path, entry.mask), []).append(row)

    def decode_rows(rows: list[int]) -> None:
        decoded_slices = _decode_file([entries[row] for row in rows], format_path, contents or {})
        for row, decoded in zip(rows, decoded_slices, strict=True):
            on_decoded(row, decoded)

    errors = map_capturing_errors(decode_rows, rows_by_file.values())
    return {
        row: str(error)
        for rows, error in zip(rows_by_file.values(), errors, strict=True)
        if error
        for row in rows
    }


def _decode_file(
    entries: list[ManifestEntry], format_path: PathFormatter, contents: Mapping[Path, bytes]
) -> Iterator[DecodedSlice]:
    """Decode `entries`, which all have the same image file or the same stack."""
    path, stack = entries[0].path, entries[0].stack
    source = (
        stack.map_sources(lambda file, _: contents.get(file, file) if isinstance(file, Path) else file)
        if stack
        else contents.get(path, path)
    )
    with open_scan(source, format_path(path)) as scan:
        for mask_path, masked_entries in groupby(entries, lambda entry: entry.mask):
            frames = [entry.frame or 0 for entry in masked_entries]
            if mask_path is None:
                for frame in frames:
                    yield DecodedSlice(scan.read_frame(frame), scan.metadata, None)
                continue
            mask_name = format_path(mask_path)
            masks = _read_masks(contents.get(mask_path, mask_path), mask_name, scan, frames)
            for frame in frames:
                image, mask = scan.read_frame(frame), next(masks)
                if mask.shape[:2] != image.shape[:2]:
                    raise TumorboardError(
                        f"{mask_name} has {mask.shape[1]} x {mask.shape[0]} pixels, but its image, "
                        f"{path.name}, has {image.shape[1]} x {image.shape[0]}. "
                        "A mask must have the size of its image."
                    )
                yield DecodedSlice(image, scan.metadata, mask)


def _read_masks(source: ScanSource, name: str, image: Scan, frames: list[int]) -> Iterator[np.ndarray]:
    """Yield the masks of the `frames` of `image`. Errors name the mask file."""
    with open_scan(source, name) as mask:
        try:
            if isinstance(image, StackScan):
                yield from image.iter_masks(mask, frames)
            else:
                yield from iter_aligned_masks(mask, image, frames)
        except MaskMismatchError as error:
            raise TumorboardError(f"{name} {error}") from None
