"""The leaderboard's rows in Python, in the terminal, and as CSV and JSON."""

import io
import json

import pandas as pd
import pytest

import tumorboard
from tests.reports.examples import INJECTION_CLASS_NAME
from tumorboard.metrics.scores import METRIC_LABELS


def test_only_runs_with_the_same_split_are_ranked_together(leaderboard_storage, command):
    text = command("leaderboard", "--storage", leaderboard_storage)
    assert "first, second: ranked by" in text
    assert "\nother: ranked by" in text
    assert "cannot be compared" in text
    assert "has been scored 2 times" in text


def test_rows_are_compared_with_the_leader(leaderboard_storage):
    rows = tumorboard.leaderboard("first", "second", storage=leaderboard_storage)
    rows_by_label = {row.label: row for row in rows}
    for row in rows:
        assert row.to_leader.loss == pytest.approx(row.validation.log_loss - rows[0].validation.log_loss)
        assert row.to_leader.p_value == rows_by_label[f"first/{row.name}"].to_leader.p_value
    assert not rows_by_label["first/shortcuts"].to_leader.tied


def test_only_the_fastest_tie_is_marked(leaderboard_storage):
    rows = tumorboard.leaderboard("first", "second", storage=leaderboard_storage)
    (fastest_tie,) = [row for row in rows if row.cheapest_tie]
    assert fastest_tie.latency_ms == min(row.latency_ms for row in rows if row.to_leader.tied)


@pytest.mark.parametrize("cost", ["size_mb", "training_seconds", "latency_ms"])
def test_shared_backbone_counts_once_in_a_fusion_cost(leaderboard_storage, cost):
    rows = {row.name: row for row in tumorboard.leaderboard("first", storage=leaderboard_storage)}
    member_costs = [getattr(rows[name], cost) for name in rows["soft-vote"].members]
    assert 0 < max(member_costs) < getattr(rows["soft-vote"], cost) < sum(member_costs)


def test_winner_size_matches_its_files(leaderboard_storage):
    winner = tumorboard.leaderboard("first", storage=leaderboard_storage)[0]
    weight_files = (leaderboard_storage / "first/model").rglob("*.safetensors")
    assert winner.size_mb == pytest.approx(sum(path.stat().st_size for path in weight_files) / 1e6, abs=1)


def read_csv_leaderboard(command, storage):
    return pd.read_csv(io.StringIO(command("leaderboard", "other", "--csv", "-", "--storage", storage)))


def test_csv_has_the_same_values_as_json(leaderboard_storage, command):
    rows = json.loads(command("leaderboard", "other", "--json", "--storage", leaderboard_storage))
    table = read_csv_leaderboard(command, leaderboard_storage)
    for metric in METRIC_LABELS:
        expected = [row["test"]["by_patient"][metric] for row in rows]
        assert table[f"test.by_patient.{metric}"].tolist() == pytest.approx(expected)


def test_class_name_cannot_become_a_csv_formula(leaderboard_storage, command):
    column_names = read_csv_leaderboard(command, leaderboard_storage).columns
    assert f"validation.by_class.{INJECTION_CLASS_NAME}.recall" in column_names
    assert not any(name.startswith("=") for name in column_names)
