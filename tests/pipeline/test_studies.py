"""A search on studies (volumes and DICOM series), and its model."""

import json

import numpy as np
import pandas as pd
import pytest

import tumorboard
from tests import scans

SLICE_COUNT = 10


def test_run_is_scored_by_study_and_detects_a_tumor_in_two_of_ten_slices(study_search):
    assert {row.scored_by for row in study_search.leaderboard} == {"study"}
    assert (study_search.winner.validation.images, study_search.winner.test.images) == (36, 12)
    assert study_search.winner.test.accuracy > 0.8


def test_predict_command_lists_each_slice_and_reproduces_the_test_loss(study_search, study_table, command):
    test_table = pd.read_excel(study_table, dtype=str).query("split == 'test'")
    paths = [str(study_table.parent / path) for path in test_table["path"]]
    output = command("predict", study_search.model, *paths, "--json")
    predictions = [json.loads(line) for line in output.splitlines()]
    assert [prediction["slice"] for prediction in predictions] == [*range(SLICE_COUNT), None] * len(paths)
    study_predictions = [prediction for prediction in predictions if prediction["slice"] is None]
    assert [prediction["path"] for prediction in study_predictions] == paths
    label_probabilities = [
        prediction["probabilities"][label]
        for prediction, label in zip(study_predictions, test_table["label"], strict=True)
    ]
    assert -np.log(label_probabilities).mean() == pytest.approx(study_search.winner.test.log_loss, abs=1e-4)


def test_study_prediction_does_not_depend_on_the_file_format(study_search, study_table, tmp_path):
    slices = scans.generate_study("meningioma", 0)[0]
    dicom_directory, zip_path, png_directory = study_table.parent / "0", tmp_path / "a.zip", tmp_path / "png"
    zip_path.write_bytes(scans.encode_zip(scans.make_dicom_series("P", slices)))
    # 5.png to 14.png are in the correct order only if they are sorted numerically.
    png_files = {f"{number}.png": scans.encode_png(pixels) for number, pixels in enumerate(slices, 5)}
    scans.write_files(png_directory, png_files)
    inputs = [dicom_directory, zip_path, png_directory, scans.encode_dicom(slices, "jpeg-ls")]
    expected, *results = tumorboard.load(study_search).predict(inputs)
    for result in results:
        assert result.study.probabilities == pytest.approx(expected.study.probabilities, abs=0.01)


def test_evaluate_scores_whole_studies(study_search, study_table):
    evaluation = tumorboard.evaluate(study_search, study_table)
    assert (evaluation.scored_by, evaluation.all.images, evaluation.unseen.images) == ("study", 48, 12)
    assert evaluation.unseen.log_loss == pytest.approx(study_search.winner.test.log_loss, abs=1e-4)


def test_report_states_the_study_prediction(study_search):
    model = tumorboard.load(study_search)
    volume = scans.encode_nifti(scans.generate_study("meningioma", 4)[0])
    text = scans.extract_pdf_text(tumorboard.report(model, volume))
    assert f"Prediction: {model.predict(volume).study.label}" in text
    assert "of a study that is classified as a whole" in text


def test_model_trained_on_slices_returns_only_slice_predictions_for_a_volume(model):
    slices = scans.generate_study("glioma", 2)[0]
    result = model.predict(scans.encode_nifti(slices))
    assert result.study is None
    for prediction, pixels in zip(result.slices, slices, strict=True):
        expected = model.predict(scans.encode_png(pixels))
        assert prediction.probabilities == pytest.approx(expected.probabilities, abs=0.01)
