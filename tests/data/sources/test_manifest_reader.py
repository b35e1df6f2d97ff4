import pytest

from tests.scans import (
    encode_figshare_mat,
    encode_hdf5,
    encode_zip,
    make_phantom_png,
    read_sources,
    write_files,
)
from tumorboard import TumorboardError
from tumorboard.data.phantoms import generate_phantom

FLAT_FILES = dict.fromkeys(["1.png", "2.png"], make_phantom_png())


def make_figshare_files():
    """Return the members of the figshare download, with three scans."""
    mat_files = {
        number: encode_figshare_mat(*generate_phantom("glioma", number), label=number, patient=f"MR0{number}")
        for number in (1, 2, 3)
    }
    return {
        "brainTumorDataPublic_1-2.zip": encode_zip({"1.mat": mat_files[1], "2.mat": mat_files[2]}),
        "brainTumorDataPublic_3-3.zip": encode_zip({"3.mat": mat_files[3]}),
        "cvind.mat": encode_hdf5({"cvind": [[5.0], [1.0], [2.0]]}),
        "README.txt": b"",
    }


@pytest.mark.parametrize("source_name", ["1512427.zip", "extracted"])
def test_figshare_download_gives_labels_patients_folds_and_masks(tmp_path, source_name):
    files = make_figshare_files()
    write_files(tmp_path, {"1512427.zip": encode_zip(files)})
    write_files(tmp_path / "extracted", files)
    entries = read_sources(tmp_path / source_name).entries
    assert [(entry.label, entry.patient, entry.fold) for entry in entries] == [
        ("meningioma", "MR01", 5),
        ("glioma", "MR02", 1),
        ("pituitary", "MR03", 2),
    ]
    assert all(entry.mask == entry.path for entry in entries)


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(TumorboardError, match="no class directories with images"):
        read_sources(tmp_path)


def test_flat_directory_is_one_class(tmp_path):
    assert read_sources(write_files(tmp_path, FLAT_FILES)).classes == (tmp_path.name,)


def test_flat_directory_is_labeled_by_its_only_table(tmp_path):
    write_files(tmp_path, FLAT_FILES | {"labels.csv": b"path,label\n1.png,a\n2.png,b"})
    assert read_sources(tmp_path).classes == ("a", "b")
