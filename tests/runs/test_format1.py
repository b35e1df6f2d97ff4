"""A run that version 0.1.0 stored still opens, predicts, explains and resumes."""

import json

import pandas as pd
import pytest

import tumorboard
from tests.runs.stored_runs import FORMAT1_DIRECTORY, copy_format1_run
from tests.scans import make_phantom_png
from tumorboard import TumorboardError, migrations
from tumorboard.data.phantoms import CLASSES, write_phantoms
from tumorboard.runs.leaderboard import read_rows

STORED_ROWS = json.loads((FORMAT1_DIRECTORY / "leaderboard.json").read_text())


@pytest.fixture
def run(tmp_path, cache):
    return copy_format1_run(tmp_path / "runs", cache)


@pytest.fixture(scope="module")
def promoted_storage(tmp_path_factory, cache):
    """A storage with the run, whose winner is promoted to `production`."""
    storage = tmp_path_factory.mktemp("promoted")
    copy_format1_run(storage, cache)
    tumorboard.promote("released", storage=storage)
    return storage


@pytest.fixture(scope="module")
def promoted_model(promoted_storage):
    return tumorboard.load("production", promoted_storage)


def test_recomputed_test_losses_equal_the_stored_ones(run):
    assert [row.test.log_loss for row in read_rows(run)] == [row["test"]["log_loss"] for row in STORED_ROWS]


def test_leaderboard_json_keeps_the_stored_validation_scores(run, command):
    rows = json.loads(command("leaderboard", "--json", "--storage", run.storage))
    for row, stored_row in zip(rows, STORED_ROWS, strict=True):
        assert row["validation"] == row["validation"] | stored_row["validation"]


def test_leaderboard_counts_one_use_of_the_test_set(run, command):
    assert "has been scored 1 time" in command("leaderboard", "--storage", run.storage)


def test_leaderboard_page_is_written(run, command, tmp_path):
    command("leaderboard", "--html", tmp_path / "page.html", "--scans", "--storage", run.storage)
    assert "mobilenet-linear" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("name", ["released", "production"])
def test_model_reproduces_the_released_probabilities(name, promoted_storage):
    model = tumorboard.load(name, promoted_storage)
    for patient, line in enumerate((FORMAT1_DIRECTORY / "expected.jsonl").read_text().splitlines()):
        probabilities = model.predict(make_phantom_png(patient, CLASSES[patient])).probabilities
        # The tolerance covers the difference between CPUs with and without bfloat16.
        assert probabilities == pytest.approx(json.loads(line)["probabilities"], abs=0.05)


def test_only_the_winner_can_be_promoted(run, command):
    with pytest.raises(TumorboardError, match="search --from released"):
        command("promote", "released", "--row=mobilenet-knn", "--storage", run.storage)


def test_prediction_has_no_ood_score(promoted_model):
    assert promoted_model.predict(make_phantom_png()).unfamiliarity is None


def test_card_warns_that_the_model_has_no_ood_detector(promoted_storage, command):
    assert "cannot detect unfamiliar images" in command("card", "production", "--storage", promoted_storage)


def test_evaluation_reports_the_missing_fingerprints(promoted_storage, command, phantoms):
    output = command("evaluate", "production", phantoms, "--test-fold=1", "--storage", promoted_storage)
    assert "has no fingerprints" in output


def test_default_explanation_is_gradcam(promoted_model):
    assert promoted_model.explain(make_phantom_png()).method == "gradcam"


def test_shap_requires_a_background(promoted_model):
    with pytest.raises(TumorboardError, match="--background"):
        promoted_model.explain(make_phantom_png(), "shap")


def test_scoring_explanations_requires_a_current_run(run, command):
    with pytest.raises(TumorboardError, match=r"no image hashes.*search --from released"):
        command("score-explanations", "released", "--storage", run.storage)


def test_images_are_identified_by_path_only_in_format1():
    columns = list(pd.read_parquet(FORMAT1_DIRECTORY / "split.parquet").columns)
    assert migrations.get_image_key_column(columns) == "path"
    assert migrations.get_image_key_column([*columns, "hash"]) == "hash"


@pytest.mark.shared_ray
def test_interrupted_run_resumes_with_its_split_and_members(run, tmp_path):
    run.directory.remove("leaderboard.json")
    record = run.directory.read_json("run.json")
    record["settings"]["time_budget"] = 3600  # a slow machine could exhaust the stored 120 seconds
    run.directory.write_json("run.json", record)
    settings = {f"members.mobilenet-{head}.sizes": 96 for head in ("linear", "knn", "attention")}
    settings |= {"members.mobilenet-attention.width": 8, "fusions": ["soft-vote"], "time_budget": 3600}
    table = write_phantoms(tmp_path / "phantoms", patient_count=20, slices_per_patient=1)
    result = tumorboard.search(
        table, space="quick", test_fold=1, name="released", settings=settings, storage=run.storage.url
    )
    assert result.winner.validation.log_loss == pytest.approx(STORED_ROWS[0]["validation"]["log_loss"])
    stored_split = pd.read_parquet(FORMAT1_DIRECTORY / "split.parquet")
    resumed_split = run.directory.read_table("split.parquet")
    pd.testing.assert_frame_equal(resumed_split[stored_split.columns], stored_split)
