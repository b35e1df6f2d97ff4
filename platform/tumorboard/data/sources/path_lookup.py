"""Finds the file or directory for a table cell that omits its directory, its suffix or its leading zeros."""

import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from tumorboard.data.decoder import remove_scan_suffix
from tumorboard.data.manifest import normalize_name, parse_split_name
from tumorboard.data.sources.directories import find_scans, has_mask_name

# Words that accompany a split in the name of a table or directory, as in `train_labels`.
_FILLER_WORDS = {"label", "labels", "classes", "metadata", "annotations", "list", "of", "df", "gt"}


def get_subset_name(name: str) -> str:
    """Return "train", "val" or "test" for a name such as `valid_labels` or `train-00-of-02`, else ""."""
    words = "".join(word for word in re.findall(r"[a-z]+", name.casefold()) if word not in _FILLER_WORDS)
    split = parse_split_name(words)
    return "val" if split and words.startswith(("val", "dev")) else split


def get_id_key(name: str) -> str:
    """Return the form in which an ID is compared with a file name. `7`, `007` and `sub-07` have one key."""
    return re.sub(r"^0*(\d+?)(\.0+)?$", r"\1", normalize_name(name).removeprefix("sub-"))


def find_row_paths(root: Path, cells: dict[int, str], subsets: dict[int, str]) -> dict[int, list[Path]]:
    """Return the scans or directories, relative to `root`, that each of `cells` can name. Masks are excluded.

    `cells`, `subsets` (see `get_subset_name`) and the result are keyed by row number. The ID `1` may name a
    patient's directory or a slice in any directory, so the kind that identifies more rows applies to all.
    """
    scans = {file.relative_to(root) for file in find_scans(root)}
    scans = {file for file in scans if not has_mask_name(str(file))}
    directories = {directory for file in scans for directory in file.parents[:-1]}
    matches, other_matches = sorted(
        (_match_rows(paths, cells, subsets) for paths in (directories, scans)),
        key=lambda paths_by_row: -sum(len(paths) == 1 for paths in paths_by_row.values()),
    )
    parents = {path.parent for paths in matches.values() for path in paths}  # these may contain both kinds
    return {
        row: paths or [path for path in other_matches[row] if not parents or path.parent in parents]
        for row, paths in matches.items()
    }


def _match_rows(paths: set[Path], cells: dict[int, str], subsets: dict[int, str]) -> dict[int, list[Path]]:
    """Return those of `paths` that end in each cell.

    IDs may restart in each split. Therefore, if any row of a subset has a match in a directory that is named
    after that subset, all its rows are limited to such directories.
    """
    paths_by_key: dict[str, set[Path]] = defaultdict(set)
    for path in paths:
        for name in (path.name, remove_scan_suffix(path.name), *re.findall(r"^sub-[^\W_]+", path.name)):
            paths_by_key[get_id_key(name)].add(path)
    matches = {row: _match_cell(cell, paths_by_key) for row, cell in cells.items()}
    subset_matches = {
        row: [path for path in row_paths if subsets[row] in map(get_subset_name, path.parts[:-1])]
        for row, row_paths in matches.items()
        if subsets[row]
    }
    limited_subsets = {subsets[row] for row, row_paths in subset_matches.items() if row_paths}
    return {
        row: _prefer_exact_name(
            cell, subset_matches[row] if subsets[row] in limited_subsets else matches[row]
        )
        for row, cell in cells.items()
    }


def _match_cell(cell: str, paths_by_key: dict[str, set[Path]]) -> list[Path]:
    cell_path = PureWindowsPath(cell)  # recognizes both kinds of slash
    paths = {
        path
        for path in paths_by_key.get(get_id_key(cell_path.name), ())
        if path.parts[-len(cell_path.parts) : -1] == cell_path.parts[:-1]
    }
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def _prefer_exact_name(cell: str, paths: list[Path]) -> list[Path]:
    """Choose between `7.png` and `007.png` if they are in one directory."""
    if len({path.parent for path in paths}) != 1:
        return paths
    name = PureWindowsPath(cell).name
    return [path for path in paths if name in (path.name, remove_scan_suffix(path.name))] or paths
