"""`tumorboard leaderboard --row`."""

import pytest

from tumorboard import TumorboardError
from tumorboard.metrics.scores import METRIC_LABELS


def test_one_row_shows_every_metric(leaderboard_storage, command):
    text = command("leaderboard", "first", "--row=greedy", "--storage", leaderboard_storage)
    expected_labels = [*METRIC_LABELS.values(), "test, by patient", "pituitary"]
    assert [label for label in expected_labels if label not in text] == []


def test_two_rows_show_paired_tests_and_differing_settings(leaderboard_storage, command):
    text = command(
        "leaderboard", "--row=first/tuned", "--row=second/soft-vote", "--storage", leaderboard_storage
    )
    assert "McNemar" in text
    assert ["seed", "0", "7"] in [line.split() for line in text.splitlines()]


def test_rows_with_different_splits_are_rejected(leaderboard_storage, command):
    with pytest.raises(TumorboardError, match="cannot be compared"):
        command("leaderboard", "--row=first", "--row=other", "--storage", leaderboard_storage)
