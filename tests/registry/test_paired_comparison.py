import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import tumorboard
from tests.runs.synthetic_runs import flip_decisions, write_run
from tests.runs.test_format2 import restore_storage
from tests.scans import make_phantom_png
from tumorboard import TumorboardError
from tumorboard.data.phantoms import CLASSES, write_phantoms
from tumorboard.metrics.ground_truth import GroundTruth, Predictions
from tumorboard.registry.paired_cases import CasePredictions, pair_cases

LABELS = np.arange(400) % 2


@pytest.fixture
def storage(tmp_path, monkeypatch):
    """The stored run `released`, whose row `lightgbm` is the alias `production`."""
    monkeypatch.setenv("TUMORBOARD_RUNTIME", "float32")
    return restore_storage(tmp_path / "runs")


def test_planted_difference_is_found_in_its_class_only(tmp_path, command):
    decisions = np.where(np.arange(400) < 80, 1, LABELS)  # 40 of 200 gliomas are missed
    write_run(tmp_path, "good", LABELS, LABELS)
    write_run(tmp_path, "bad", LABELS, decisions)
    result = json.loads(command("compare", "good", "bad", "--json", "--storage", tmp_path))

    assert (result["better"], result["compared_on"], result["cases"]) == ("good/linear", "validation", 400)
    assert result["overall"]["macro_f1"]["second"] == pytest.approx(
        metrics.f1_score(LABELS, decisions, average="macro")
    )
    assert result["overall"]["log_loss"]["difference"] == pytest.approx(0.1 * np.log(9))
    accuracy = result["overall"]["accuracy"]
    margin = 1.96 * np.sqrt(40) / 400  # McNemar's standard error
    assert accuracy["interval"] == pytest.approx([-0.1 - margin, -0.1 + margin], abs=0.005)
    glioma, healthy = (scores["recall"] for scores in result["by_class"].values())
    assert (glioma["difference"], glioma["significant"]) == (pytest.approx(-0.2), True)
    assert (healthy["difference"], healthy["significant"]) == (0, False)
    assert healthy["interval"][0] < 0 < healthy["interval"][1]
    output = command("compare", "bad", "good", "--storage", tmp_path)
    assert output.startswith("good/linear is significantly better in log loss on 400 validation images")


def test_errors_on_the_slices_of_one_patient_are_not_significant(tmp_path):
    patients = np.arange(400) // 40
    write_run(tmp_path, "good", LABELS, LABELS, patients)
    write_run(tmp_path, "bad", LABELS, flip_decisions(LABELS, 40), patients)
    result = tumorboard.compare_models("good", "bad", storage=tmp_path)
    assert (result.better, result.groups) == (None, 10)
    assert result.overall["accuracy"].interval[1] > 0


def test_runs_with_different_splits_are_compared_on_their_shared_test_cases(tmp_path):
    write_run(tmp_path, "old", LABELS[:300], flip_decisions(LABELS[:300], 40))
    relabeled = flip_decisions(LABELS, 10)
    write_run(tmp_path, "new", relabeled, relabeled, split="other")
    result = tumorboard.compare_models("old", "new", storage=tmp_path)
    assert (result.compared_on, result.cases, result.better) == ("test", 290, "new/linear")
    assert result.overall["accuracy"].difference == pytest.approx(30 / 290)
    assert "110 images" in result.notes[-1]


def test_runs_without_shared_cases_require_data(tmp_path):
    write_run(tmp_path, "old", LABELS, LABELS)
    write_run(tmp_path, "new", LABELS, LABELS, split="other", test_set="other-test")
    with pytest.raises(TumorboardError, match=r"share no test cases.*--data"):
        tumorboard.compare_models("old", "new", storage=tmp_path)


def test_cases_are_paired_by_key_and_classes_by_name():
    def build_cases(keys, classes, labels, probabilities):
        predictions = Predictions(np.array(probabilities), np.argmax(probabilities, 1))
        return CasePredictions(keys, GroundTruth(classes, np.array(labels), np.arange(2)), predictions)

    cases = pair_cases(
        build_cases(["x", "y"], ["b", "c"], [0, 1], [[0.9, 0.1], [0.2, 0.8]]),
        build_cases(["y", "x"], ["a", "b", "c"], [2, 1], [[0.5, 0.2, 0.3], [0.1, 0.6, 0.3]]),
    )
    assert cases.ground_truth.classes == ["b", "c", "a"]
    assert cases.first.probabilities.tolist() == [[0.9, 0.1, 0], [0.2, 0.8, 0]]
    assert cases.second.probabilities.tolist() == [[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]]
    assert cases.second.decisions.tolist() == [0, 2]


def test_disagreement_with_the_leaderboard_is_explained(tmp_path):
    write_run(tmp_path, "best", LABELS, LABELS)
    write_run(tmp_path, "close", LABELS, flip_decisions(LABELS, 6))
    assert "differs" not in " ".join(tumorboard.compare_models("best", "close", storage=tmp_path).notes)
    for index in range(1, 12):
        decisions = np.where(np.arange(400) // 30 == index, 1 - LABELS, LABELS)
        write_run(tmp_path, f"other-{index}", LABELS, decisions)
    assert tumorboard.leaderboard(storage=tmp_path)[1].to_leader.tied
    result = tumorboard.compare_models("best", "close", storage=tmp_path)
    assert result.better == "best/linear"
    assert "`tie`. Its verdict differs because it corrects for selecting the best of 13" in result.notes[-1]


def test_alias_and_row_have_their_leaderboard_scores(storage):
    rows = {row.name: row.validation for row in tumorboard.leaderboard(storage=storage)}
    result = tumorboard.compare_models("production", "knn", storage=storage)
    assert (result.first, result.second) == ("released/lightgbm", "released/knn")
    for metric, difference in result.overall.items():
        expected = [getattr(rows[name], metric) for name in ("lightgbm", "knn")]
        assert [difference.first, difference.second] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(TumorboardError, match=r"no row kn\. Did you mean knn"):
        tumorboard.compare_models("production", "released/kn", storage=storage)
    shutil.rmtree(storage / "released")
    with pytest.raises(TumorboardError, match=r"run of production is not available.*--data"):
        tumorboard.compare_models("production", "production", storage=storage)


def test_comparison_on_data_leaves_out_training_images(storage, tmp_path):
    table_path = write_phantoms(tmp_path / "data", patient_count=8, slices_per_patient=1)
    table = pd.read_csv(table_path)[["path", "label", "patient"]][4:]  # training patients of the run
    images = [make_phantom_png(300 + index, label) for index, label in enumerate(CLASSES)]
    for index, (label, image) in enumerate(zip(CLASSES, images, strict=True)):
        table_path.with_name(f"new-{index}.png").write_bytes(image)
        table.loc[100 + index] = [f"new-{index}.png", label, f"new-{index}"]
    table.to_csv(table_path, index=False)

    result = tumorboard.compare_models("released/knn", "production", table_path, storage=storage)

    predictions = tumorboard.load("production", storage).predict(images)
    likelihoods = [item.probabilities[label] for item, label in zip(predictions, CLASSES, strict=True)]
    assert (result.compared_on, result.cases) == ("data", 4)
    assert result.overall["log_loss"].second == pytest.approx(-np.log(likelihoods).mean(), abs=1e-4)
    assert any(note.startswith("Left out: 4 images") for note in result.notes)
