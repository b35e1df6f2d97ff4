"""Runs the five published systems and the default search, with each paper's split and with a grouped split.

    python benchmarks/papers.py ../shared/data [RUN]... [--storage DIRECTORY]

Finished runs are only read. docs/papers.md explains the reduced search spaces.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from process_monitor import TUMORBOARD_EXECUTABLE

SPACES_DIRECTORY = Path(__file__).with_name("spaces")


class Experiment(NamedTuple):
    dataset: str
    space: str | Path
    system_row: str | None = None  # the leaderboard row of the published system; None selects the winner
    flags: tuple[str, ...] = ()


SYSTEMS = {
    "knn-fusion": Experiment("nickparvar", "knn-fusion", "knn"),
    "majority-vote": Experiment("nickparvar", "majority-vote", "majority-vote"),
    "default-nickparvar": Experiment("nickparvar", "default"),
    "default-br35h": Experiment("br35h", "default", flags=("--set=data.drop_exact_copies=true",)),
    "llm-report": Experiment("nickparvar", SPACES_DIRECTORY / "llm-report-reduced.yaml", "best-single"),
    "lightgbm-stack": Experiment("br35h", SPACES_DIRECTORY / "lightgbm-stack-reduced.yaml", "lightgbm"),
    "dynamic-ensemble": Experiment(
        "nickparvar", SPACES_DIRECTORY / "dynamic-ensemble-reduced.yaml", "ensemble"
    ),
}
EXPERIMENTS = {
    f"{name}-{protocol}": system._replace(flags=(*system.flags, f"--set=data.split_by={split_by}"))
    for name, system in SYSTEMS.items()
    for protocol, split_by in (("paper", "image"), ("clean", "group"))
    if (system.space, protocol) != ("default", "paper")
} | {"ablations": Experiment("nickparvar", SPACES_DIRECTORY / "ablations.yaml")}


def print_results(run_directory: Path, system_row: str | None) -> None:
    rows = json.loads((run_directory / "leaderboard.json").read_text())
    seconds = json.loads((run_directory / "clock.json").read_text())["seconds"]
    split_sizes = pd.read_parquet(run_directory / "split.parquet")["side"].value_counts().to_dict()
    print(f"\n{run_directory.name}: {seconds:.0f} s, {split_sizes}")
    for row in rows:
        low, high = row["test"]["accuracy_interval"]
        marker = "*" if row["name"] == (system_row or rows[0]["name"]) else " "
        line = f"{marker} {row['name']:22} validation {row['validation']['accuracy']:.1%}"
        line += f", test {row['test']['accuracy']:.1%} ({low:.1%} to {high:.1%})"
        if row["kind"] == "member":
            metadata = json.loads((run_directory / f"members/{row['name']}.json").read_text())
            trial_count = len(list(run_directory.glob(f"trials/{row['name']}/*.json")))
            line += f", {metadata['size']} px, epochs {metadata['epochs']}, {trial_count} trials"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"by default all: {', '.join(EXPERIMENTS)}")
    parser.add_argument("--storage", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    for name in arguments.runs or EXPERIMENTS:
        experiment, run_directory = EXPERIMENTS[name], arguments.storage / name
        if not (run_directory / "leaderboard.json").exists():
            command = [TUMORBOARD_EXECUTABLE, "search", f"--name={name}", *experiment.flags]
            command += [f"--data={arguments.data_directory / experiment.dataset}"]
            command += [f"--space={experiment.space}", f"--storage={arguments.storage}"]
            print(shlex.join(command), file=sys.stderr, flush=True)
            subprocess.run(command, stdout=sys.stderr, check=True)
        print_results(run_directory, experiment.system_row)


if __name__ == "__main__":
    main()
