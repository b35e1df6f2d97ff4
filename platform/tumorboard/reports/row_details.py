"""Describes one leaderboard row in full, or compares two rows."""

from collections.abc import Iterator, Mapping, Sequence

from tumorboard.errors import TumorboardError
from tumorboard.metrics.scores import METRIC_LABELS, PERCENTAGE_METRIC_LABELS, Objective
from tumorboard.metrics.significance import FriedmanResult, PairedTestResult
from tumorboard.metrics.ties import LossDifference
from tumorboard.reports.score_tables import (
    format_metric,
    format_metric_rows,
    format_score_tables,
    format_table,
)
from tumorboard.reports.subgroup_tables import format_subgroup_tables
from tumorboard.runs.comparison import Comparison
from tumorboard.runs.leaderboard import Row
from tumorboard.runs.ranking import Ranking, find_row

# For a member that only one of two rows has, only these settings are listed.
MEMBER_SUMMARY_KEYS = ("share", "backbone", "head", "size")


def format_row_details(rankings: Sequence[Ranking], row_names: Sequence[str]) -> str:
    """Return every metric of one row or, for two `row_names`, their paired tests and differing settings."""
    if len(row_names) > 2:
        raise TumorboardError(
            f"--row was given {len(row_names)} times. Give it once to show a row, or twice to compare two."
        )
    ranking, first = find_row(rankings, row_names[0])
    if len(row_names) == 1:
        columns = {"validation": first.validation, "test": first.test}
        tables = [*format_score_tables(columns), *format_subgroup_tables(columns)]
        return "\n".join([first.label, *(first.warnings or []), *tables])
    second_ranking, second = find_row(rankings, row_names[1])
    if second_ranking is not ranking:
        raise TumorboardError(
            f"{first.label} and {second.label} use different data, splits or objectives, so they cannot be "
            "compared. Use `tumorboard compare` to score both on the same cases."
        )
    return "\n".join(_format_comparison(Comparison(ranking), [first, second]))


def describe_paired_tests(
    first: Row, second: Row, difference: LossDifference, tests: PairedTestResult
) -> list[str]:
    """Return a paragraph for each test of two rows. A positive `difference` means that `second` is worse."""
    if difference.tied:
        conclusion = "The difference is not statistically significant"
    else:
        conclusion = f"{(first if difference.loss > 0 else second).label} is significantly better"
    paragraphs = [
        f"{conclusion} ({_format_p_value(difference.p_value)}, not corrected for multiple comparisons). "
        f"Compared with {first.label}, {second.label} is "
        f"{describe_loss_difference(first.objective, difference)}.",
        f"McNemar's test, which assumes independent cases: {_format_p_value(tests.mcnemar_p)}. Cases that "
        f"only one row classifies correctly: {tests.only_first} for {first.label}, {tests.only_second} for "
        f"{second.label}.",
    ]
    if tests.shapiro_p is not None and tests.p_value is not None:
        paragraphs.append(
            f"Paired accuracy on {tests.parts} partitions of the groups: {tests.test} "
            f"{_format_p_value(tests.p_value)}, selected by the Shapiro-Wilk normality test "
            f"({_format_p_value(tests.shapiro_p)}). Effect sizes: Cohen's d {tests.cohens_d:.2f}, "
            f"rank-biserial correlation {tests.rank_biserial:.2f}."
        )
    return paragraphs


def describe_loss_difference(objective: Objective, difference: LossDifference) -> str:
    """Return a phrase such as `worse in log loss by 0.012 (95% interval: -0.003 to 0.027)`."""
    sign = 1 if difference.loss >= 0 else -1
    low, high = (format_metric(objective, end) for end in sorted(sign * end for end in difference.interval))
    unit = " percentage points" if objective in PERCENTAGE_METRIC_LABELS else ""
    return (
        f"{'worse' if sign > 0 else 'better'} in {METRIC_LABELS[objective]} by "
        f"{format_metric(objective, abs(difference.loss))}{unit} (95% interval: {low} to {high})"
    )


def describe_friedman_test(result: FriedmanResult, model_count: int) -> str:
    """Return a sentence with the result of Friedman's test on `model_count` models."""
    return (
        f"Friedman's test of whether the best {model_count} models differ in accuracy: "
        f"χ² = {result.statistic:.1f}, {_format_p_value(result.p_value)}, "
        f"Kendall's W = {result.kendalls_w:.2f}."
    )


def _format_comparison(comparison: Comparison, rows: list[Row]) -> Iterator[str]:
    labels = [row.label for row in rows]
    yield from format_table([["validation", *labels]], format_metric_rows([row.validation for row in rows]))
    yield ""
    yield from describe_paired_tests(*next(comparison.compare_pairs(rows)))
    yield ""
    differing_settings = _list_differing_settings(*map(comparison.flatten_settings, rows))
    yield from format_table([["setting", *labels]], differing_settings, text_columns=3)


def _list_differing_settings(first: Mapping[str, str], second: Mapping[str, str]) -> list[list[str]]:
    """Return the dotted key and both values of each setting that differs."""

    def is_listed(key: str) -> bool:
        segments = key.split(".")
        if segments[0] != "members":
            return True
        weight_key = ".".join([*segments[:2], "share"])
        is_in_both_rows = weight_key in first and weight_key in second
        return is_in_both_rows or segments[-1] in MEMBER_SUMMARY_KEYS

    keys = [key for key in {**first, **second} if first.get(key) != second.get(key) and is_listed(key)]
    return [[key, first.get(key, "-"), second.get(key, "-")] for key in keys]


def _format_p_value(p_value: float) -> str:
    return f"p = {p_value:.3f}" if p_value >= 0.001 else "p < 0.001"
