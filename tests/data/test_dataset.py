import hashlib
import pickle
import shutil
import sys

import numpy as np
import pytest
from ray import cloudpickle

from tests.processes import run_command
from tests.scans import make_phantom_png, read_sources, write_files
from tumorboard import TumorboardError
from tumorboard.data import remote_decoding
from tumorboard.data.dataset import build_training_views, compute_content_hashes, decode_views
from tumorboard.data.phantoms import generate_phantom
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.storage.path import StoragePath

PREPROCESSOR = Preprocessor(size=32, channels=1, crop_to_head=True)
VALID_FILES = {
    "glioma/[1].png": make_phantom_png(1),
    "glioma/2.png": make_phantom_png(2),
    "notumor/é 3.png": make_phantom_png(3),
}
# More files than the 50 to which other lists of errors are shortened.
CORRUPT_FILES = dict.fromkeys(
    (f"glioma/truncated{index}.png" for index in range(60)), make_phantom_png()[:200]
)
CORRUPT_FILES["notumor/text.dcm"] = b"no scan"

AUDIT_WITH_FILE_SIZE_LIMIT = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
from tumorboard.cli.main import main
main()
"""


def decode_manifest(manifest, cache_directory, skip_unreadable, map_tasks=None):
    return decode_views(
        manifest,
        compute_content_hashes(manifest),
        build_training_views(manifest, PREPROCESSOR),
        StoragePath.from_location(cache_directory),
        format_path=str,
        skip_unreadable=skip_unreadable,
        map_tasks=map_tasks,
    )


@pytest.fixture
def partly_corrupt_manifest(tmp_path):
    return read_sources(write_files(tmp_path / "data", VALID_FILES | CORRUPT_FILES))


def test_one_error_lists_all_unreadable_files(partly_corrupt_manifest, tmp_path):
    with pytest.raises(TumorboardError, match="61 images can't be used") as error:
        decode_manifest(partly_corrupt_manifest, tmp_path, skip_unreadable=False)
    assert all(name in str(error.value) for name in CORRUPT_FILES)


def test_skip_unreadable_keeps_the_readable_rows_in_order(partly_corrupt_manifest, tmp_path):
    manifest, arrays = decode_manifest(partly_corrupt_manifest, tmp_path, skip_unreadable=True)
    assert len(manifest.read_errors) == 61
    assert manifest.labels.tolist() == [0, 0, 1]
    expected = [PREPROCESSOR(generate_phantom("glioma", patient)[0][..., None])[0] for patient in (2, 1, 3)]
    np.testing.assert_array_equal(arrays["pixels"].read(), expected)


def test_remote_decoding_gives_the_same_arrays_and_errors_as_local_decoding(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(remote_decoding, "MAX_BATCH_IMAGES", 30)
    scan_directory = shutil.copytree(phantoms.parent, tmp_path / "scans")
    manifest = read_sources(scan_directory / phantoms.name)
    manifest.entries[40].path.write_bytes(b"corrupt")
    manifest.entries[70].path.unlink()

    def run_without_source_files(tasks):
        serialized_tasks = list(map(cloudpickle.dumps, tasks))
        moved_directory = scan_directory.rename(tmp_path / "moved")
        results = [pickle.loads(task)() for task in serialized_tasks]
        moved_directory.rename(scan_directory)
        return results

    def collect_results(cache_directory, map_tasks):
        with pytest.raises(TumorboardError, match="2 images can't be used") as error:
            decode_manifest(manifest, cache_directory, skip_unreadable=False, map_tasks=map_tasks)
        _, arrays = decode_manifest(manifest, cache_directory, skip_unreadable=True, map_tasks=map_tasks)
        return str(error.value), arrays["pixels"].read(), arrays["masks"].read()

    np.testing.assert_equal(
        collect_results(tmp_path / "remote", run_without_source_files),
        collect_results(tmp_path / "local", None),
    )


@pytest.mark.parametrize("has_other_content", [False, True])
def test_driver_sends_files_only_if_a_worker_cannot_read_the_same_ones(
    tmp_path, monkeypatch, has_other_content
):
    monkeypatch.setattr(remote_decoding, "MAX_BATCH_IMAGES", 4)
    files = {
        f"{('glioma', 'notumor')[index % 2]}/{index}.png": make_phantom_png(index) for index in range(12)
    }
    manifest, sent_row_counts = read_sources(write_files(tmp_path / "data", files)), []
    path = manifest.entries[5].path
    content = path.read_bytes()

    def run_on_other_node(tasks):
        for task in tasks:
            batch = task.func.__self__
            sent_row_counts.append(len(batch.entries) if batch.contents else 0)
            path.write_bytes(make_phantom_png(99) if has_other_content else content)
            result = task()
            path.write_bytes(content)
            yield result

    _, arrays = decode_manifest(manifest, tmp_path / "remote", False, run_on_other_node)
    _, expected = decode_manifest(manifest, tmp_path / "local", False)
    np.testing.assert_array_equal(arrays["pixels"].read(), expected["pixels"].read())
    assert sent_row_counts == ([0, 0, 4, 4] if has_other_content else [0, 0, 0])


@pytest.mark.system
def test_worker_reads_s3_data_from_its_origin(s3, tmp_path):
    content, directory = make_phantom_png(1), StoragePath.from_location("s3://runs/origin")
    directory.write_bytes("scan 1.png", content)
    (entry, *_) = read_sources(write_files(tmp_path, VALID_FILES)).entries
    entry.path.unlink()
    file = remote_decoding.SourceFile(f"{directory}/scan 1.png", hashlib.sha256(content).hexdigest())
    batch = remote_decoding.DecodeBatch({0: entry}, {entry.path: file})
    images, _ = batch.decode_rows(lambda decoded: decoded.image[..., 0])
    np.testing.assert_array_equal(images[0], generate_phantom("glioma", 1)[0])


def test_write_failure_is_reported_and_leaves_no_partial_array(phantoms, tmp_path):
    command = [sys.executable, "-c", AUDIT_WITH_FILE_SIZE_LIMIT, "audit", phantoms, "--storage", tmp_path]
    result = run_command(*command, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert "Traceback" not in result.stderr
    assert list((tmp_path / "cache/thumbnails").glob("*.npy")) == []
