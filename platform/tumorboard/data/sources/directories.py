"""Lists the scans in a directory tree, and labels them by their class directories.

The supported layouts are `CLASS/...`, `SPLIT/CLASS/...` and `CLASS/SPLIT/...`.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from tumorboard.data.decoder import SCAN_SUFFIXES, VOLUME_SUFFIXES, is_scan, open_scan
from tumorboard.data.formats.file_pairs import find_data_files
from tumorboard.data.manifest import ManifestEntry, SourceIndex, normalize_name, parse_split_name
from tumorboard.data.options import DataOptions
from tumorboard.data.sequences.study_files import parse_segmentation_name
from tumorboard.data.sources.spreadsheets import TABLE_SUFFIXES
from tumorboard.errors import TumorboardError, format_count

# A file with one of these words in its path is a mask.
_MASK_WORDS = {"mask", "masks", "seg", "segs", "segmentation", "segmentations"}
# A volume with one of these words in its name may be a mask, so its pixels are inspected.
_POSSIBLE_MASK_WORDS = {"label", "labels", "roi", "gt", "truth"}
# A directory with one of these words in its name is not a class.
_NON_CLASS_WORDS = {
    *_MASK_WORDS,
    *("annotation", "annotations", "gt", "groundtruth", "labels"),
    *("pred", "preds", "predict", "prediction", "predictions", "inference"),
    *("unlabeled", "unlabelled", "unsorted", "unclassified"),
}
_SYSTEM_FILE_NAMES = {
    "__macosx",
    "__pycache__",
    "thumbs.db",
    "desktop.ini",
    "$recycle.bin",
    "@eadir",
    "lost+found",
    "system volume information",
}
_MAX_NAMED_FILES = 10  # in a note on ignored files
_MASK_SAMPLE_SIZE = 6  # files per directory

# Two reasons to ignore a directory that are certain. All others are heuristics that the user can override.
_REASON_NO_IMAGES = "no images"
_REASON_OUTSIDE_SPLITS = "outside the split directories"


def read_class_directories(root: Path, options: DataOptions) -> SourceIndex:
    """List the scans in the class directories under `root`, with notes on everything that is ignored.

    A directory whose name is a key of `options.classes` is a class, whatever the heuristics say.
    """
    source_root, root = root, skip_wrapper_directories(root)
    top_directories = list_subdirectories(root)
    if not top_directories:
        files, notes = select_scans(root, skip_masks=True)
        notes.insert(0, "There are no class directories: use one directory for each class.")
        return SourceIndex([ManifestEntry(file, root.name) for file in files], notes)

    split_directories = [
        directory
        for directory in top_directories
        if parse_split_name(directory.name) and list_subdirectories(directory)
    ]
    files_by_directory = {
        directory: filter_scans(find_visible_files(directory))
        for parent in split_directories or [root]
        for directory in list_subdirectories(parent)
    }
    scans_by_directory = {directory: scans for directory, (scans, _) in files_by_directory.items()}
    ignore_reasons = {
        directory: _REASON_OUTSIDE_SPLITS
        for directory in top_directories
        if split_directories and directory not in split_directories
    }
    ignore_reasons |= _find_non_class_directories(
        scans_by_directory, set(map(normalize_name, options.classes))
    )

    entries = []
    masks = set[Path]()
    wrappers = [parent for parent in root.parents if parent.is_relative_to(source_root)]
    unlabeled_scans, other_files = filter_scans(
        [file for parent in [*wrappers, root, *split_directories] for file in list_files(parent)]
    )
    # `directory_labels` reports the tables.
    other_files = [file for file in other_files if file.suffix.casefold() not in TABLE_SUFFIXES]
    for directory, scans in scans_by_directory.items():
        if directory in ignore_reasons:
            continue
        images = exclude_masks(scans, directory)
        masks |= set(scans) - set(images)
        other_files += files_by_directory[directory][1]
        split = parse_split_name(directory.parent.name) if split_directories else ""
        entries += [_build_entry(file, directory, split) for file in images]

    notes = []
    if ignore_reasons:
        notes.append(_describe_ignored_directories(ignore_reasons, root))
    if unlabeled_scans:
        notes.append(f"Ignored {format_count(len(unlabeled_scans), 'image')} outside the class directories.")
    segmentations = [mask for mask in masks if parse_segmentation_name(mask.name)]
    if mask_count := len(masks) - len(segmentations):
        notes.append(
            f"Ignored {format_count(mask_count, 'mask')} inside the class directories. "
            "A label table can pair masks with images."
        )
    return SourceIndex(
        entries,
        notes + describe_other_files(other_files) + _describe_hidden_scans(source_root),
        segmentations=segmentations,
    )


def skip_wrapper_directories(root: Path) -> Path:
    """Descend from `root` through the single-child directories in which downloads often wrap their data."""
    while True:
        children = list_subdirectories(root)
        if len(children) != 1 or not list_subdirectories(children[0]) or parse_split_name(children[0].name):
            return root
        root = children[0]


def find_scans(directory: Path) -> list[Path]:
    """Return the scan files under `directory`, recursively and sorted."""
    return filter_scans(find_visible_files(directory))[0]


def select_scans(directory: Path, skip_masks: bool) -> tuple[list[Path], list[str]]:
    """Return the scan files under `directory`, and notes that count all other files."""
    scans, other_files = filter_scans(find_visible_files(directory))
    images = exclude_masks(scans, directory) if skip_masks else scans
    notes = describe_other_files(other_files) + _describe_hidden_scans(directory)
    if mask_count := len(scans) - len(images):
        notes.append(f"Ignored {format_count(mask_count, 'mask')}.")
    return images, notes


def filter_scans(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Return the scans among `files`, and the other files. The data file of a header is in neither list."""
    data_files = find_data_files(files)
    scans: list[Path] = []
    other_files: list[Path] = []
    for file in files:
        if not (data_files and file in data_files):
            (scans if is_scan(file) else other_files).append(file)
    return scans, other_files


def describe_other_files(files: list[Path]) -> list[str]:
    """Return a note that counts and names `files`, which are not scans, or no note if there are none."""
    names = [file.name for file in files[:_MAX_NAMED_FILES]] + ["..."] * (len(files) > _MAX_NAMED_FILES)
    return (
        [f"Ignored {format_count(len(files), 'file')} of other types: {', '.join(names)}."] if files else []
    )


def exclude_masks(files: list[Path], directory: Path) -> list[Path]:
    """Return `files`, which are all under `directory`, without the masks.

    A file is a mask if its path below `directory` says so, unless that is true of all files. A volume is
    also a mask if its name or its small size suggests it and its pixels confirm it.
    """
    prefix_length = len(os.fspath(directory))
    files = [file for file in files if not has_mask_name(os.fspath(file)[prefix_length:])] or files

    volumes = [file for file in files if file.name.casefold().endswith(VOLUME_SUFFIXES)]
    volume_sizes = {file: file.stat().st_size for file in volumes if file.exists()}
    max_sizes: dict[Path, int] = {}
    for file, size in volume_sizes.items():
        max_sizes[file.parent] = max(size, max_sizes.get(file.parent, 0))
    candidates = [
        file
        for file, size in volume_sizes.items()
        if size < max_sizes[file.parent] / 4 or _contains_word(file.name, _POSSIBLE_MASK_WORDS)
    ]
    masks = {file for file in candidates if _contains_only_masks([file])}
    return [file for file in files if file not in masks]


def has_mask_name(relative_path: str) -> bool:
    """Return whether a word in `relative_path`, such as `mask` or `seg`, marks the file as a mask."""
    return _contains_word(relative_path, _MASK_WORDS)


def find_visible_files(directory: Path) -> list[Path]:
    """Return the files under `directory`, recursively and sorted, without hidden and system files."""
    files = []
    for parent, subdirectory_names, file_names in os.walk(
        directory, onerror=_raise_listing_error, followlinks=True
    ):
        resolved_parent = Path(parent).resolve()
        # A symbolic link to an ancestor would make the traversal infinite.
        subdirectory_names[:] = [
            name
            for name in subdirectory_names
            if is_visible_name(name)
            and not resolved_parent.is_relative_to((resolved_parent / name).resolve())
        ]
        files += [Path(parent, name) for name in file_names if is_visible_name(name)]
    return sorted(files, key=lambda path: path.parts)


def list_files(directory: Path) -> list[Path]:
    """Return the files directly in `directory`, sorted, without hidden and system files."""
    return sorted(
        Path(child.path) for child in os.scandir(directory) if child.is_file() and is_visible_name(child.name)
    )


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the directories directly in `directory`, sorted, without hidden and system directories."""
    return sorted(
        Path(child.path) for child in os.scandir(directory) if child.is_dir() and is_visible_name(child.name)
    )


def _describe_hidden_scans(directory: Path) -> list[str]:
    """Return a note that counts the files with a scan's suffix that are hidden or in a hidden directory."""
    count = 0
    for parent, subdirectory_names, file_names in directory.walk():
        subdirectory_names[:] = [
            name for name in subdirectory_names if name.casefold() not in _SYSTEM_FILE_NAMES
        ]
        is_hidden = not all(map(is_visible_name, parent.relative_to(directory).parts))
        count += sum(
            name.casefold().endswith(SCAN_SUFFIXES) and not name.startswith("._")  # macOS metadata
            for name in file_names
            if is_hidden or name.startswith(".")
        )
    return [f"Ignored {format_count(count, 'hidden scan file')}."] if count else []


def _raise_listing_error(error: OSError) -> None:
    raise TumorboardError(f"{error.filename} can't be listed: {error.strerror}.")


def _build_entry(file: Path, class_directory: Path, split: str) -> ManifestEntry:
    """Return the entry of `file`. If `split` is empty, a directory directly in the class may name it."""
    subdirectories = file.parts[len(class_directory.parts) : -1]
    if subdirectories and not split:
        split = parse_split_name(subdirectories[0])
        if split:
            subdirectories = subdirectories[1:]
    subdirectory = subdirectories[0] if subdirectories else ""
    return ManifestEntry(file, class_directory.name, split=split, subdirectory=subdirectory)


def _find_non_class_directories(
    scans_by_directory: dict[Path, list[Path]], explicit_classes: set[str]
) -> dict[Path, str]:
    """Return the directories that are not classes, each with the first reason that applies.

    The heuristics are not applied to the normalized names in `explicit_classes`.
    """
    candidates = [directory for directory, scans in scans_by_directory.items() if scans]
    candidate_names = {normalize_name(directory.name) for directory in candidates}

    def has_non_class_name(directory: Path) -> bool:
        return _contains_word(directory.name, _NON_CLASS_WORDS) or bool(parse_split_name(directory.name))

    def contains_splits(directory: Path) -> bool:
        return any(parse_split_name(child.name) for child in list_subdirectories(directory))

    def contains_classes(directory: Path) -> bool:
        child_names = {normalize_name(child.name) for child in list_subdirectories(directory)}
        return len(candidate_names & child_names) > 1

    heuristics: dict[str, Callable[[Path], bool]] = {
        "named like masks or unlabeled images": has_non_class_name,
        "contains split directories": contains_splits,
        "contains a copy of the classes": contains_classes,
        "contains masks": lambda directory: _contains_only_masks(scans_by_directory[directory]),
    }
    reasons = {directory: _REASON_NO_IMAGES for directory, scans in scans_by_directory.items() if not scans}
    for reason, heuristic in heuristics.items():
        matches = list(filter(heuristic, candidates))
        if len(matches) == len(candidates):  # a property of every directory distinguishes none of them
            continue
        for directory in matches:
            if normalize_name(directory.name) not in explicit_classes:
                reasons.setdefault(directory, reason)
    return dict(sorted(reasons.items()))


def _describe_ignored_directories(reasons: dict[Path, str], root: Path) -> str:
    items = [f"{directory.relative_to(root).as_posix()} ({reason})" for directory, reason in reasons.items()]
    note = f"Ignored directories: {', '.join(items)}."
    if set(reasons.values()) - {_REASON_NO_IMAGES, _REASON_OUTSIDE_SPLITS}:
        note += " To use one as a class: --set data.classes.NAME=NAME"
    return note


def _contains_word(name: str, words: set[str]) -> bool:
    """Return whether a word of `name`, or two adjacent words joined, is in `words`.

    A name with "with" or "without" never matches, because `with_mask` is a plausible class.
    """
    tokens = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())  # splits camelCase
    joined_pairs = ["".join(pair) for pair in pairwise(tokens)]
    return not words.isdisjoint(tokens + joined_pairs) and {"with", "without"}.isdisjoint(tokens)


def _contains_only_masks(files: list[Path]) -> bool:
    """Return whether a sample of `files` has a readable file, and every readable file in it is a mask."""
    has_mask = False
    for file in files[:: max(len(files) // _MASK_SAMPLE_SIZE, 1)][:_MASK_SAMPLE_SIZE]:
        with suppress(TumorboardError), open_scan(file) as scan:  # decoding reports unreadable files later
            if not _is_mask(scan.read_frame(scan.metadata.frame_count // 2).max(-1)):
                return False
            has_mask = True
    return has_mask


def _is_mask(intensity: np.ndarray) -> bool:
    """Return whether an image has a few levels on black or, as a JPEG mask has, a small near-white region."""
    foreground = intensity[intensity > intensity.max() / 8]  # above JPEG ringing artifacts
    is_small_white_region = (
        0 < len(foreground) < 0.35 * intensity.size and np.mean(foreground > 0.85 * intensity.max()) > 0.85
    )
    return bool(intensity.min() == 0 and (is_small_white_region or len(np.unique(intensity)) <= 8))


def is_visible_name(name: str) -> bool:
    """Return False for hidden files, Microsoft Office lock files and operating system metadata."""
    return not name.startswith((".", "~$")) and name.casefold() not in _SYSTEM_FILE_NAMES
