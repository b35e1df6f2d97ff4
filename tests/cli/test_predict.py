"""`predict` goes on after unreadable files. The model is a row of the stored run of format 2."""

import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import tumorboard
from tests import scans
from tests.runs.test_format2 import restore_storage
from tumorboard.cli import predict
from tumorboard.cli.main import main
from tumorboard.fusion.study_rule import StudyRule
from tumorboard.runs import loaded_model

IMAGES = [scans.make_phantom_png(index) for index in range(3)]


@pytest.fixture(scope="module")
def slice_model(tmp_path_factory):
    storage = restore_storage(tmp_path_factory.mktemp("predict") / "runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUMORBOARD_RUNTIME", "float32")  # compiling would take longer than these tests
        tumorboard.promote("released", row="linear", storage=storage)
        return tumorboard.load("production", storage)


@pytest.fixture
def study_model(slice_model):
    fusion = replace(slice_model.ensemble.fusion, study_rule=StudyRule(0.5, (1.0,) * 4, (0.0,) * 4))
    return replace(slice_model, ensemble=replace(slice_model.ensemble, fusion=fusion))


@pytest.fixture
def run_predict(monkeypatch, capsys):
    """`run_predict(model, *paths)` returns the printed predictions, and the error message or 0."""

    def run_predict(model, *paths):
        monkeypatch.setattr(predict, "load_model", lambda *_: model)
        with pytest.raises(SystemExit) as exit_info:
            main(["predict", "model", *map(str, paths), "--json"])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()], exit_info.value.code

    return run_predict


@pytest.mark.parametrize("batch_size", [1, 128])
def test_readable_images_are_predicted_and_each_failure_is_named(
    slice_model, run_predict, tmp_path, monkeypatch, batch_size
):
    monkeypatch.setattr(loaded_model, "DECODE_BATCH_SIZE", batch_size)
    readable_files = {"scans/a.png": IMAGES[0], "scans/d.png": IMAGES[1], "last.png": IMAGES[2]}
    unreadable_files = {"scans/b.png": IMAGES[0][:500], "scans/c.dcm": b"", "bad.zip": b"PK", "bad.nii": b""}
    scans.write_files(tmp_path, readable_files | unreadable_files)
    arguments = ["missing.png", "bad.zip", "scans", "bad.nii", "last.png"]

    predictions, error = run_predict(slice_model, *(tmp_path / name for name in arguments))

    assert [Path(prediction["path"]) for prediction in predictions] == [
        tmp_path / name for name in readable_files
    ]
    for prediction, expected in zip(predictions, slice_model.predict(IMAGES), strict=True):
        assert prediction["probabilities"] == pytest.approx(expected.probabilities, abs=1e-3)
    for name in [*unreadable_files, "missing.png"]:
        assert error.count(str(tmp_path / name)) == 1


@pytest.mark.parametrize("kept_bytes", [140, -500], ids=["header", "pixels"])
def test_study_with_a_truncated_file_gets_only_slice_predictions(
    study_model, run_predict, tmp_path, kept_bytes
):
    slices, _ = scans.generate_study("meningioma", 0, slice_count=4)
    for patient in ("complete", "truncated"):
        scans.write_files(tmp_path / patient, scans.make_dicom_series(patient, slices))
    truncated_path = min(path for path in (tmp_path / "truncated").rglob("*") if path.is_file())
    truncated_path.write_bytes(truncated_path.read_bytes()[:kept_bytes])

    predictions, error = run_predict(study_model, tmp_path)

    (study,) = [prediction for prediction in predictions if prediction["slice"] is None]
    assert Path(study["path"]).is_relative_to(tmp_path / "complete")
    assert len(predictions) == 4 + 1 + 3
    assert str(truncated_path) in error


def test_python_api_raises_for_an_unreadable_image(slice_model):
    with pytest.raises(tumorboard.TumorboardError, match="can't be decoded"):
        slice_model.predict([IMAGES[0], IMAGES[1][:500]])


@pytest.mark.parametrize("filename", ["table.csv", "table.parquet"])
def test_table_has_a_row_for_each_readable_image_slice_and_study(study_model, tmp_path, filename):
    slices, _ = scans.generate_study("glioma", 0)
    volume_path = tmp_path / "head.nii.gz"
    scans.write_files(
        tmp_path, {"0.png": IMAGES[0], "1.png": b"broken", volume_path.name: scans.encode_nifti(slices)}
    )
    paths, table_path = [tmp_path / "0.png", tmp_path / "1.png", volume_path], tmp_path / "new" / filename

    with pytest.raises(tumorboard.TumorboardError, match=r"1\.png"):
        tumorboard.write_predictions(study_model, paths, table_path, quiet=True)

    table = (pd.read_csv if filename.endswith(".csv") else pd.read_parquet)(table_path)
    image, volume = study_model.predict([paths[0], volume_path])
    expected = [image, *volume.slices, volume.study]
    assert table["unit"].tolist() == ["image", *["slice"] * len(volume.slices), "study"]
    assert table["slice"].dropna().tolist() == list(range(len(volume.slices)))
    assert table["label"].tolist() == [prediction.label for prediction in expected]
    assert table["probabilities.glioma"].tolist() == pytest.approx(
        [prediction.probabilities["glioma"] for prediction in expected], abs=1e-5
    )


def test_file_names_stay_text_in_a_csv_and_failures_keep_the_previous_table(
    slice_model, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(predict, "load_model", lambda *_: slice_model)
    monkeypatch.chdir(tmp_path)
    names = ["=SUM(1,2).png", '脳 "a",\nb.png']
    scans.write_files(tmp_path, dict.fromkeys(names, IMAGES[0]) | {"broken.png": b"broken"})
    assert command("predict", "model", *names, "--out", "table.csv") == ""
    for arguments in (["broken.png", "--out", "table.csv"], [*names, "--out", "table.xlsx"]):
        with pytest.raises(tumorboard.TumorboardError, match=r"broken\.png|must end in \.csv or \.parquet"):
            command("predict", "model", *arguments)
    assert pd.read_csv("table.csv")["path"].tolist() == [f"'{names[0]}", names[1]]
