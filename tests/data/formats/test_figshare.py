import h5py
import numpy as np
import pytest

from tests.scans import encode_figshare_mat, encode_hdf5, read_sources
from tumorboard import TumorboardError
from tumorboard.data.decoder import decode_image, open_scan
from tumorboard.data.phantoms import generate_phantom


@pytest.fixture
def other_file(tmp_path):
    path = tmp_path / "other.mat"
    path.write_bytes(encode_figshare_mat(*generate_phantom("meningioma", patient=3)))
    return str(path)


def test_published_mat_files_match_their_converted_images_and_table_rows(shared_data):
    table_entries = {
        entry.path.stem: entry for entry in read_sources(shared_data / "figshare/labels.csv").entries
    }
    entries = read_sources(shared_data / "formats/mat").entries
    assert len(entries) == 6
    for entry in entries:
        expected = table_entries[entry.path.stem]
        assert (entry.label, entry.patient) == (expected.label, expected.patient)
        assert np.corrcoef(decode_image(entry.path).ravel(), decode_image(expected.path).ravel())[0, 1] > 0.99
        with open_scan(entry.mask) as scan:
            mask = scan.read_mask(0)
        np.testing.assert_array_equal(mask > 0, decode_image(expected.mask) > 0)


def test_external_link_is_not_followed(other_file):
    content = encode_hdf5({"cjdata": h5py.ExternalLink(other_file, "/cjdata")})
    with pytest.raises(TumorboardError, match="has no cjdata/image"):
        decode_image(content)


def test_external_storage_is_not_read(other_file, tmp_path):
    with h5py.File(tmp_path / "external.mat", "w") as file:
        file.create_dataset("cjdata/image", (16, 16), "u1", external=[(other_file, 0, 256)])
    with pytest.raises(TumorboardError, match="not a numeric matrix that is stored in the file"):
        decode_image(tmp_path / "external.mat")
