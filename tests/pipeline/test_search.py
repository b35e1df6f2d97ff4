"""The outputs and side effects of the shared search."""

import io
import ipaddress
import json
from contextlib import redirect_stderr

import numpy as np
import optuna
import optuna_dashboard
import pandas as pd
import pytest
from httpx import Client, WSGITransport

from tests.processes import run_command
from tumorboard import TumorboardError
from tumorboard.config.search_space import DEFAULT_FUSIONS

MEMBER_NAMES = ("mobilenet-linear", "mobilenet-attention", "mobilenet-knn", "tuned")


@pytest.fixture(scope="module")
def rows(searched):
    result = run_command("tumorboard", "leaderboard", "first", "--json", "--storage", searched.storage)
    return json.loads(result.stdout)


def test_leaderboard_ranks_all_members_and_fusions_by_validation_loss(rows):
    expected_kinds = dict.fromkeys(MEMBER_NAMES, "member") | dict.fromkeys(DEFAULT_FUSIONS, "fusion")
    assert {row["name"]: row["kind"] for row in rows} == expected_kinds | {"shortcuts": "baseline"}
    losses = [row["validation"]["log_loss"] for row in rows]
    assert losses == sorted(losses)
    assert [row["winner"] for row in rows] == [True] + [False] * (len(rows) - 1)
    assert (rows[0]["validation"]["groups"], rows[0]["test"]["groups"]) == (32, 8)
    assert rows[0]["test"]["accuracy"] > 0.6


def test_predict_command_reproduces_the_winners_test_scores(searched, rows, phantoms, command):
    test_table = pd.read_csv(phantoms).query("fold == 1")
    paths, labels = [str(phantoms.parent / path) for path in test_table["path"]], test_table["label"]
    output = command("predict", "first", *paths, "--json", "--storage", searched.storage)
    predictions = [json.loads(line) for line in output.splitlines()]
    assert [prediction["path"] for prediction in predictions] == paths
    accuracy = np.mean(labels == [prediction["label"] for prediction in predictions])
    assert accuracy == rows[0]["test"]["accuracy"]
    label_probabilities = [
        prediction["probabilities"][label] for prediction, label in zip(predictions, labels, strict=True)
    ]
    assert -np.log(label_probabilities).mean() == pytest.approx(rows[0]["test"]["log_loss"], abs=1e-4)


def test_stored_split_assigns_each_patient_to_one_subset_and_fold(searched, phantoms):
    split = pd.read_parquet(searched.run_directory / "split.parquet")
    assert len(split[["patient", "side", "validation_fold"]].drop_duplicates()) == 40
    assert (split["side"] == "test").tolist() == (pd.read_csv(phantoms)["fold"] == 1).tolist()


def test_optuna_dashboard_lists_the_completed_fusion_trials(searched):
    storage = optuna.storages.RDBStorage(f"sqlite:///{searched.run_directory / 'study.db'}")
    client = Client(transport=WSGITransport(optuna_dashboard.wsgi(storage)), base_url="http://localhost")
    trial_states = {}
    for study in client.get("/api/studies").json()["study_summaries"]:
        trials = client.get(f"/api/studies/{study['study_id']}").json()["trials"]
        trial_states[study["study_name"]] = [trial["state"] for trial in trials]
    expected_counts = {"weighted": 12, "class-weighted": 12, "lightgbm": 6}
    assert trial_states == {name: ["Complete"] * count for name, count in expected_counts.items()}


def test_embedded_ray_uses_only_loopback_and_leaks_no_process(searched):
    assert searched.proxy_requests == []
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in searched.socket_addresses]
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert searched.leaked_processes == []


def test_ray_output_goes_to_the_log_file_instead_of_the_terminal(searched):
    assert "TrainController" in (searched.run_directory / "ray.log").read_text()
    assert [text for text in ("pid=", "INFO", "WARNING", "Warning") if text in searched.output] == []
    assert "s left, best validation accuracy" in searched.output


def test_model_and_log_contain_no_patient_id_source_path_or_pickle(searched, phantoms):
    model_paths = [path for path in (searched.run_directory / "model").rglob("*") if path.is_file()]
    assert {path.suffix for path in model_paths} <= {".json", ".safetensors", ".txt", ".md"}
    for path in [*model_paths, searched.run_directory / "ray.log"]:
        content = path.read_bytes()
        assert b"phantom-" not in content
        assert str(phantoms.parent).encode() not in content


def test_finished_run_is_not_modified_by_the_same_command_or_a_conflicting_one(searched, command):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in searched.run_directory.rglob("*")}

    initial_times = get_modification_times()
    with redirect_stderr(io.StringIO()) as stderr:
        command(*searched.command[1:])
    assert "has already finished" in stderr.getvalue()
    with pytest.raises(TumorboardError, match=r"exists.* settings \(seed\)"):
        command(*searched.command[1:], "--seed", "1")
    assert get_modification_times() == initial_times


def test_all_stored_files_have_the_permissions_of_the_umask(searched, tmp_path):
    reference_path = tmp_path / "reference"
    reference_path.touch()
    paths = searched.storage.rglob("[!.]*")  # without another xdist worker's temporary files
    assert {path.stat().st_mode for path in paths if path.is_file()} == {reference_path.stat().st_mode}
