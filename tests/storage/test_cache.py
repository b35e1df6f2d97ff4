import numpy as np

from tumorboard.storage import sharded_rows
from tumorboard.storage.cache import CachedArray


def test_rows_written_out_of_order_are_read_without_the_writers_local_copy(storage, tmp_path, monkeypatch):
    array = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    with CachedArray(storage, "key").open_row_writer(array.shape, np.uint8) as write_rows:
        write_rows(1, array[1:])
        write_rows(0, array[:1])
    monkeypatch.setenv("TUMORBOARD_SCRATCH", str(tmp_path))
    np.testing.assert_array_equal(CachedArray(storage.with_search_key("other"), "key").read(), array)


def test_node_downloads_only_the_shards_of_the_rows_that_it_reads(storage, tmp_path, monkeypatch):
    array = np.random.default_rng(0).integers(0, 1000, (1003, 10, 5), np.int16)
    CachedArray(storage, "key").write(array)
    monkeypatch.setenv("TUMORBOARD_SCRATCH", str(tmp_path / "node"))
    monkeypatch.setattr(sharded_rows, "SHARD_BYTES", 10 * array[0].nbytes + 1)
    reader = CachedArray(storage.with_search_key("other"), "key").open_rows()
    rows = np.array([1002, 9, 0, 10, 9])
    assert reader.shape == array.shape
    np.testing.assert_array_equal(reader[rows], array[rows])
    downloaded_bytes = sum(path.stat().st_size for path in tmp_path.glob("node/*/*/*"))
    assert downloaded_bytes == (0 if storage.is_local else sharded_rows.HEADER_BYTES + 23 * array[0].nbytes)
