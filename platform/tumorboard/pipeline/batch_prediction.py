"""Predicts many cases into a table, in this process or on a Ray cluster."""

from collections.abc import Iterator, Sequence

from tumorboard.cluster.prediction import open_prediction_pool
from tumorboard.data.cases import Case
from tumorboard.errors import format_count
from tumorboard.inference.predictions import PredictionResult
from tumorboard.reports.prediction_table import PredictionTable
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.loaded_model import DECODE_BATCH_SIZE, Model


def predict_to_table(
    model: Model, cases: Sequence[Case], table: PredictionTable, errors: list[str], quiet: bool = False
) -> int:
    """Write the predictions of `cases` to `table` in their order, and return the row count.

    `errors` receives a message for each unreadable file. `quiet` hides the progress display.
    """
    progress = ProgressDisplay.without_budget(quiet)
    batches = list(_iter_batches(cases))
    slice_count = sum(len(case.slices) for case in cases)

    def show_progress(completed_count: int) -> None:
        description = f"predicting: {completed_count:,} of {format_count(slice_count, 'image')}"
        progress.set_stage(description, completed_count / max(slice_count, 1))

    def iter_results() -> Iterator[PredictionResult]:
        completed_count = 0
        for batch, results in zip(batches, batch_results, strict=True):
            yield from results
            completed_count += sum(len(case.slices) for case in batch)
            show_progress(completed_count)

    with progress.show_bars(), open_prediction_pool(model, len(batches), progress.log_message) as pool:
        show_progress(0)
        if pool:
            batch_results = pool.classify_batches(batches, errors)
        else:
            batch_results = (list(model.classify_cases(batch, errors)) for batch in batches)
        return table.write_results(iter_results())


def _iter_batches(cases: Sequence[Case]) -> Iterator[list[Case]]:
    """Split `cases` into batches of whole cases, each closed once it has DECODE_BATCH_SIZE slices."""
    batch: list[Case] = []
    slice_count = 0
    for case in cases:
        batch.append(case)
        slice_count += len(case.slices)
        if slice_count >= DECODE_BATCH_SIZE:
            yield batch
            batch, slice_count = [], 0
    if batch:
        yield batch
