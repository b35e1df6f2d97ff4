"""Approximate nearest-neighbor search over n unit vectors in O(n^1.5), by clustering them first."""

import math
import warnings

import numpy as np
from scipy.cluster.vq import kmeans2

MAX_EXACT_SEARCH_SIZE = 4096  # vectors; a smaller set is one cluster, so that it loses no neighbor
PROBED_CLUSTER_COUNT = 24
MAX_SIMILARITIES_PER_BATCH = 2**20  # bounds the memory use


def find_nearest_clusters(vectors: np.ndarray, count: int) -> np.ndarray:
    """Split `vectors` into about sqrt(n) clusters. Return each one's `count` nearest, as [vector, rank]."""
    cluster_count = math.isqrt(len(vectors))
    sample = vectors[np.random.default_rng(0).choice(len(vectors), 16 * cluster_count, replace=False)]
    with warnings.catch_warnings(action="ignore"):  # an empty cluster is harmless
        centroids = kmeans2(sample, sample[:cluster_count], iter=3, minit="matrix")[0]
    centroids /= np.linalg.norm(centroids, axis=1, keepdims=True) + 1e-9
    similarities = (batch @ centroids.T for batch in np.array_split(vectors, len(vectors) // 512))
    if count == 1:  # sorting would take most of the time
        return np.concatenate([batch.argmax(1, keepdims=True) for batch in similarities])
    return np.concatenate([(-batch).argsort(1)[:, :count].copy() for batch in similarities])


def find_nearest_vectors(vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and similarities, both [vector, count], of each vector's nearest others, unordered.

    A vector is compared with the members of its `PROBED_CLUSTER_COUNT` nearest clusters. If those are fewer
    than `count`, the remaining similarities are -1.
    """
    probed_clusters = np.zeros((len(vectors), 1), np.int64)
    if len(vectors) > MAX_EXACT_SEARCH_SIZE:
        probed_clusters = find_nearest_clusters(vectors, PROBED_CLUSTER_COUNT)
    nearest = np.zeros((len(vectors), count), np.int64)
    similarities = np.full((len(vectors), count), -1, np.float32)
    for cluster in np.unique(probed_clusters[:, 0]):
        members = np.flatnonzero(probed_clusters[:, 0] == cluster)
        queries = np.flatnonzero((probed_clusters == cluster).any(1))
        member_vectors = vectors[members]
        for batch in np.array_split(queries, len(queries) * len(members) // MAX_SIMILARITIES_PER_BATCH + 1):
            new_similarities = np.where(batch[:, None] == members, -1, vectors[batch] @ member_vectors.T)
            all_similarities = np.hstack([similarities[batch], new_similarities])
            all_indices = np.hstack([nearest[batch], np.broadcast_to(members, new_similarities.shape)])
            best = np.argpartition(all_similarities, -count, axis=1)[:, -count:]
            similarities[batch] = np.take_along_axis(all_similarities, best, 1)
            nearest[batch] = np.take_along_axis(all_indices, best, 1)
    return nearest, similarities
