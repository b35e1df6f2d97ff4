"""A search that is interrupted in several ways ends like the undisturbed one."""

import json
from contextlib import suppress

import psutil
import pytest

from tests.caches import copy_compiled_graphs
from tests.commands import run_cli
from tests.processes import (
    build_environment,
    build_job_variables,
    find_tagged_processes,
    interrupt_process,
    run_in_background,
    wait_until,
)
from tumorboard.cli.main import main
from tumorboard.cluster.process_state import override_environment


def kill_workers(env, process_title):
    for process in find_tagged_processes(env):
        with suppress(psutil.Error):
            if process_title in " ".join(process.cmdline()):
                process.kill()


def read_member_timestamps(run_directory):
    return {path: path.stat().st_mtime_ns for path in run_directory.glob("members/[!.]*.json")}


@pytest.mark.system
def test_killed_worker_killed_driver_and_ctrl_c_do_not_change_the_result(
    searched, forking_runtime_env, tmp_path
):
    command = [
        tmp_path / "runs" if argument == searched.storage else argument for argument in searched.command
    ]
    command += ["--set", "members.tuned.checkpoint_seconds=0"]
    env, log_path, run_directory = build_environment(), tmp_path / "log", tmp_path / "runs/first"
    copy_compiled_graphs(searched.storage, tmp_path / "runs")

    with run_in_background(*command, env=env, log_path=log_path):  # leaving the block kills the driver
        wait_until((run_directory / "members/mobilenet-linear.json").exists, log_path, 300)
        kill_workers(env, "ray::StepWorker")
        wait_until((run_directory / "members/mobilenet-attention.json").exists, log_path, 300)
        for process in find_tagged_processes(env):  # so that the search makes no progress meanwhile
            with suppress(psutil.Error):
                process.suspend()
        with pytest.raises(SystemExit, match="Another search is writing"):
            main(list(map(str, command[1:])))
    assert "A worker was lost" in log_path.read_text()
    timestamps = read_member_timestamps(run_directory)

    with run_in_background(*command, env=env, log_path=log_path) as process:
        wait_until(lambda: any(run_directory.glob("work/.train/*/checkpoint_*.json")), log_path, 300)
        assert interrupt_process(process) == 130
        assert find_tagged_processes(env) == []
    assert "Traceback" not in log_path.read_text()
    assert not (run_directory / "members/tuned.json").exists()

    with override_environment(build_job_variables(forking_runtime_env)):
        assert "Resuming first" in run_cli(*command[1:])
    assert timestamps.items() <= read_member_timestamps(run_directory).items()
    assert not (run_directory / "work").exists()
    rows, expected_rows = (
        json.loads((directory / "leaderboard.json").read_text())
        for directory in (run_directory, searched.run_directory)
    )
    assert [row["name"] for row in rows] == [row["name"] for row in expected_rows]
    for subset in ("validation", "test"):
        expected = [row[subset]["log_loss"] for row in expected_rows]
        assert [row[subset]["log_loss"] for row in rows] == pytest.approx(expected, abs=1e-3)
