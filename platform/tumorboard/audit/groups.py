"""Groups of images that must stay on one side of every split: by patient ID, duplicates and neighbors."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from tumorboard.audit.duplicates import NEAR_EXACT_SIMILARITY
from tumorboard.audit.links import concatenate_links, find_connected_components, link_equal_keys
from tumorboard.audit.neighbors import CONFIDENT_MARGIN
from tumorboard.audit.path_groups import find_path_keys
from tumorboard.audit.similar_ids import map_similar_ids
from tumorboard.data.manifest import Manifest, ManifestEntry, normalize_name
from tumorboard.data.sources.pseudonyms import is_case_pseudonym

# Inferred links would chain whole classes together, so these limits stop a group from growing.
MAX_GROUP_FRACTION = 0.025  # of all images
MAX_UNCERTAIN_GROUP_SIZE = 48  # distinct images, merged through links below CONFIDENT_MARGIN
MIN_GROUPS_PER_CLASS = 6
# The accuracy on inferred groups minus that on true patients, from benchmarks/inferred_groups.py. Measure it
# again after changing how groups are inferred.
MEASURED_OPTIMISM = 0.002


def has_known_patient(entry: ManifestEntry) -> bool:
    """Return whether the metadata of `entry` groups it, so that nothing need be inferred from its pixels."""
    return bool(entry.patient or entry.visit) and not is_case_pseudonym(entry.patient)


def compute_known_groups(entries: Sequence[ManifestEntry], *duplicate_links: np.ndarray) -> np.ndarray:
    """Return a group index for each entry, joining those with the same patient ID or visit, or a link.

    An empty patient ID or visit joins nothing.
    """
    patient_ids = {entry.patient for entry in entries}
    normalized_ids = {patient_id: normalize_name(patient_id) for patient_id in patient_ids}
    id_links = link_equal_keys(
        ((kind, value), row)
        for row, entry in enumerate(entries)
        for kind, value in (("patient", normalized_ids[entry.patient]), ("visit", entry.visit))
        if value
    )
    return find_connected_components(len(entries), id_links, *duplicate_links)


def merge_similar_id_groups(
    groups: np.ndarray, entries: Sequence[ManifestEntry], is_test: np.ndarray
) -> np.ndarray:
    """Merge the `groups` [row] whose patient IDs are similar, as `merge_groups_by_key` does."""
    set_indices = map_similar_ids(entry.patient for entry in entries)
    keys = np.array([set_indices.get(normalize_name(entry.patient), -1) for entry in entries])
    return merge_groups_by_key(groups, keys, is_test)


def merge_groups_by_key(groups: np.ndarray, keys: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Merge the `groups` [row] that share one of `keys` [row], and return the new group indices.

    A key of -1 merges nothing. A key is only a sign of one patient, so it does not overrule a predefined test
    set: a group that has a row in `is_test` merges only with other such groups.
    """
    has_test_rows = np.bincount(groups, is_test) > 0
    links = link_equal_keys(
        ((key, has_test_rows[group]), group) for key, group in zip(keys, groups, strict=True) if key >= 0
    )
    return find_connected_components(len(has_test_rows), links)[groups]


def infer_groups(
    groups: np.ndarray,
    manifest: Manifest,
    neighbor_links: np.ndarray,
    duplicate_links: np.ndarray,
    is_test: np.ndarray,
) -> np.ndarray:
    """Merge the `groups` [row] of images without a patient ID, by their paths and by `neighbor_links`."""
    entries, labels = manifest.entries, manifest.labels
    is_known = np.array([has_known_patient(entry) for entry in entries])
    confident_links = neighbor_links[neighbor_links["margin"] >= CONFIDENT_MARGIN]
    # Thin adjacent slices count as inexact duplicates, and so have no neighbor link.
    slice_links = concatenate_links(
        confident_links, duplicate_links[duplicate_links["similarity"] < NEAR_EXACT_SIMILARITY]
    )
    path_keys = find_path_keys([entry.path for entry in entries], labels, slice_links)
    if path_keys is not None:
        groups = merge_groups_by_key(groups, np.where(is_known, -1, path_keys), is_test)
        neighbor_links = confident_links  # the others are a substitute for what the paths have revealed
    return merge_neighbor_groups(groups, neighbor_links, labels, is_known, is_test)


def merge_neighbor_groups(
    groups: np.ndarray,
    neighbor_links: np.ndarray,
    labels: np.ndarray,
    is_known: np.ndarray,
    is_test: np.ndarray,
) -> np.ndarray:
    """Merge `groups` along `neighbor_links`, within the size limits, and return the new group indices.

    A training group that merges with a test group is removed from training, and chains of inferred links
    would remove nearly all of them. So it merges with one only through a direct, confident link.

    Args:
        groups: [row], the group indices so far.
        neighbor_links: From `find_neighbors`, most confident first.
        labels: [row], class indices.
        is_known: [row], whether the patient is known. A link between two such rows is ignored.
        is_test: [row], whether the row is in a predefined test set.
    """
    links = neighbor_links[~(is_known[neighbor_links["first"]] & is_known[neighbor_links["second"]])]
    group_pairs = [
        (int(groups[first]), int(groups[second])) for first, second in links[["first", "second"]].tolist()
    ]
    has_test_rows = np.bincount(groups, is_test) > 0
    is_on_test_side = has_test_rows.copy()
    group_count = len(has_test_rows)
    disjoint_set = DisjointSet(range(group_count))
    row_counts = np.bincount(groups)  # valid at the roots of `disjoint_set`
    max_rows_by_class = np.bincount(labels) // MIN_GROUPS_PER_CLASS
    max_rows = max(MAX_GROUP_FRACTION * len(groups), MAX_UNCERTAIN_GROUP_SIZE)
    max_uncertain_size = min(MAX_UNCERTAIN_GROUP_SIZE, MAX_GROUP_FRACTION * group_count)

    def count_merged_rows(first_group: int, second_group: int) -> int:
        return row_counts[disjoint_set[first_group]] + row_counts[disjoint_set[second_group]]

    def merge_groups(first_group: int, second_group: int) -> None:
        row_count = count_merged_rows(first_group, second_group)
        if disjoint_set.merge(first_group, second_group):
            row_counts[disjoint_set[first_group]] = row_count

    # First, confident links move training groups to the test side.
    for link, pair in zip(links, group_pairs, strict=True):
        train_group, test_group = pair if has_test_rows[pair[1]] else pair[::-1]
        is_confident = link["margin"] >= CONFIDENT_MARGIN
        if is_confident and has_test_rows[test_group] and not is_on_test_side[train_group]:
            is_on_test_side[train_group] = True
            merge_groups(*pair)
    # Then groups merge within each side.
    for link, pair in zip(links, group_pairs, strict=True):
        link_labels = labels[[link["first"], link["second"]]]
        can_merge = count_merged_rows(*pair) <= min(max_rows, max_rows_by_class[link_labels].min())
        if link["margin"] < CONFIDENT_MARGIN:
            is_small = sum(map(disjoint_set.subset_size, pair)) <= max_uncertain_size
            can_merge = can_merge and is_small and link_labels[0] == link_labels[1]
        if can_merge and is_on_test_side[pair[0]] == is_on_test_side[pair[1]]:
            merge_groups(*pair)
    roots = [disjoint_set[group] for group in range(group_count)]
    return np.unique(roots, return_inverse=True)[1][groups]
