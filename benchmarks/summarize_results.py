"""Prints a Markdown table of the results of `compare_systems.py`, and optionally plots them.

    python benchmarks/summarize_results.py ../shared/data benchmarks/results --plot accuracy.svg

A system's folds are pooled. The 95% intervals come from a bootstrap over patients, paired for differences.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from compare_systems import compute_test_set_key, load_dataset_table
from matplotlib.figure import Figure

BOOTSTRAP_SAMPLE_COUNT = 4000
REFERENCE_SYSTEM, REFERENCE_BUDGET = "tumorboard", 300


def read_results(data_directory: Path, results_directory: Path) -> pd.DataFrame:
    """Return one row for each test image of each result file."""
    tables = []
    for path in sorted(results_directory.glob("*_*_*_*.json")):
        dataset, system, budget, fold = path.stem.split("_")
        result = json.loads(path.read_text())
        table = load_dataset_table(dataset, data_directory, results_directory)
        test_table = table[table["fold"] == fold]
        if compute_test_set_key(test_table) != result["tested"]:
            sys.exit(
                f"The test set of {path} differs from fold {fold}. Delete it and run compare_systems.py."
            )
        predicted_labels = np.unique(table["label"])[list(map(int, result["decisions"]))]
        tables.append(
            test_table.assign(
                dataset=dataset,
                system=system,
                budget=int(budget),
                is_correct=predicted_labels == test_table["label"],
                seconds=result["seconds"],
                peak_gb=result["peak_gb"],
            )
        )
    return pd.concat(tables)


def format_mean_with_interval(values: pd.Series, patients: pd.Series) -> str:
    sums, counts = values.groupby(patients.to_numpy()).agg(["sum", "count"]).to_numpy(float).T
    samples = np.random.default_rng(0).integers(len(sums), size=(BOOTSTRAP_SAMPLE_COUNT, len(sums)))
    low, high = 100 * np.quantile(sums[samples].sum(1) / counts[samples].sum(1), [0.025, 0.975])
    return f"{100 * values.mean():.1f} ({low:.1f} to {high:.1f})"


def print_table(results: pd.DataFrame) -> None:
    header = ["dataset", "system", "budget", "folds", "seconds", "peak GB", "errors", "accuracy"]
    header.append(f"{REFERENCE_SYSTEM} at {REFERENCE_BUDGET} s minus this system")
    print("|", " | ".join(header), "|")
    print("|---" * len(header) + "|")
    reference = results[(results["system"] == REFERENCE_SYSTEM) & (results["budget"] == REFERENCE_BUDGET)]
    for (dataset, system, budget), rows in results.groupby(["dataset", "system", "budget"]):
        paired = rows.merge(reference, on=["dataset", "path"], suffixes=("", "_reference"))
        differences = paired["is_correct_reference"].astype(int) - paired["is_correct"]
        is_comparable = len(paired) > 0 and (system, budget) != (REFERENCE_SYSTEM, REFERENCE_BUDGET)
        cells = [
            dataset,
            system,
            budget,
            rows["fold"].nunique(),
            f"{rows['seconds'].mean():.0f}",
            f"{rows['peak_gb'].max():.1f}",
            f"{(~rows['is_correct']).sum()} of {len(rows)}",
            format_mean_with_interval(rows["is_correct"], rows["patient"]),
            format_mean_with_interval(differences, paired["patient"]) if is_comparable else "",
        ]
        print("|", " | ".join(map(str, cells)), "|")


def plot_accuracy(results: pd.DataFrame, output_path: Path) -> None:
    datasets = results[results["dataset"] != "families"].groupby("dataset")  # `families` has no peer results
    figure = Figure((3.6 * len(datasets), 3.2), layout="constrained")
    colors = {system: f"C{index}" for index, system in enumerate(results["system"].unique())}
    subplots = figure.subplots(1, len(datasets), squeeze=False)[0]
    for axes, (dataset, dataset_rows) in zip(subplots, datasets, strict=True):
        for system, system_rows in dataset_rows.groupby("system"):
            points = system_rows.groupby("budget")[["seconds", "is_correct"]].mean()
            axes.plot(points["seconds"], 100 * points["is_correct"], "o-", color=colors[system], label=system)
        axes.set(title=dataset, xlabel="seconds per fold", ylabel="test accuracy, %")
        axes.set_xlim(0, 1.05 * dataset_rows["seconds"].max())
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=len(lines))
    figure.savefig(output_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("results_directory", type=Path)
    parser.add_argument("--plot", type=Path, help="the image file to write")
    arguments = parser.parse_args()
    results = read_results(arguments.data_directory, arguments.results_directory)
    print_table(results)
    if arguments.plot:
        plot_accuracy(results, arguments.plot)


if __name__ == "__main__":
    main()
