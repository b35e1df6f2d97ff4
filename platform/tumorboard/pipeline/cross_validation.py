"""Outer cross-validation: runs a whole search for each fold, and pools the winners' test predictions."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tumorboard.audit.groups import compute_known_groups
from tumorboard.config.loading import load_space
from tumorboard.data.manifest import Manifest
from tumorboard.data.options import DataOptions
from tumorboard.data.sources.manifest_reader import read_manifest
from tumorboard.data.sources.workspace import Workspace
from tumorboard.data.splits import get_predefined_test_mask, split_train_test
from tumorboard.data.subgroups import list_fold_subgroups
from tumorboard.errors import TumorboardError
from tumorboard.metrics.ground_truth import Predictions
from tumorboard.metrics.scores import ReviewScores, Scores
from tumorboard.pipeline.job_paths import resolve_input_path
from tumorboard.pipeline.request import SearchRequest
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.leaderboard import SearchResult
from tumorboard.runs.run import generate_run_name, validate_name
from tumorboard.runs.stored_predictions import StoredPredictions

if TYPE_CHECKING:
    from tumorboard.pipeline.search_config import SearchConfig

DEFAULT_FOLD_COUNT = 5


@dataclass(frozen=True)
class CrossValidation:
    """The search of each outer fold, and the scores of all their test predictions together."""

    searches: list[SearchResult]
    pooled: Scores
    left_out: list[str] | None = None  # each search's test subgroup, if the folds are by an attribute


def cross_validate(
    request: SearchRequest,
    fold_count: int | None,
    attribute: str | None,
    start_time: float,
    quiet: bool = False,
) -> CrossValidation:
    """Search each of the table's folds. If it has none, or `fold_count` is given, draw the folds.

    With an `attribute`, such as `site`, each of its subgroups is a fold.
    """
    name = request.name or generate_run_name()
    validate_name(name, "a run")
    if attribute is not None:
        request = replace(request, overrides={**request.overrides, "data.folds_by": attribute})
    if fold_count:
        request = replace(request, overrides={**request.overrides, "data.outer_folds": fold_count})
    left_out = None
    if attribute := _load_data_options(request).folds_by:
        left_out = _list_left_out_subgroups(request, attribute)
        folds = list(range(1, len(left_out) + 1))
    else:
        folds = [] if fold_count else _list_table_folds(request)
    if not folds:
        folds = list(range(1, (fold_count or DEFAULT_FOLD_COUNT) + 1))
        request = replace(request, overrides={**request.overrides, "data.outer_folds": len(folds)})
    requests = [replace(request, name=f"{name}-fold{fold}", test_fold=fold) for fold in folds]
    if _search_folds_concurrently(requests, quiet):
        quiet = True  # the loop below only loads the finished runs
    searches = []
    for fold_request in requests:
        searches.append(fold_request.run_search(start_time, quiet))
        start_time = time.time()
    return CrossValidation(searches, pool_test_scores(searches), left_out)


def _search_folds_concurrently(requests: Sequence[SearchRequest], quiet: bool) -> bool:
    """Run the unfinished searches at once if the cluster has workers for several. Return whether it did."""
    configs = [config for request in requests if not (config := request.resolve_config()).run.is_finished]

    from tumorboard.cluster.concurrent_searches import may_have_several_workers, run_searches_concurrently

    if len(configs) < 2 or not may_have_several_workers():
        return False
    first, progress = configs[0], ProgressDisplay(None, time.time, quiet)
    image_count = len(_read_manifest(requests[0]).entries) if first.sources else 0
    searches = {config.run.name: partial(_search_on_workers, config) for config in configs}
    return run_searches_concurrently(searches, first.space, image_count, progress.log_message)


def _search_on_workers(config: SearchConfig, workers: WorkerSpec) -> None:
    from tumorboard.pipeline.search import run_search

    run_search(replace(config, workers=workers), time.time(), quiet=True)


def pool_test_scores(searches: Sequence[SearchResult]) -> Scores:
    """Score the winners' test predictions together. The searches share one data set and no test image."""
    stored = [StoredPredictions(search.run) for search in searches]
    predictions = [
        run_predictions.get_predictions(search.winner.name, "test")
        for run_predictions, search in zip(stored, searches, strict=True)
    ]
    case_rows = np.concatenate([run_predictions.get_case_rows("test") for run_predictions in stored])
    ground_truth = stored[0].full_ground_truth.select_cases(case_rows)
    scores = ground_truth.score_predictions(Predictions(*map(np.concatenate, zip(*predictions, strict=True))))
    review = _pool_review_scores([search.winner.test for search in searches if search.winner.test])
    return scores.model_copy(update={"review": review})


def _pool_review_scores(fold_scores: Sequence[Scores]) -> ReviewScores | None:
    """Average the folds' review scores, each weighted by the number of cases that it was measured on."""
    pairs = [(scores, scores.review) for scores in fold_scores if scores.review]
    if len(pairs) < len(fold_scores):
        return None
    pooled = {
        key: _compute_weighted_mean([(getattr(review, key), scores.images) for scores, review in pairs])
        for key in ("needs_review", "unfamiliar", "set_size")
    }
    pooled["errors_caught"] = _compute_weighted_mean(
        [(review.errors_caught, scores.images * (1 - scores.accuracy)) for scores, review in pairs]
    )
    coverages = {
        name: _compute_weighted_mean(
            [(review.set_coverage.get(name), scores.by_class[name].images) for scores, review in pairs]
        )
        for name in fold_scores[0].by_class
    }
    set_coverage = {name: coverage for name, coverage in coverages.items() if coverage is not None}
    return ReviewScores.model_validate({**pooled, "set_coverage": set_coverage})


def _compute_weighted_mean(values_and_weights: Sequence[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in values_and_weights if value is not None]
    total_weight = sum(weight for _, weight in known)
    return sum(value * weight for value, weight in known) / total_weight if total_weight else None


def _load_data_options(request: SearchRequest) -> DataOptions:
    return load_space(resolve_input_path(str(request.space or "default")), request.overrides).data


def _read_manifest(request: SearchRequest) -> Manifest:
    options = _load_data_options(request)
    with Workspace() as workspace:
        return read_manifest([resolve_input_path(str(source)) for source in request.data], options, workspace)


def _list_left_out_subgroups(request: SearchRequest, attribute: str) -> list[str]:
    """Return the subgroup of each fold. Reject data that any fold can't train on, before the first search."""
    if not request.data:
        raise TumorboardError(f"--by needs --data with the column {attribute}.")
    manifest = _read_manifest(request)
    subgroups, groups = list_fold_subgroups(manifest, attribute), compute_known_groups(manifest.entries)
    for fold, subgroup in enumerate(subgroups, 1):
        try:
            split_train_test(manifest, groups, get_predefined_test_mask(manifest, fold))
        except TumorboardError as error:
            raise TumorboardError(f"The {attribute} {subgroup} can't be left out. {error}") from None
    return subgroups


def _list_table_folds(request: SearchRequest) -> list[int]:
    if not request.data:
        return []
    manifest = _read_manifest(request)
    folds = sorted({entry.fold for entry in manifest.entries if entry.fold is not None})
    if len(folds) == 1:
        raise TumorboardError(f"{manifest.source} has one fold. Pass --folds N to draw N new ones.")
    return folds
