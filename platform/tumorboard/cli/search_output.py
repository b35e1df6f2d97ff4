"""The summaries that `search`, `distill` and `cross-validate` print when they finish."""

import shlex
from collections.abc import Sequence

from tumorboard.cli.example_input import find_example_input
from tumorboard.errors import format_count
from tumorboard.metrics.scores import METRIC_LABELS, TEACHER_ROW_PREFIX, Scores
from tumorboard.reports.audit_report import REPORT_FILE
from tumorboard.reports.caveats import list_caveats, list_winner_warnings
from tumorboard.reports.leaderboard_table import format_leaderboard
from tumorboard.reports.score_tables import format_accuracy, format_score_tables, format_table
from tumorboard.reports.subgroup_tables import describe_worst_subgroups, format_subgroup_tables
from tumorboard.runs.leaderboard import Row, SearchResult
from tumorboard.runs.ranking import Ranking
from tumorboard.runs.run import (
    AUDIT_DIRECTORY,
    LABEL_ERRORS_FILE,
    STUDY_FILE,
    Run,
)
from tumorboard.storage.path import open_storage


def print_search_result(result: SearchResult) -> None:
    """Print the leaderboard, where the winner and the audit are stored, and the commands to try next."""
    run = result.run
    print("\n" + format_leaderboard([Ranking({run.name: run}, result.leaderboard)]), end="")
    member_weights = ", ".join(f"{name} {weight:.0%}" for name, weight in result.winner.members.items())
    print(f"\nThe winner, {result.winner.name} ({member_weights}), is saved in {result.model}")
    if teacher := next((row for row in result.leaderboard if row.name.startswith(TEACHER_ROW_PREFIX)), None):
        print(_compare_with_teacher(result.winner, teacher))
    audit_directory = run.directory / AUDIT_DIRECTORY
    if audit_directory.exists(LABEL_ERRORS_FILE):
        label_errors = format_count(len(audit_directory.read_table(LABEL_ERRORS_FILE)), "likely label error")
        print(f"The audit, with {label_errors}, is in {audit_directory / REPORT_FILE}")
    print("\nTry next:")
    for command in _suggest_commands(run):
        print(f"  {shlex.join(command)}")


def print_cross_validation_result(
    searches: Sequence[SearchResult], pooled_scores: Scores, left_out: Sequence[str] | None
) -> None:
    """Print the winner of each fold in `searches`, followed by the `pooled_scores` of their test sets.

    `left_out` names each fold's test subgroup, if the folds are by an attribute.
    """
    metric = pooled_scores.primary_metric
    header = ["run", "winner", f"validation {METRIC_LABELS[metric]}", f"test {METRIC_LABELS[metric]}"]
    rows = [
        [
            search.name,
            search.winner.name,
            format_accuracy(search.winner.validation, metric),
            format_accuracy(search.winner.test, metric),
        ]
        for search in searches
    ]
    if left_out:
        header.insert(1, "left out")
        for row, subgroup in zip(rows, left_out, strict=True):
            row.insert(1, subgroup)
    print("", *format_table([header], rows, len(header) - 2), "", sep="\n")
    caveats = list_caveats(searches[0].run.read_record(), searches[0].leaderboard)
    caveats += list_winner_warnings([search.winner for search in searches])
    columns = {"pooled tests": pooled_scores}
    tables = [*format_score_tables(columns), *format_subgroup_tables(columns)]
    print(*tables, *describe_worst_subgroups(pooled_scores, "test"), *caveats, sep="\n")


def _compare_with_teacher(student: Row, teacher: Row) -> str:
    assert student.test and teacher.test and student.latency_ms and teacher.latency_ms
    metric = student.validation.primary_metric
    return (
        f"It scores {getattr(student.test, metric):.1%} {METRIC_LABELS[metric]} on the test, and its teacher "
        f"{getattr(teacher.test, metric):.1%}. "
        f"It is {teacher.latency_ms / student.latency_ms:.1f} times as fast."
    )


def _suggest_commands(run: Run) -> list[list[str]]:
    storage_flags = [] if run.storage == open_storage() else ["--storage", run.storage.url]
    image = find_example_input(run)
    commands = [
        ["tumorboard", "leaderboard", run.name, "--html", "leaderboard.html", *storage_flags],
        ["tumorboard", "predict", run.name, image, *storage_flags],
        ["tumorboard", "explain", run.name, image, *storage_flags],
        ["tumorboard", "report", run.name, image, "--out", "report.pdf", *storage_flags],
        ["tumorboard", "serve", run.name, *storage_flags],
    ]
    if run.storage.is_local and run.directory.exists(STUDY_FILE):
        commands.append(["optuna-dashboard", f"sqlite:///{run.directory / STUDY_FILE}"])
    return commands
