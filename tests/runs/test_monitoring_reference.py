"""The validation rates of a run that is scored by study."""

import pandas as pd

from tumorboard.runs.leaderboard import read_rows
from tumorboard.runs.monitoring_reference import build_monitoring_reference
from tumorboard.runs.run import Run
from tumorboard.storage.path import StoragePath


def test_reference_of_a_study_model_counts_studies(storage_copy):
    run = Run(StoragePath.from_location(storage_copy), "first")
    split, predictions = map(run.directory.read_table, ("split.parquet", "predictions.parquet"))
    split["case"] = pd.Series(split.index).groupby(split["patient"]).transform("min")  # a study per patient
    run.directory.write_table("split.parquet", split)
    run.directory.write_table("predictions.parquet", predictions[predictions["row"].isin(split["case"])])
    row = read_rows(run)[0].model_copy(update={"scored_by": "study"})
    reference = build_monitoring_reference(run, row)
    assert reference.review.cases == split.query("side == 'train'")["patient"].nunique()
    assert reference.review.design_effect == 1
