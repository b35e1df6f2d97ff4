"""SIFT keypoints of thumbnails, and an approximate nearest-neighbor index that also matches flipped ones."""

from functools import partial
from itertools import batched
from typing import NamedTuple

import cv2
import numpy as np

from tumorboard.audit.thumbnails import map_thumbnails
from tumorboard.audit.vector_search import find_nearest_clusters
from tumorboard.data.parallel import TaskMapper, run_tasks

KEYPOINTS_PER_IMAGE = 72
COMPRESSED_DIMENSION = 40  # of a descriptor; SIFT's have 128
MAX_MATCHES_PER_PAIR = 30
MIN_KEYPOINTS_TO_CLUSTER = 8192
COMPRESSION_BATCH_SIZE = 8192
KEYPOINTS_PER_TASK = 2**15

KEYPOINT_DTYPE = np.dtype([("row", np.int32), ("position", np.float32, 2), ("descriptor", np.uint8, 128)])

# Flipping an image reverses the rows of a descriptor's 4 x 4 cells, and the 8 orientations in each cell.
_FLIP_PERMUTATION = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()


def detect_keypoints(thumbnails: np.ndarray, map_tasks: TaskMapper | None = None) -> np.ndarray:
    """Return the keypoints of all `thumbnails` as one array of `KEYPOINT_DTYPE`, sorted by row."""
    by_image = map_thumbnails(_detect_image_keypoints, thumbnails, range(len(thumbnails)), map_tasks)
    keypoints = np.concatenate(by_image)
    keypoints["row"] = np.repeat(np.arange(len(by_image), dtype=np.int32), list(map(len, by_image)))
    return keypoints


class KeypointCluster(NamedTuple):
    """Keypoints with similar descriptors. Each array has one value for each keypoint."""

    rows: np.ndarray
    descriptors: np.ndarray
    is_stored_flipped: np.ndarray
    groups: np.ndarray
    is_query: np.ndarray


def match_clusters(clusters: list[KeypointCluster]) -> np.ndarray:
    """Return the matches of `KeypointIndex.find_nearest_images` within each of `clusters`."""
    matches = []
    for rows, descriptors, is_stored_flipped, groups, is_query in clusters:
        queries = np.flatnonzero(is_query)
        batch_count = len(queries) * len(rows) // 2**20 + 1  # bounds the similarity matrix's size
        for batch in np.array_split(queries, batch_count):
            similarities = descriptors[batch] @ descriptors.T
            np.putmask(similarities, groups[batch, None] == groups, -1)
            nearest = similarities.argmax(1)
            is_flipped = is_stored_flipped[batch] ^ is_stored_flipped[nearest]
            is_other_group = groups[batch] != groups[nearest]
            matches.append(np.stack([rows[batch], rows[nearest], is_flipped], 1)[is_other_group])
    return np.concatenate(matches)


class KeypointIndex:
    """Finds matching keypoints without comparing all pairs: a keypoint is compared within its cluster only.

    A descriptor and its flipped form are stored in one canonical form, so that one search finds both: the
    form in which the first component that flipping negates is positive.
    """

    def __init__(self, keypoints: np.ndarray, image_count: int) -> None:
        """Index `keypoints` of `KEYPOINT_DTYPE`, sorted by row. Every row is below `image_count`."""
        self._rows = keypoints["row"].copy()
        self._positions = keypoints["position"].copy()
        keypoint_counts = np.bincount(self._rows, minlength=image_count)
        self._end_offsets = np.cumsum(keypoint_counts)
        self._start_offsets = self._end_offsets - keypoint_counts
        self._descriptors, self._flip_signs = _compress_descriptors(keypoints["descriptor"])
        self._is_stored_flipped = self._descriptors[:, self._flip_signs.argmin()] < 0
        self._descriptors[self._is_stored_flipped] *= self._flip_signs
        self._clusters = _cluster_descriptors(self._descriptors)

    def find_nearest_images(
        self, is_query: np.ndarray, groups: np.ndarray, map_tasks: TaskMapper | None = None
    ) -> np.ndarray:
        """Find the best match in another group for each keypoint of the query images.

        Args:
            is_query: [image], whether to search for the image's keypoints.
            groups: [image], group IDs. Images of one group are not matched with each other.
            map_tasks: Matches the clusters on other nodes.

        Returns:
            [match, 3]: the query's row, the matched row, and 1 if the match is flipped or else 0.
        """
        batch_size = max(KEYPOINTS_PER_TASK * len(self._clusters) // max(len(self._rows), 1), 1)

        def select_cluster(indices: np.ndarray) -> KeypointCluster:
            rows = self._rows[indices]
            return KeypointCluster(
                rows,
                self._descriptors[indices],
                self._is_stored_flipped[indices],
                groups[rows],
                is_query[rows],
            )

        tasks = (
            partial(match_clusters, list(map(select_cluster, batch)))
            for batch in batched(self._clusters, batch_size, strict=False)
        )
        return np.concatenate([np.empty((0, 3), np.int32), *run_tasks(tasks, map_tasks)])

    def match_positions(
        self, first_row: int, second_row: int, is_flipped: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions [match, 2] in each image of the keypoints that are mutual best matches.

        At most `MAX_MATCHES_PER_PAIR` are returned, most similar first.
        """
        first_positions, first_descriptors = self._get_image_keypoints(first_row, is_flipped=False)
        second_positions, second_descriptors = self._get_image_keypoints(second_row, is_flipped)
        similarities = first_descriptors @ second_descriptors.T
        nearest = similarities.argmax(1)
        mutual = np.flatnonzero(similarities.argmax(0)[nearest] == np.arange(len(nearest)))
        mutual = mutual[np.argsort(-similarities[mutual, nearest[mutual]])[:MAX_MATCHES_PER_PAIR]]
        return first_positions[mutual], second_positions[nearest[mutual]]

    def _get_image_keypoints(self, row: int, is_flipped: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return one image's positions and descriptors, the latter in flipped form if `is_flipped`."""
        span = slice(self._start_offsets[row], self._end_offsets[row])
        needs_flip = self._is_stored_flipped[span] ^ is_flipped
        signs = np.where(needs_flip[:, None], self._flip_signs, np.float32(1))
        return self._positions[span], self._descriptors[span] * signs


def _detect_image_keypoints(thumbnail: np.ndarray) -> np.ndarray:
    sift = cv2.SIFT.create(KEYPOINTS_PER_IMAGE, contrastThreshold=0.02)
    points, descriptors = sift.detectAndCompute(thumbnail, None)
    keypoints = np.empty(len(points), KEYPOINT_DTYPE)
    if points:
        keypoints["position"] = [point.pt for point in points]
        keypoints["descriptor"] = descriptors
    return keypoints


def _to_root_sift(descriptors: np.ndarray) -> np.ndarray:
    return np.sqrt(descriptors / np.maximum(descriptors.sum(1, keepdims=True, dtype=np.float32), 1))


def _compress_descriptors(descriptors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project RootSIFT descriptors onto their principal axes, half whiten them and scale them to length 1.

    The axes are fitted on both the original and the flipped descriptors. So flipping an image either keeps
    or negates each component.

    Returns:
        The descriptors [keypoint, COMPRESSED_DIMENSION], and the signs that flip one.
    """
    subsample = descriptors[:: len(descriptors) // 20_000 + 1]
    # The identity rows keep the covariance at full rank when there are few keypoints.
    sample = _to_root_sift(np.concatenate([subsample, np.eye(128, dtype=np.uint8)]))
    sample = np.concatenate([sample, sample[:, _FLIP_PERMUTATION]])
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(sample.T))  # in ascending order
    variances = eigenvalues[::-1][:COMPRESSED_DIMENSION]
    axes = eigenvectors[:, ::-1][:, :COMPRESSED_DIMENSION]
    flip_signs = np.sign((axes * axes[_FLIP_PERMUTATION]).sum(0)).astype(np.float32)
    mean = sample.mean(0)
    projection = (axes / variances**0.25).astype(np.float32)
    compressed = np.empty((len(descriptors), COMPRESSED_DIMENSION), np.float32)
    for start in range(0, len(descriptors), COMPRESSION_BATCH_SIZE):
        batch = slice(start, start + COMPRESSION_BATCH_SIZE)
        projected = (_to_root_sift(descriptors[batch]) - mean) @ projection
        compressed[batch] = projected / np.linalg.norm(projected, axis=1, keepdims=True)
    return compressed, flip_signs


def _cluster_descriptors(descriptors: np.ndarray) -> list[np.ndarray]:
    """Split n descriptors into about sqrt(n) clusters, so that matching is O(n^1.5). Return their indices.

    A small set is one cluster, so that it loses no match at a cluster boundary.
    """
    if len(descriptors) < MIN_KEYPOINTS_TO_CLUSTER:
        return [np.arange(len(descriptors))] if len(descriptors) else []
    assignments = find_nearest_clusters(descriptors, 1)[:, 0]
    order = np.argsort(assignments, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(assignments[order])) + 1)
