"""Kills a search's driver, a worker or all of Ray at seeded random times, or fills its disk.

    python benchmarks/faults.py kills --runs 20
    unshare --mount python benchmarks/faults.py disk     # it mounts a small tmpfs

Each search starts from a storage that holds only weights and compiled graphs, and is resumed if it stops.
"""

import argparse
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from process_monitor import TUMORBOARD_EXECUTABLE

import tumorboard
from tumorboard.data.phantoms import generate_example_png, write_phantoms

TUNED_MEMBER = (
    "{backbone: mobilenetv3_small_100.lamb_in1k, head: finetune, sizes: 64, epochs: 5, checkpoint_seconds: 0}"
)
TARGETS = ("driver", "worker", "raylet", "ctrl-c")
WORKER_PROCESS_NAMES = ("ray::StepWorker", "ray::RayTrainWorker", "ray::FusionTrainable")
TIMEOUT_SECONDS = 400


def build_command(table: Path, storage: Path) -> list[str]:
    settings = ["time_budget=null", f"members.tuned={TUNED_MEMBER}", "fusions=[greedy, weighted]"]
    settings += [f"members.mobilenet-{head}.sizes=96" for head in ("linear", "attention", "knn")]
    flags = [f"--data={table}", f"--storage={storage}", "--space=quick", "--name=run"]
    return [TUMORBOARD_EXECUTABLE, "search", *flags, *(f"--set={setting}" for setting in settings)]


def start_search(table: Path, storage: Path, log_path: Path) -> psutil.Popen:
    with log_path.open("a") as log:
        return psutil.Popen(build_command(table, storage), stdout=log, stderr=log)


def try_kill(driver: psutil.Process, target: str) -> bool:
    """Kill the `target` process of the search. Return False if it does not exist at the moment."""
    if target in ("driver", "ctrl-c"):
        driver.send_signal(signal.SIGKILL if target == "driver" else signal.SIGINT)
        return True
    names = WORKER_PROCESS_NAMES if target == "worker" else ("raylet",)
    for process in driver.children(recursive=True):
        with suppress(psutil.Error):
            if process.name().startswith(names) or " ".join(process.cmdline()).startswith(names):
                process.kill()
                return True
    return False


def kill_after(seconds: float, driver: psutil.Popen, target: str, storage: Path) -> bool:
    """Kill `target` after `seconds`, or as soon as it exists. Return False if the search finishes first."""
    time.sleep(seconds)
    while driver.poll() is None and not (storage / "run/leaderboard.json").exists():
        if try_kill(driver, target):
            return True
        time.sleep(0.1)
    driver.wait()
    return False


def read_member_timestamps(storage: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in storage.glob("run/members/[!.]*.json")}


def read_outcome(storage: Path) -> tuple[str, float]:
    """Return the winner's name and validation log loss, after checking that the model loads and predicts."""
    tumorboard.load("run", storage).predict(generate_example_png())
    rows = tumorboard.leaderboard(storage=storage)
    assert sum(row.kind == "member" for row in rows) == 4
    return rows[0].name, round(rows[0].validation.log_loss, 3)


def find_last_stage(output: str) -> str:
    stages = [line.partition("] ")[2] for line in output.splitlines() if line.startswith("[")]
    return stages[-1] if stages else ""


def run_kill_benchmark(directory: Path, table: Path, seeds: range) -> None:
    """Print a table row for each killed search. A search that does not resume fails an assertion."""
    reference_storage, start_time = directory / "undisturbed", time.monotonic()
    assert not start_search(table, reference_storage, directory / "undisturbed.log").wait()
    duration, expected = time.monotonic() - start_time, read_outcome(reference_storage)
    print(f"Undisturbed: {duration:.0f} s, {expected}")
    print("| run | killed | at s | during | members then | commands | seconds | same winner and loss |")
    for seed in seeds:
        storage, log_path, target = (
            directory / str(seed),
            directory / f"{seed}.log",
            TARGETS[seed % len(TARGETS)],
        )
        for fraction in np.random.default_rng(seed).uniform(0.1, 0.85, 10):  # a miss is drawn again
            shutil.rmtree(storage, ignore_errors=True)
            for kind in ("weights", "compiled"):
                shutil.copytree(reference_storage / "cache" / kind, storage / "cache" / kind)
            start_time, driver = time.monotonic(), start_search(table, storage, log_path)
            if kill_after(fraction * duration, driver, target, storage):
                break
        else:
            raise RuntimeError(f"Run {seed} never had a {target} to kill.")
        kill_seconds, timestamps = time.monotonic() - start_time, read_member_timestamps(storage)
        stage, command_count = find_last_stage(log_path.read_text()), 1
        if driver.wait(TIMEOUT_SECONDS):
            command_count += 1
            assert not start_search(table, storage, log_path).wait(TIMEOUT_SECONDS), log_path.read_text()
        total_seconds = time.monotonic() - start_time
        assert "Traceback" not in log_path.read_text(), log_path.read_text()
        assert timestamps.items() <= read_member_timestamps(storage).items()
        cells = [
            seed,
            target,
            f"{kill_seconds:.0f}",
            stage,
            len(timestamps),
            command_count,
            f"{total_seconds:.0f}",
        ]
        print("|", " | ".join(map(str, [*cells, read_outcome(storage) == expected])), "|", flush=True)
        shutil.rmtree(storage)


def run_disk_benchmark(directory: Path, table: Path) -> None:
    """Grow the disk a little after each failure, so that the search runs out of space in several stages."""
    (storage := directory / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", storage], check=True)
    try:
        for megabytes in (12, 25, 45, 70, 1000):
            subprocess.run(["mount", "-o", f"remount,size={megabytes}m", storage], check=True)
            timestamps = read_member_timestamps(storage)
            result = subprocess.run(build_command(table, storage), capture_output=True, text=True)
            stage, last_line = find_last_stage(result.stderr), result.stderr.splitlines()[-1]
            print(f"{megabytes} MB: exit {result.returncode} at {stage}\n  {last_line}", flush=True)
            assert "Traceback" not in result.stderr, result.stderr
            assert timestamps.items() <= read_member_timestamps(storage).items()
            if not result.returncode:
                break
        print(read_outcome(storage))
    finally:
        subprocess.run(["umount", "--lazy", storage], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fault", choices=["kills", "disk"])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first run's seed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        table = write_phantoms(directory / "phantoms", patient_count=40, slices_per_patient=2)
        if arguments.fault == "kills":
            run_kill_benchmark(directory, table, range(arguments.first, arguments.first + arguments.runs))
        else:
            run_disk_benchmark(directory, table)


if __name__ == "__main__":
    main()
