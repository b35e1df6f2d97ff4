"""Operations on links: structured arrays whose fields `first` and `second` are the indices of two rows."""

from collections.abc import Hashable, Iterable

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

LINK_DTYPE = np.dtype([("first", np.int64), ("second", np.int64)])


def concatenate_links(*link_arrays: np.ndarray) -> np.ndarray:
    """Join `link_arrays` into one array of `LINK_DTYPE`, without their other fields."""
    return np.concatenate([links[["first", "second"]].astype(LINK_DTYPE) for links in link_arrays])


def find_connected_components(row_count: int, *link_arrays: np.ndarray) -> np.ndarray:
    """Return a component index for each of `row_count` rows, equal for rows that the links connect."""
    links = concatenate_links(*link_arrays)
    graph = coo_array((np.ones(len(links)), (links["first"], links["second"])), shape=(row_count, row_count))
    return connected_components(graph, directed=False)[1]


def link_equal_keys(keyed_indices: Iterable[tuple[Hashable, int]]) -> np.ndarray:
    """Return links from each index of the (key, index) pairs to the first index that has the same key."""
    first_index_by_key: dict[Hashable, int] = {}
    pairs = [(first_index_by_key.setdefault(key, index), index) for key, index in keyed_indices]
    return np.array(pairs, LINK_DTYPE)
