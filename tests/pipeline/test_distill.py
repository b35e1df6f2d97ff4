"""A student of the search that all tests share."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import tumorboard
from tumorboard.cluster.steps import predict_images
from tumorboard.data.dataset import PixelArrays
from tumorboard.data.decoder import decode_image
from tumorboard.data.phantoms import generate_example_png
from tumorboard.pipeline.teacher import Teacher
from tumorboard.runs.run import Run
from tumorboard.runs.stored_predictions import StoredPredictions
from tumorboard.storage.path import StoragePath

pytestmark = pytest.mark.shared_ray

# The class weight leaves no prediction near a tie, so rounding to int8 changes no decision on any CPU.
STUDENT = {
    "backbone": "plain_cnn",
    "head": "finetune",
    "sizes": 64,
    "int8": True,
    "class_weights": {"glioma": 20},
}
SETTINGS = {"members": {"student": STUDENT}, "time_budget": None}


@pytest.fixture(scope="module")
def student(searched, tmp_path_factory):
    storage = tmp_path_factory.mktemp("students")
    shutil.copytree(searched.run_directory, storage / "first")
    return tumorboard.distill("first", settings=SETTINGS, storage=storage)


def read_split(run_directory):
    return pd.read_parquet(f"{run_directory}/split.parquet")


def test_student_is_ranked_with_its_teacher_on_the_same_patients(student, searched):
    rows = {row.name: row for row in student.leaderboard}
    winner = tumorboard.leaderboard("first", storage=searched.storage)[0]
    assert (student.name, student.winner.name) == ("first-student", "student")
    assert set(rows) == {"student", "teacher:first", "shortcuts"}
    assert read_split(student.run.directory)["side"].equals(read_split(searched.run_directory)["side"])
    teacher_row = rows["teacher:first"]
    assert (teacher_row.kind, teacher_row.size_mb) == ("baseline", winner.size_mb)
    assert teacher_row.test.log_loss == pytest.approx(winner.test.log_loss)

    original = StoredPredictions(Run(StoragePath.from_location(searched.storage), "first"))
    probabilities = original.get_predictions(winner.name, "validation").probabilities
    by_row = dict(zip(original.get_case_rows("validation"), probabilities, strict=True))
    copied = StoredPredictions(student.run)
    expected = [by_row[row] for row in copied.get_case_rows("validation")]
    np.testing.assert_array_equal(
        copied.get_predictions("teacher:first", "validation").probabilities, expected
    )


def test_student_is_one_network_that_is_stored_as_int8(student):
    (path,) = student.run.model_directory.get_local_path("backbones").glob("student*[0-9].safetensors")
    tensors = safetensors.numpy.load_file(path).values()
    int8_count = sum(tensor.size for tensor in tensors if tensor.dtype == np.int8)
    assert int8_count > 0.9 * sum(tensor.size for tensor in tensors)


def test_saved_student_reproduces_its_test_score_and_is_explained(student, phantoms, command):
    model, table = tumorboard.load(student), pd.read_csv(phantoms).query("fold == 1")
    predictions = model.predict([phantoms.parent / path for path in table["path"]])
    probabilities = [
        prediction.probabilities[label] for prediction, label in zip(predictions, table["label"], strict=True)
    ]
    assert -np.log(probabilities).mean() == pytest.approx(student.winner.test.log_loss, abs=1e-4)
    assert np.ptp(model.explain(generate_example_png()).map) > 0
    assert "distilled from first@" in command("card", student.name, "--storage", student.run.storage.url)


def test_command_finds_the_finished_student_and_rejects_other_data(student, phantoms, command, tmp_path):
    arguments = ["distill", "first", "--storage", student.run.storage.url]
    arguments += [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    assert "teacher:first" in command(*arguments)
    table = pd.read_csv(phantoms)[:-2].drop(columns="mask", errors="ignore")
    table.assign(path=[phantoms.parent / path for path in table["path"]]).to_csv(tmp_path / "fewer.csv")
    with pytest.raises(tumorboard.TumorboardError, match="needs its teacher's data"):
        command(*arguments, "--name=other", "--data", tmp_path / "fewer.csv")
    with pytest.raises(tumorboard.TumorboardError, match="is a student"):
        tumorboard.search(from_run=student)


def test_teacher_with_a_single_hold_out_predicts_its_other_rows(student, phantoms):
    model, split, teacher = tumorboard.load(student), read_split(student.run.directory), Teacher(student.run)
    paths, rows = [phantoms.parent / path for path in split["path"]], np.flatnonzero(split["side"] == "train")
    images = np.stack([model.ensemble.preprocessor(decode_image(path))[0] for path in paths])
    pixels = PixelArrays(SimpleNamespace(open_rows=lambda: images), None)

    def predict_rows(rows):
        run = student.run
        return predict_images(run.cache_directory, pixels, run.model_directory, ["student"], rows, False)[0]

    targets = teacher.compute_soft_targets(rows, predict_rows)
    predictions = model.predict([paths[row] for row in rows])
    expected = np.array([list(prediction.probabilities.values()) for prediction in predictions])
    is_held_out = split["validation_fold"].notna().to_numpy()[rows]
    np.testing.assert_allclose(targets[~is_held_out], expected[~is_held_out], atol=1e-5)
    assert np.abs(targets[is_held_out] - expected[is_held_out]).mean() < 0.02
