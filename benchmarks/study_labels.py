"""Measures learning from study labels on TCGA-LGG, without masks and with the default space.

    python benchmarks/study_labels.py ../shared/data [side | cluster | flips]... [--time-budget SECONDS]
                                      [--folds N] [--storage DIRECTORY]

`side` and `cluster` each run one search for each fold, and finished searches are only read. `flips` only runs
the flip check, on labels that do and do not depend on the side.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import tumorboard
from tumorboard.audit.side_dependence import find_side_dependent_classes
from tumorboard.data.decoder import decode_image
from tumorboard.data.preprocessing import Preprocessor
from tumorboard.pipeline.cross_validation import CrossValidation

# The column of patients.csv, and the class of each of its values. Other patients are left out.
TASKS = {
    "side": ("laterality", {1: "left", 3: "right"}),
    "cluster": ("COCCluster", {1: "other", 2: "cluster-2", 3: "other"}),
}
FLIP_CHECK_IMAGE_COUNT = 4000


def read_study_labels(lgg_directory: Path, task: str) -> pd.DataFrame:
    """Return a label table with one row for each patient's directory of slices."""
    column, classes = TASKS[task]
    patients = pd.read_csv(lgg_directory / "patients.csv")
    paths = [str(lgg_directory / "images" / patient) for patient in patients["patient"]]
    labels = patients[column].map(classes)
    return pd.DataFrame({"path": paths, "label": labels, "patient": patients["patient"]}).dropna()


def measure_task(lgg_directory: Path, task: str, arguments: argparse.Namespace) -> None:
    studies = read_study_labels(lgg_directory, task)
    with tempfile.TemporaryDirectory() as directory:
        studies.to_csv(table_path := Path(directory) / "labels.csv", index=False)
        result = tumorboard.cross_validate(
            table_path,
            folds=arguments.folds,
            time_budget=arguments.time_budget,
            name=f"lgg-{task}",
            storage=arguments.storage,
        )
    scores = result.pooled
    low, high = scores.accuracy_interval
    print(f"{task}: {scores.images} patients, accuracy {scores.accuracy:.1%} ({low:.1%} to {high:.1%})")
    class_scores = next(iter(scores.by_class.values()))
    print(f"  AUC {scores.auc:.3f}, 95% interval {class_scores.auc_interval}")
    print(f"  winners: {[dict(search.winner.members) for search in result.searches]}")
    if task == "side":
        measure_explanations(lgg_directory, result)


def measure_explanations(lgg_directory: Path, result: CrossValidation) -> None:
    """Explain each test patient with the winner of its fold, and compare the top slice with its mask."""
    slices = pd.read_csv(lgg_directory / "slices.csv")
    tumor_paths = {str(lgg_directory / path) for path in slices.query("label != 'no_tumor'")["path"]}
    has_tumor, top_sequences = [], []
    for search in result.searches:
        model = tumorboard.load(search)
        split = search.run.directory.read_table("split.parquet")
        for patient in split.query("side == 'test'")["patient"].unique():
            explanation = model.explain_study(lgg_directory / "images" / patient, top=0)
            has_tumor.append(explanation.ranked_slices[0].path in tumor_paths)
            top_sequences.append(explanation.ranked_sequences[0].name)
    print(f"  the top slice holds tumor for {sum(has_tumor)} of {len(has_tumor)} test patients")
    print(f"  top sequences (red is T1, green FLAIR, blue T1c): {dict(Counter(top_sequences))}")


def measure_flip_check(data_directory: Path) -> None:
    lgg_directory = data_directory / "lgg"
    slices = pd.read_csv(lgg_directory / "slices.csv")
    tables = {"lgg, tumor by slice": (lgg_directory, slices)}
    for task in TASKS:
        labels = read_study_labels(lgg_directory, task)[["patient", "label"]]
        tables[f"lgg, {task}"] = lgg_directory, slices.drop(columns="label").merge(labels)
    tables["figshare"] = data_directory / "figshare", pd.read_csv(data_directory / "figshare/labels.csv")
    for name in ("nickparvar", "br35h"):
        paths = sorted(path for path in (data_directory / name).rglob("*.jpg") if "/." not in str(path))
        table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths], "patient": paths})
        tables[name] = data_directory, table.sample(min(len(table), FLIP_CHECK_IMAGE_COUNT), random_state=0)

    for name, (directory, table) in tables.items():
        preprocessor = Preprocessor(224, 3 if directory == lgg_directory else 1, crop_to_head=True)
        images = np.stack([preprocessor(decode_image(directory / path))[0] for path in table["path"]])
        (labels, classes), groups = pd.factorize(table["label"]), pd.factorize(table["patient"])[0]
        start_time = time.process_time()
        pair = find_side_dependent_classes(images, np.arange(len(images)), labels, groups)
        decision = f"no flips, for {list(classes[list(pair)])}" if pair else "flips"
        print(
            f"{name}: {decision}, decided in {time.process_time() - start_time:.2f} CPU seconds", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("tasks", nargs="*", choices=[*TASKS, "flips"])
    parser.add_argument("--time-budget", type=float, help="for each fold; by default that of the space")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--storage")
    arguments = parser.parse_args()
    data_directory = arguments.data_directory.resolve()
    for task in arguments.tasks or [*TASKS, "flips"]:
        if task == "flips":
            measure_flip_check(data_directory)
        else:
            measure_task(data_directory / "lgg", task, arguments)


if __name__ == "__main__":
    main()
