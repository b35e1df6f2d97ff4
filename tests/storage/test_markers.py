import shutil

import pytest

from tumorboard import TumorboardError
from tumorboard.storage.markers import check_marker, mark_storage
from tumorboard.storage.path import StoragePath


def test_marker_is_seen_from_a_subdirectory_and_then_removed(tmp_path):
    with mark_storage(StoragePath.from_location(tmp_path)) as storage:
        check_marker(storage / "run/work")
        assert len(storage.list_files()) == 1
    assert storage.list_files() == []


def test_earlier_copy_at_the_same_path_is_rejected(tmp_path):
    path = tmp_path / "runs"
    with mark_storage(StoragePath.from_location(path)):
        shutil.copytree(path, tmp_path / "copy")
    with mark_storage(StoragePath.from_location(path)) as storage:
        path.rename(tmp_path / "original")
        (tmp_path / "copy").rename(path)
        with pytest.raises(TumorboardError, match=f"does not see the storage {path}"):
            check_marker(storage / "run/work")
