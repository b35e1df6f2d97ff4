import json
import os
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.weights import SMALL_BACKBONE
from tumorboard import TumorboardError
from tumorboard.storage.cache import compute_digest, record_usage
from tumorboard.storage.leases import acquire_lease
from tumorboard.storage.path import StoragePath
from tumorboard.storage.pruning import prune_cache


def write_old_file(directory, key, size, age_seconds):
    directory.write_bytes(key, bytes(size))
    modified = time.time() - age_seconds
    os.utime(Path(directory.url, key), (modified, modified))


@given(shard_sizes=st.lists(st.integers(1, 50), max_size=8), limit=st.integers(0, 400))
def test_most_recent_entries_within_the_limit_are_kept_whole(shard_sizes, limit):
    with tempfile.TemporaryDirectory() as directory:
        cache = StoragePath.from_location(directory)
        for index, size in enumerate(shard_sizes):
            for shard in "01":
                write_old_file(cache, f"features/{compute_digest(index)}/{shard}.npy", size, 3600 * index)
        prune_cache(cache, limit)
        expected = [index for index in range(len(shard_sizes)) if 2 * sum(shard_sizes[: index + 1]) <= limit]
        assert (cache / "features").list_names() == sorted(map(compute_digest, expected))
        assert len(cache.list_files()) == 2 * len(expected)


def test_pruning_keeps_weights_unknown_files_and_entries_of_a_running_search(tmp_path, command):
    storage = StoragePath.from_location(tmp_path)
    cache = storage / "cache"
    kept_keys = {"weights/net.safetensors", "notes.txt", f"pixels/{compute_digest(1)}.npy"}
    evicted_keys = {f"pixels/{compute_digest(2)}.npy", f"weights/.{'a' * 32}-partial.safetensors"}
    for key in kept_keys | evicted_keys:
        write_old_file(cache, key, size=100, age_seconds=10**5)
    with acquire_lease(storage, "running"):
        record_usage(cache / "pixels", compute_digest(1))
        summary = json.loads(command("cache", "--keep=0", "--json", "--storage", tmp_path))
    assert {file.key for file in cache.list_files() if file.size} == kept_keys
    assert (summary["freed_bytes"], summary["kinds"]["pixels"]["bytes"]) == (200, 100)
    command("cache", "--keep=0", "--storage", tmp_path)
    assert (cache / "pixels").list_files() == []


def test_non_numeric_size_limit_is_rejected(tmp_path, command, monkeypatch):
    monkeypatch.setenv("TUMORBOARD_CACHE_GB", "5 GB")
    with pytest.raises(TumorboardError, match="TUMORBOARD_CACHE_GB is 5 GB"):
        command("cache", "--storage", tmp_path)


def test_weights_copied_to_s3_survive_pruning(cache, s3, command, tmp_path):
    site = StoragePath.from_location("s3://runs/site")
    weights_key = f"cache/weights/{SMALL_BACKBONE}.safetensors"
    command("weights", "--space=quick", "--storage", tmp_path)
    assert SMALL_BACKBONE in command("weights", "--space=quick", "--from", tmp_path, "--storage", site)
    site.write_bytes(f"cache/pixels/{compute_digest(1)}.npy", b"old")
    assert json.loads(command("cache", "--keep=0", "--json", "--storage", site))["freed_bytes"] == 3
    assert site.read_bytes(weights_key) == (tmp_path / weights_key).read_bytes()


def test_copying_weights_that_the_source_lacks_is_rejected(cache, command, tmp_path):
    command("weights", "--space=quick", "--storage", tmp_path / "source")
    with pytest.raises(TumorboardError, match="lacks vit_small"):
        command("weights", "--from", tmp_path / "source", "--storage", tmp_path / "site")
