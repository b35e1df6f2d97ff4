"""What the leaderboard and the model card say about constant models, two classes and patients."""

import json
import shutil

import numpy as np
import pytest

from tests.runs.synthetic_runs import flip_decisions, write_run

LABELS = np.arange(100) % 2


def test_constant_winner_is_named_in_the_leaderboard_and_the_card(command, tmp_path):
    write_run(tmp_path, "constant", np.repeat([0, 1], [5, 495]), np.ones(500, int))
    table, card = (command(name, "constant", "--storage", tmp_path) for name in ("leaderboard", "card"))
    for text in (table, card):
        assert "does not beat the majority-class baseline" in text
        assert "never predicts glioma" in text
        assert "always predicts no_tumor, scores 99.0% accuracy and 50.0% balanced accuracy" in text
    assert table.splitlines()[4].startswith("linear * ?")
    assert table.splitlines()[4].count(" 50.0 (") == 2
    assert card.index("| balanced accuracy |") < card.index("| accuracy |")
    assert len(json.loads(command("leaderboard", "--json", "--storage", tmp_path))[0]["warnings"]) == 2


def test_two_classes_show_sensitivity_specificity_and_auc_with_intervals(command, tmp_path):
    write_run(tmp_path, "binary", LABELS, np.where(np.arange(100) < 20, 1, LABELS))
    table, card = (command(name, "binary", "--storage", tmp_path) for name in ("leaderboard", "card"))
    assert "does not beat" not in table + card
    for label, value in [
        ("sensitivity (recall of glioma)", "80.0 ("),
        ("specificity (recall of no_tumor)", "100.0 (92.9-100.0)"),
        ("AUC", "0.900 (0.8"),
    ]:
        assert f"{label} {value}" in table
        assert f"| {label} | {value}" in card


@pytest.mark.parametrize(
    ("optimism", "expected"), [(0.004, "0.4 points higher"), (-0.012, "1.2 points lower")]
)
def test_measured_optimism_is_printed_beside_scores_on_inferred_groups(command, tmp_path, optimism, expected):
    run = write_run(tmp_path, "inferred", LABELS, flip_decisions(LABELS, 10))
    assert "inferred groups" not in command("leaderboard", "--storage", tmp_path)
    (row,) = run.directory.read_json("leaderboard.json")
    run.directory.write_json("leaderboard.json", [row | {"inferred_group_optimism": optimism}])
    assert f"inferred groups was {expected}" in command("leaderboard", "--storage", tmp_path)


def downgrade_scores(run, patient_count, group_count):
    """Rewrites the run's scores as version 0.2.0 stored them, with these counts in `by_patient`."""
    card = run.model_directory.read_json("card.json")
    for subset in ("validation", "test"):
        scores = card["row"][subset]
        for name, class_scores in scores["by_class"].items():
            scores["by_class"][name] = {
                key: value for key, value in class_scores.items() if "interval" not in key
            }
        scores["by_patient"] = scores | {"images": patient_count, "groups": group_count, "by_patient": None}
    del card["row"]["warnings"]
    run.model_directory.write_json("card.json", card)
    run.directory.write_json("leaderboard.json", [card["row"]])


def test_stored_scores_that_pool_a_patient_by_label_are_not_shown(command, tmp_path):
    run = write_run(tmp_path, "stored", LABELS, flip_decisions(LABELS, 10), np.arange(100) // 4)
    downgrade_scores(run, patient_count=50, group_count=25)
    shutil.copytree(run.model_directory.url, tmp_path / "standalone")
    assert "by patient" not in command("leaderboard", "--row=stored", "--storage", tmp_path)
    for model in ("stored", tmp_path / "standalone"):
        assert "by patient" not in command("card", model, "--storage", tmp_path)


@pytest.mark.parametrize(("model", "group_count"), [("stored", 99), ("standalone", 100)])
def test_stored_card_keeps_the_scores_of_patients_with_one_label(command, tmp_path, model, group_count):
    run = write_run(tmp_path, "stored", LABELS, flip_decisions(LABELS, 10))
    downgrade_scores(run, patient_count=100, group_count=group_count)
    shutil.copytree(run.model_directory.url, tmp_path / "standalone")
    card = json.loads(command("card", tmp_path / model, "--json", "--storage", tmp_path))
    assert card["row"]["test"]["by_patient"]["accuracy"] == 0.9
