import numpy as np
import pytest

from tests import scans
from tests.scans import make_dicom_series, read_sources, write_files
from tumorboard import TumorboardError
from tumorboard.data.decoder import decode_image

SLICES = np.ascontiguousarray(scans.generate_study("glioma", patient=1, slice_count=20)[0][:, ::4, ::4])


@pytest.fixture(scope="module")
def dicom_directory(tmp_path_factory):
    """Two classes with one study each: T1 (20 slices), FLAIR (16), a localizer (3) and a report."""
    root = tmp_path_factory.mktemp("dicom")
    for label, patient in (("glioma", "007"), ("healthy", "008")):
        files = {
            **make_dicom_series(patient, SLICES, number=1, description="T1"),
            **make_dicom_series(patient, SLICES[:16], number=2, description="t2 flair"),
            **make_dicom_series(patient, SLICES[:3], number=3, description="3-plane localizer"),
            "report.dcm": (scans.PYDICOM_SAMPLE_DIRECTORY / "test-SR.dcm").read_bytes(),
        }
        write_files(root / label / "visit", files)
    return root


@pytest.fixture
def short_series_directory(tmp_path):
    write_files(tmp_path / "a", make_dicom_series("1", SLICES[:4]))
    write_files(tmp_path / "b", make_dicom_series("2", SLICES[:4]))
    return tmp_path


@pytest.fixture
def mixed_table(tmp_path):
    """A table with a DICOM series, a NIfTI volume, a multi-frame DICOM, a directory of PNGs and one PNG."""
    write_files(tmp_path / "series", make_dicom_series("7", SLICES[:3]))
    write_files(tmp_path / "images", {f"s{index}.png": scans.encode_png(SLICES[index]) for index in (9, 10)})
    files = {
        "volume.nii.gz": scans.encode_nifti(SLICES[:4]),
        "frames.dcm": scans.encode_dicom(SLICES[:2]),
        "1.png": scans.make_phantom_png(),
        "labels.csv": b"path,label\nseries,a\nvolume.nii.gz,b\nframes.dcm,a\nimages,b\n1.png,a\n",
    }
    return write_files(tmp_path, files) / "labels.csv"


def test_complete_series_in_class_directories_are_studies(dicom_directory):
    manifest = read_sources(dicom_directory, series="t1")
    assert manifest.case_ids.tolist() == [0] * 20 + [20] * 20
    assert [entry.patient for entry in manifest.entries] == ["007"] * 20 + ["008"] * 20


def test_slices_of_a_series_are_in_anatomical_order(dicom_directory):
    entries = read_sources(dicom_directory, series="t1").entries[:20]
    images = [decode_image(entry.path)[..., 0] for entry in entries]
    np.testing.assert_array_equal(images, SLICES - SLICES.min(axis=(1, 2), keepdims=True))


def test_skipped_dicom_files_are_counted_by_reason(dicom_directory):
    assert read_sources(dicom_directory, series="t1").notes == (
        "Left out of the DICOM files: 6 localisers, 2 non-image objects, 32 unselected files. "
        "To use such a series, select it with data.series or --series.",
        "Found the sequence T1, which the model will select.",
    )


def test_series_command_lists_every_series(dicom_directory, command):
    lines = {" ".join(line.split()) for line in command("series", dicom_directory).splitlines()}
    assert {
        "1 T1 T1 axial 2 2 40",
        "2 t2 flair FLAIR axial 2 2 32",
        "3 3-plane localizer axial 2 2 6 localiser",
    } <= lines


def test_series_can_be_selected_by_number(dicom_directory):
    assert len(read_sources(dicom_directory, series=2).entries) == 32


def test_series_selection_without_a_match_is_rejected(dicom_directory):
    with pytest.raises(TumorboardError, match="No series matches dwi"):
        read_sources(dicom_directory, series="dwi")


def test_max_slices_limits_each_study(dicom_directory):
    assert read_sources(dicom_directory, max_slices=10).case_ids.tolist() == [0] * 10 + [10] * 10


def test_short_series_are_labeled_by_slice(short_series_directory):
    assert not read_sources(short_series_directory).by_study


def test_labels_of_study_groups_short_series(short_series_directory):
    assert read_sources(short_series_directory, labels_of="study").case_ids.tolist() == [0] * 4 + [4] * 4


def test_each_table_row_is_one_case(mixed_table):
    assert read_sources(mixed_table).case_ids.tolist() == [0, 0, 0, 3, 3, 3, 3, 7, 7, 9, 9, 11]


def test_images_of_a_directory_are_in_natural_sort_order(mixed_table):
    assert [entry.path.name for entry in read_sources(mixed_table).entries[9:11]] == ["s9.png", "s10.png"]


def test_labels_of_image_makes_every_slice_a_case(mixed_table):
    assert not read_sources(mixed_table, labels_of="image").by_study


@pytest.mark.parametrize(
    "description", ["LOC", "3 Plane Loc SSFSE", "3-pl T2* FGRE S", "AAHead_Scout", "Screen Save"]
)
def test_study_excludes_localizers_and_includes_other_short_series(tmp_path, description):
    for label in "ab":
        files = {
            **make_dicom_series(label, SLICES[:16], number=1, description="T1 block"),
            **make_dicom_series(label, SLICES[:1], number=2, description="T2"),
            **make_dicom_series(label, SLICES[:2], number=3, description=description),
        }
        write_files(tmp_path / label, files)
    assert read_sources(tmp_path, find_sequences=False).case_ids.tolist() == [0] * 17 + [17] * 17


def test_files_without_uids_are_grouped_by_patient_and_directory(tmp_path):
    files = {
        f"{'ab'[patient % 2]}/{patient}-{index}": scans.encode_dicom(SLICES[index], PatientID=f"P{patient}")
        for patient in range(4)
        for index in range(16)
    }
    _, study_sizes = np.unique(read_sources(write_files(tmp_path, files)).case_ids, return_counts=True)
    assert study_sizes.tolist() == [16] * 4
