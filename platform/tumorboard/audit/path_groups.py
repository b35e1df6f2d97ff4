"""Detection of paths that identify patients, such as `case_012_3.png`, for datasets without patient IDs.

A number in a path may just as well be a slice index or a date. So a part of the paths is used only if the
pixels confirm it: nearly all confident links between neighboring slices must stay within its values.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tumorboard.audit.links import find_connected_components
from tumorboard.data.splits import MIN_GROUPS, compute_max_fold_count

MIN_KEY_COUNT = 8  # fewer values are more likely to be classes, imaging planes or MRI sequences
MAX_KEY_FRACTION = 0.25  # of the images, that may share one value
MIN_LINK_COUNT = 8
MIN_LINK_AGREEMENT = 0.9
# The median number of sets of linked slices that share one value. More indicate a batch of many patients.
MAX_SCANS_PER_KEY = 8
MAX_NUMBERS_IN_PREFIX = 4


def find_path_keys(paths: Sequence[Path], labels: np.ndarray, links: np.ndarray) -> np.ndarray | None:
    """Return an index [row] that is equal for paths of one patient, or None if no part of `paths` is one.

    Of several parts that the confident `links` confirm, the one with the fewest values is used, because the
    others may identify one scan of a patient.
    """
    if len(links) < MIN_LINK_COUNT:
        return None
    components = find_connected_components(len(paths), links)
    scan_rows = links["first"][
        np.unique(components[links["first"]], return_index=True)[1]
    ]  # one for each scan
    candidates = (np.unique(keys, return_inverse=True)[1] for keys in _iter_path_parts(paths))
    confirmed = [
        keys
        for keys in candidates
        if keys.max() + 1 >= MIN_KEY_COUNT
        and np.bincount(keys).max() <= MAX_KEY_FRACTION * len(keys)
        and (keys[links["first"]] == keys[links["second"]]).mean() >= MIN_LINK_AGREEMENT
        and np.median(np.bincount(keys[scan_rows], minlength=keys.max() + 1)) <= MAX_SCANS_PER_KEY
        and compute_max_fold_count(labels, keys) > MIN_GROUPS
    ]
    return min(confirmed, key=np.max, default=None)


def _iter_path_parts(paths: Sequence[Path]) -> Iterator[list[str]]:
    """Yield the directories, their names, and the file names up to their first number, second, and so on."""
    yield [str(path.parent) for path in paths]
    yield [path.parent.name for path in paths]
    for number_count in range(1, MAX_NUMBERS_IN_PREFIX + 1):
        pattern = re.compile(rf"(\D*\d+){{1,{number_count}}}|.*", re.DOTALL)
        yield [match[0] for path in paths if (match := pattern.match(path.name))]
