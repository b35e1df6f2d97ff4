"""Runs searches, distillations and cross-validations."""

from __future__ import annotations  # so that inspect.signature works without the typing-only imports

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tumorboard.api.arguments import Location, choose_storage, list_sources, to_location

if TYPE_CHECKING:
    from tumorboard.pipeline.cross_validation import CrossValidation
    from tumorboard.pipeline.request import SearchRequest
    from tumorboard.runs.leaderboard import SearchResult


def search(
    data: Location | Sequence[Location] | None = None,
    *,
    space: Location | None = None,
    time_budget: float | None = None,
    test_fold: int | None = None,
    name: str | None = None,
    from_run: Location | SearchResult | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    storage: Location | None = None,
    quiet: bool = False,
    mlflow: bool = False,
) -> SearchResult:
    """Run or resume a search, as `tumorboard search` does.

    Args:
        data: One source or several, which are merged. None stands for generated phantoms.
        space: The name of a shipped search space, or a YAML file.
        time_budget: The wall-clock limit in seconds. None keeps the space's own.
        test_fold: The table's fold that becomes the test set.
        name: The run's name. The same name and settings resume an interrupted run.
        from_run: A finished run whose data, split and members are reused.
        seed: Seeds the validation folds, the training and the tuning.
        settings: Overrides of the space, by the dotted keys of `--set`.
        storage: The directory or S3 address that holds runs. The default is TUMORBOARD_STORAGE, or `runs`.
        quiet: Whether to hide the progress display.
        mlflow: Whether to log the finished run to the MLflow server at MLFLOW_TRACKING_URI.

    Raises:
        TumorboardError: For bad input, before any training, and for errors that stop the search.
    """
    start_time = time.time()
    parent = None if from_run is None else to_location(from_run)
    request = _build_request(data, space, time_budget, name, seed, settings, storage)
    return replace(request, test_fold=test_fold, from_run=parent, mlflow=mlflow).run_search(start_time, quiet)


def distill(
    run: Location | SearchResult,
    *,
    time_budget: float | None = None,
    space: Location | None = None,
    name: str | None = None,
    data: Location | Sequence[Location] | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    storage: Location | None = None,
    quiet: bool = False,
) -> SearchResult:
    """Train one small network from the winner of `run`, as a new run. Pass `data` if it has moved."""
    start_time = time.time()
    request = _build_request(data, space, time_budget, name, seed, settings, choose_storage(run, storage))
    return replace(request, teacher=to_location(run)).run_search(start_time, quiet)


def cross_validate(
    data: Location | Sequence[Location] | None = None,
    *,
    folds: int | None = None,
    by: str | None = None,
    space: Location | None = None,
    time_budget: float | None = None,
    name: str | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    storage: Location | None = None,
    quiet: bool = False,
) -> CrossValidation:
    """Run a search for each of the table's folds, or of `folds` drawn ones, and pool the test scores.

    With `by`, the name of a column such as `site`, each of its values is left out in turn.
    """
    start_time = time.time()
    from tumorboard.pipeline import cross_validation

    return cross_validation.cross_validate(
        _build_request(data, space, time_budget, name, seed, settings, storage), folds, by, start_time, quiet
    )


def _build_request(
    data: Location | Sequence[Location] | None,
    space: Location | None,
    time_budget: float | None,
    name: str | None,
    seed: int,
    settings: Mapping[str, Any] | None,
    storage: Location | None,
) -> SearchRequest:
    from tumorboard.pipeline.request import SearchRequest

    overrides = dict(settings or {}) | ({} if time_budget is None else {"time_budget": time_budget})
    return SearchRequest(
        [] if data is None else list_sources(data), space, overrides, None, name, seed, storage
    )
