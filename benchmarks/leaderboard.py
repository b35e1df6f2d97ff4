"""Times `tumorboard leaderboard` on 1 run and on 100 runs of 200 rows, and checks the tie test's error rate.

    python benchmarks/leaderboard.py RUN_DIRECTORY

The 100 runs share one split, and repeat the given run's rows with noise added to their losses.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
from process_monitor import TUMORBOARD_EXECUTABLE

from tumorboard.metrics.ties import compare_with_leader

RUN_COUNT = 100
ROW_COUNT = 200
SIMULATION_COUNT = 4000


def time_command(*arguments: object) -> float:
    start_time = time.perf_counter()
    subprocess.run([TUMORBOARD_EXECUTABLE, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def replicate_run(run_directory: Path, storage: Path, rng: np.random.Generator) -> None:
    source_rows = json.loads((run_directory / "leaderboard.json").read_text())
    source_losses = safetensors.numpy.load_file(run_directory / "losses.safetensors")
    for run_index in range(RUN_COUNT):
        directory = storage / f"run{run_index}"
        directory.mkdir()
        shutil.copy(run_directory / "run.json", directory)
        rows, losses = [], {"/groups": source_losses["/groups"]}
        for row_index in range(ROW_COUNT):
            name, source_row = f"row{row_index}", source_rows[row_index % len(source_rows)]
            rows.append(source_row | {"run": directory.name, "name": name, "winner": row_index == 0})
            row_losses = source_losses[source_row["name"]]
            losses[name] = row_losses * rng.uniform(0.9, 1.1, len(row_losses))
        (directory / "leaderboard.json").write_text(json.dumps(rows, separators=(",", ":")))
        safetensors.numpy.save_file(losses, directory / "losses.safetensors")


def measure_false_positive_rate(run_directory: Path, rng: np.random.Generator) -> float:
    """Simulate the null hypothesis by swapping the losses of two rows for a random half of the patients."""
    losses = safetensors.numpy.load_file(run_directory / "losses.safetensors")
    names = [row["name"] for row in json.loads((run_directory / "leaderboard.json").read_text())]
    false_positive_count = 0
    for _ in range(SIMULATION_COUNT):
        pair = rng.permuted([losses[name] for name in rng.choice(names, 2, replace=False)], axis=0)
        false_positive_count += not compare_with_leader(pair[np.argsort(pair.sum(1))])[1].tied
    return false_positive_count / SIMULATION_COUNT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_directory", type=Path)
    run_directory, rng = parser.parse_args().run_directory, np.random.default_rng(0)
    print(f"--help: {time_command('--help'):.2f} s")
    print(f"one run: {time_command('leaderboard', run_directory):.2f} s")
    with tempfile.TemporaryDirectory() as storage:
        seconds = time_command("leaderboard", run_directory, "--html", Path(storage, "page.html"))
        print(f"one run, --html: {seconds:.1f} s")
        replicate_run(run_directory, Path(storage), rng)
        for flags in ([], ["--json"], ["--csv=-"]):
            seconds = time_command("leaderboard", "--storage", storage, *flags)
            print(f"{RUN_COUNT} runs of {ROW_COUNT} rows {flags}: {seconds:.1f} s")
    print(f"false positive rate of the tie test: {measure_false_positive_rate(run_directory, rng):.1%}")


if __name__ == "__main__":
    main()
