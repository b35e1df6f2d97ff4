import pytest

from tumorboard import TumorboardError
from tumorboard.storage.path import StoragePath, open_storage


def test_missing_directory_is_listed_as_empty(storage):
    assert storage.list_names() == []


def test_written_files_are_listed_and_read(storage):
    storage.write_json("a/b.json", {"x": 1})
    storage.write_bytes("c", b"text")
    assert storage.list_names() == ["a", "c"]
    assert (storage / "a").read_json("b.json") == {"x": 1}


def test_remove_is_recursive_and_idempotent(storage):
    storage.write_bytes("a/b", b"text")
    storage.write_bytes("c", b"text")
    storage.remove("a")
    assert (storage / "a").list_names() == []  # SeaweedFS keeps the empty directory itself
    storage.remove("a")
    assert not storage.exists("a/b")
    assert storage.exists("c")


def test_interrupted_write_keeps_the_previous_content(storage):
    storage.write_bytes("file", b"complete")
    with pytest.raises(KeyboardInterrupt), storage.write_atomically("file") as temporary_path:
        temporary_path.write_bytes(b"partial")
        raise KeyboardInterrupt
    assert storage.read_bytes("file") == b"complete"
    assert storage.list_names() == ["file"]


def test_missing_bucket_is_rejected_by_name(s3):
    with pytest.raises(TumorboardError, match=r"s3://absent/runs.*Check the bucket"):
        StoragePath.from_location("s3://absent/runs")


def test_storage_location_is_the_argument_then_the_variable_then_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUMORBOARD_STORAGE", raising=False)
    assert open_storage() == StoragePath.from_location(tmp_path / "runs")
    monkeypatch.setenv("TUMORBOARD_STORAGE", "variable/")
    assert open_storage() == StoragePath.from_location(tmp_path / "variable")
    assert open_storage("argument") == StoragePath.from_location(tmp_path / "argument")
