"""DICOM output: its attributes, its validity according to dciodvfy, and a round trip through Orthanc."""

import io
import json
import os
import shutil
import sys
from types import SimpleNamespace

import httpx
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid

import tumorboard
from tests.conftest import skip_or_fail
from tests.processes import (
    build_environment,
    find_free_port,
    is_port_open,
    run_command,
    run_in_background,
    wait_until,
)
from tests.scans import encode_dicom, extract_pdf_text, make_phantom_png, write_files
from tumorboard.data.case_reader import read_file_case
from tumorboard.data.phantoms import generate_phantom
from tumorboard.errors import TumorboardError
from tumorboard.reports.dicom_output import create_dicom_objects, encode_dicom_files, encode_dicom_zip

PATIENT_NAME = "Müller^Zoë"
STUDY_TAGS = {
    "SpecificCharacterSet": "ISO_IR 100",
    "PatientName": PATIENT_NAME,
    "PatientID": "P17",
    "PatientBirthDate": "19700101",
    "PatientSex": "F",
    "StudyInstanceUID": "1.2.826.0.1.3680043.8.498.1",
    "StudyDate": "20260102",
    "StudyTime": "101500",
    "StudyID": "7",
    "StudyDescription": "Schädel",
    "AccessionNumber": "A5",
    "SeriesInstanceUID": "1.2.826.0.1.3680043.8.498.1.1",
    "Modality": "MR",
}
DIRECTIONS = {
    "L": (1, 0, 0),
    "R": (-1, 0, 0),
    "P": (0, 1, 0),
    "A": (0, -1, 0),
    "H": (0, 0, 1),
    "F": (0, 0, -1),
}


def find_executable(name):
    search_path = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
    return shutil.which(name, path=search_path) or skip_or_fail(f"requires `{name}` on PATH")


def read_datasets(files):
    """Return the report and then the overlays in `files`, a mapping of file name to bytes."""
    datasets = [pydicom.dcmread(io.BytesIO(content)) for content in files.values()]
    return sorted(datasets, key=lambda dataset: (dataset.SeriesNumber, dataset.InstanceNumber))


def convert_scan(content, frame=0, target="glioma"):
    """Return the DICOM files for a report on `content` whose heatmap is transparent. It needs no model."""
    case_slice = read_file_case(content, None).get_slice(frame)
    image = case_slice.decode_image()
    heatmap = np.zeros(image.shape[:2], np.float32)
    explanation = SimpleNamespace(
        image=image, map=heatmap, is_chart=False, target=target, caption="", notes=[]
    )
    prediction = SimpleNamespace(model="run@1", label=target, needs_review=True)
    report = SimpleNamespace(
        case_slice=case_slice, explanations=[explanation], pdf=b"%PDF-", prediction=prediction
    )
    return encode_dicom_files(create_dicom_objects(report))


@pytest.fixture(scope="module")
def series():
    return {
        f"{position}.dcm": encode_dicom(
            generate_phantom("glioma", 100, position)[0],
            **STUDY_TAGS,
            SOPInstanceUID=f"{STUDY_TAGS['SeriesInstanceUID']}.{position + 1}",
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            ImagePositionPatient=[0, 0, 5 * position],
        )
        for position in range(3)
    }


@pytest.fixture(scope="module")
def output_datasets(model, series, tmp_path_factory):
    directory = write_files(tmp_path_factory.mktemp("series"), series)
    methods = ["gradcam", "canny", "member-shap"]
    return tumorboard.create_dicom_report(model, directory, methods=methods, slice=1, case="A17")


@pytest.fixture(scope="module")
def output_files(output_datasets):
    return encode_dicom_files(output_datasets)


def test_output_is_a_pdf_and_one_series_with_each_heatmap(output_files):
    report, *overlays = read_datasets(output_files)
    assert report.SOPClassUID == uid.EncapsulatedPDFStorage
    assert "A17" in extract_pdf_text(report.EncapsulatedDocument[: report.EncapsulatedDocumentLength])
    assert [overlay.SOPClassUID for overlay in overlays] == [uid.SecondaryCaptureImageStorage] * 2
    assert len({overlay.SeriesInstanceUID for overlay in overlays}) == 1
    assert "Grad-CAM" in overlays[0].DerivationDescription
    assert overlays[0].SourceImageSequence[0].ReferencedSOPInstanceUID.endswith(".1.1.2")


def test_output_has_the_patient_and_study_and_is_marked_as_research(output_files):
    keywords = STUDY_TAGS.keys() - {"SpecificCharacterSet", "SeriesInstanceUID", "Modality"}
    for dataset in read_datasets(output_files):
        assert {key: dataset.get(key) for key in keywords} == {key: STUDY_TAGS[key] for key in keywords}
        assert dataset.ContentQualification == "RESEARCH"
        assert dataset.SeriesDescription.startswith("RESEARCH ONLY")


def test_output_passes_dciodvfy(output_files, tmp_path):
    frames = np.eye(16, dtype=np.uint8)[None].repeat(2, 0)
    sparse_scan = encode_dicom(frames, SOPClassUID=uid.EnhancedMRImageStorage, StudyInstanceUID="1.2.3")
    files = output_files | convert_scan(sparse_scan, frame=1, target="胶质瘤")
    for path in write_files(tmp_path, files).iterdir():
        result = run_command(find_executable("dciodvfy"), path, check=False)
        lines = result.stderr.splitlines()
        assert {"EncapsulatedPDF", "SCImage"} & set(lines), result.stderr
        assert [line for line in lines if "Error" in line] == []


def test_output_in_the_study_does_not_change_its_prediction(model, series, output_files, tmp_path):
    expected = model.predict(write_files(tmp_path, series))
    assert model.predict(write_files(tmp_path, output_files)) == expected


@pytest.mark.parametrize("stored_orientation", ["LP", "RA", "PL", "AL", "PF", "HA", "RF", "FL"])
def test_patient_orientation_describes_the_overlay_pixels(stored_orientation):
    pixels = np.zeros((64, 64), np.uint8)
    pixels[4:20, 44:60] = 255  # at the end of its row and the start of its column
    row_direction, column_direction = (np.array(DIRECTIONS[letter]) for letter in stored_orientation)
    tags = {"ImageOrientationPatient": [*map(int, row_direction), *map(int, column_direction)]}
    _, overlay = read_datasets(convert_scan(encode_dicom(pixels, **STUDY_TAGS, **tags)))
    size = overlay.Columns
    row_sign, column_sign = np.sign(np.argwhere(overlay.pixel_array[:size, :, 0] > 128).mean(0) - size / 2)
    along_row, down_column = (np.array(DIRECTIONS[letter]) for letter in overlay.PatientOrientation)
    marker_position = column_sign * along_row + row_sign * down_column
    assert marker_position.tolist() == (row_direction - column_direction).tolist()


def test_oblique_orientation_and_pixel_shape_are_described():
    tags = {"ImageOrientationPatient": [0, 0.96, -0.28, 1, 0, 0], "PixelSpacing": [1, 2]}
    _, overlay = read_datasets(convert_scan(encode_dicom(np.eye(16, dtype=np.uint8), **STUDY_TAGS, **tags)))
    assert overlay.PatientOrientation == ["L", "PF"]
    assert overlay.PixelAspectRatio == [2000, 1000]  # the slice is transposed, so its pixels are tall


def test_overlay_repeats_the_review_flag():
    _, overlay = read_datasets(convert_scan(encode_dicom(np.eye(16, dtype=np.uint8), **STUDY_TAGS)))
    assert overlay.DerivationDescription.startswith("Prediction: glioma, flagged for review.")


def test_unknown_orientation_is_left_empty():
    _, overlay = read_datasets(convert_scan(encode_dicom(np.eye(16, dtype=np.uint8), **STUDY_TAGS)))
    assert not overlay.PatientOrientation


def test_overlay_references_its_frame():
    frames = np.eye(16, dtype=np.uint8)[None].repeat(4, 0)
    _, overlay = read_datasets(convert_scan(encode_dicom(frames, **STUDY_TAGS), frame=2))
    assert overlay.SourceImageSequence[0].ReferencedFrameNumber == 3


def test_nested_text_is_converted_from_the_character_set_of_the_input():
    code = pydicom.Dataset()
    code.CodeMeaning = "Schädel"
    scan = encode_dicom(np.eye(16, dtype=np.uint8), **STUDY_TAGS, ProcedureCodeSequence=[code])
    for dataset in read_datasets(convert_scan(scan)):
        assert dataset.ProcedureCodeSequence[0].CodeMeaning == "Schädel"


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_nonstandard_patient_values_are_copied():
    tags = STUDY_TAGS | {"PatientSex": "U", "PatientBirthDate": "00000000", "SOPClassUID": "1.2.3.4"}
    for dataset in read_datasets(convert_scan(encode_dicom(np.eye(16, dtype=np.uint8), **tags))):
        assert (dataset.PatientSex, dataset.PatientBirthDate) == ("U", "00000000")


@pytest.mark.parametrize(
    ("content", "message"),
    [(make_phantom_png(), "is not DICOM"), (encode_dicom(np.eye(16, dtype=np.uint8)), "no StudyInstanceUID")],
    ids=["png", "no-study"],
)
def test_input_without_a_study_is_rejected(model, content, message):
    with pytest.raises(TumorboardError, match=message):
        tumorboard.create_dicom_report(model, content)


def test_missing_extra_is_named(model, series, monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(TumorboardError, match=r"tumorboard\[dicom\]"):
        tumorboard.create_dicom_report(model, series["0.dcm"])


def test_command_writes_the_pdf_and_the_dicom_files(command, searched, series, tmp_path):
    scan_path, pdf_path = write_files(tmp_path, series) / "0.dcm", tmp_path / "report.pdf"
    flags = [
        "--method",
        "gradcam",
        "--out",
        pdf_path,
        "--dicom",
        tmp_path / "out",
        "--storage",
        searched.storage,
    ]
    command("report", "first", scan_path, *flags)
    report, overlay = read_datasets({path: path.read_bytes() for path in (tmp_path / "out").iterdir()})
    assert report.EncapsulatedDocument[: report.EncapsulatedDocumentLength] == pdf_path.read_bytes()
    assert overlay.StudyInstanceUID == STUDY_TAGS["StudyInstanceUID"]


@pytest.fixture
def orthanc(tmp_path):
    """An HTTP client of an empty Orthanc, which has no DICOM port and rejects other machines."""
    port, config_path, log_path = find_free_port(), tmp_path / "orthanc.json", tmp_path / "orthanc.log"
    config = {
        "HttpPort": port,
        "RemoteAccessAllowed": False,
        "DicomServerEnabled": False,
        "StorageDirectory": str(tmp_path / "orthanc"),
    }
    config_path.write_text(json.dumps(config))
    with (
        run_in_background(
            find_executable("Orthanc"), config_path, env=build_environment(), log_path=log_path
        ),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        wait_until(lambda: is_port_open(port), log_path)
        yield client


@pytest.mark.system
def test_orthanc_stores_the_output_in_the_study_and_returns_it(orthanc, series, output_datasets):
    for content in [*series.values(), encode_dicom_zip(output_datasets)]:
        orthanc.post("/instances", content=content).raise_for_status()
    (study,) = orthanc.get("/studies?expand").json()
    assert study["PatientMainDicomTags"]["PatientName"] == PATIENT_NAME
    instances_by_modality = {
        stored["MainDicomTags"]["Modality"]: stored["Instances"]
        for stored in orthanc.get(f"/studies/{study['ID']}/series").json()
    }
    assert {key: len(ids) for key, ids in instances_by_modality.items()} == {"MR": 3, "DOC": 1, "OT": 2}

    pdf = orthanc.get(f"/instances/{instances_by_modality['DOC'][0]}/pdf").content
    assert "A17" in extract_pdf_text(pdf)
    pixels_by_uid = {overlay.SOPInstanceUID: overlay.pixel_array for overlay in output_datasets[1:]}
    for instance_id in instances_by_modality["OT"]:
        tags = orthanc.get(f"/instances/{instance_id}/simplified-tags").json()
        preview = Image.open(io.BytesIO(orthanc.get(f"/instances/{instance_id}/preview").content))
        assert tags["PatientName"] == PATIENT_NAME
        np.testing.assert_array_equal(preview, pixels_by_uid[tags["SOPInstanceUID"]])
