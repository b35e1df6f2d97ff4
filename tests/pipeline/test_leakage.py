"""A search keeps training data out of the validation and test sets, and reports the audit's findings."""

import json

import numpy as np
import pandas as pd
import pytest

import tumorboard
from tests import weights
from tests.commands import run_cli
from tests.scans import encode_png, write_files
from tumorboard.data.phantoms import generate_phantom

pytestmark = pytest.mark.shared_ray


def write_flawed_dataset(directory):
    """Writes 100 phantoms whose image size predicts the class, plus one defect of each kind."""
    images = {}
    for index in range(100):
        subset = "Testing" if 10 <= index < 30 else "Training"
        if index % 2 == 0:
            images[f"{subset}/yes/{index}.png"] = generate_phantom("glioma", index)[0]
        else:
            images[f"{subset}/no/{index}.png"] = np.pad(generate_phantom("no_tumor", index)[0], 8)
    images["Training/yes/55.png"] = images.pop("Training/no/55.png")  # a label error
    images["Testing/yes/rotated.png"] = np.rot90(images["Training/yes/0.png"])  # leakage
    images["Training/no/conflicting.png"] = images["Training/yes/2.png"]  # one image with two labels
    files = {path: encode_png(image) for path, image in images.items()}
    write_files(directory, files | {"Training/no/truncated.png": b"\x89PNG"})


def test_search_excludes_leaked_images_and_reports_shortcuts_and_label_errors(cache, tmp_path):
    write_flawed_dataset(tmp_path / "data")
    settings = [
        "time_budget=3600",
        "data.skip_unreadable=true",
        "data.classes.no=healthy",
        f"members={{linear: {{backbone: {weights.SMALL_BACKBONE}, head: linear, sizes: 96}}}}",
        "fusions=[]",
    ]
    flags = ["--data=data", "--space=quick", "--name=run", *(f"--set={setting}" for setting in settings)]

    output = run_cli("search", *flags, cwd=tmp_path)

    run_directory = tmp_path / "runs/run"
    split = pd.read_parquet(run_directory / "split.parquet")
    excluded_paths = split.query("side == 'left_out'")["path"].tolist()
    assert excluded_paths == ["Training/no/conflicting.png", "Training/yes/0.png", "Training/yes/2.png"]
    rows = json.loads((run_directory / "leaderboard.json").read_text())
    assert (split["side"] == "test").sum() == rows[0]["test"]["images"] == 21
    assert [(row["kind"], row["winner"]) for row in rows] == [("member", True), ("baseline", False)]
    for expected_text in (
        "healthy 51, yes 52",
        "truncated.png",
        "1 training image would leak",
        "3 left out",
        "alone score 100.0%",
    ):
        assert expected_text in output
    label_errors = pd.read_parquet(run_directory / "audit/label_errors.parquet")
    assert label_errors["path"][0].endswith("Training/yes/55.png")
    assert "Likely label errors" in (run_directory / "audit/report.html").read_text()


def test_random_patient_labels_score_at_chance(shared_data, cache, tmp_path):
    """A patient's slices are similar, so leakage between subsets would give an accuracy far above 1/3."""
    table = pd.read_csv(shared_data / "figshare/labels.csv", dtype=str).groupby("patient").head(5)
    patients = table["patient"].unique()
    labels = np.random.default_rng(0).choice(["a", "b", "c"], len(patients))
    table["label"] = table["patient"].map(dict(zip(patients, labels, strict=True)))
    table["path"] = f"{shared_data}/figshare/" + table["path"]
    table_path = tmp_path / "random.csv"
    table[["path", "label", "patient"]].to_csv(table_path, index=False)
    settings = {f"members.mobilenet-{head}.sizes": 64 for head in ("linear", "attention", "knn")}

    result = tumorboard.search(
        table_path, space="quick", time_budget=3600, settings=settings, storage=tmp_path / "runs"
    )

    low, high = result.winner.test.balanced_accuracy_interval
    assert low <= 1 / 3 <= high
    assert max(row.validation.balanced_accuracy for row in result.leaderboard) < 0.45
    assert tumorboard.load(result).classes == ("a", "b", "c")
