import numpy as np
import pytest

from tumorboard.reports.progress import ProgressDisplay


@pytest.mark.parametrize(
    ("class_sizes", "expected_metric", "expected_score"),
    [([99, 1], "balanced accuracy", "50.0%"), ([60, 40], "accuracy", "60.0%")],
)
def test_constant_member_shows_balanced_accuracy_if_a_class_is_rare(
    capsys, class_sizes, expected_metric, expected_score
):
    progress = ProgressDisplay.without_budget()
    description = progress.record_member_accuracy(
        np.repeat([0, 1], class_sizes), np.tile([0.9, 0.1], (100, 1))
    )
    progress.set_stage("training")
    assert description == f"{expected_score} {expected_metric} out of fold"
    assert f"best validation {expected_metric} {expected_score}" in capsys.readouterr().err
