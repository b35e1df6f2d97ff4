"""Whole searches with trials, limits, DDP and `--from`."""

import json

import optuna
import pandas as pd
import pytest

import tumorboard
from tests import weights
from tumorboard.cluster import steps
from tumorboard.data.phantoms import write_phantoms
from tumorboard.tuning.trial_records import read_trials

pytestmark = pytest.mark.shared_ray

FROZEN = {"backbone": weights.SMALL_BACKBONE, "head": "softmax", "sizes": 96, "epochs": 12, "batch": 8}
LINEAR = {"backbone": weights.SMALL_BACKBONE, "head": "linear", "sizes": 96}
GRID = {
    "method": "grid",
    "over": {"rate": [1e-9, 1e-8, 1e-7, 3e-3, 1e-2, 1e38], "optimiser": ["sgd", "adam"]},
}
TPE = {
    "trials": 3,
    "over": {
        "backbone": ["plain_cnn", [weights.SMALL_BACKBONE, "plain_cnn"]],
        "batch": {"low": 4, "high": 16},
        "class_weights": {"low": 0.5, "high": 2},
        "augmentation.rotation": {"low": 0, "high": 20},
    },
}
SETTINGS = {
    "members": {"grid": FROZEN | {"search": GRID}, "tpe": FROZEN | {"search": TPE}},
    "folds": 1,
    "fusions": ["best-single", "majority-vote"],
    "time_budget": None,
    "resources.concurrent_trials": 1,
}


@pytest.fixture(scope="module")
def storage(tmp_path_factory, cache):
    return tmp_path_factory.mktemp("member-search")


@pytest.fixture(scope="module")
def first(phantoms, storage):
    return tumorboard.search(phantoms, name="first", settings=SETTINGS, storage=storage)


def read_member_settings(result, member):
    return result.run.directory.read_json(f"members/{member}.json")["settings"]


def list_row_names(result, kind):
    return sorted(row.name for row in result.leaderboard if row.kind == kind)


def test_grid_tries_each_point_once_and_the_member_takes_the_best(first):
    records = read_trials(first.run, "grid")
    assert len({json.dumps(record.parameters) for record in records}) == len(records) == 12
    failed = [record for record in records if record.state == "failed"]
    assert [(record.parameters["rate"], "diverged" in record.cause) for record in failed] == [
        (1e38, True)
    ] * 2
    assert min(len(record.curve) for record in records if record.state == "pruned") == 1
    best = min((record for record in records if record.state == "complete"), key=lambda record: record.loss)
    assert best.parameters.items() <= read_member_settings(first, "grid").items()
    assert best.parameters["rate"] >= 3e-3


def test_tpe_searches_backbones_integers_and_each_class_weight(first, storage):
    chosen = read_member_settings(first, "tpe")
    assert set(chosen["class_weights"]) == {"glioma", "meningioma", "no_tumor", "pituitary"}
    assert chosen["backbone"] in TPE["over"]["backbone"]
    assert chosen["batch"] in range(4, 17)
    summaries = optuna.get_all_study_summaries(f"sqlite:///{storage}/first/study.db")
    assert {summary.study_name: summary.n_trials for summary in summaries} == {"grid": 12, "tpe": 3}


def test_hold_out_scores_every_row_on_the_same_patients(first):
    split = first.run.directory.read_table("split.parquet")
    assert split.query("validation_fold == 0")["patient"].nunique() == 12
    assert {(row.validation.groups, row.test.groups) for row in first.leaderboard} == {(12, 8)}


def test_from_reuses_members_and_trials_and_survives_a_diverging_member(first, storage):
    settings = {
        "members.tpe.search.trials": 4,
        "members.diverging": FROZEN | {"rate": 1e38},
        "members.new": LINEAR,
        "limits": {"recall": {"Glioma": 0.6}},
    }
    second = tumorboard.search(from_run=first, name="second", seed=5, settings=settings, storage=storage)
    first_weights, second_weights = (
        result.run.directory.read_bytes("members/grid.safetensors") for result in (first, second)
    )
    assert second_weights == first_weights
    assert read_trials(second.run, "grid") == read_trials(first.run, "grid")
    assert read_trials(second.run, "tpe")[:-1] == read_trials(first.run, "tpe")
    assert list_row_names(second, "member") == ["grid", "new", "tpe"]
    assert second.winner.split == first.winner.split
    assert second.winner.within_limits


def test_from_rejects_another_test_fold(first, storage):
    with pytest.raises(tumorboard.TumorboardError, match=r"--test-fold and data.split_by can't change"):
        tumorboard.search(from_run="first", test_fold=2, storage=storage)


def test_member_over_the_latency_limit_is_left_out_with_the_cause(first, storage, capsys):
    settings = {"members.new": LINEAR, "limits.latency_ms": 1e-6}
    result = tumorboard.search(from_run=first, settings=settings, storage=storage)
    assert "new: left out, because it exceeds limits.latency_ms" in capsys.readouterr().err
    assert list_row_names(result, "member") == ["grid", "tpe"]
    assert not result.winner.within_limits


def test_bug_on_a_worker_stops_the_search_with_its_cause(first, storage, monkeypatch):
    def raise_bug(*arguments):
        raise RuntimeError("shapes cannot be multiplied")

    monkeypatch.setattr(steps, "train_fold", raise_bug)
    with pytest.raises(tumorboard.TumorboardError, match="RuntimeError: shapes cannot be multiplied"):
        tumorboard.search(from_run=first, name="bug", settings={"members.new": LINEAR}, storage=storage)
    assert "in raise_bug" in (storage / "bug/ray.log").read_text()


def test_ddp_learns_on_grown_data_where_known_patients_keep_their_side(first, storage, tmp_path):
    table = write_phantoms(tmp_path, patient_count=60, slices_per_patient=3)
    pd.read_csv(table).sample(frac=1, random_state=0).to_csv(table, index=False)
    member = {
        "backbone": weights.SMALL_BACKBONE,
        "head": "finetune",
        "frozen_stages": 4,
        "pooling": "attention",
        "sizes": 96,
        "epochs": 6,
        "search": {"trials": 1, "workers": 2, "over": {"rate": [1e-3]}},
    }
    settings = {"members": {"tuned": member}, "fusions": [], "resources.ddp": 2}
    result = tumorboard.search(table, from_run="first", settings=settings, storage=storage)

    old_sides, new_sides = (
        search.run.directory.read_table("split.parquet").groupby("patient")["side"].agg(set)
        for search in (first, result)
    )
    assert new_sides[old_sides.index].tolist() == old_sides.tolist()
    assert sorted(map(min, new_sides.drop(old_sides.index))) == ["test"] * 4 + ["train"] * 16
    (record,) = read_trials(result.run, "tuned")
    assert (record.state, record.workers, len(record.curve)) == ("complete", 2, 5)
    assert record.loss < 1.0  # chance is 1.386
    assert result.winner.validation.log_loss < 1.0
    assert "worker group of size 2" in result.run.directory.read_bytes("ray.log").decode()


def test_search_that_only_fuses_differently_trains_nothing(first, phantoms, storage):
    result = tumorboard.search(phantoms, settings=SETTINGS | {"fusions": ["greedy"]}, storage=storage)
    assert result.run.directory.read_json("usage.json") == {}
    old_scores, new_scores = (
        [(row.name, row.test) for row in search.leaderboard if row.kind == "member"]
        for search in (first, result)
    )
    assert new_scores == old_scores
    assert list_row_names(result, "fusion") == ["greedy"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resources.gpus": True}, "The cluster has no GPU to work on"),
        ({"resources.ddp": 10**4}, "resources.ddp is 10000, but the cluster can run only"),
    ],
)
def test_unavailable_resources_are_rejected_before_any_work(settings, message, phantoms, storage):
    with pytest.raises(tumorboard.TumorboardError, match=message):
        tumorboard.search(phantoms, name="rejected", settings=SETTINGS | settings, storage=storage)
    assert not (storage / "rejected").exists()
