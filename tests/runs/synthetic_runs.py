"""Writes finished two-class runs with planted predictions. They have a card, but no members."""

import numpy as np
import pandas as pd

from tumorboard.metrics.ground_truth import Predictions
from tumorboard.reports.model_card import ModelCard, write_card
from tumorboard.runs.leaderboard import Row, write_rows
from tumorboard.runs.run import Run, RunRecord
from tumorboard.runs.stored_predictions import SUBSETS, StoredPredictions, write_predictions
from tumorboard.storage.path import StoragePath

CLASSES = ("glioma", "no_tumor")


def write_run(
    storage, name, labels, decisions, patients=None, *, split="split", test_set="test", data="data"
):
    """Returns a run whose validation and test sets each have these `labels`, `decisions` and `patients`."""
    run = Run(StoragePath.from_location(storage), name)
    record = RunRecord(
        settings={}, data_fingerprint=data, classes=CLASSES, synthetic=False, by_patient=True, versions={}
    )
    run.directory.write_json("run.json", record.model_dump(mode="json"))
    rows = np.arange(len(labels))
    patients = rows if patients is None else patients
    groups = np.concatenate([patients, patients + len(labels)])
    split_table = {
        "hash": [f"{key}-{row}" for key in (split, test_set) for row in rows],
        "label": np.array(CLASSES)[np.tile(labels, 2)],
        "patient": [f"patient-{group}" for group in groups],
        "group": groups,
        "side": np.repeat(["train", "test"], len(labels)),
    }
    run.directory.write_table("split.parquet", pd.DataFrame(split_table))
    predictions = Predictions(0.1 + 0.8 * np.eye(2)[decisions], decisions)
    case_rows = {"validation": rows, "test": rows + len(labels)}
    write_predictions(run, case_rows, {"linear": dict.fromkeys(SUBSETS, predictions)})
    scores = StoredPredictions(run).get_ground_truth("validation").score_predictions(predictions)
    row = Row(
        run=name,
        name="linear",
        kind="member",
        winner=True,
        objective="log_loss",
        split=split,
        test_set=test_set,
        members={},
        validation=scores,
        test=scores,
    )
    write_rows(run, [row])
    model_name = f"{name}@0"
    info = {"name": model_name, "row": row.name, "classes": CLASSES, "fusion": {"class_weights": None}}
    run.model_directory.write_json("model.json", info)
    card = ModelCard(
        model=model_name,
        row=row,
        data_fingerprint=data,
        images={},
        split="",
        members=[],
        limits=[],
        versions={},
    )
    write_card(run.model_directory, card)
    return run


def flip_decisions(labels, error_count):
    """Returns `labels` with the first `error_count` of them changed to the other class."""
    return np.where(np.arange(len(labels)) < error_count, 1 - labels, labels)
