"""Hashes a manifest's files, and decodes each of them once into cached arrays."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tumorboard.data.batch_decoding import DecodedSlice, PathFormatter, decode_entries
from tumorboard.data.decoder import open_scan, open_source
from tumorboard.data.manifest import Manifest, ManifestEntry
from tumorboard.data.parallel import TaskMapper, map_capturing_errors, map_in_threads, raise_read_errors
from tumorboard.data.preprocessing import (
    MASK_SIZE,
    Preprocessor,
    is_color_image,
    is_head_scan,
    preprocess_head,
    preprocess_mask,
)
from tumorboard.data.remote_decoding import decode_on_workers
from tumorboard.data.sequences.stack import SequenceStack
from tumorboard.errors import TumorboardError
from tumorboard.storage.cache import CachedArray, compute_digest, record_usage
from tumorboard.storage.path import StoragePath

PIXELS_VERSION = 3  # part of the cache keys: increment it when decoding or preprocessing changes any pixel

PREPROCESSING_SAMPLE_SIZE = 100  # images
MIN_SAMPLE_FILES = 4
MIN_COLOR_FRACTION = 0.1  # of the sample, to keep three channels
MIN_HEAD_FRACTION = 0.5  # of the sample, to crop to the head


@dataclass(frozen=True)
class ImageView:
    """A value that is computed from every slice, such as its thumbnail, and cached as a row of an array."""

    version: object  # for the cache key: everything but the files that `compute` depends on, as JSON values
    shape: tuple[int, ...]  # of one row
    dtype: type
    compute: Callable[[DecodedSlice], np.ndarray]


@dataclass(frozen=True)
class PixelArrays:
    """The cached arrays that members train on, with one row per manifest entry."""

    images: CachedArray  # uint8 [row, size, size, channels]
    masks: CachedArray | None  # uint8 [row, MASK_SIZE, MASK_SIZE]; all zero for an entry without a mask


def compute_content_hashes(manifest: Manifest) -> list[tuple[str, str]]:
    """Return (image hash, mask hash) for each entry. The mask hash is empty if there is no mask.

    An unreadable or oversized file gets a placeholder hash, because decoding reports such files later.
    """
    entries_by_source = {entry.source: entry for entry in manifest.entries}
    image_paths = (path for entry in entries_by_source.values() for path in entry.image_paths)
    paths = list(dict.fromkeys([*image_paths, *(entry.mask for entry in manifest.entries if entry.mask)]))
    file_hashes = dict(zip(paths, map(str, map_capturing_errors(_hash_file, paths)), strict=True))
    source_hashes = {
        source: file_hashes[source] if isinstance(source, Path) else _hash_stack(source, file_hashes)
        for source in entries_by_source
    }
    return [
        (
            source_hashes[entry.source] + ("" if entry.frame is None else f" {entry.frame}"),
            file_hashes[entry.mask] if entry.mask else "",
        )
        for entry in manifest.entries
    ]


def compute_image_hashes(manifest: Manifest, hashes: list[tuple[str, str]]) -> dict[ManifestEntry, str]:
    """Shorten the `hashes` from `compute_content_hashes` to the form that `split.parquet` stores."""
    return {
        entry: compute_digest(image_hash)[:16]
        for entry, (image_hash, _) in zip(manifest.entries, hashes, strict=True)
    }


def compute_fingerprint(manifest: Manifest, hashes: list[tuple[str, str]]) -> str:
    """Return a digest of the file contents, labels, patients, studies and splits, but not of the paths."""
    assignments = [(entry.patient, entry.split, entry.fold) for entry in manifest.entries]
    studies = [manifest.case_ids.tolist()] if manifest.by_study else []
    return compute_digest(hashes, manifest.classes, manifest.labels.tolist(), assignments, *studies)


def infer_preprocessing(manifest: Manifest, size: int, heads: bool | str) -> Preprocessor:
    """Choose the channel count and the cropping from a fixed sample of the files.

    Args:
        manifest: The data set.
        size: The side length of the preprocessed images, in pixels.
        heads: `data.heads`: whether to crop to the head, or "auto" to decide from the sample.
    """
    entries_by_file: dict[object, list[ManifestEntry]] = {}
    for entry in manifest.entries:
        entries_by_file.setdefault(entry.source, []).append(entry)
    # The outer slices of a volume are often blank.
    entry_per_file = [entries[len(entries) // 2] for entries in entries_by_file.values()]
    # A volume counts as all its slices, so that fewer of these large files are opened.
    file_count = max(
        PREPROCESSING_SAMPLE_SIZE * len(entry_per_file) // len(manifest.entries), MIN_SAMPLE_FILES
    )
    indices = np.random.default_rng(0).permutation(len(entry_per_file))[:file_count]
    results = map_capturing_errors(_inspect_entry, [entry_per_file[index] for index in indices])
    flags = [result for result in results if isinstance(result, tuple)]
    color_fraction, head_fraction = np.mean(flags or [(False, True)], axis=0)
    return Preprocessor(
        size=size,
        channels=3 if color_fraction >= MIN_COLOR_FRACTION or manifest.sequences.is_stacked else 1,
        crop_to_head=bool(head_fraction >= MIN_HEAD_FRACTION if heads == "auto" else heads),
    )


def build_training_views(manifest: Manifest, preprocessor: Preprocessor) -> dict[str, ImageView]:
    """Return the view "pixels" and, if any entry has a mask, the view "masks"."""
    image_shape = (preprocessor.size, preprocessor.size, preprocessor.channels)
    mask_shape = (MASK_SIZE, MASK_SIZE)

    def compute_pixels(decoded: DecodedSlice) -> np.ndarray:
        return preprocessor(decoded.image)[0]

    def compute_mask(decoded: DecodedSlice) -> np.ndarray:
        if decoded.mask is None:
            return np.zeros(mask_shape, np.uint8)
        return preprocess_mask(decoded.mask, preprocessor.find_crop_box(decoded.image))

    views = {"pixels": ImageView(preprocessor, image_shape, np.uint8, compute_pixels)}
    if any(entry.mask for entry in manifest.entries):
        views["masks"] = ImageView(preprocessor.crop_to_head, mask_shape, np.uint8, compute_mask)
    return views


def decode_views(
    manifest: Manifest,
    hashes: list[tuple[str, str]],
    views: Mapping[str, ImageView],
    cache: StoragePath,
    format_path: PathFormatter,
    skip_unreadable: bool,
    map_tasks: TaskMapper | None = None,
) -> tuple[Manifest, dict[str, CachedArray]]:
    """Compute the `views` that are not yet cached, decoding each file once for all of them.

    Args:
        manifest: The entries to decode.
        hashes: The result of `compute_content_hashes(manifest)`.
        views: The views by name. The name is also the subdirectory in `cache`.
        cache: The root of the cache.
        format_path: Names a file in error messages.
        skip_unreadable: Whether to drop unreadable entries instead of raising an error that lists them.
        map_tasks: Runs the decoding tasks on other nodes. If it is None, threads of this process decode.

    Returns:
        The manifest of the readable entries, and for each view an array with one row per such entry.
    """
    arrays = _locate_arrays(views, hashes, cache)
    for array in arrays.values():
        record_usage(array.directory, array.key)
    uncached_views = {arrays[name]: view for name, view in views.items() if not arrays[name].exists()}
    try:
        if uncached_views:
            _write_arrays(uncached_views, manifest.entries, hashes, format_path, map_tasks)
    except _UnreadableRowsError as error:
        manifest = manifest.drop_unreadable_rows(error.messages)
        if skip_unreadable and manifest.entries:
            # The remaining rows have different cache keys, so their arrays are written from the start.
            hashes = [pair for row, pair in enumerate(hashes) if row not in error.messages]
            return decode_views(manifest, hashes, views, cache, format_path, skip_unreadable, map_tasks)
    if not (skip_unreadable and manifest.entries):
        raise_read_errors(manifest.read_errors, "To skip unreadable files: --set data.skip_unreadable=true")
    return manifest, arrays


@dataclass
class _UnreadableRowsError(Exception):
    """Raised while the arrays are still open, so that incomplete arrays are discarded."""

    messages: dict[int, str]  # by manifest row


def _hash_file(path: Path) -> str:
    with suppress(TumorboardError), open_source(path, "") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    return f"unreadable {path}"


def _hash_stack(stack: SequenceStack, file_hashes: Mapping[Any, str]) -> str:
    """Return a digest of everything that the pixels of `stack` depend on."""
    volumes = [
        volume and [volume.volume_index, [(file_hashes[item.source], item.frame) for item in volume.slices]]
        for volume in stack.volumes.values()
    ]
    return compute_digest(volumes, list(stack.volumes).index(stack.reference), stack.metadata.plane)


def _inspect_entry(entry: ManifestEntry) -> tuple[bool, bool]:
    """Return whether the slice is in color, and whether it shows a head, as a study or a stack does."""
    with open_scan(entry.source) as scan:
        image = scan.read_frame(entry.frame or 0)
    is_color = is_color_image(preprocess_head(image, 64)[0])
    return is_color, bool(entry.study or entry.stack) or is_head_scan(image)


def _locate_arrays(
    views: Mapping[str, ImageView], hashes: list[tuple[str, str]], cache: StoragePath
) -> dict[str, CachedArray]:
    """Return the cache location of each view. Only the key of the view "masks" depends on the mask files."""
    images_digest = compute_digest([image_hash for image_hash, _ in hashes])
    return {
        name: CachedArray(
            cache / name,
            compute_digest(PIXELS_VERSION, view.version, hashes if name == "masks" else images_digest),
        )
        for name, view in views.items()
    }


def _write_arrays(
    views: Mapping[CachedArray, ImageView],
    entries: Sequence[ManifestEntry],
    hashes: list[tuple[str, str]],
    format_path: PathFormatter,
    map_tasks: TaskMapper | None,
) -> None:
    """Write each view's array, or write none and raise `_UnreadableRowsError`."""
    compute_views = partial(_compute_views, list(views.values()))
    with ExitStack() as stack:
        row_writers = [
            stack.enter_context(array.open_row_writer((len(entries), *view.shape), view.dtype))
            for array, view in views.items()
        ]

        def store_row(row: int, values: list[np.ndarray]) -> None:
            for write_rows, value in zip(row_writers, values, strict=True):
                write_rows(row, np.asarray(value)[None])

        if map_tasks:
            file_hashes = {
                path: content_hash.partition(" ")[0]  # without the frame number
                for entry, entry_hashes in zip(entries, hashes, strict=True)
                for path, content_hash in zip((entry.path, entry.mask), entry_hashes, strict=True)
                if path
            }
            # The hash of a stack's slice is not that of any one file.
            stacked_entries = {entry.stack: entry for entry in entries if entry.stack}.values()
            paths = [path for entry in stacked_entries for path in entry.image_paths]
            file_hashes |= zip(paths, map_in_threads(_hash_file, paths), strict=True)
            errors = decode_on_workers(entries, file_hashes, format_path, compute_views, store_row, map_tasks)
        else:
            errors = decode_entries(
                entries, format_path, lambda row, decoded: store_row(row, compute_views(decoded))
            )
        if errors:
            raise _UnreadableRowsError(errors)


def _compute_views(views: list[ImageView], decoded: DecodedSlice) -> list[np.ndarray]:
    return [view.compute(decoded) for view in views]
