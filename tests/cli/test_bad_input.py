"""Invalid input ends a command with one error message, before any training."""

import re
import shutil

import pandas as pd
import pytest

from tests.processes import build_environment, run_command
from tumorboard.cli.main import main


@pytest.fixture
def get_search_error(tmp_path, cache):
    """`get_search_error(*flags)` runs a search that must write no run directory, and returns its error."""
    storage = tmp_path / "runs"

    def run_invalid_search(*flags):
        with pytest.raises(SystemExit) as exit_info:
            main(["search", "--space=quick", "--name=bad", f"--storage={storage}", *map(str, flags)])
        assert {path.name for path in storage.glob("[!@]*")} <= {"cache"}
        assert not (tmp_path / "elsewhere").exists()
        return exit_info.value.code

    return run_invalid_search


@pytest.fixture
def label_table(phantoms, tmp_path):
    """The label table in a copy of the phantoms that the test may modify."""
    return shutil.copytree(phantoms.parent, tmp_path / "data") / phantoms.name


def test_missing_data_path_is_named(get_search_error):
    assert get_search_error("--data", "nowhere.csv").startswith("Error: nowhere.csv does not exist")


@pytest.mark.shared_ray
def test_all_unreadable_images_are_named_in_one_error(get_search_error, label_table):
    for filename in ("3-0.png", "17-1.png"):
        path = label_table.parent / "images" / filename
        path.write_bytes(path.read_bytes()[:500])
    error = get_search_error("--data", label_table)
    assert re.search(r"2 images can't be used.*\n.*3-0\.png.*\n.*17-1\.png", error)


@pytest.mark.shared_ray
def test_tiny_time_budget_is_rejected_with_a_sufficient_one(get_search_error, phantoms):
    error = get_search_error("--data", phantoms, "--time-budget=1")
    assert re.search(r"too small .* Use at least \d+ s", error)


def test_data_with_one_class_is_rejected(get_search_error, label_table):
    pd.read_csv(label_table).query("label == 'glioma'").to_csv(label_table, index=False)
    assert "has one class, glioma" in get_search_error("--data", label_table)


def test_class_with_too_few_patients_is_rejected(get_search_error, label_table):
    pd.read_csv(label_table).query("label != 'glioma' or fold == 2").to_csv(label_table, index=False)
    error = get_search_error("--data", label_table, "--test-fold", 1)
    assert "the class glioma has too few patients: 2 outside" in error


@pytest.mark.parametrize(
    ("flag", "expected_message"),
    [
        ("--set=color=red", "color is not a setting"),
        ("--set=members.mobilenet-knn.backbone=resnet81", "resnet81 is not a timm backbone"),
        ("--set=data.clases.a=b", "data.clases is not a setting. Did you mean classes"),
        ("--set=data.classes.gliom=b", "no class gliom. Did you mean glioma"),
        ("--space=quik", "Did you mean quick"),
        ("--name=../elsewhere", "is not a valid name for a run"),
        ("--name=cache", "is not a valid name for a run"),
    ],
)
def test_invalid_flag_value_is_rejected(get_search_error, flag, expected_message):
    assert re.search(expected_message, get_search_error(flag))


@pytest.mark.system
def test_unavailable_weights_give_an_error_without_a_traceback(tmp_path):
    env = build_environment(HF_HUB_CACHE=tmp_path / "empty-hub-cache")
    result = run_command("tumorboard", "search", "--storage", tmp_path, env=env, check=False)
    assert result.returncode == 1
    assert "The weights of vit_small_patch14_dinov2.lvd142m could not be downloaded" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["leaderboard", "frist"], ["serve", "frist"], ["predict", "frist", __file__]],
    ids=lambda arguments: arguments[0],
)
def test_mistyped_run_name_gets_a_suggestion(searched, arguments):
    with pytest.raises(SystemExit, match=r"There is no run frist.*Did you mean first"):
        main([*arguments, "--storage", str(searched.storage)])
