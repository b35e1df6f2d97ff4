"""The `monitor` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import tumorboard
from tumorboard.cli.options import JsonOption, ModelArgument, StorageOption
from tumorboard.errors import format_count, format_list

if TYPE_CHECKING:
    from tumorboard.serving.monitoring import MonitoringReport, Window

DRIFT_EXIT_STATUS = 3  # 1 is an error, and 2 is a usage error


def run_monitoring(
    model_name: ModelArgument,
    window_size: Annotated[
        int, Option("--window", metavar="N", help="The number of consecutive scans in each row.")
    ] = tumorboard.DEFAULT_WINDOW_SIZE,
    days: Annotated[
        float | None, Option(metavar="N", help="Read only the last N days. Default: the whole log.")
    ] = None,
    fail_on_drift: Annotated[
        bool, Option("--fail-on-drift", help=f"Exit with status {DRIFT_EXIT_STATUS} if inputs have drifted.")
    ] = False,
    as_json: JsonOption = False,
    storage_location: StorageOption = None,
) -> None:
    """Compare a model's served predictions with validation, and report drift."""
    report = tumorboard.monitor_model(
        model_name, window_size=window_size, days=days, storage=storage_location
    )
    if as_json:
        print(report.model_dump_json(indent=1, ensure_ascii=True))
    else:
        print(*_format_report(report), sep="\n")
    if fail_on_drift and report.has_drifted:
        raise Exit(DRIFT_EXIT_STATUS)


def _format_report(report: MonitoringReport) -> Iterator[str]:
    if report.windows:
        yield from (*_format_windows(report), "")
        yield "Rates are percentages of the scans, and times are UTC. A rate above its limit means drift."
    if report.reviewed:
        expected = report.reference.flagged_accuracy
        yield (
            f"Reviewers agree with {report.agreed:,} of {format_count(report.reviewed, 'settled case')} "
            f"({report.agreed / report.reviewed:.1%})."
            + (
                ""
                if expected is None
                else f" On validation, {expected:.1%} of the flagged cases were correct."
            )
        )
    if report.other_models:
        counts = ", ".join(f"{count:,} of {name}" for name, count in report.other_models.items())
        yield f"The log also has predictions of other models: {counts}."
    if report.damaged_files:
        yield f"Skipped the invalid lines of these log files:{format_list(report.damaged_files)}"
    yield _describe_drift(report)


def _format_windows(report: MonitoringReport) -> Iterator[str]:
    from tumorboard.reports.score_tables import format_table

    reference = report.reference
    header_rows = [
        ["", "", *[""] * len(reference.class_mix), "review", "", "unfamiliar", "", "reviewers", ""],
        ["until", "scans", *reference.class_mix, "rate", "limit", "rate", "limit", "agree", ""],
    ]
    expected_rates = [*reference.class_mix.values(), reference.review.rate, None, reference.unfamiliar.rate]
    reference_row = [
        "validation",
        f"{reference.review.cases:,}",
        *map(_format_rate, expected_rates),
        "",
        "",
        "",
    ]
    return format_table(header_rows, [reference_row, *map(_format_window, report.windows)])


def _format_window(window: Window) -> list[str]:
    rates = [window.review_rate, window.review_limit, window.unfamiliar_rate, window.unfamiliar_limit]
    return [
        f"{window.end:%Y-%m-%d %H:%M}",
        f"{window.scans:,}",
        *map(_format_rate, [*window.class_mix.values(), *rates]),
        f"{window.agreed} of {window.reviewed}" if window.reviewed else "-",
        "drift" if window.has_drifted else "",
    ]


def _format_rate(rate: float | None) -> str:
    return "" if rate is None else f"{100 * rate:.1f}"


def _describe_drift(report: MonitoringReport) -> str:
    if not report.windows:
        return (
            f"The log has no prediction of {report.model}. Check that --storage is the server's storage, and "
            "that the server logs its predictions."
        )
    window, reference = report.windows[-1], report.reference
    scans = f"the latest {format_count(window.scans, 'scan')}"
    if window.review_limit == window.unfamiliar_limit == 1:
        return f"Drift cannot be judged from {scans}: there are too few of them, or too few validation cases."
    if not window.has_drifted:
        return f"No drift was detected in {scans} of {report.model}."
    return (
        f"The inputs of {report.model} have drifted. Of {scans}, {window.review_rate:.1%} need review and "
        f"{window.unfamiliar_rate:.1%} are unfamiliar, against {reference.review.rate:.1%} and "
        f"{reference.unfamiliar.rate:.1%} on validation.\nThe model's scores may not hold for these scans. "
        "Label a sample of them and run `tumorboard evaluate`."
    )
