"""Analyze, NRRD, MetaImage and NumPy files. `test_geometry` tests their orientation."""

import nibabel
import numpy as np
import pytest
import SimpleITK

from tests.scans import read_frames, read_sources
from tumorboard import TumorboardError
from tumorboard.data.dataset import compute_content_hashes
from tumorboard.data.remote_decoding import DecodeBatch, SourceFile

SLICES = np.random.default_rng(0).integers(1, 1000, (4, 24, 20), np.int16)
SLICES[:, 0, 0] = 0


def write_volume(path, slices=SLICES, is_compressed=False):
    path.parent.mkdir(exist_ok=True)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(slices), path, is_compressed)
    return path


@pytest.mark.parametrize("endianness", "<>")
@pytest.mark.parametrize("name", ["scan.hdr", "scan.img"])
def test_analyze_pair_is_read_in_radiological_order(tmp_path, endianness, name):
    header = nibabel.AnalyzeHeader(endianness=endianness)
    nibabel.AnalyzeImage(SLICES[:, ::-1].T, np.diag([-1, 1, 5, 1]), header).to_filename(tmp_path / name)
    np.testing.assert_array_equal(read_frames(tmp_path / name), SLICES)


def test_spm_affine_of_an_analyze_pair_is_applied(tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        image = nibabel.Spm2AnalyzeImage(SLICES[:, :, ::-1].T, np.diag([1.0, -1, 5, 1]))
        image.to_filename(tmp_path / label / "scan.hdr")
    manifest = read_sources(tmp_path)
    assert (len(manifest.entries), manifest.notes, manifest.read_errors) == (8, (), ())
    np.testing.assert_array_equal(read_frames(manifest.entries[0].path), SLICES)


@pytest.mark.parametrize("suffix", ["hdr", "mhd", "nhdr"])
def test_data_file_of_a_pair_is_hashed_and_decoded_without_a_temporary_copy(tmp_path, suffix):
    paths = [
        write_volume(tmp_path / label / f"scan.{suffix}", SLICES * factor)
        for factor, label in enumerate("ab", 1)
    ]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    manifest = read_sources(tmp_path)
    assert manifest.notes == ()
    assert len(set(compute_content_hashes(manifest))) == 8

    files = {entry.path: SourceFile(str(entry.path), "") for entry in manifest.entries}
    batch = DecodeBatch(dict(enumerate(manifest.entries)), files).attach_contents({})
    for file in list(tmp_path.glob("*/*")):
        file.unlink()
    images, errors = batch.decode_rows(lambda decoded: decoded.image[..., 0])
    assert not errors
    np.testing.assert_array_equal([images[row] for row in range(8)], [*SLICES, *SLICES * 2])


@pytest.mark.parametrize("suffix", ["mhd", "nhdr"])
def test_header_cannot_name_a_file_in_another_directory(tmp_path, suffix):
    header = write_volume(tmp_path / "private" / f"scan.{suffix}").read_text()
    path = tmp_path / f"other.{suffix}"
    path.write_text(header.replace("scan.raw", str(tmp_path / "private/scan.raw")))
    with pytest.raises(TumorboardError, match="is not in the header's directory"):
        read_frames(path)
    with pytest.raises(TumorboardError, match="in a separate file"):
        read_frames(path.read_bytes())


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
def test_truncated_volume_is_rejected(tmp_path, suffix, is_compressed):
    content = write_volume(tmp_path / f"scan.{suffix}", is_compressed=is_compressed).read_bytes()
    np.testing.assert_array_equal(read_frames(content), SLICES)
    with pytest.raises(TumorboardError, match="truncated"):
        read_frames(content[:-200])


@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
def test_damaged_compressed_volume_is_rejected(tmp_path, suffix):
    content = write_volume(tmp_path / f"scan.{suffix}", is_compressed=True).read_bytes()
    with pytest.raises(TumorboardError, match="damaged"):
        read_frames(content[:-900] + bytes(300) + content[-600:])


def test_oversized_volume_is_rejected_from_its_header():
    with pytest.raises(TumorboardError, match="limit"):
        read_frames(b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2000 2000 2000\nencoding: gzip\n\n")


def test_numpy_stack_is_read_and_an_ambiguous_array_is_rejected(tmp_path):
    np.save(tmp_path / "stack.npy", SLICES)
    np.save(tmp_path / "ambiguous.npy", SLICES.T)
    np.testing.assert_array_equal(read_frames(tmp_path / "stack.npy"), SLICES)
    with pytest.raises(TumorboardError, match=r"NumPy array .* Convert it to NIfTI"):
        read_frames(tmp_path / "ambiguous.npy")
