"""One search on a zip archive of color images, with an image-level split and a member that diverges."""

import json
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import pytest

import tumorboard
from tests import weights
from tests.commands import run_cli
from tests.scans import encode_png, encode_zip

pytestmark = pytest.mark.shared_ray

COLORS = {"red": (200, 30, 30), "green": (30, 117, 30)}  # similar in grayscale
MEMBERS = {
    "diverging": {"backbone": weights.SMALL_BACKBONE, "head": "attention", "sizes": 64, "rate": 1e30},
    "stable": {"backbone": weights.SMALL_BACKBONE, "head": "linear", "sizes": 64},
}


class SearchOutput(NamedTuple):
    run_directory: Path
    rows: list[dict]
    text: str  # stderr and stdout, with normalized whitespace


def make_circle_png(color, seed):
    rng = np.random.default_rng(seed)
    background = rng.integers(0, 40, (64, 64, 3), np.uint8)
    center, radius = rng.integers(16, 48, 2).tolist(), int(rng.integers(10, 16))
    return encode_png(cv2.circle(background, center, radius, color, -1))


@pytest.fixture(scope="module")
def search_output(tmp_path_factory, cache):
    directory = tmp_path_factory.mktemp("color")
    files = {
        f"{'test' if index < 4 else 'train'}/{label}/{index}.png": make_circle_png(color, [index, len(label)])
        for label, color in COLORS.items()
        for index in range(20)
    }
    files["train/red/duplicate.png"] = files["test/red/0.png"]
    (directory / "circles.zip").write_bytes(encode_zip(files))
    settings = [f"members={json.dumps(MEMBERS)}", "fusions=[]", "data.split_by=image", "time_budget=3600"]
    flags = ["--data=circles.zip", "--name=run", *(f"--set={setting}" for setting in settings)]
    text = run_cli("search", *flags, cwd=directory)
    rows = json.loads(run_cli("leaderboard", "run", "--json", cwd=directory))
    return SearchOutput(directory / "runs/run", rows, text)


def test_search_reports_a_diverging_member_and_continues(search_output):
    assert [row["name"] for row in search_output.rows] == ["stable", "shortcuts"]
    assert "diverging: failed: training diverged" in search_output.text.lower()


def test_images_without_a_head_keep_their_color_and_are_not_cropped(search_output):
    model = tumorboard.load(search_output.run_directory)
    assert model.ensemble.preprocessor == (64, 3, False)
    assert [model.predict(make_circle_png(color, 99)).label for color in COLORS.values()] == list(COLORS)


def test_image_level_split_keeps_duplicates_and_is_marked_in_all_outputs(search_output):
    run_directory, rows, text = search_output
    split = pd.read_parquet(run_directory / "split.parquet")
    assert split["side"].value_counts().to_dict() == {"train": 33, "test": 8}
    assert {row["split_by"] for row in rows} == {"image"}
    assert json.loads((run_directory / "model/model.json").read_text())["split_by"] == "image"
    assert "ranked by validation log loss (image-level split)" in text
    assert "the scores are inflated" in text
