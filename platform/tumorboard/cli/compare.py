"""The `compare` command."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import tumorboard
from tumorboard.cli.options import JsonOption, OverridesOption, StorageOption
from tumorboard.errors import format_count

if TYPE_CHECKING:
    from tumorboard.metrics.paired_differences import MetricDifference
    from tumorboard.registry.paired_comparison import PairedComparison

_MODEL_HELP = "A run, a leaderboard row as RUN/ROW, an alias or a model directory."


def run_comparison(
    first_name: Annotated[str, Argument(metavar="A", help=_MODEL_HELP)],
    second_name: Annotated[str, Argument(metavar="B", help="The model to compare with A.")],
    sources: Annotated[
        list[str] | None,
        Option(
            "--data",
            metavar="PATH",
            help="Labeled data to run both models on. Repeatable. Default: the runs' stored predictions.",
        ),
    ] = None,
    test_fold: Annotated[
        int | None, Option(metavar="K", help="Score only the rows of --data whose fold is K.")
    ] = None,
    assignments: OverridesOption = None,
    as_json: JsonOption = False,
    storage_location: StorageOption = None,
) -> None:
    """Test the difference between two models on the same cases."""
    from tumorboard.config.yaml_parsing import parse_overrides

    comparison = tumorboard.compare_models(
        first_name,
        second_name,
        sources or None,
        test_fold=test_fold,
        settings=parse_overrides(assignments or []),
        storage=storage_location,
    )
    if as_json:
        print(json.dumps(comparison.model_dump(), indent=1))
    else:
        print(*_format_comparison(comparison), sep="\n")


def _format_comparison(comparison: PairedComparison) -> Iterator[str]:
    from tumorboard.metrics.scores import METRIC_LABELS
    from tumorboard.reports.score_tables import format_table

    subset = "" if comparison.compared_on == "data" else f"{comparison.compared_on} "
    cases = format_count(comparison.cases, subset + comparison.scored_by)
    scope = f"in {METRIC_LABELS[comparison.metric]} on {cases} in {format_count(comparison.groups, 'group')}"
    if comparison.better:
        yield f"{comparison.better} is significantly better {scope}."
    else:
        yield f"There is no significant difference {scope}."
    yield from ("", f"A: {comparison.first}", f"B: {comparison.second}", "")
    rows = [
        [METRIC_LABELS[metric], f"{comparison.cases:,}", *_format_difference(metric, difference)]
        for metric, difference in comparison.overall.items()
    ] + [
        [f"recall of {name}", f"{scores.cases:,}", *_format_difference("recall", scores.recall)]
        for name, scores in comparison.by_class.items()
    ]
    yield from format_table([["", "cases", "A", "B", "B - A", "95% interval", "p"]], rows)
    yield "Accuracies, F1 and recalls are percentages. For log loss, lower is better."
    yield "The p-values are not corrected for multiple comparisons."
    yield from comparison.notes


def _format_difference(metric: str, difference: MetricDifference) -> list[str]:
    from tumorboard.reports.score_tables import format_metric

    values = (difference.first, difference.second, difference.difference)
    return [
        *(format_metric(metric, value) for value in values),
        " to ".join(format_metric(metric, end) for end in difference.interval),
        f"{difference.p_value:.3f}",
    ]
