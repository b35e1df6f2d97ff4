import pytest

from tests.scans import make_phantom_png, read_sources, write_files
from tumorboard import TumorboardError

PNG = make_phantom_png()


def write_classes(root, *class_names):
    return write_files(root, {f"{name}/1.png": PNG for name in class_names})


@pytest.fixture
def sources_with_different_names(tmp_path):
    return write_classes(tmp_path / "a", "glioma", "notumor"), write_classes(tmp_path / "b", "yes", "no")


def test_first_source_names_the_merged_classes(tmp_path):
    manifest = read_sources(
        write_classes(tmp_path / "a", "Glioma", "notumor", "pituitary"),
        write_classes(tmp_path / "b", "glioma_tumor", "No Tumour"),
        write_classes(tmp_path / "c", "no_tumor"),
    )
    assert manifest.classes == ("Glioma", "notumor", "pituitary")
    assert manifest.labels.tolist() == [0, 1, 2, 1, 0, 1]


def test_unmatched_class_of_a_later_source_is_rejected(sources_with_different_names):
    with pytest.raises(TumorboardError, match="b: the class yes matches none of glioma, notumor"):
        read_sources(*sources_with_different_names)


@pytest.mark.parametrize(
    ("target", "expected_classes", "expected_labels"),
    [
        ("glioma", ("glioma", "notumor"), [0, 1, 1, 0]),
        (None, ("glioma", "notumor"), [0, 1, 1]),
        ("yes", ("glioma", "notumor", "yes"), [0, 1, 1, 2]),
    ],
    ids=["merge", "drop", "keep"],
)
def test_mapping_resolves_an_unmatched_class(
    sources_with_different_names, target, expected_classes, expected_labels
):
    manifest = read_sources(*sources_with_different_names, classes={"yes": target})
    assert manifest.classes == expected_classes
    assert manifest.labels.tolist() == expected_labels


def test_similar_names_in_one_source_stay_separate(tmp_path):
    class_names = {"brain", "brain_tumor", "A+", "A-", "1-2", "12"}
    assert set(read_sources(write_classes(tmp_path, *class_names)).classes) == class_names
