import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

from tumorboard.audit.vector_search import MAX_EXACT_SEARCH_SIZE, find_nearest_vectors


@pytest.mark.parametrize(("vector_count", "min_recall"), [(300, 1), (MAX_EXACT_SEARCH_SIZE + 500, 0.95)])
def test_neighbors_match_an_exhaustive_search(vector_count, min_recall):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(vector_count // 4, 64))
    vectors = (centers.repeat(4, 0) + 0.7 * rng.normal(size=(vector_count, 64))).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = NearestNeighbors(n_neighbors=3, algorithm="brute").fit(vectors).kneighbors()[1]
    nearest, similarities = find_nearest_vectors(vectors, 3)
    assert (nearest[:, :, None] == expected[:, None]).any(1).mean() >= min_recall
    np.testing.assert_allclose(similarities, np.einsum("id,ikd->ik", vectors, vectors[nearest]), atol=1e-5)
