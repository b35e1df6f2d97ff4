"""What a model with a stored layout reads from files, directories and uploads."""

import nibabel
import numpy as np
import pytest

from tests import scans
from tests.data.studies import (
    MARKERS,
    decode_manifest,
    encode_volume,
    make_dicom_files,
    make_files,
    make_volume,
    read_marker_levels,
)
from tumorboard import TumorboardError
from tumorboard.data.case_reader import find_cases
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.sources.workspace import Workspace
from tumorboard.serving.messages import Upload
from tumorboard.serving.server_config import ServerSettings
from tumorboard.serving.study_images import StudyImages
from tumorboard.serving.uploads import compute_input_hash, read_uploaded_cases

STACKED = SequenceLayout(
    names=("T1", "FLAIR", "T1c"),
    planes=("axial",),
    volume_names=("FLAIR", "T1c", "T1"),
    accepted_missing=(("T1",),),
)
CONTRAST = SequenceLayout(names=("T1c",), planes=("axial",), accepted_missing=())
LEVELS = {"t1": [170, 85, 85], "flair": [85, 170, 85], "t1ce": [85, 85, 170], "t2": [85, 85, 85]}
STUDIES = {
    "BraTS": make_files("p1_{}.nii", MARKERS) | {"p1_seg.nii": encode_volume(make_volume("t1") // 200)},
    "DICOM": make_dicom_files("P", MARKERS),
    "4D": {"p1.nii": encode_volume(np.stack([make_volume(name) for name in ("flair", "t1ce", "t1")]))},
}


@pytest.fixture(params=["directory", "upload", "zip upload"])
def read_cases(request, tmp_path):
    def read_files(files, layout):
        if request.param == "directory":
            return find_cases(scans.write_files(tmp_path, files), workspace, (), True, [], layout=layout)
        files = files if request.param == "upload" else {"study.zip": scans.encode_zip(files)}
        uploads = [Upload(*item) for item in files.items()]
        return read_uploaded_cases(uploads, workspace, (), True, ServerSettings(), layout)[0]

    with Workspace() as workspace:
        yield read_files


@pytest.mark.parametrize("study", STUDIES)
def test_study_is_one_case_with_the_models_sequences(read_cases, study):
    (case,) = read_cases(STUDIES[study], STACKED)
    assert (case.sequences, case.missing_sequences, len(case.slices)) == (STACKED.names, (), 8)
    assert read_marker_levels(StudyImages.from_case(case).slices[3].decode()) == LEVELS


@pytest.mark.parametrize("study", STUDIES)
def test_single_sequence_model_reads_only_its_sequence(read_cases, study):
    (case,) = read_cases(STUDIES[study], CONTRAST.model_copy(update={"volume_names": STACKED.volume_names}))
    np.testing.assert_array_equal([item.decode_image()[..., 0] for item in case.slices], make_volume("t1ce"))


def test_patients_in_one_directory_are_separate_cases(read_cases):
    files = make_files("p1_{}.nii") | make_files("p2_{}.nii", ["flair", "t1ce"])
    first, second = read_cases(files, STACKED)
    assert (first.missing_sequences, second.missing_sequences) == ((), ("T1",))
    assert first.name.endswith("/p1_*")
    assert compute_input_hash(first) != compute_input_hash(second)


@pytest.mark.parametrize("layout", [STACKED, CONTRAST])
def test_study_without_a_needed_sequence_is_rejected(read_cases, layout):
    with pytest.raises(TumorboardError, match=r"has no T1c.*Ax T1 \(T1\).*--series 'T1c=TEXT'"):
        read_cases(make_dicom_files("P", ["t1", "flair"]), layout)


@pytest.mark.parametrize("is_4d", [False, True])
@pytest.mark.parametrize("value", [0, np.nan])
def test_blank_volume_is_a_missing_sequence(read_cases, is_4d, value):
    def make_study(blank_name):
        volumes = {name: make_volume(name).astype(np.float32) for name in ("flair", "t1ce", "t1")}
        volumes[blank_name][:] = value
        if is_4d:
            return {"p1.nii": encode_volume(np.stack(list(volumes.values())))}
        return {f"p1_{name}.nii": encode_volume(volume) for name, volume in volumes.items()}

    (case,) = read_cases(make_study("t1"), STACKED)
    assert (case.sequences, case.missing_sequences) == (("FLAIR", "T1c"), ("T1",))
    with pytest.raises(TumorboardError, match=r"has no T1c.*(T1c|t1ce) \(blank\)"):
        read_cases(make_study("t1ce"), STACKED)


def test_single_series_without_a_name_is_taken_to_be_the_models_sequence(read_cases):
    (case,) = read_cases({"scan.nii": encode_volume(make_volume("t1ce"))}, CONTRAST)
    assert (case.sequences, len(case.slices)) == ((), 8)


def test_series_option_selects_a_sequence(read_cases):
    layout, series = STACKED.apply_series_option(["t1ce=t2_tse"])
    (case,) = read_cases(STUDIES["DICOM"], layout)
    assert (series, read_marker_levels(case.slices[3].decode_image())["t2"]) == ([], [85, 85, 170])


def test_series_in_the_trained_plane_is_selected_and_another_plane_is_reported(read_cases):
    sagittal = encode_volume(make_volume("t1ce"), np.diag([-4.0, -4, 5, 1])[[2, 0, 1, 3]])
    files = {"p1_sag_t1ce.nii": sagittal, "p2_sag_t1ce.nii": sagittal} | make_files("p1_ax_{}.nii", ["t1ce"])
    cases = read_cases(files, CONTRAST)
    assert {case.name.rpartition("/")[2]: case.is_other_plane for case in cases} == {
        "p1_ax_t1ce.nii": False,
        "p2_sag_t1ce.nii": True,
    }


def test_thin_sagittal_volume_is_resliced_in_the_trained_plane(read_cases):
    axial = np.random.default_rng(0).integers(1, 99, (16, 20, 56), np.uint16)
    axial[:, 0] = 0
    image = nibabel.Nifti1Image(axial.T, np.diag([-2.0, -2, 2, 1]))
    image.header.set_dim_info(slice=0)
    (case,) = read_cases({"t1ce.nii": image.to_bytes()}, CONTRAST)
    assert not case.is_other_plane
    np.testing.assert_allclose([item.decode_image()[..., 0] for item in case.slices], axial, atol=1e-3)


def test_prediction_reads_the_slices_that_training_reads(tmp_path):
    scans.write_files(tmp_path, make_files("a/p_{}.nii"))
    manifest = scans.read_sources(tmp_path, max_slices=3)
    with Workspace() as workspace:
        layout = STACKED.model_copy(update={"max_slices": 3})
        (case,) = find_cases(tmp_path, workspace, (), True, [], layout=layout)
    assert [item.slice_number for item in case.slices] == [entry.frame for entry in manifest.entries]
    expected = [decoded.image for decoded in decode_manifest(manifest)]
    np.testing.assert_array_equal([item.decode_image() for item in case.slices], expected)
    assert read_marker_levels(case.get_slice(5).decode_image()) == LEVELS
