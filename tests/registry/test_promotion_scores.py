"""The checks of `promote` on a candidate's scores."""

import shutil

import numpy as np
import pytest

from tests.runs.synthetic_runs import flip_decisions, write_run
from tumorboard import TumorboardError
from tumorboard.registry import promotion

LABELS = np.arange(500) % 2


@pytest.fixture
def promote(command, tmp_path, monkeypatch):
    """`promote(run, *flags)` runs the command. The copy is not loaded, because the model has no members."""

    def copy_model(run, rows, row, target_directory):
        shutil.copytree(run.model_directory.url, target_directory.url)
        return f"{run.name}@0"

    monkeypatch.setattr(promotion, "_copy_model", copy_model)
    return lambda run, *flags: command("promote", run.name, *flags, "--storage", tmp_path)


@pytest.fixture
def current_run(promote, tmp_path):
    """The run of `production`, with an accuracy of 92%."""
    run = write_run(tmp_path, "current", LABELS, flip_decisions(LABELS, 40))
    promote(run)
    return run


@pytest.mark.parametrize(
    ("keys", "subset"),
    [
        pytest.param({}, "validation", id="same-split"),
        pytest.param({"split": "other", "data": "other"}, "test", id="same-test-set"),
        pytest.param({"split": "other", "test_set": "other-test"}, "validation", id="same-data"),
    ],
)
def test_worse_candidate_is_rejected_with_both_scores(promote, current_run, tmp_path, keys, subset):
    candidate = write_run(tmp_path, "candidate", LABELS, flip_decisions(LABELS, 80), **keys)
    with pytest.raises(TumorboardError, match=rf"(?s)worse than current/linear on {subset}.*92\.0%.*84\.0%"):
        promote(candidate)
    assert "production is now candidate@0" in promote(candidate, "--force")


def test_worse_candidate_is_rejected_after_the_current_run_is_deleted(promote, current_run, tmp_path):
    shutil.rmtree(current_run.directory.url)
    with pytest.raises(TumorboardError, match=r"84\.0%, against 92\.0%"):
        promote(write_run(tmp_path, "candidate", LABELS, flip_decisions(LABELS, 80)))


def test_paired_test_detects_a_small_consistent_regression(promote, current_run, tmp_path):
    with pytest.raises(TumorboardError, match=r"worse in accuracy by 2\.0 percentage points"):
        promote(write_run(tmp_path, "candidate", LABELS, flip_decisions(LABELS, 50)))


@pytest.mark.parametrize("error_count", [10, 40, 42])
def test_better_or_tied_candidate_is_promoted_with_both_scores(promote, current_run, tmp_path, error_count):
    lines = promote(
        write_run(tmp_path, "candidate", LABELS, flip_decisions(LABELS, error_count))
    ).splitlines()
    assert lines[0].startswith("Current model current/linear: validation accuracy 92.0%")
    assert lines[1].startswith(f"Candidate candidate/linear: validation accuracy {1 - error_count / 500:.1%}")


def test_scores_on_other_data_are_shown_as_not_comparable(promote, current_run, tmp_path):
    keys = {"split": "other", "test_set": "other-test", "data": "other"}
    output = promote(write_run(tmp_path, "candidate", LABELS, flip_decisions(LABELS, 80), **keys))
    assert all(text in output for text in ("92.0%", "84.0%", "not comparable"))


def test_model_with_a_damaged_card_can_be_replaced_with_force(promote, current_run, tmp_path):
    next(tmp_path.glob("@aliases/production/models/*/card.json")).write_text("{")
    with pytest.raises(TumorboardError, match=r"card\.json of production is missing or damaged"):
        promote(current_run)
    assert "production is now" in promote(current_run, "--force")


def test_constant_model_is_promoted_only_with_force(promote, tmp_path):
    run = write_run(tmp_path, "constant", np.repeat([0, 1], [5, 495]), np.ones(500, int))
    with pytest.raises(TumorboardError, match=r"(?s)does not beat the majority.*never predicts glioma"):
        promote(run)
    assert "production is now constant@0" in promote(run, "--force")


def test_model_at_chance_is_rejected(promote, tmp_path):
    with pytest.raises(TumorboardError, match=r"does not beat the majority.* 52\.0%"):
        promote(write_run(tmp_path, "chance", LABELS, flip_decisions(LABELS, 240)))


def test_model_that_detects_a_rare_class_is_promoted_despite_a_lower_accuracy(promote, tmp_path):
    labels, decisions = np.repeat([0, 1], [10, 490]), np.repeat([0, 1], [40, 460])
    assert "production is now" in promote(write_run(tmp_path, "sensitive", labels, decisions))
