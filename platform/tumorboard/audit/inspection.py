"""The audit of one dataset: its duplicates, its groups and its conflicting labels."""

from dataclasses import dataclass

import numpy as np

from tumorboard.audit.duplicates import DETECTION_VERSION, NEAR_EXACT_SIMILARITY, find_duplicates
from tumorboard.audit.fingerprints import Fingerprints
from tumorboard.audit.groups import (
    MEASURED_OPTIMISM,
    compute_known_groups,
    has_known_patient,
    infer_groups,
    merge_similar_id_groups,
)
from tumorboard.audit.keypoints import detect_keypoints
from tumorboard.audit.links import find_connected_components
from tumorboard.audit.neighbors import NEIGHBOR_LINK_DTYPE, find_neighbors
from tumorboard.audit.shortcuts import SHORTCUT_FEATURE_VIEW
from tumorboard.audit.thumbnails import get_thumbnail_view
from tumorboard.data.dataset import ImageView
from tumorboard.data.manifest import Manifest
from tumorboard.data.parallel import TaskMapper
from tumorboard.storage.cache import CachedArray, compute_digest


@dataclass(frozen=True)
class Audit:
    """The result of `audit_dataset`. Every array except the links has one value for each manifest row."""

    manifest: Manifest
    is_test: np.ndarray  # whether the row is in a predefined test set
    is_blank: np.ndarray
    duplicate_links: np.ndarray  # of DUPLICATE_LINK_DTYPE
    duplicate_groups: np.ndarray  # group indices, by duplicates alone
    known_groups: np.ndarray  # group indices, by patient IDs, visits and duplicates
    neighbor_links: np.ndarray  # of NEIGHBOR_LINK_DTYPE
    groups: np.ndarray  # `known_groups` merged by similar IDs and `infer_groups`: what splits keep together
    is_inferred: np.ndarray  # whether `infer_groups` enlarged the row's group
    label_conflicts: np.ndarray  # the `duplicate_links` that join the same image under two labels
    has_two_labels: np.ndarray  # whether the row is in such a conflict, or a duplicate of one that is

    def get_optimism(self, split_groups: np.ndarray) -> float | None:
        """Return `MEASURED_OPTIMISM` if the `split_groups` [row] of a run are this audit's inferred ones."""
        return (
            MEASURED_OPTIMISM
            if self.is_inferred.any() and np.array_equal(split_groups, self.groups)
            else None
        )


def get_audit_views(crop_to_head: bool) -> dict[str, ImageView]:
    """Return the views to decode: `thumbnails` for `audit_dataset`, and `traits` for `find_shortcuts`."""
    return {"thumbnails": get_thumbnail_view(crop_to_head), "traits": SHORTCUT_FEATURE_VIEW}


def audit_dataset(
    manifest: Manifest,
    thumbnails: CachedArray,
    is_test: np.ndarray,
    is_head_data: bool,
    map_tasks: TaskMapper | None = None,
) -> Audit:
    """Find the duplicates, groups and label conflicts of `manifest`.

    Args:
        manifest: The labeled images.
        thumbnails: The `thumbnails` view of `manifest`. Keypoints and duplicates are cached beside it.
        is_test: [row], whether the row is in a predefined test set.
        is_head_data: Whether the images are head scans. Neighbors are inferred only for those.
        map_tasks: Runs the heavy steps on other nodes. If it is None, this process runs them.
    """
    entries, labels = manifest.entries, manifest.labels
    images = thumbnails.read()
    duplicate_links = _drop_adjacent_slices(_load_or_find_duplicates(thumbnails, map_tasks), manifest)
    duplicate_groups = find_connected_components(len(entries), duplicate_links)
    known_groups = compute_known_groups(entries, duplicate_links)
    neighbor_links = np.empty(0, NEIGHBOR_LINK_DTYPE)
    if is_head_data and not all(map(has_known_patient, entries)):
        neighbor_links = find_neighbors(images, duplicate_groups, map_tasks)
    id_groups = merge_similar_id_groups(known_groups, entries, is_test)
    groups = infer_groups(id_groups, manifest, neighbor_links, duplicate_links, is_test)
    same_image_links = _drop_side_swaps(duplicate_links[duplicate_links["is_same"]], images, labels, groups)
    conflicts = same_image_links[labels[same_image_links["first"]] != labels[same_image_links["second"]]]
    return Audit(
        manifest=manifest,
        is_test=is_test,
        is_blank=np.asarray(images.max((1, 2)) == 0),
        duplicate_links=duplicate_links,
        duplicate_groups=duplicate_groups,
        known_groups=known_groups,
        neighbor_links=neighbor_links,
        groups=groups,
        is_inferred=np.bincount(groups)[groups] > np.bincount(id_groups)[id_groups],
        label_conflicts=conflicts,
        has_two_labels=_mark_conflicting_rows(conflicts, same_image_links, len(entries)),
    )


def compute_fingerprints(thumbnails: CachedArray, rows: np.ndarray) -> Fingerprints:
    """Return the fingerprints of the ascending `rows` of `thumbnails`."""
    return Fingerprints.from_keypoints(thumbnails.read(), _load_or_detect_keypoints(thumbnails), rows)


def _load_or_find_duplicates(thumbnails: CachedArray, map_tasks: TaskMapper | None) -> np.ndarray:
    links = _get_derived_array(thumbnails, "duplicates")
    if not links.exists():
        keypoints = _load_or_detect_keypoints(thumbnails, map_tasks)
        links.write(find_duplicates(thumbnails.read(), keypoints, map_tasks))
    return np.array(links.read())


def _load_or_detect_keypoints(thumbnails: CachedArray, map_tasks: TaskMapper | None = None) -> np.ndarray:
    keypoints = _get_derived_array(thumbnails, "keypoints")
    if not keypoints.exists():
        keypoints.write(detect_keypoints(thumbnails.read(), map_tasks))
    return keypoints.read()


def _get_derived_array(thumbnails: CachedArray, name: str) -> CachedArray:
    """Return an array whose key starts with that of `thumbnails`, so that both are pruned together."""
    version_digest = compute_digest(DETECTION_VERSION)[:6]
    return CachedArray(thumbnails.directory, f"{thumbnails.key}-{name}-{version_digest}")


def _drop_adjacent_slices(links: np.ndarray, manifest: Manifest) -> np.ndarray:
    """Remove the inexact links within one visit: its thin slices look alike but are not duplicates."""
    visits = np.array([entry.visit for entry in manifest.entries], object)
    first_visits, second_visits = visits[links["first"]], visits[links["second"]]
    return links[(first_visits == "") | (first_visits != second_visits) | (links["similarity"] == 1)]


def _drop_side_swaps(
    links: np.ndarray, thumbnails: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Remove the mirrored `links` between two classes that a flip swaps, such as left and right."""
    first, second = np.sort([labels[links["first"]], labels[links["second"]]], axis=0)
    is_swap = links["is_flipped"] & (first != second)
    is_kept = np.ones(len(links), bool)
    for pair in set(zip(first[is_swap], second[is_swap], strict=True)):
        from tumorboard.audit.side_dependence import find_side_dependent_classes  # scipy.stats imports slowly

        rows = np.flatnonzero(np.isin(labels, pair))
        if find_side_dependent_classes(thumbnails[..., None], rows, labels[rows], groups[rows]):
            is_kept &= ~(is_swap & (first == pair[0]) & (second == pair[1]))
    return links[is_kept]


def _mark_conflicting_rows(conflicts: np.ndarray, same_image_links: np.ndarray, row_count: int) -> np.ndarray:
    """Return a mask of the rows of `conflicts` and of their direct duplicates.

    Near-exact duplicates count as one image. Other links are followed for one step only, because a chain
    of thin slices can span a whole head.
    """
    near_exact_links = same_image_links[same_image_links["similarity"] >= NEAR_EXACT_SIMILARITY]
    components = find_connected_components(row_count, near_exact_links)

    def mark_linked_components(links: np.ndarray) -> np.ndarray:
        return np.isin(components, components[np.concatenate([links["first"], links["second"]])])

    is_in_conflict = mark_linked_components(conflicts)
    is_adjacent = is_in_conflict[same_image_links["first"]] | is_in_conflict[same_image_links["second"]]
    return mark_linked_components(same_image_links[is_adjacent])
