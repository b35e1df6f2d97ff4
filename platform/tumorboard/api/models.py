"""Loads, compares, evaluates, promotes, exports and monitors models."""

from __future__ import annotations  # so that inspect.signature works without the typing-only imports

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tumorboard.api.arguments import Location, choose_storage, find_model_location, list_sources, to_location
from tumorboard.errors import TumorboardError

if TYPE_CHECKING:
    from tumorboard.registry.external_evaluation import Evaluation
    from tumorboard.registry.paired_comparison import PairedComparison
    from tumorboard.runs.aliases import AliasEvent
    from tumorboard.runs.leaderboard import SearchResult
    from tumorboard.runs.loaded_model import Model
    from tumorboard.serving.monitoring import MonitoringReport

DEFAULT_WINDOW_SIZE = 200  # scans


def load(model: Location | SearchResult, storage: Location | None = None) -> Model:
    """Load a search result, a run, an alias or a model directory. It needs neither Ray nor a network."""
    from tumorboard.runs.loaded_model import Model

    return Model.load(find_model_location(model, storage))


def compare_models(
    first: Location | SearchResult,
    second: Location | SearchResult,
    data: Location | Sequence[Location] | None = None,
    *,
    test_fold: int | None = None,
    settings: Mapping[str, Any] | None = None,
    storage: Location | None = None,
) -> PairedComparison:
    """Test the difference between two runs, rows (RUN/ROW), aliases or model directories.

    Without labeled `data` to run both models on, the comparison uses their runs' stored predictions.
    """
    from tumorboard.config.data_overrides import load_data_options
    from tumorboard.registry import paired_comparison
    from tumorboard.registry.model_reference import resolve_model_reference
    from tumorboard.storage.path import open_storage

    if data is None and (test_fold is not None or settings):
        raise TumorboardError("--test-fold and --set describe the data, so they require --data PATH.")
    storage_path = open_storage(choose_storage(first, choose_storage(second, storage)))
    first_model, second_model = (
        resolve_model_reference(storage_path, to_location(model)) for model in (first, second)
    )
    if data is None:
        return paired_comparison.compare_stored_predictions(first_model, second_model)
    options = load_data_options(settings or {})
    return paired_comparison.compare_on_data(
        first_model, second_model, list_sources(data), options, test_fold, storage_path
    )


def evaluate(
    model: Location | SearchResult,
    data: Location | Sequence[Location],
    *,
    test_fold: int | None = None,
    settings: Mapping[str, Any] | None = None,
    storage: Location | None = None,
) -> Evaluation:
    """Score `model` on other labeled `data`. The result's `unseen` scores exclude its training images."""
    from tumorboard.config.data_overrides import load_data_options
    from tumorboard.registry import external_evaluation
    from tumorboard.storage.path import open_storage

    options = load_data_options(settings or {})
    return external_evaluation.evaluate_model(
        find_model_location(model, storage), list_sources(data), options, test_fold, open_storage(storage)
    )


def promote(
    run: Location | SearchResult,
    *,
    row: str | None = None,
    alias: str = "production",
    force: bool = False,
    storage: Location | None = None,
) -> AliasEvent:
    """Point `alias` at a copy of the winner of `run`, or of another leaderboard `row`."""
    from tumorboard.registry import promotion
    from tumorboard.runs.run import Run
    from tumorboard.storage.path import open_storage

    storage_path = open_storage(choose_storage(run, storage))
    return promotion.promote_row(
        Run.open_finished(storage_path, to_location(run)),
        row,
        promotion.open_alias(storage_path, alias),
        force,
    )


def export_model(
    model: Location | SearchResult, out: Location, *, format: str = "onnx", storage: Location | None = None
) -> None:
    """Export a run, a row (RUN/ROW), an alias or a model directory to the new or empty directory `out`.

    `format` is "onnx" or "mlflow".
    """
    from tumorboard.export import model_export
    from tumorboard.registry.model_reference import resolve_model_reference
    from tumorboard.storage.path import open_storage

    if "://" in os.fspath(out):
        raise TumorboardError(f"{out} is a URL. Pass a local directory as --out.")
    reference = resolve_model_reference(open_storage(storage), to_location(model))
    model_export.export_model(reference, Path(out).expanduser().resolve(), format)


def monitor_model(
    model: Location | SearchResult,
    *,
    window_size: int = DEFAULT_WINDOW_SIZE,
    days: float | None = None,
    storage: Location | None = None,
) -> MonitoringReport:
    """Compare the predictions that `model` served in the last `days` with validation, and detect drift."""
    from tumorboard.serving.monitoring import build_monitoring_report
    from tumorboard.storage.path import open_storage

    storage_path = open_storage(choose_storage(model, storage))
    return build_monitoring_report(find_model_location(model, storage), storage_path, window_size, days)
