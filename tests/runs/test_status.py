import json
import time
from contextlib import contextmanager

import numpy as np
import pytest

import tumorboard
from tests.runs.synthetic_runs import flip_decisions, write_run
from tumorboard import TumorboardError
from tumorboard.pipeline.search_config import SearchConfig
from tumorboard.pipeline.status_heartbeat import StatusHeartbeat
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.run import Run
from tumorboard.storage.leases import acquire_lease
from tumorboard.storage.path import StoragePath

LABELS = np.arange(20) % 2


@contextmanager
def report_progress(run):
    """Holds the lease of `run` and reports a search that has used 1,000 s of a 2 h budget."""
    budget = TimeBudget(time.time() - 1000, 7200)
    progress = ProgressDisplay(budget.total_seconds, lambda: budget.elapsed_seconds, quiet=True)
    progress.set_stage_counts("searching dino", "trial", 3, 12)
    progress.best_accuracy = 0.875
    heartbeat = StatusHeartbeat(SearchConfig(run, [], None, None, 0), budget, progress)
    heartbeat.set_workers(WorkerSpec(count=2, cpus=4, gpus=1, memory=0))
    with acquire_lease(run.storage, run.name), heartbeat.run_in_background():
        yield


def test_search_is_shown_before_it_writes_its_run_and_not_told_to_resume(tmp_path, command):
    with report_progress(Run(StoragePath.from_location(tmp_path), "first")):
        (status,) = json.loads(command("status", "--json", "--storage", tmp_path))
        output = command("status", "first", "--storage", tmp_path)
        with pytest.raises(TumorboardError, match=r"still running.*tumorboard status first"):
            tumorboard.leaderboard("first", storage=tmp_path)
    assert status["progress"] == {"completed": 3, "total": 12, "unit": "trial"}
    assert status["remaining_seconds"] + status["elapsed_seconds"] == pytest.approx(7200)
    for text in ("first is running", "searching dino (3 of 12 trials)", "87.5%", "2 GPUs", "1 h "):
        assert text in output
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_interrupted_run_keeps_its_last_stage_and_a_finished_run_shows_its_winner(tmp_path, command):
    write_run(tmp_path, "done", LABELS, flip_decisions(LABELS, 2))
    run = write_run(tmp_path, "stopped", LABELS, LABELS)
    run.directory.remove("leaderboard.json")
    with report_progress(run):
        assert tumorboard.get_status("stopped", storage=tmp_path).state == "running"

    done, stopped = tumorboard.list_statuses(storage=tmp_path)
    assert (done.state, done.winner, done.best_score, done.remaining_seconds) == (
        "finished",
        "linear",
        0.9,
        None,
    )
    assert (stopped.state, stopped.stage) == ("interrupted", "searching dino")
    assert "repeat its command" in command("status", "stopped", "--storage", tmp_path)
    assert "90.0% accuracy" in command("status", "--storage", tmp_path).splitlines()[2]
    with pytest.raises(TumorboardError, match="Did you mean stopped"):
        tumorboard.get_status("stoped", storage=tmp_path)
