"""The `evaluate` command."""

import json
import sys
from typing import Annotated

from typer import Option

from tumorboard.cli.options import JsonOption, ModelArgument, OverridesOption, SourcesArgument, StorageOption
from tumorboard.errors import format_count


def run_evaluation(
    model_name: ModelArgument,
    sources: SourcesArgument,
    test_fold: Annotated[int | None, Option(metavar="K", help="Score only the rows whose fold is K.")] = None,
    assignments: OverridesOption = None,
    as_json: JsonOption = False,
    storage_location: StorageOption = None,
) -> None:
    """Score a model on other data, excluding its training images."""
    from tumorboard.config.data_overrides import load_data_options
    from tumorboard.config.yaml_parsing import parse_overrides
    from tumorboard.metrics.scores import METRIC_LABELS
    from tumorboard.reports.score_tables import (
        describe_majority_baseline,
        format_accuracy,
        format_score_tables,
    )
    from tumorboard.reports.subgroup_tables import describe_worst_subgroups, format_subgroup_tables
    from tumorboard.runs.run import locate_model
    from tumorboard.storage.path import open_storage

    storage = open_storage(storage_location)
    location = locate_model(storage, model_name)
    options = load_data_options(parse_overrides(assignments or []))
    print(f"Evaluating {model_name}...", file=sys.stderr)

    # This imports torch, so it follows the validation of the arguments.
    from tumorboard.registry.external_evaluation import evaluate_model

    result = evaluate_model(location, sources, options, test_fold, storage)
    if as_json:
        print(json.dumps(result.model_dump(), indent=1))
        return
    scores = result.unseen or result.all
    metric = scores.primary_metric
    metric_label = METRIC_LABELS[metric]
    if result.unseen:
        cases = format_count(result.unseen.images, result.scored_by)
        if result.patients_checked:
            selection = f"from patients that {result.model} was not trained on"
        else:
            selection = f"with no match in the training data of {result.model}"
        print(f"{metric_label.capitalize()} on the {cases} {selection}: {format_accuracy(scores, metric)}")
    if result.copies is None:
        print("This model has no fingerprints, so these scores may include images that it was trained on.")
    images = format_count(result.images, "image")
    if result.copies:
        print(f"{result.copies:,} of {images} are copies of its training images.")
    if result.training_patient_images:
        print(f"{result.training_patient_images:,} of {images} have the ID of a training patient.")
    if result.left_out:
        print(
            f"With the other images of their patients, {result.left_out:,} are left out"
            f"{'' if result.unseen else ', which is all of them'}. "
            f"Including them, the {metric_label} would be {format_accuracy(result.all, metric)}."
        )
    columns = {"unseen" if result.unseen else "all": scores}
    summary = [describe_majority_baseline(scores, "scored"), *describe_worst_subgroups(scores, "scored")]
    print(
        *result.notes, *summary, "", *format_score_tables(columns), *format_subgroup_tables(columns), sep="\n"
    )
