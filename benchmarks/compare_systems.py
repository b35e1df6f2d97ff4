"""Runs tumorboard and its peers sequentially on the same splits and time budget, each with an empty cache.

    python benchmarks/compare_systems.py ../shared/data results --sets figshare --systems timm-script

Each combination of dataset, system, budget and fold writes one file to the results directory, and is skipped
if that file exists. `summarize_results.py` turns these files into a table and a plot.
"""

import argparse
import hashlib
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from process_monitor import TUMORBOARD_EXECUTABLE, measure_command

from tumorboard import leaderboard
from tumorboard.data.splits import assign_folds
from tumorboard.runs.run import SPLIT_FILE, Run
from tumorboard.runs.stored_predictions import StoredPredictions
from tumorboard.storage.path import StoragePath

TUMORBOARD_SYSTEMS = ("tumorboard", "tumorboard-masks")
PEER_SYSTEMS = ("timm-script", "autogluon-multimodal", "autogluon-tabular")
LABEL_TABLES = {
    "figshare": "figshare/labels.csv",
    "families": "figshare/labels-families.csv",
    "random": "figshare/labels.csv",
    "lgg": "lgg/slices.csv",
    "lgg-sites": "lgg/slices.csv",
}
AUDITED_DATASETS = ("nickparvar", "br35h")  # without patient IDs
SINGLE_FOLD_DATASETS = (*AUDITED_DATASETS, "lgg", "lgg-sites")  # only fold 1 is used as a test set
FOLD_COUNT = 5
CPU_DESCRIPTION = f"{torch.get_num_threads()} cores of {torch.cpu.get_capabilities()['cpu_name']}"


def load_dataset_table(dataset: str, data_directory: Path, results_directory: Path) -> pd.DataFrame:
    """Return the dataset's table with the columns `path`, `label`, `patient` and `fold`."""
    cache_path = results_directory / f"{dataset}.csv"  # ignored by git, because it has absolute paths
    if not cache_path.exists():
        if dataset in LABEL_TABLES:
            table = read_label_table(data_directory.resolve() / LABEL_TABLES[dataset])
        else:
            table = build_table_from_audit(data_directory.resolve() / dataset)
        if dataset == "random":
            table["label"] = draw_patient_labels(table)
        if dataset == "lgg-sites":  # fold 1 is the second largest site
            table["fold"] = np.where(table["site"] == table["site"].value_counts().index[1], 1, 2)
        if "fold" not in table:
            labels, patients = (table[column].factorize(sort=True)[0] for column in ("label", "patient"))
            table["fold"] = assign_folds(labels, patients, FOLD_COUNT, seed=0) + 1
        table.to_csv(cache_path, index=False)
    return pd.read_csv(cache_path, dtype=str)


def read_label_table(table_path: Path) -> pd.DataFrame:
    table = pd.read_csv(table_path, dtype=str)
    for column in ("path", "mask"):
        table[column] = [str(table_path.parent / path) for path in table[column]]
    return table


def draw_patient_labels(table: pd.DataFrame) -> pd.Series:
    """Draw one random label per patient, so that any accuracy above chance indicates leakage."""
    patients, classes = table["patient"].unique(), table["label"].unique()
    labels = np.random.default_rng(0).choice(classes, len(patients))
    return table["patient"].map(dict(zip(patients, labels, strict=True)))


def build_table_from_audit(dataset_directory: Path) -> pd.DataFrame:
    """Use the audit's groups of duplicates as patients."""
    with tempfile.TemporaryDirectory() as output_directory:
        flags = [f"--out={output_directory}", f"--storage={output_directory}"]
        measure_command([TUMORBOARD_EXECUTABLE, "audit", dataset_directory, *flags])
        table = pd.read_parquet(f"{output_directory}/images.parquet")
    return table[["path", "label", "group"]].rename(columns={"group": "patient"})


def compute_test_set_key(test_table: pd.DataFrame) -> str:
    """Hash the test file names. A result stores one class index per test row, so it depends on them."""
    filenames = " ".join(Path(path).name for path in test_table["path"])
    return hashlib.sha256(filenames.encode()).hexdigest()[:16]


def run_tumorboard(table_path: Path, fold: int, budget: int, seed: int, storage: Path) -> dict[str, Any]:
    flags = [f"--data={table_path}", f"--test-fold={fold}", f"--time-budget={budget}", f"--seed={seed}"]
    seconds, peak_gb = measure_command(
        [TUMORBOARD_EXECUTABLE, "search", "--name=run", f"--storage={storage}", *flags]
    )
    run = Run(StoragePath.from_location(storage), "run")
    rows, predictions, record = leaderboard(storage=storage), StoredPredictions(run), run.read_record()
    winner = rows[0]
    test_paths = run.directory.read_table(SPLIT_FILE)["path"].iloc[predictions.get_case_rows("test")]
    class_indices = predictions.get_predictions(winner.name, "test").decisions
    return {
        "decisions": {
            str(table_path.parent / path): record.classes[class_index]
            for path, class_index in zip(test_paths, class_indices, strict=True)
        },
        "versions": record.versions,
        "winner": f"{winner.name} of {', '.join(winner.members)}",
        "validation": winner.validation.accuracy,
        "validation_log_losses": {row.name: round(row.validation.log_loss, 4) for row in rows},
        "seconds": seconds,
        "peak_gb": peak_gb,
    }


def run_peer(
    system: str, interpreter: str, table_path: Path, fold: int, budget: int, storage: Path
) -> dict[str, Any]:
    script = Path(__file__).parent / "peers" / f"{system.replace('-', '_')}.py"
    storage.mkdir(parents=True, exist_ok=True)
    output_path = storage / "predictions.json"
    seconds, peak_gb = measure_command([interpreter, script, table_path, fold, budget, output_path])
    return json.loads(output_path.read_text()) | {"seconds": seconds, "peak_gb": peak_gb}


def write_result(result_path: Path, result: dict[str, Any], table: pd.DataFrame, fold: int) -> None:
    """Store the predicted labels as a string with one class index per test row."""
    test_table = table[table["fold"] == str(fold)]
    classes = pd.Index(sorted(set(table["label"])))
    class_indices = classes.get_indexer(test_table["path"].map(result["decisions"]))
    fields = {
        "decisions": "".join(map(str, class_indices)),
        "tested": compute_test_set_key(test_table),
        "cpu": CPU_DESCRIPTION,
    }
    result_path.write_text(json.dumps(result | fields, indent=1) + "\n")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("results_directory", type=Path)
    parser.add_argument(
        "--sets",
        dest="datasets",
        nargs="+",
        choices=[*LABEL_TABLES, *AUDITED_DATASETS],
        default=["figshare", *AUDITED_DATASETS],
    )
    parser.add_argument(
        "--systems",
        nargs="+",
        choices=TUMORBOARD_SYSTEMS + PEER_SYSTEMS,
        default=["tumorboard", *PEER_SYSTEMS],
    )
    parser.add_argument("--budgets", nargs="+", type=int, default=[300], help="in seconds")
    parser.add_argument("--folds", nargs="+", type=int, default=range(1, FOLD_COUNT + 1))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--autogluon", default=sys.executable, help="a Python interpreter with AutoGluon")
    parser.add_argument("--keep", type=Path, help="a directory in which to keep each system's model")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.results_directory.mkdir(parents=True, exist_ok=True)
    for dataset, budget, fold, system in itertools.product(
        arguments.datasets, arguments.budgets, arguments.folds, arguments.systems
    ):
        result_path = arguments.results_directory / f"{dataset}_{system}_{budget}_{fold}.json"
        if result_path.exists() or (dataset in SINGLE_FOLD_DATASETS and fold > 1):
            continue
        table = load_dataset_table(dataset, arguments.data_directory, arguments.results_directory)
        with tempfile.TemporaryDirectory() as temporary_directory:
            table_path = Path(temporary_directory, "labels.csv")
            columns = [column for column in table if column != "mask" or system == "tumorboard-masks"]
            table[columns].to_csv(table_path, index=False)
            storage = Path(arguments.keep or temporary_directory, result_path.stem)
            if system in TUMORBOARD_SYSTEMS:
                result = run_tumorboard(table_path, fold, budget, arguments.seed, storage)
            else:
                interpreter = arguments.autogluon if system.startswith("autogluon") else sys.executable
                result = run_peer(system, interpreter, table_path, fold, budget, storage)
        write_result(result_path, result, table, fold)
        print(f"{result_path.stem}: {result['seconds']:.0f} s, {result['peak_gb']:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
