"""The entry point of the `tumorboard` command, which registers the subcommands."""

import atexit
import io
import os
import signal
import sys
from collections.abc import Sequence

import typer

from tumorboard.cli import (
    audit,
    cache,
    card,
    compare,
    cross_validate,
    delete,
    distill,
    evaluate,
    explain,
    export,
    leaderboard,
    monitor,
    predict,
    promote,
    report,
    review,
    score_explanations,
    search,
    series,
    serve,
    status,
    weights,
)
from tumorboard.errors import TumorboardError

app = typer.Typer(
    help="Search, rank and serve brain MRI classifiers. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# `--help` lists the commands in this order.
app.command("search")(search.run_search)
app.command("distill")(distill.distill_winner)
app.command("cross-validate")(cross_validate.run_cross_validation)
app.command("status")(status.show_status)
app.command("audit")(audit.run_audit)
app.command("series")(series.list_series)
app.command("leaderboard")(leaderboard.show_leaderboard)
app.command("compare")(compare.run_comparison)
app.command("evaluate")(evaluate.run_evaluation)
app.command("promote")(promote.promote_model)
app.command("export")(export.export_model)
app.command("card")(card.print_card)
app.command("predict")(predict.predict_images)
app.command("explain")(explain.explain_images)
app.command("score-explanations")(score_explanations.score_explanations)
app.command("report")(report.write_report)
app.command("serve")(serve.serve_model)
app.command("review")(review.run_review)
app.command("monitor")(monitor.run_monitoring)
app.command("weights")(weights.download_weights)
app.command("cache")(cache.inspect_cache)
app.command("delete")(delete.delete_run)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`). Expected errors exit without a traceback."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM cleans up as Ctrl-C does.
    # With its native handler, Ray resets SIGTERM on shutdown to the default action, which skips all clean-up.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class name that the locale cannot encode must not crash the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments)
    except (TumorboardError, OSError) as error:
        sys.exit(f"Error: {error}")
    finally:
        # Exit handlers run in reverse order, so these protect the ones that delete temporary directories.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            atexit.register(signal.signal, signal_number, signal.SIG_IGN)
