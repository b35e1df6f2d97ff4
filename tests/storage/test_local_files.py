"""The storage on NFS. The client's caches and errors are simulated as nfs(5) and link(2) describe them."""

import errno
import io
import os
from pathlib import Path

import numpy as np
import pytest

from tumorboard import TumorboardError
from tumorboard.storage.cache import CachedArray
from tumorboard.storage.leases import LEASES_DIRECTORY, acquire_lease, is_leased
from tumorboard.storage.path import StoragePath


@pytest.fixture
def directory(tmp_path):
    return StoragePath.from_location(tmp_path)


@pytest.fixture
def cached_absences(monkeypatch):
    """A set of paths that this process fails to find, until it opens their parent directory."""
    absences = set()

    def wrap_lookup(function, opens_directory):
        def look_up_path(path, *args, **kwargs):
            if isinstance(path, str | Path):
                if any(Path(path).is_relative_to(absence) for absence in absences):
                    raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
                if opens_directory:
                    absences.difference_update([item for item in absences if item.parent == Path(path)])
            return function(path, *args, **kwargs)

        return look_up_path

    for module, name in ((os, "stat"), (io, "open"), (os, "scandir"), (os, "listdir")):
        monkeypatch.setattr(module, name, wrap_lookup(getattr(module, name), name.endswith("dir")))
    return absences


@pytest.mark.parametrize("absent_key", ["run", "run/work", "run/work/fold"])
@pytest.mark.parametrize(
    "read",
    [
        lambda work: work.exists("fold"),
        lambda work: work.read_bytes("fold") == b"done",
        lambda work: work.read_optional_bytes("fold") == b"done",
        lambda work: work.get_local_path("fold").read_bytes() == b"done",
        lambda work: work.get_size("fold") == 4,
        lambda work: work.list_names() == ["fold"],
        lambda work: [file.key for file in work.list_files()] == ["fold"],
    ],
)
def test_file_from_another_node_is_found_despite_a_cached_absence(
    directory, tmp_path, cached_absences, absent_key, read
):
    directory.write_bytes("run/work/fold", b"done")
    cached_absences.add(tmp_path / absent_key)
    assert not (tmp_path / "run/work/fold").exists()
    assert read(directory / "run/work")


def test_lease_from_another_node_is_seen_despite_a_cached_absence(directory, tmp_path, cached_absences):
    with acquire_lease(directory, "run"):
        cached_absences.add(tmp_path / LEASES_DIRECTORY / "run")
        assert is_leased(directory, "run")
        with pytest.raises(TumorboardError, match="Another search"), acquire_lease(directory, "run"):
            pass


def test_file_that_is_replaced_during_a_read_is_read_again(directory, monkeypatch):
    directory.write_bytes("status", b"new")
    errors, read_bytes = [OSError(errno.ESTALE, "Stale file handle")] * 2, Path.read_bytes

    def read_stale_file(path):
        if errors:
            raise errors.pop()
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_stale_file)
    assert directory.read_bytes("status") == b"new"


def test_repeated_link_request_still_has_exactly_one_winner(directory, monkeypatch):
    link = Path.hardlink_to
    monkeypatch.setattr(Path, "hardlink_to", lambda *paths: (link(*paths), link(*paths)))
    assert directory.create_exclusive("decision", b"first")
    assert not directory.create_exclusive("decision", b"second")
    assert directory.read_bytes("decision") == b"first"


def test_second_writer_keeps_the_array_that_other_nodes_have_mapped(directory, tmp_path):
    array = CachedArray(directory, "pixels")
    with array.open_row_writer((3,), np.int64) as write_rows:
        array.write(np.arange(3))
        inode = (tmp_path / array.filename).stat().st_ino
        write_rows(0, np.arange(3))
    assert [path.stat().st_ino for path in tmp_path.iterdir()] == [inode]


def test_removal_tolerates_open_files_but_no_other_remainder(directory, tmp_path, monkeypatch):
    directory.write_bytes("work/member/checkpoint", b"")
    remaining_name = ".nfs0001"

    def rename_open_file(path, *, dir_fd):
        os.rename(path, remaining_name, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", rename_open_file)
        directory.remove("work")
        assert [path.name for path in (tmp_path / "work/member").iterdir()] == [".nfs0001"]
        remaining_name = "new-checkpoint"
        with pytest.raises(OSError, match="not empty"):
            directory.remove("work")
