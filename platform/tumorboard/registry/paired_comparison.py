"""Compares two models on the same cases, overall and by class, for `tumorboard compare`."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tumorboard.data.options import DataOptions, ScoringUnit
from tumorboard.errors import TumorboardError, format_count
from tumorboard.metrics.paired_differences import MetricDifference, compute_metric_difference
from tumorboard.metrics.scores import Objective
from tumorboard.registry.leaderboard_notes import describe_leaderboard_ranks
from tumorboard.registry.model_reference import ModelReference
from tumorboard.registry.paired_cases import PairedCases, load_stored_cases, pair_cases
from tumorboard.runs.stored_predictions import Subset
from tumorboard.settings import Settings
from tumorboard.storage.path import StoragePath

METRICS: tuple[Objective, ...] = ("accuracy", "balanced_accuracy", "macro_f1", "auc", "log_loss")
DATA_ADVICE = "Pass --data PATH to compare the models on labeled data that neither was trained on."

ComparedOn = Literal["validation", "test", "data"]


class ClassDifference(Settings):
    """Two models' recall of one class. The field names are public."""

    cases: int
    recall: MetricDifference


class PairedComparison(Settings):
    """The result of `tumorboard compare`. The field names are public."""

    first: str
    second: str
    compared_on: ComparedOn
    scored_by: ScoringUnit
    cases: int
    groups: int
    metric: Objective  # the key of `overall` that decides `better`
    better: str | None  # the value of `first` or `second`; None if the difference is not significant
    overall: dict[Objective, MetricDifference]
    by_class: dict[str, ClassDifference]
    notes: list[str]


def compare_stored_predictions(first: ModelReference, second: ModelReference) -> PairedComparison:
    """Compare on the validation cases if the runs have the same split, or else on their shared test cases."""
    if not (first.run and first.row and second.run and second.row):
        name = (second if first.run else first).name
        raise TumorboardError(f"The run of {name} is not available, nor are its predictions. {DATA_ADVICE}")
    first_row, second_row = first.row, second.row
    mismatches = {
        "classes": first_row.validation.by_class.keys() != second_row.validation.by_class.keys(),
        "kinds of split (data.split_by)": first_row.split_by != second_row.split_by,
        "units of scoring (image and study)": first_row.scored_by != second_row.scored_by,
    }
    for subject, differs in mismatches.items():
        if differs:
            raise TumorboardError(f"{first.label} and {second.label} have different {subject}. {DATA_ADVICE}")
    subset: Subset = "validation" if first_row.split == second_row.split else "test"
    cases = pair_cases(
        load_stored_cases(first.run, first_row.name, subset),
        load_stored_cases(second.run, second_row.name, subset),
    )
    if not len(cases.ground_truth.labels):
        raise TumorboardError(f"{first.label} and {second.label} share no {subset} cases. {DATA_ADVICE}")
    notes = []
    if subset == "test":
        notes.append(
            "The runs have different splits, so they are compared on test data. If you select a model by "
            "this result, its test score becomes optimistic."
        )
    if cases.omitted_count:
        notes.append(
            f"Left out: {format_count(cases.omitted_count, first_row.scored_by)} that only one run has in "
            f"its {subset} data, or that the runs label differently."
        )
    return _build_comparison(first, second, cases, subset, first_row.scored_by, notes)


def compare_on_data(
    first: ModelReference,
    second: ModelReference,
    sources: Sequence[str],
    options: DataOptions,
    test_fold: int | None,
    storage: StoragePath,
) -> PairedComparison:
    """Run both models on `sources`, and compare them on the cases that neither was trained on."""
    from tumorboard.data.sources.workspace import Workspace
    from tumorboard.registry.external_evaluation import predict_dataset  # imports torch

    with (
        first.open_directory() as first_location,
        second.open_directory() as second_location,
        Workspace() as workspace,
    ):
        results = [
            predict_dataset(location, sources, options, test_fold, workspace)
            for location in (first_location, second_location)
        ]
    cases = None
    if all(len(result.unseen_rows) for result in results):
        cases = pair_cases(*(result.predict_unseen_cases() for result in results))
    if cases is None or not len(cases.ground_truth.labels):
        raise TumorboardError(
            f"Every case in {', '.join(sources)} is from the training data of {first.label} or "
            f"{second.label}. Pass other data as --data."
        )
    notes = []
    scored_by = results[0].scored_by
    case_count = len({key for result in results for key in result.case_keys.values()})
    if left_out_count := case_count - len(cases.ground_truth.labels):
        notes.append(
            f"Left out: {format_count(left_out_count, scored_by)} from the training images or training "
            "patients of either model."
        )
    for reference, result in zip((first, second), results, strict=True):
        result.record_use(storage)
        if result.is_duplicate is None:
            notes.append(f"{reference.label} has no fingerprints, so these may be its training images.")
        notes += result.notes
    return _build_comparison(first, second, cases, "data", scored_by, list(dict.fromkeys(notes)))


def _build_comparison(
    first: ModelReference,
    second: ModelReference,
    cases: PairedCases,
    compared_on: ComparedOn,
    scored_by: ScoringUnit,
    notes: list[str],
) -> PairedComparison:
    ground_truth = cases.ground_truth
    has_auc = len(np.unique(ground_truth.labels)) > 1
    overall = {metric: _compute_difference(cases, metric) for metric in METRICS if metric != "auc" or has_auc}
    objectives = {reference.row.objective for reference in (first, second) if reference.row} & overall.keys()
    metric: Objective = objectives.pop() if len(objectives) == 1 else "log_loss"
    # Runs in different storages can have the same name.
    labels = [first.name, second.name] if first.label == second.label else [first.label, second.label]
    better_label = None
    if overall[metric].significant:
        is_second_better = (overall[metric].difference < 0) == (metric == "log_loss")
        better_label = labels[is_second_better]
    by_class = {}
    for label in np.unique(ground_truth.labels):
        is_in_class = ground_truth.labels == label
        by_class[ground_truth.classes[label]] = ClassDifference(
            cases=int(is_in_class.sum()),
            recall=_compute_difference(cases.select_cases(is_in_class), "accuracy"),
        )
    rank_notes = describe_leaderboard_ranks(first, second, better_label, compared_on == "validation")
    return PairedComparison(
        first=labels[0],
        second=labels[1],
        compared_on=compared_on,
        scored_by=scored_by,
        cases=len(ground_truth.labels),
        groups=len(np.unique(ground_truth.groups)),
        metric=metric,
        better=better_label,
        overall=overall,
        by_class=by_class,
        notes=rank_notes + notes,
    )


def _compute_difference(cases: PairedCases, metric: Objective) -> MetricDifference:
    group_count = len(np.unique(cases.ground_truth.groups))
    return compute_metric_difference(metric, cases.compute_block_losses(metric), group_count)
