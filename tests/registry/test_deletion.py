import numpy as np
import pytest

import tumorboard
from tests.runs.synthetic_runs import write_run
from tests.runs.test_format2 import restore_storage
from tests.scans import make_phantom_png
from tumorboard import TumorboardError
from tumorboard.runs.aliases import get_utc_time
from tumorboard.runs.status import Heartbeat, write_heartbeat
from tumorboard.storage.cache import CachedArray, compute_digest, record_usage
from tumorboard.storage.leases import acquire_lease
from tumorboard.storage.path import StoragePath

LABELS = np.arange(20) % 2


def cache_array(kind, name, *cache_directories):
    """Returns a cached array that has been used through each of `cache_directories`."""
    array = CachedArray(cache_directories[0] / kind, compute_digest(name))
    array.write(np.zeros(1000, np.uint8))
    for directory in cache_directories:
        record_usage(directory / kind, array.key)
    return array


def test_cached_scans_are_removed_with_their_last_run(tmp_path, command):
    first, second = (write_run(tmp_path, name, LABELS, LABELS) for name in ("first", "second"))
    private = cache_array("pixels", "private", first.cache_directory)
    shared = cache_array("pixels", "shared", first.cache_directory, second.cache_directory)
    audited = cache_array("thumbnails", "audited", first.cache_directory, first.storage / "cache")
    compiled = cache_array("compiled", "graph", first.cache_directory)
    partial_path = tmp_path / f"cache/pixels/.{32 * 'a'}-{private.filename}"
    partial_path.write_bytes(b"scans")

    assert command("delete", "first/", "--storage", tmp_path).startswith("Deleted first")
    assert [array.exists() for array in (private, shared, audited, compiled)] == [False, True, True, True]
    assert not (tmp_path / "first").exists() and not partial_path.exists()
    assert [row.run for row in tumorboard.leaderboard(storage=tmp_path)] == ["second"]

    assert tumorboard.delete_run(tmp_path / "second").cache_bytes > 1000
    assert list(tmp_path.glob("cache/pixels/*")) == []


def test_alias_predicts_and_rolls_back_after_its_run_of_format_2_is_deleted(tmp_path, command, monkeypatch):
    monkeypatch.setenv("TUMORBOARD_RUNTIME", "float32")
    storage, image = restore_storage(tmp_path / "runs"), make_phantom_png(100, "glioma")
    pixels = cache_array("pixels", "scans", StoragePath.from_location(storage / "cache"))
    expected = tumorboard.load("released", storage).predict(image)
    with pytest.raises(TumorboardError, match="production is an alias"):
        tumorboard.delete_run("production", storage=storage)

    assert tumorboard.delete_run("released", storage=storage).aliases == ["production"]

    assert not pixels.exists()
    command("promote", "--rollback", "--storage", storage)
    assert tumorboard.load("production", storage).predict(image) == expected


def test_running_run_and_the_source_of_an_unfinished_run_are_kept(tmp_path):
    parent, child = (write_run(tmp_path, name, LABELS, LABELS) for name in ("parent", "child"))
    child.directory.remove("leaderboard.json")
    unknown = dict.fromkeys(["progress", "best_accuracy", "device", "budget_seconds"])
    write_heartbeat(
        child,
        Heartbeat(
            updated=get_utc_time(),
            metric="accuracy",
            stage="",
            elapsed_seconds=0,
            source_runs=["parent"],
            **unknown,
        ),
    )
    with acquire_lease(child.storage, "child"), pytest.raises(TumorboardError, match="child is running"):
        tumorboard.delete_run("child", storage=tmp_path)
    with pytest.raises(TumorboardError, match="unfinished run child needs parent"):
        tumorboard.delete_run("parent", storage=tmp_path)
    assert parent.is_finished
    for name in ("child", "parent"):
        tumorboard.delete_run(name, storage=tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("name", ["", "cache", "..", "project", "*"])
def test_name_that_is_not_a_run_deletes_nothing(name, tmp_path, monkeypatch):
    run = write_run(tmp_path / "runs", "first", LABELS, LABELS)
    cache_array("pixels", "scans", run.cache_directory)
    (run.storage / "project").write_json("run.json", {"epochs": 3})
    monkeypatch.chdir(run.directory.url)
    paths = set(tmp_path.rglob("*"))
    with pytest.raises(TumorboardError):
        tumorboard.delete_run(name, storage=tmp_path / "runs")
    assert set(tmp_path.rglob("*")) == paths
