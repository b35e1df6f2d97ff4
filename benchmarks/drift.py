"""Measures how often `tumorboard monitor` reports drift, for held-out patients and for other sources.

python benchmarks/drift.py RUN OTHER_SOURCE... --cache DIRECTORY
"""

import argparse
import json
import math
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

import tumorboard
from tumorboard.data.options import DataOptions
from tumorboard.data.sources.manifest_reader import read_manifest
from tumorboard.data.sources.workspace import Workspace
from tumorboard.inference.predictions import Prediction
from tumorboard.reports.model_card import read_monitoring_reference
from tumorboard.runs.monitoring_reference import MonitoringReference
from tumorboard.runs.run import SPLIT_FILE, ModelLocation, Run
from tumorboard.serving.monitoring import ScanSummary, summarize_window
from tumorboard.serving.served_record import Record
from tumorboard.storage.path import open_storage

MAX_IMAGES_PER_SOURCE = 600
WINDOW_SIZE = tumorboard.DEFAULT_WINDOW_SIZE
HELD_OUT_WINDOW_COUNT = 2000
SOURCE_CHANGE_COUNT = 200
CHECK_INTERVAL = 10  # scans


def list_held_out_patients(run: Run) -> list[list[Path]]:
    """Return the image paths of each group in the test set of `run`, whose only source is a label table."""
    (table,) = run.read_sources()
    split = run.directory.read_table(SPLIT_FILE).query("side == 'test'")
    return [[Path(table).parent / path for path in rows["path"]] for _, rows in split.groupby("group")]


def sample_patients(source: str) -> list[list[Path]]:
    """Return the image paths of random patients of `source`. An image without a patient ID is a patient."""
    paths_by_patient = defaultdict(list)
    with Workspace() as workspace:
        for entry in read_manifest([source], DataOptions(), workspace).entries:
            paths_by_patient[entry.patient or entry.path].append(entry.path)
    patients = list(paths_by_patient.values())
    np.random.default_rng(0).shuffle(patients)
    return patients[: np.searchsorted(np.cumsum(list(map(len, patients))), MAX_IMAGES_PER_SOURCE) + 1]


def predict_patients(run: Run, patients: list[list[Path]], cache_path: Path) -> list[list[Prediction]]:
    """Return the winner's prediction for each image of `patients`, from `cache_path` if it exists."""
    if not cache_path.exists():
        model = tumorboard.load(run.directory.url)
        predictions = model.iter_predictions(path for paths in patients for path in paths)
        content = [[next(predictions).model_dump() for _ in paths] for paths in patients]
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(json.dumps(content))
    return [list(map(Prediction.model_validate, patient)) for patient in json.loads(cache_path.read_text())]


def draw_scans(patients: list[list[ScanSummary]], rng: np.random.Generator) -> list[ScanSummary]:
    """Return one window of scans. Patients are drawn with replacement, and their slices stay together."""
    scans: list[ScanSummary] = []
    while len(scans) < WINDOW_SIZE:
        scans += patients[rng.integers(len(patients))]
    return scans[:WINDOW_SIZE]


def count_scans_until_drift(
    previous_scans: list[ScanSummary], new_scans: list[ScanSummary], reference: MonitoringReference
) -> float:
    """Return how many `new_scans` must follow `previous_scans` until drift is reported, or infinity."""
    for count in range(CHECK_INTERVAL, WINDOW_SIZE + 1, CHECK_INTERVAL):
        if summarize_window(previous_scans[count:] + new_scans[:count], reference, {}).has_drifted:
            return count
    return math.inf


def summarize_patients(patients: list[list[Prediction]]) -> list[list[ScanSummary]]:
    """Return the summary of each prediction, as if the server had logged it."""
    record_fields: dict[str, Any] = {"id": "", "route": "predict", "case_id": None, "input_sha256": ""}
    return [
        [
            ScanSummary.from_record(
                Record(time=datetime.now(UTC), prediction=item, slices=[], **record_fields)
            )
            for item in predictions
        ]
        for predictions in patients
    ]


def describe_patients(patients: list[list[ScanSummary]], reference: MonitoringReference) -> str:
    window = summarize_window([scan for scans in patients for scan in scans], reference, {})
    return (
        f"{window.scans} scans of {len(patients)} patients, {window.review_rate:.1%} flagged, "
        f"{window.unfamiliar_rate:.1%} unfamiliar"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("other_sources", nargs="+")
    parser.add_argument("--cache", type=Path, required=True, help="a directory for the predictions")
    arguments, rng = parser.parse_args(), np.random.default_rng(0)
    run = Run.open_finished(open_storage(None), arguments.run)
    model_name, reference = read_monitoring_reference(ModelLocation(run.model_directory, run=run))

    def load_patients(name: str, patients: list[list[Path]]) -> list[list[ScanSummary]]:
        return summarize_patients(
            predict_patients(run, patients, arguments.cache / model_name / f"{name}.json")
        )

    held_out = load_patients("held-out", list_held_out_patients(run))
    windows = [
        summarize_window(draw_scans(held_out, rng), reference, {}) for _ in range(HELD_OUT_WINDOW_COUNT)
    ]
    print(
        f"{model_name}: {reference.review.rate:.1%} flagged on validation; the limits are "
        f"{windows[0].review_limit:.1%} flagged and {windows[0].unfamiliar_limit:.1%} unfamiliar"
    )
    false_alarm_rate = np.mean([window.has_drifted for window in windows])
    print(
        f"held out ({describe_patients(held_out, reference)}): drift in {false_alarm_rate:.1%} of the windows"
    )
    for source in arguments.other_sources:
        patients = load_patients(Path(source).stem, sample_patients(source))
        delays = [
            count_scans_until_drift(draw_scans(held_out, rng), draw_scans(patients, rng), reference)
            for _ in range(SOURCE_CHANGE_COUNT)
        ]
        print(
            f"{source} ({describe_patients(patients, reference)}): drift within {WINDOW_SIZE} scans in "
            f"{np.isfinite(delays).mean():.1%} of the trials, after a median of {np.median(delays):.0f} scans"
        )


if __name__ == "__main__":
    main()
