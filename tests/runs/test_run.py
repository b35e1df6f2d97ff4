import pytest

import tumorboard
from tumorboard import TumorboardError
from tumorboard.runs.run import Run, list_finished_runs, list_runs
from tumorboard.storage.path import StoragePath


def test_newer_run_format_is_rejected(tmp_path):
    run = Run(StoragePath.from_location(tmp_path), "future")
    run.directory.write_json("run.json", {"format": 99})
    with pytest.raises(TumorboardError, match="The run future was written by a newer tumorboard"):
        run.read_record()


def test_status_files_of_runs_named_run_and_leaderboard_are_not_a_run(tmp_path):
    storage = StoragePath.from_location(tmp_path)
    for name in ("run", "leaderboard"):
        storage.write_json(f"@status/{name}.json", {})
    assert list_runs(storage) == list_finished_runs(storage) == []


def test_elapsed_seconds_start_at_zero_and_persist(tmp_path):
    run = Run(StoragePath.from_location(tmp_path), "first")
    assert run.read_elapsed_seconds() == 0
    run.write_elapsed_seconds(12.34)
    assert run.read_elapsed_seconds() == 12.3


def test_moved_data_is_reported_with_the_option_that_replaces_it(storage_copy):
    (storage_copy / "first/sources.json").write_text('["/moved/labels.csv"]')
    with pytest.raises(TumorboardError, match=r"no longer at /moved/labels\.csv\. Pass .* --data"):
        tumorboard.distill("first", storage=storage_copy)


def test_row_as_a_model_is_answered_with_the_command_that_promotes_it(tmp_path):
    Run(StoragePath.from_location(tmp_path), "first").directory.write_json("run.json", {})
    with pytest.raises(TumorboardError, match="tumorboard promote first --row greedy"):
        tumorboard.load("first/greedy", storage=tmp_path)
