"""`search --mlflow` and `export --format mlflow`. They share one MLflow server."""

import base64
import json
import sys
from pathlib import Path

import optuna
import pandas as pd
import pytest

import tumorboard
from tests import scans
from tests.processes import find_free_port
from tests.runs.test_format2 import FIXTURE_DIRECTORY, restore_storage
from tumorboard import TumorboardError
from tumorboard.data.phantoms import write_phantoms
from tumorboard.pipeline.mlflow_tracking import KEY_TAG
from tumorboard.registry.model_reference import resolve_model_reference
from tumorboard.runs.loaded_model import Model
from tumorboard.storage.path import open_storage


@pytest.fixture
def storage(tmp_path):
    return restore_storage(tmp_path / "runs")


@pytest.fixture
def search_arguments(storage, tmp_path):
    """The command of the stored run, with `--mlflow`. It needs no Ray, because the run has finished."""
    table_path = write_phantoms(tmp_path / "phantoms", patient_count=80, slices_per_patient=1)
    return [
        *("search", "--data", table_path, "--space", FIXTURE_DIRECTORY / "space.yaml", "--test-fold", "1"),
        *("--name", "released", "--storage", storage, "--mlflow"),
    ]


def test_search_is_logged_once_and_without_patients(
    search_arguments, storage, mlflow_client, command, tmp_path
):
    command(*search_arguments)

    experiment_id = mlflow_client.get_experiment_by_name("tumorboard").experiment_id
    runs = mlflow_client.search_runs([experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    winner = tumorboard.leaderboard("released", storage=storage)[0]
    assert (parent.info.run_name, parent.info.status) == ("released", "FINISHED")
    assert parent.data.params["members.knn.neighbours"] == "3"
    assert parent.data.metrics["test.accuracy"] == winner.test.accuracy
    assert parent.data.metrics["validation.log_loss"] == winner.validation.log_loss

    database = f"sqlite:///{storage}/released/study.db"
    expected_losses = {
        f"{name}-{trial.number}": trial.value
        for name in optuna.get_all_study_names(database)
        for trial in optuna.load_study(study_name=name, storage=database).trials
    }
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert children
    assert {run.info.run_name: run.data.metrics.get("loss") for run in children} == expected_losses

    (tmp_path / "logged").mkdir()
    artifact_directory = Path(mlflow_client.download_artifacts(parent.info.run_id, "", tmp_path / "logged"))
    artifacts = {path.name: path.read_text() for path in artifact_directory.iterdir()}
    assert artifacts.keys() == {"card.md", "leaderboard.html"}
    logged_text = repr([run.data for run in runs]) + "".join(artifacts.values())
    split = pd.read_parquet(storage / "released/split.parquet")
    private_texts = {*split["patient"], *split["path"], *split["hash"], "data:image/png"}
    assert [text for text in private_texts if text in logged_text] == []

    command(*search_arguments)
    assert len(mlflow_client.search_runs([experiment_id], f"tags.`{KEY_TAG}` != ''")) == len(runs)


def test_unreachable_server_does_not_fail_the_search(search_arguments, command, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@127.0.0.1:{find_free_port()}")
    assert "The winner" in command(*search_arguments)
    assert "was not logged to MLflow" in caplog.text
    assert "secret" not in caplog.text


def test_missing_address_and_missing_extra_are_rejected_before_any_work(storage, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(TumorboardError, match="Set MLFLOW_TRACKING_URI"):
        tumorboard.search(mlflow=True, storage=storage)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(TumorboardError, match=r"pip install 'tumorboard\[mlflow\]'"):
        tumorboard.search(mlflow=True, storage=storage)
    with pytest.raises(TumorboardError, match=r"pip install 'tumorboard\[mlflow,onnx\]'"):
        tumorboard.export_model("released", tmp_path / "model", format="mlflow", storage=storage)


def test_registered_model_gives_the_predictions_of_predict(
    storage, mlflow_client, command, tmp_path, monkeypatch
):
    import mlflow
    from mlflow.pyfunc import scoring_server

    monkeypatch.setenv("TUMORBOARD_RUNTIME", "float32")
    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the model's code to it
    command(
        "export", "released/finetune", "--format", "mlflow", "--out", tmp_path / "model", "--storage", storage
    )
    with mlflow.start_run(experiment_id=mlflow_client.create_experiment("exports")) as run:
        mlflow.log_artifacts(tmp_path / "model", "model")
    mlflow.register_model(f"runs:/{run.info.run_id}/model", "brain")
    model = mlflow.pyfunc.load_model("models:/brain/1")

    image, (slices, _) = scans.make_phantom_png(100, "glioma"), scans.generate_study("glioma", 0)
    scans.write_files(tmp_path, {"scan.png": image, "head.nii.gz": scans.encode_nifti(slices)})
    paths = [str(tmp_path / "scan.png"), str(tmp_path / "head.nii.gz")]
    with resolve_model_reference(open_storage(storage), "released/finetune").open_directory() as location:
        single, volume = Model.load(location).predict(paths)
    table = model.predict(pd.DataFrame({"path": paths}))
    assert table["input"].tolist() == [0] + [1] * len(slices)
    assert table["slice"].tolist() == [None, *range(len(slices))]
    for row, expected in zip(table.to_dict("records"), [single, *volume.slices], strict=True):
        assert row["label"] == expected.label
        for name, probability in expected.probabilities.items():
            assert row[f"probabilities.{name}"] == pytest.approx(probability, abs=1e-3)

    request = json.dumps({"dataframe_records": [{"image": base64.b64encode(image).decode()}]})
    response = scoring_server.invocations(
        request, "application/json", model, model.metadata.get_input_schema()
    )
    assert json.loads(response.response)["predictions"] == [table.iloc[0].to_dict() | {"path": None}]
    with pytest.raises(Exception, match=r"cannot be read:\n  row 1: "):
        model.predict(pd.DataFrame({"image": [image, b"text"]}))
