"""A stored model that has sequences, through the Python API and the commands."""

import json
import shutil

import pytest

import tumorboard
from tests import scans
from tests.data.studies import MARKERS, make_dicom_files, make_files
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.inference.model_directory import read_model, write_model
from tumorboard.storage.checksums import CHECKSUMS_FILE
from tumorboard.storage.path import StoragePath

LAYOUT = SequenceLayout(
    names=("T1", "FLAIR", "T1c"), planes=("axial",), accepted_missing=(("T1",),), max_slices=4
)


@pytest.fixture
def model_path(study_search, tmp_path, monkeypatch):
    """The model of `study_search` with LAYOUT. Its backbone takes three channels as well as one."""
    monkeypatch.setenv("TUMORBOARD_RUNTIME", "float32")
    path = shutil.copytree(study_search.model, tmp_path / "model")
    directory = StoragePath.from_location(path)
    info, fusion = read_model(directory)
    info = info.model_copy(update={"channels": 3, "sequences": LAYOUT})
    write_model(directory, info, fusion, directory.read_json(CHECKSUMS_FILE))
    return path


def test_search_stores_the_planes_of_its_data(study_search):
    assert read_model(StoragePath.from_location(study_search.model))[0].sequences.planes == ("axial",)


def test_layouts_give_one_result_which_names_its_sequences(model_path, tmp_path):
    model = tumorboard.load(model_path)
    brats = scans.write_files(tmp_path / "brats", make_files("p_{}.nii", MARKERS))
    dicom = scans.write_files(tmp_path / "dicom", make_dicom_files("P", MARKERS))
    expected, actual = model.predict([brats, dicom])
    assert actual.study.probabilities == pytest.approx(expected.study.probabilities, abs=1e-6)
    assert (actual.study.sequences, actual.study.missing_sequences) == (["T1", "FLAIR", "T1c"], [])
    assert [prediction.slice for prediction in actual.slices] == [1, 3, 5, 7]
    explained = model.explain(dicom, "gradcam", slice=3).prediction
    assert explained.probabilities == pytest.approx(expected.slices[1].probabilities, abs=1e-4)
    assert explained.sequences == ["T1", "FLAIR", "T1c"]
    assert "Colors: red T1, green FLAIR, blue T1c" in scans.extract_pdf_text(tumorboard.report(model, brats))


def test_missing_sequence_is_flagged_if_it_was_trained_and_is_otherwise_rejected(
    model_path, tmp_path, command
):
    scans.write_files(tmp_path / "trained", make_files("{}.nii", ["flair", "t1ce"]))
    study = json.loads(command("predict", model_path, tmp_path / "trained", "--json").splitlines()[-1])
    assert (study["missing_sequences"], study["needs_review"]) == (["T1"], True)
    assert "missing_sequences" in study["review_reasons"]
    with pytest.raises(tumorboard.TumorboardError, match="has no FLAIR, which the model needs"):
        command(
            "predict", model_path, scans.write_files(tmp_path / "other", make_files("{}.nii", ["t1", "t1ce"]))
        )
