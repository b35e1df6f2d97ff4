import numpy as np
import pytest
from pydicom import uid

from tests.scans import encode_dicom, encode_nifti, encode_png, make_frame_groups, read_sources, write_files
from tumorboard import TumorboardError
from tumorboard.data.case_reader import find_cases
from tumorboard.data.formats.series_kinds import classify_name
from tumorboard.data.sources.workspace import Workspace

SLICES = np.arange(8 * 64, dtype=np.uint16).reshape(8, 8, 8) ** 2 % 251


def make_series(directory, number, description, positions=range(2), **tags):
    defaults = {
        "PatientID": "P1",
        "StudyInstanceUID": "1.2",
        "SeriesInstanceUID": f"1.2.{number}",
        "SeriesNumber": number,
        "SeriesDescription": description,
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
    }
    return {
        f"{directory}{index}.dcm": encode_dicom(
            SLICES[0], InstanceNumber=index + 1, ImagePositionPatient=[0, 0, position], **defaults | tags
        )
        for index, position in enumerate(positions)
    }


def list_cases(path, series=(), by_study=False):
    """Return the file names of each case, and the notes as one text."""
    notes = []
    with Workspace() as workspace:
        cases = find_cases(path, workspace, series, by_study, notes)
    return [[case_slice.source.name for case_slice in case.slices] for case in cases], " ".join(notes)


@pytest.mark.parametrize(
    ("description", "tags", "expected_note"),
    [
        ("ep2d_diff_3scan_trace", {}, "2 diffusion images"),
        ("EPI", {"DiffusionBValue": 1000.0}, "2 diffusion images"),
        ("Map", {"ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", "ADC"]}, "2 diffusion images"),
        ("Ax DSC", {}, "2 perfusion images"),
        ("EPI", {"NumberOfTemporalPositions": 40}, "2 time-series images"),
        ("EPI", {"positions": [0, 5] * 3}, "6 time-series images"),
        ("T1", {"ImageType": ["ORIGINAL", "PRIMARY", "P", "ND"]}, "2 phase images"),
        ("T1", {"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "2 mosaics"),
        ("Tumor", {"SOPClassUID": uid.SegmentationStorage}, "2 segmentations"),
        ("Mask_Tumor", {}, "2 segmentations"),
        ("Report", {"BurnedInAnnotation": "YES"}, "2 screen captures"),
        ("Report", {"SOPClassUID": uid.SecondaryCaptureImageStorage}, "2 screen captures"),
        ("T1 localizer", {}, "2 localisers"),
    ],
)
def test_non_anatomical_series_is_left_out_and_counted(tmp_path, description, tags, expected_note):
    write_files(tmp_path, make_series("a", 1, "T1") | make_series("b", 2, description, **tags))
    for series in ([], ["T1"]):
        cases, notes = list_cases(tmp_path, series)
        assert cases == [["a0.dcm", "a1.dcm"]]
        assert expected_note in notes


@pytest.mark.parametrize(
    "description",
    [
        "STEREO LOC",
        "T1 diffuse glioma",
        "t2_tse_tra_p2",
        "AX T1 in phase",
        "tfl3d_seg",
        "T1 block",
        "FLAIR FA120",
    ],
)
def test_anatomical_description_is_kept(description):
    assert classify_name(description) == ""


@pytest.mark.parametrize("selector", ["2", "Brain LOC thin", "loc", "thin", "localiser"])
def test_left_out_series_is_used_if_it_is_selected(tmp_path, selector):
    write_files(tmp_path, make_series("a", 1, "T1") | make_series("b", 2, "Brain LOC thin"))
    assert list_cases(tmp_path, [selector])[0] == [["b0.dcm", "b1.dcm"]]
    assert list_cases(tmp_path / "b0.dcm", [selector])[0] == [["b0.dcm"]]
    with pytest.raises(TumorboardError, match=r"localiser.*--series"):
        list_cases(tmp_path / "b0.dcm", ["T1"])


def test_series_of_converted_captures_or_of_several_echoes_is_kept(tmp_path):
    captures = make_series("a", 1, "T1", SOPClassUID=uid.SecondaryCaptureImageStorage)
    assert list_cases(write_files(tmp_path / "captures", captures)) == ([["a0.dcm", "a1.dcm"]], "")
    for echo in range(3):
        write_files(tmp_path / "echoes", make_series(f"echo{echo}-", 1, "T2", EchoTime=echo))
    (case,), notes = list_cases(tmp_path / "echoes")
    assert (len(case), notes) == (6, "")


def test_phase_frames_of_an_enhanced_file_are_left_out_and_counted():
    groups = [
        make_frame_groups(MRImageFrameTypeSequence={"ComplexImageComponent": component})
        for component in ["PHASE", "MAGNITUDE"] * 4
    ]
    notes = []
    with Workspace() as workspace:
        content = encode_dicom(SLICES, PerFrameFunctionalGroupsSequence=groups)
        (case,) = find_cases(content, workspace, (), False, notes)
    expected = SLICES[1::2] - SLICES[1::2].min(axis=(1, 2), keepdims=True)
    np.testing.assert_array_equal([case_slice.decode_image()[..., 0] for case_slice in case.slices], expected)
    assert "4 phase images" in notes[0]


@pytest.mark.parametrize("layout", ["{patient}/{series}/", "{patient}/{series}-", "{patient}-{series}-"])
@pytest.mark.parametrize("patient_id", ["Anonymous", "0001"])
def test_patients_with_equal_ids_and_uids_are_separate_studies(tmp_path, layout, patient_id):
    series = ["T1", "T2"] if "/" in layout else ["T1"]
    for offset, patient in enumerate("abc"):
        for number, description in enumerate(series, 1):
            prefix = layout.format(patient=patient, series=description)
            positions = [offset, offset + 5]
            write_files(tmp_path, make_series(prefix, number, description, positions, PatientID=patient_id))
    cases, notes = list_cases(tmp_path)
    assert ([len(case) for case in cases], notes) == ([2 * len(series)] * 3, "")


def test_anonymized_patients_in_class_directories_are_separate_studies(tmp_path):
    for prefix in ("a/1/", "a/2/", "b/3/", "b/4/"):
        write_files(tmp_path, make_series(prefix, 1, "T1", range(16), PatientID="Anonymous"))
    manifest = read_sources(tmp_path)
    assert manifest.case_ids.tolist() == np.repeat([0, 16, 32, 48], 16).tolist()
    assert len({entry.visit for entry in manifest.entries}) == 4


def test_series_that_was_exported_twice_does_not_divide_its_study(tmp_path):
    write_files(
        tmp_path, make_series("a/", 1, "T1") | make_series("b/", 1, "T1") | make_series("c/", 2, "T2")
    )
    cases, notes = list_cases(tmp_path)
    assert len(cases) == 1
    assert "Found 2 DICOM files with the study, series and image number of another file" in notes


def test_uploaded_directories_keep_anonymized_patients_apart():
    files = make_series("a/", 1, "T1", PatientID="") | make_series("b/", 1, "T1", PatientID="")
    with Workspace() as workspace:
        directory = workspace.store_files("the series", list(files.items()), ".dcm")
        assert [case.name for case in find_cases(directory, workspace, (), False)] == ["a", "b"]


def test_table_row_of_a_directory_is_one_study_of_its_anatomical_volumes(tmp_path):
    names = ["t1.nii.gz", "flair.nii.gz", "ADC.nii.gz"]
    files = {f"{label}/{name}": encode_nifti(SLICES[:2]) for label in "ab" for name in names}
    manifest = read_sources(
        write_files(tmp_path, files | {"labels.csv": b"path,label\na,x\nb,y"}) / "labels.csv"
    )
    assert manifest.case_ids.tolist() == [0] * 2 + [2] * 2
    assert "2 diffusion images" in manifest.notes[0]


def test_every_file_that_prediction_skips_is_counted(tmp_path):
    image = encode_png(SLICES[0])
    write_files(
        tmp_path,
        {
            "1.jfif": image,
            "2.gif": image,
            "3.avif": image,
            "3_mask.png": image,
            "scan.mgz": b"x",
            ".4.png": image,
        },
    )
    cases, notes = list_cases(tmp_path, by_study=True)
    assert cases == [["1.jfif", "2.gif", "3.avif"]]
    assert notes == "Ignored 1 file of other types: scan.mgz. Ignored 1 hidden scan file. Ignored 1 mask."


def test_scans_without_a_table_row_are_counted(tmp_path):
    files = {f"{index}.png": encode_png(SLICES[index]) for index in range(3)}
    write_files(tmp_path, files | {"labels.csv": b"path,label\n0.png,x\n1.png,y"})
    assert read_sources(tmp_path).notes == ("Ignored 1 scan file without a labeled row.",)
