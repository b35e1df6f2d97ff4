"""Measures how studies of several MRI sequences are read, on TCGA-LGG.

    python benchmarks/studies.py layouts LGG     the same patients in the BraTS layout, 4D NIfTI and DICOM
    python benchmarks/studies.py sequences LGG   all sequences against each single one, to find tumor slices
    python benchmarks/studies.py http LGG        the time to answer four sequences of 240 x 240 x 155 voxels
    python benchmarks/studies.py scaling LGG     the time and memory for ten times the studies
    python benchmarks/studies.py convert LGG --out DIRECTORY

LGG has `images`, `masks`, `patients.csv` and `slices.csv`. The label of a study is the tumor's side.
Everything is written to a temporary directory, unless `--out` names one.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from lgg_layouts import (
    LAYOUT_WRITERS,
    SERIES_DESCRIPTIONS,
    Volumes,
    add_t2,
    read_patient,
    resize_to_brats,
    write_brats,
)
from PIL import Image
from process_monitor import TUMORBOARD_EXECUTABLE, measure_command
from serving import start_server

import tumorboard
from tumorboard.data.splits import assign_folds

SIDES = {1: "left", 3: "right"}  # by `laterality`
FOLD_COUNT = 5  # the first is the test set of `sequences`
REQUEST_COUNT = 5
SCALING_STUDY_COUNT = 40
SCALING_FACTOR = 10


def read_patients(arguments: argparse.Namespace) -> pd.DataFrame:
    """Return the rows of the first `--patients` patients with a known side, alternating between the sides."""
    table = pd.read_csv(arguments.lgg / "patients.csv", dtype={"COCCluster": "Int64"})
    table = table.assign(label=table["laterality"].map(SIDES)).dropna(subset="label")
    return table.iloc[np.argsort(table.groupby("label").cumcount(), kind="stable")][: arguments.patients]


def write_layout(
    arguments: argparse.Namespace, layout: str, convert: Callable[[Volumes], Volumes] = dict, name: str = ""
) -> Path:
    """Write the patients in `layout` to the directory `name`, and return their label table."""
    directory, table = arguments.out / (name or layout), read_patients(arguments)
    if not (directory / "labels.csv").exists():
        paths = [
            LAYOUT_WRITERS[layout](directory, patient, convert(read_patient(arguments.lgg, patient))).name
            for patient in table["patient"]
        ]
        table.assign(path=paths).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def run_search(arguments: argparse.Namespace, table: Path, name: str, **settings: Any) -> Any:
    return tumorboard.search(
        table,
        space=arguments.space,
        time_budget=arguments.time_budget,
        name=name,
        settings={f"data.{key}": value for key, value in settings.items()},
        storage=arguments.out / "runs",
    )


def convert_patients(arguments: argparse.Namespace) -> None:
    print(*(write_layout(arguments, layout) for layout in LAYOUT_WRITERS), sep="\n")


def compare_layouts(arguments: argparse.Namespace) -> None:
    tables = {layout: write_layout(arguments, layout) for layout in LAYOUT_WRITERS}
    model = tumorboard.load(arguments.model or run_search(arguments, tables["brats"], "layouts"))
    probabilities = {}
    for layout, table in tables.items():
        paths = [table.parent / name for name in pd.read_csv(table)["path"]]
        results = model.predict(paths)
        probabilities[layout] = np.array([list(result.study.probabilities.values()) for result in results])
        print(f"{layout}: {len(results)} results for {len(paths)} patients, of {results[0].study.sequences}")
    print(f"Largest difference in probability: {np.ptp(list(probabilities.values()), axis=0).max():.4f}")


def compare_sequences(arguments: argparse.Namespace) -> None:
    """Search on a table with one column for each sequence. All searches have the same test patients."""
    directory = arguments.out / "slices"
    table = pd.read_csv(arguments.lgg / "slices.csv")[["path", "label", "patient"]]
    if arguments.patients:
        table = table[table["patient"].isin(read_patients(arguments)["patient"])]
    labels, patients = (table[column].factorize(sort=True)[0] for column in ("label", "patient"))
    table["split"] = np.where(assign_folds(labels, patients, FOLD_COUNT, seed=0) == 0, "test", "train")
    for channel, name in enumerate(SERIES_DESCRIPTIONS):
        table[name] = [f"{Path(path).with_suffix('')}_{name}.png" for path in table["path"]]
        for source, target in zip(table["path"], table[name], strict=True):
            (directory / target).parent.mkdir(parents=True, exist_ok=True)
            Image.open(arguments.lgg / source).getchannel(channel).save(directory / target, compress_level=1)
    table.drop(columns="path").to_csv(directory / "labels.csv", index=False)
    for sequences in (["T1", "FLAIR", "T1c"], ["FLAIR"], ["T1"], ["T1c"]):
        name = "-".join(sequences).lower()
        winner = run_search(arguments, directory / "labels.csv", name, sequences=sequences).winner
        for subset, scores in (("validation", winner.validation), ("test", winner.test)):
            error_count = round((1 - scores.accuracy) * scores.images)
            print(
                f"{', '.join(sequences)}, {subset}: {error_count} errors in {scores.images} slices",
                flush=True,
            )


def time_requests(arguments: argparse.Namespace) -> None:
    """Train on four sequences at the stored size, unless `--model` has them, and upload full-size studies."""
    if not arguments.model:
        run_search(arguments, write_layout(arguments, "brats", add_t2, "four-sequences"), "http")
    model = str(arguments.model or arguments.out / "runs/http")
    seconds = []
    with (
        tempfile.TemporaryDirectory() as storage,
        start_server(TUMORBOARD_EXECUTABLE, "serve", model, "--storage", storage) as (client, _),
    ):
        for patient in read_patients(arguments)["patient"][:REQUEST_COUNT]:
            volumes = resize_to_brats(read_patient(arguments.lgg, patient))
            directory = write_brats(Path(storage, "uploads"), patient, volumes)
            files = [("file", (file.name, file.read_bytes())) for file in directory.iterdir()]
            start_time = time.perf_counter()
            study = client.post("/predict", files=files).raise_for_status().json()["study"]
            seconds.append(time.perf_counter() - start_time)
            megabytes = sum(len(content) for _, (_, content) in files) / 1e6
            print(f"{megabytes:.0f} MB of {', '.join(study['sequences'])}: {seconds[-1]:.2f} s", flush=True)
    print(f"Median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s")


def measure_scaling(arguments: argparse.Namespace) -> None:
    """Time `audit`, which reads, decodes and compares all slices, or with `--search` a search of fixed work.

    The further studies are distorted copies, which the audit must not merge with their originals.
    """
    table, directory = read_patients(arguments), arguments.out / "scaling"
    base_count = arguments.patients or SCALING_STUDY_COUNT
    rows = []
    for index in range(SCALING_FACTOR * base_count):
        row = table.iloc[index % len(table)]
        volumes = distort_volumes(read_patient(arguments.lgg, row["patient"]), index)
        rows.append(
            (write_brats(directory, f"case{index:04}", volumes).name, row["label"], f"case{index:04}")
        )
    seconds = []
    for count in (base_count, len(rows)):
        labels, storage = directory / f"{count}.csv", arguments.out / f"scaling-{count}"
        pd.DataFrame(rows[:count], columns=["path", "label", "patient"]).to_csv(labels, index=False)
        command: list[object] = ["audit", labels, "--out", storage / "audit"]
        if arguments.search:
            space = Path(__file__).with_name("spaces") / "studies-scaling.yaml"
            command = ["search", "--data", labels, "--space", space]
        wall_seconds, peak_gb = measure_command([TUMORBOARD_EXECUTABLE, *command, "--storage", storage])
        seconds.append(wall_seconds)
        print(f"{count} studies: {wall_seconds:.1f} s, {peak_gb:.2f} GB", flush=True)
        shutil.rmtree(storage)
    print(f"{SCALING_FACTOR} times the studies take {seconds[1] / seconds[0]:.1f} times as long.")


def distort_volumes(volumes: Volumes, seed: int) -> Volumes:
    """Warp all `volumes` with one smooth random field, of up to several pixels."""
    size = volumes["seg"].shape[1]
    offsets = np.random.default_rng(seed).normal(0, 4, (12, 12, 2)).astype(np.float32)
    field = np.indices((size, size), np.float32).T + cv2.resize(
        offsets, (size, size), None, 0, 0, cv2.INTER_CUBIC
    )
    return {
        name: np.stack(
            [cv2.remap(pixels, field[..., 0], field[..., 1], cv2.INTER_NEAREST) for pixels in volume]
        )
        for name, volume in volumes.items()
    }


COMMANDS = {
    "convert": convert_patients,
    "layouts": compare_layouts,
    "sequences": compare_sequences,
    "http": time_requests,
    "scaling": measure_scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("lgg", type=Path)
    parser.add_argument("--out", type=Path, help="keeps the converted studies and the runs")
    parser.add_argument("--patients", type=int, help="uses only this many")
    parser.add_argument("--space", help="default: the default space")
    parser.add_argument("--time-budget", type=float, help="default: that of the space")
    parser.add_argument("--model", type=Path, help="a run directory, for `layouts` and `http` to use")
    parser.add_argument("--search", action="store_true", help="for `scaling`")
    arguments = parser.parse_args()
    if arguments.command == "convert" and not arguments.out:
        parser.error("convert needs --out")
    with tempfile.TemporaryDirectory() as directory:
        arguments.out = (arguments.out or Path(directory)).absolute()
        arguments.out.mkdir(parents=True, exist_ok=True)
        COMMANDS[arguments.command](arguments)


if __name__ == "__main__":
    main()
