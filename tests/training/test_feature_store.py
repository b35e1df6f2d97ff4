"""Sharded feature files."""

import math
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tumorboard.storage.path import StoragePath
from tumorboard.training.feature_store import DeadlineExceededError, StoredView, ViewReader

IMAGE_COUNT = 600
FEATURE_MAPS = (torch.randn(IMAGE_COUNT, 3, 3, 4).bfloat16(), torch.randn(IMAGE_COUNT, 1, 1, 7).bfloat16())


def get_feature_maps(indices):
    return tuple(feature_map[indices] for feature_map in FEATURE_MAPS)


@pytest.fixture(scope="module")
def complete_view(tmp_path_factory):
    view = StoredView(StoragePath.from_location(tmp_path_factory.mktemp("features")), "key", IMAGE_COUNT)
    assert len(view.shards) == 3
    for shard_index in reversed(view.shards):
        view.write_shard(shard_index, get_feature_maps, math.inf)
    return view


@given(indices=st.lists(st.integers(0, IMAGE_COUNT - 1), min_size=1, max_size=40))
def test_reader_returns_the_written_rows_across_shards(complete_view, indices):
    actual = ViewReader(complete_view).read(np.array(indices))
    torch.testing.assert_close(actual, get_feature_maps(indices), rtol=0, atol=0)


def test_shard_that_exceeds_the_deadline_leaves_no_files(tmp_path):
    view = StoredView(StoragePath.from_location(tmp_path), "key", IMAGE_COUNT)
    view.write_shard(1, get_feature_maps, math.inf)

    def compute_features_slowly(indices):
        time.sleep(0.1)
        return get_feature_maps(indices)

    with pytest.raises(DeadlineExceededError):
        view.write_shard(0, compute_features_slowly, time.time() + 0.05)
    assert view.list_missing_shards() == [0, 2]
    assert sorted(file.key for file in view.directory.list_files()) == ["1.json", "1.npy"]
