"""Backward compatibility with a storage of format 2. Never regenerate `format2/` with newer code.

Version 0.2.0 (commit 7d062a3) wrote `format2/storage`, with TUMORBOARD_RUNTIME=float32, as follows:

    tumorboard search --data PHANTOMS --space format2/space.yaml --test-fold 1 --name released
    tumorboard score-explanations released --images 2 --method gradcam
    tumorboard promote released
    tumorboard promote released --row lightgbm
    tumorboard serve production --set keep_images=true     # two noise images were posted to /predict
    tumorboard review --settle FIRST_ID --label glioma --note "second opinion"

PHANTOMS is the table of `write_phantoms` for 80 patients with 1 slice each. The same version computed
`format2/expected.json`, with the calls that the tests below make.

The cache, and the files with machine paths (audit/, ray.log, sources.json), were deleted. So were the frozen
backbone's published weights and the model directories' copies of the run's tensors; `restore_storage`
recreates those.
"""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download

import tumorboard
from tests import weights
from tests.processes import (
    build_isolated_ray_environment,
    find_free_port,
    run_command,
    start_ray_node,
    wait_until,
)
from tests.scans import encode_png, make_phantom_png
from tests.serving.clients import REVIEW_KEY, connect_client
from tests.serving.serve_configs import write_config
from tumorboard.data.phantoms import CLASSES, write_phantoms

FIXTURE_DIRECTORY = Path(__file__).with_name("format2")
STORED_RUN_DIRECTORY = FIXTURE_DIRECTORY / "storage/released"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
TOLERANCE = 1e-3
NOISE = np.random.default_rng(7).integers(256, size=(64, 64), dtype=np.uint8)
HEATMAP_SIZE = (6, 6)  # expected.json has downsampled heatmaps


def write_frozen_backbone(run_directory):
    """Writes the tensor names of version 0.2.0 without tumorboard's code, so that renaming one fails here."""
    published = safetensors.numpy.load_file(
        hf_hub_download(f"timm/{weights.SMALL_BACKBONE}", "model.safetensors")
    )
    tensors = {f"network.{name}": value for name, value in published.items() if "classifier" not in name}
    tensors["mean"] = 255 * np.float32([0.485, 0.456, 0.406])
    tensors["deviation"] = 255 * np.float32([0.229, 0.224, 0.225])
    path = run_directory / f"backbones/{weights.SMALL_BACKBONE}-last-96.safetensors"
    safetensors.numpy.save_file(tensors, path)


def restore_storage(storage):
    shutil.copytree(FIXTURE_DIRECTORY / "storage", storage)
    run_directory = storage / "released"
    write_frozen_backbone(run_directory)
    for model_directory in [run_directory / "model", *storage.glob("@aliases/production/models/*")]:
        patterns = ["fingerprints.safetensors", "reference.safetensors"]
        for metadata_path in model_directory.glob("members/*.json"):
            patterns.append(f"members/{metadata_path.stem}.safetensors")
            patterns += [f"backbones/{key}.*" for key in json.loads(metadata_path.read_text())["backbones"]]
        (model_directory / "backbones").mkdir()
        for pattern in patterns:
            for path in run_directory.glob(pattern):
                shutil.copyfile(path, model_directory / path.relative_to(run_directory))
    return storage


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    """The default runtime's precision depends on the CPU."""
    monkeypatch.setenv("TUMORBOARD_RUNTIME", "float32")


@pytest.fixture
def storage(tmp_path):
    return restore_storage(tmp_path / "runs")


@pytest.fixture(scope="module")
def images():
    return [make_phantom_png(100 + index, label) for index, label in enumerate(CLASSES)]


def assert_matches(actual, expected, location="result"):
    """Compares JSON values recursively. Floats may differ by TOLERANCE, and `actual` may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=TOLERANCE, rel=TOLERANCE), location
    else:
        assert actual == expected, location


def assert_predictions_match(model, images, row_name):
    predictions = [prediction.model_dump(mode="json") for prediction in model.predict(images)]
    assert_matches(predictions, EXPECTED["predictions"][row_name])


def load_row(row_name, storage):
    tumorboard.promote("released", row=row_name, alias="candidate", force=True, storage=storage)
    return tumorboard.load("candidate", storage)


def test_leaderboard_has_the_stored_scores_and_the_same_ranking(storage, command, tmp_path):
    rows = json.loads(command("leaderboard", "--json", "--storage", storage))
    stored_rows = json.loads((STORED_RUN_DIRECTORY / "leaderboard.json").read_text())
    expected_rows = [row | ranking for row, ranking in zip(stored_rows, EXPECTED["ranking"], strict=True)]
    assert_matches(rows, expected_rows)
    command("leaderboard", "--html", tmp_path / "leaderboard.html", "--storage", storage)
    assert "majority-vote" in (tmp_path / "leaderboard.html").read_text()


def test_model_card_has_the_stored_content(storage, command):
    card = json.loads(command("card", "released", "--json", "--storage", storage))
    assert_matches(card, json.loads((STORED_RUN_DIRECTORY / "model/card.json").read_text()))


@pytest.mark.parametrize("row_name", EXPECTED["predictions"])
def test_promoted_row_gives_the_recorded_predictions(row_name, storage, images):
    assert_predictions_match(load_row(row_name, storage), images, row_name)


def test_alias_points_to_its_last_promotion_and_rolls_back_to_the_winner(storage, images, command):
    winner_name = EXPECTED["ranking"][0]["name"]
    assert_predictions_match(tumorboard.load("released", storage), images, winner_name)
    assert_predictions_match(tumorboard.load("production", storage), images, "lightgbm")
    command("promote", "--rollback", "--storage", storage)
    assert_predictions_match(tumorboard.load("production", storage), images, winner_name)


@pytest.mark.parametrize("name", EXPECTED["explanations"])
def test_explanation_gives_the_recorded_heatmap(name, storage, images):
    if name == "default":
        explanation = tumorboard.load("released", storage).explain(images[1])
    else:
        explanation = load_row(name, storage).explain(images[1], "gradcam")
    heatmap = cv2.resize(explanation.map, HEATMAP_SIZE, interpolation=cv2.INTER_AREA)
    actual = {"method": explanation.method, "target": explanation.target, "map": heatmap.tolist()}
    assert_matches(actual, EXPECTED["explanations"][name])


def test_member_shap_gives_the_recorded_values(storage, images):
    explanation = tumorboard.load("production", storage).explain(images[1], "member-shap")
    assert_matches(explanation.shap.model_dump(mode="json"), EXPECTED["member_shap"])


def test_evaluate_recognizes_the_training_images_by_their_stored_fingerprints(storage, tmp_path):
    table_path = write_phantoms(tmp_path / "phantoms", patient_count=8, slices_per_patient=1)
    evaluation = tumorboard.evaluate("released", table_path, storage=storage)
    assert (evaluation.all.images, evaluation.unseen.images) == (8, 4)  # patients 0 to 3 are in the test fold


def test_evaluate_leaves_out_new_slices_of_training_patients_if_the_run_is_available(
    storage, tmp_path, command
):
    table = pd.DataFrame(
        {
            "path": ["0.png", "1.png", "2.png"],
            "label": CLASSES[:3],
            "patient": ["Phantom-4", "phantom-1", "new"],
        }
    )
    for index, label in enumerate(table["label"]):
        (tmp_path / f"{index}.png").write_bytes(make_phantom_png(200 + index, label))
    table.to_csv(tmp_path / "labels.csv", index=False)
    arguments = ("evaluate", "production", tmp_path / "labels.csv", "--storage", storage)

    output = command(*arguments)
    assert output.startswith("Accuracy on the 2 images from patients that released@")
    assert "1 of 3 images have the ID of a training patient" in output  # patient 1 is in the test fold

    shutil.rmtree(storage / "released")
    output = command(*arguments)
    assert output.startswith("Accuracy on the 3 images with no match in the training data")
    assert "may include other images of training patients" in output


def test_review_queue_lists_the_stored_cases_and_settles_the_open_one(storage, command):
    def run_review(*flags):
        output = command("review", "--json", *flags, "--storage", storage)
        return [json.loads(line) for line in output.splitlines()]

    settled_case, open_case = EXPECTED["review"]
    assert_matches(run_review("--all"), [settled_case, open_case])
    assert_matches(run_review(), [open_case])
    assert run_review("--settle", open_case["id"], "--no-class")[0]["settled"]["label"] is None
    assert run_review() == []


@pytest.mark.shared_ray
def test_interrupted_search_resumes_with_its_split_members_and_trials(storage, tmp_path, cache):
    def get_modification_times():
        paths = [*run_directory.glob("members/*"), *run_directory.glob("trials/*/*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    def read_softmax_settings(directory):
        return json.loads((directory / "members/softmax.json").read_text())["settings"]

    run_directory = storage / "released"
    for path in [run_directory / "leaderboard.json", *run_directory.glob("*/softmax.*")]:
        path.unlink()
    initial_times = get_modification_times()
    table_path = write_phantoms(tmp_path / "phantoms", patient_count=80, slices_per_patient=1)

    result = tumorboard.search(
        table_path, space=FIXTURE_DIRECTORY / "space.yaml", test_fold=1, name="released", storage=storage
    )

    assert initial_times.items() <= get_modification_times().items()
    assert len(list(run_directory.glob("trials/softmax/*"))) == 2
    assert_matches(read_softmax_settings(run_directory), read_softmax_settings(STORED_RUN_DIRECTORY))
    stored_split = pd.read_parquet(STORED_RUN_DIRECTORY / "split.parquet")
    split = pd.read_parquet(run_directory / "split.parquet")
    pd.testing.assert_frame_equal(split[stored_split.columns], stored_split)
    rows = {row.name: row.model_dump(mode="json") for row in result.leaderboard}
    stored_rows = json.loads((STORED_RUN_DIRECTORY / "leaderboard.json").read_text())
    assert set(rows) == {row["name"] for row in stored_rows}
    for row in stored_rows:
        if row["kind"] == "member" and row["name"] != "softmax":
            assert_matches(rows[row["name"]], {"validation": row["validation"], "test": row["test"]})


@pytest.mark.system
def test_serve_deploy_with_the_shipped_config_serves_the_alias_and_the_review_queue(
    storage, images, short_tmp
):
    port, dashboard_port, log_path = find_free_port(), find_free_port(), short_tmp / "log"
    env = build_isolated_ray_environment(
        short_tmp,
        TUMORBOARD_MODEL="production",
        TUMORBOARD_STORAGE=storage,
        TUMORBOARD_RUNTIME="float32",
        TUMORBOARD_REVIEW_KEY=REVIEW_KEY,
    )
    kept_images = set((storage / "@served/images").iterdir())
    node_flags = ["--head", f"--port={find_free_port()}", f"--dashboard-port={dashboard_port}"]
    with start_ray_node(*node_flags, env=env, log_path=log_path):
        address_flag = f"--address=http://127.0.0.1:{dashboard_port}"
        run_command("serve", "deploy", write_config(short_tmp, port=port), address_flag, env=env)
        client, open_case = connect_client(port, log_path, REVIEW_KEY), EXPECTED["review"][1]
        assert open_case["id"] in client.get("/review").raise_for_status().text
        stored_image = (storage / f"@served/images/{open_case['id']}.png").read_bytes()
        assert client.get(f"/review/{open_case['id']}/image").content == stored_image
        prediction = client.post("/predict", files={"file": images[0]}).raise_for_status().json()
        assert client.post("/predict", files={"file": encode_png(NOISE)}).json()["needs_review"]
        wait_until(lambda: int(client.get("/review").headers["X-Total-Count"]) > 1, log_path)
    assert set((storage / "@served/images").iterdir()) == kept_images  # keep_images is off by default
    assert_matches(prediction | {"path": None}, EXPECTED["predictions"]["lightgbm"][0])
