"""Describes scores by subgroup, as sentences and as the cells of tables."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tumorboard.errors import format_count
from tumorboard.metrics.scores import METRIC_LABELS, Scores
from tumorboard.metrics.subgroups import MERGED_SUBGROUP
from tumorboard.reports.score_tables import (
    describe_accuracy,
    format_accuracy,
    format_binary_rows,
    format_metric,
    format_table,
)

MERGED_SUBGROUP_NOTE = f"{MERGED_SUBGROUP} combines subgroups, because some are too small to be anonymous."


class SubgroupTable(NamedTuple):
    """A table with one row for each subgroup of one attribute."""

    header: list[str]
    rows: list[list[str]]
    note: str  # may be empty


def describe_worst_subgroups(scores: Scores, subset: str) -> list[str]:
    """Return a sentence on each attribute's worst subgroup in `scores`, whose cases are named `subset`."""
    sentences = []
    for attribute, by_attribute in scores.by_subgroup.items():
        if by_attribute.worst is None:
            sentences.append(
                f"By {attribute}, the {subset} data has too few subgroups or patients to compare."
            )
            continue
        worst_scores = by_attribute.subgroups[by_attribute.worst]
        sentences.append(
            f"By {attribute}, the worst {subset} subgroup is {by_attribute.worst}: "
            f"{describe_accuracy(worst_scores, scores.primary_metric)} on "
            f"{format_count(worst_scores.images, 'case')}."
        )
    return sentences


def build_subgroup_tables(scores_by_title: Mapping[str, Scores | None]) -> list[SubgroupTable]:
    """Return a table of the main metrics for each of the titled scores and each attribute."""
    return [
        _build_table(f"{title}, by {attribute}", scores, attribute)
        for title, scores in scores_by_title.items()
        if scores
        for attribute in scores.by_subgroup
    ]


def format_subgroup_tables(scores_by_title: Mapping[str, Scores | None]) -> Iterator[str]:
    """Yield the lines of `build_subgroup_tables`, with an empty line before each table."""
    for table in build_subgroup_tables(scores_by_title):
        yield ""
        yield from format_table([table.header], table.rows)
        if table.note:
            yield table.note


def _build_table(title: str, scores: Scores, attribute: str) -> SubgroupTable:
    by_attribute = scores.by_subgroup[attribute]
    subgroups = list(by_attribute.subgroups.values())
    binary_columns = format_binary_rows(subgroups)
    metrics = ["macro_f1", "log_loss"] if binary_columns else ["auc", "macro_f1", "log_loss"]
    columns = [
        [
            title,
            *(f"{name} (worst)" if name == by_attribute.worst else name for name in by_attribute.subgroups),
        ],
        ["cases", *(f"{subgroup.images:,}" for subgroup in subgroups)],
        ["groups", *(f"{subgroup.groups:,}" for subgroup in subgroups)],
        ["accuracy", *(format_accuracy(subgroup, "accuracy") for subgroup in subgroups)],
        ["balanced accuracy", *(format_accuracy(subgroup, "balanced_accuracy") for subgroup in subgroups)],
        # The overall table names the positive class.
        *([label.partition(" (")[0], *cells] for label, *cells in binary_columns),
        *(
            [
                METRIC_LABELS[metric],
                *(format_metric(metric, getattr(subgroup, metric)) for subgroup in subgroups),
            ]
            for metric in metrics
        ),
    ]
    header, *rows = map(list, zip(*columns, strict=True))
    return SubgroupTable(
        header, rows, MERGED_SUBGROUP_NOTE if MERGED_SUBGROUP in by_attribute.subgroups else ""
    )
