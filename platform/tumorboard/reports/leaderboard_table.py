"""Formats the leaderboard as a terminal table or as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from tumorboard.errors import format_count
from tumorboard.metrics.scores import COVARIATE_BASELINE_ROW_NAME, METRIC_LABELS, AccuracyMetric
from tumorboard.reports.caveats import get_sampling_unit, list_caveats, list_winner_warnings
from tumorboard.reports.csv_cells import escape_formula
from tumorboard.reports.score_tables import (
    describe_binary_scores,
    describe_majority_baseline,
    format_accuracy,
    format_metric,
    format_table,
)
from tumorboard.reports.subgroup_tables import describe_worst_subgroups, format_subgroup_tables
from tumorboard.runs.leaderboard import Row
from tumorboard.runs.ranking import Ranking

MAX_RUN_NAMES_IN_TITLE = 6


def format_leaderboard(rankings: Sequence[Ranking], top: int | None = None) -> str:
    """Return one table with footnotes for each ranking. `top` limits the number of rows in each."""
    lines = []
    if len(rankings) > 1:
        lines += ["These rankings use different data, splits or objectives, so they cannot be compared.", ""]
    for ranking in rankings:
        lines += _format_ranking(ranking, top)
    return "\n".join(lines)


def format_leaderboard_csv(rows: Sequence[Row]) -> str:
    """Return CSV with one column for each JSON field, named by its dotted path.

    A class name never starts a cell, so a spreadsheet cannot read it as a formula.
    """
    records = []
    for row in rows:
        members = "; ".join(f"{name} {weight:.3f}" for name, weight in row.members.items())
        text_fields = {
            "members": members,
            "covariates": escape_formula("; ".join(row.covariates)),
            "warnings": " ".join(row.warnings or []),
        }
        records.append(dict(_flatten_fields(row.model_dump() | text_fields)))
    column_names = list(dict.fromkeys(name for record in records for name in record)) or ["run"]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, column_names, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue()


def _flatten_fields(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not None with its dotted path. An interval becomes `low` and `high`."""
    for name, value in fields.items():
        if isinstance(value, tuple):
            value = dict(zip(("low", "high"), value, strict=True))
        if isinstance(value, dict):
            yield from _flatten_fields(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, escape_formula(value) if name == "worst" else value


def _format_ranking(ranking: Ranking, top: int | None) -> Iterator[str]:
    rows = ranking.rows[:top]
    objective = METRIC_LABELS[ranking.leader.objective]
    yield f"{_format_run_names(ranking)}: ranked by validation {objective}{_describe_split(ranking.leader)}"
    metric = ranking.leader.validation.primary_metric
    header_rows = [
        ["", "", "validation", "versus", "validation", "test", "latency", "size", "training"],
        [
            "name",
            "kind",
            objective,
            "leader",
            METRIC_LABELS[metric],
            METRIC_LABELS[metric],
            "ms",
            "MB",
            "seconds",
        ],
    ]
    body_rows = [_format_row(row, metric, row is ranking.leader, len(ranking.runs) > 1) for row in rows]
    yield from format_table(header_rows, body_rows, text_columns=2)
    if len(rows) < len(ranking.rows):
        yield f"and {format_count(len(ranking.rows) - len(rows), 'more row')}"
    yield from _format_footnotes(ranking, rows)
    yield from _format_subgroups(ranking)
    yield ""


def _format_subgroups(ranking: Ranking) -> Iterator[str]:
    """Yield the scores by subgroup of the best winner that has any."""
    if row := next((row for row in ranking.rows if row.winner and row.validation.by_subgroup), None):
        yield ""
        yield f"The subgroups of {row.label}:"
        yield from describe_worst_subgroups(row.validation, "validation")
        if row.test:
            yield from describe_worst_subgroups(row.test, "test")
        yield from format_subgroup_tables({"validation": row.validation, "test": row.test})


def _format_run_names(ranking: Ranking) -> str:
    if len(ranking.runs) > MAX_RUN_NAMES_IN_TITLE:
        return format_count(len(ranking.runs), "run")
    return ", ".join(ranking.runs)


def _describe_split(leader: Row) -> str:
    if leader.split_by == "image":
        return " (image-level split)"
    return ", by study" if leader.scored_by == "study" else ""


def _format_row(row: Row, metric: AccuracyMetric, is_leader: bool, show_run: bool) -> list[str]:
    assert row.to_leader
    markers = {"*": row.winner, "$": row.cheapest_tie, "!": not row.within_limits, "?": bool(row.warnings)}
    name = row.label if show_run else row.name
    if is_leader:
        versus_leader = "leader"
    elif row.to_leader.tied:
        versus_leader = "tie"
    else:
        versus_leader = "worse" if row.to_leader.loss > 0 else "better"
    costs = (row.latency_ms, row.size_mb, row.training_seconds)
    return [
        " ".join([name, *(marker for marker, applies in markers.items() if applies)]),
        row.kind,
        format_metric(row.objective, getattr(row.validation, row.objective)),
        versus_leader,
        format_accuracy(row.validation, metric),
        format_accuracy(row.test, metric),
        *("-" if cost is None else f"{cost:.0f}" for cost in costs),
    ]


def _format_footnotes(ranking: Ranking, visible_rows: Sequence[Row]) -> Iterator[str]:
    leader = ranking.leader
    record = ranking.runs[leader.run].read_record()
    yield f"Accuracies are percentages, with 95% confidence intervals over {get_sampling_unit(record)}."
    yield "A tie is a row whose validation score is not significantly different from the leader's."
    yield describe_majority_baseline(leader.validation, "validation")
    if leader.test:
        if binary_scores := describe_binary_scores(leader.test):
            yield f"The leader's test scores: {binary_scores}."
        yield (
            f"The test set has {format_count(leader.test.images, leader.scored_by)} in "
            f"{format_count(leader.test.groups, 'group')}, and has been scored "
            f"{format_count(leader.times_scored, 'time')}."
        )
    yield "* The winner. Report its test score: its validation score selected it, and so is optimistic."
    if fastest_tie := next((row for row in ranking.rows if row.cheapest_tie), None):
        yield f"$ {fastest_tie.label} has the lowest latency of the leader and its ties."
    if not all(row.within_limits for row in visible_rows):
        note = "" if leader.within_limits else " No row meets the limits, so the closest one is the winner."
        yield f"! This row violates a latency or recall limit on validation.{note}"
    if any(row.warnings for row in visible_rows):
        yield "? On validation, this row does not beat the majority-class baseline or never predicts a class."
    if row := next((row for row in visible_rows if row.covariates), None):
        yield (
            f"The row {row.name} reads {', '.join(row.covariates)} beside the images, and the baseline "
            f"{COVARIATE_BASELINE_ROW_NAME} reads nothing else."
        )
    yield from list_caveats(record, ranking.rows)
    yield from list_winner_warnings(visible_rows)
