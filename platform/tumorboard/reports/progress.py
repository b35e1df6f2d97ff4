"""Shows a search's progress on standard error: as bars in a terminal, and as plain lines in a log."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from tumorboard.metrics.classification import compute_objective_loss
from tumorboard.metrics.scores import METRIC_LABELS, AccuracyMetric, select_primary_metric
from tumorboard.runs.status import StageProgress

LOG_INTERVAL_SECONDS = 15  # between two lines on the same stage, when there is no terminal
BAR_WIDTH = 24  # characters


class ProgressDisplay:
    """Displays the current stage, the remaining time and the best validation accuracy so far.

    Without `budget_seconds` it displays the elapsed time instead. `quiet` suppresses all output.
    """

    def __init__(
        self, budget_seconds: float | None, get_elapsed_seconds: Callable[[], float], quiet: bool = False
    ) -> None:
        # The console keeps the current stream, because sys.stderr is later redirected to Ray's log file.
        self._console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False, quiet=quiet)
        self._budget_seconds = budget_seconds
        self._get_elapsed_seconds = get_elapsed_seconds
        self.stage_description = "starting"
        self.stage_progress: StageProgress | None = None
        self._stage_fraction: float | None = None
        self._last_logged_stage = ""
        self._last_log_time = 0.0
        self.best_accuracy: float | None = None  # on validation, from 0 to 1
        self.accuracy_metric: AccuracyMetric = "accuracy"  # the metric of `best_accuracy`
        self.accuracy_caveat = ""  # appended to the accuracy

    @classmethod
    def without_budget(cls, quiet: bool = False) -> ProgressDisplay:
        """Create a display that counts the elapsed time from now."""
        start_time = time.time()
        return cls(None, lambda: time.time() - start_time, quiet)

    @contextmanager
    def show_bars(self) -> Iterator[None]:
        """Draw the progress bars for the duration of the context, if standard error is a terminal."""
        if not self._console.is_terminal:
            yield
            return
        with Live(
            console=self._console,
            get_renderable=self._render_bars,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ):
            yield

    def log_message(self, message: str) -> None:
        """Print `message` permanently, above the bars."""
        self._console.print(message, soft_wrap=True)

    def record_member_accuracy(self, labels: np.ndarray, probabilities: np.ndarray) -> str:
        """Update `best_accuracy` with a member's out-of-fold `probabilities`, and describe their score."""
        self.accuracy_metric = metric = select_primary_metric(np.bincount(labels))
        accuracy = 1 - compute_objective_loss(metric, labels, probabilities)
        self.best_accuracy = max(self.best_accuracy or 0, accuracy)
        return f"{accuracy:.1%} {METRIC_LABELS[metric]} out of fold{self.accuracy_caveat}"

    def set_stage(self, description: str, fraction: float | None = None) -> None:
        """Set the current stage, and the `fraction` of it that is complete if that is known.

        The text before a colon in `description` names the stage. Without a terminal, a line is logged when
        that name changes, and otherwise at most every LOG_INTERVAL_SECONDS.
        """
        self.stage_progress = None
        self._show_stage(description, fraction)

    def set_stage_counts(self, description: str, unit: str, completed: int, total: int) -> None:
        """Set the current stage, of which `completed` of `total` items, each a `unit`, are complete."""
        self.stage_progress = StageProgress(completed=completed, total=total, unit=unit)
        self._show_stage(description, completed / max(total, 1))

    def _show_stage(self, description: str, fraction: float | None) -> None:
        self.stage_description = description
        self._stage_fraction = fraction
        if self._console.is_terminal:
            return
        stage_name = description.partition(":")[0]
        if stage_name != self._last_logged_stage or time.time() - self._last_log_time > LOG_INTERVAL_SECONDS:
            self._last_logged_stage = stage_name
            self._last_log_time = time.time()
            self.log_message(f"[{self._format_status()}] {description}")

    def _format_status(self) -> str:
        elapsed_seconds = self._get_elapsed_seconds()
        if self._budget_seconds is None:
            status = f"{elapsed_seconds:.0f} s"
        else:
            status = f"{math.ceil(max(self._budget_seconds - elapsed_seconds, 0))} s left"
        if self.best_accuracy is not None:
            label = METRIC_LABELS[self.accuracy_metric]
            status += f", best validation {label} {self.best_accuracy:.1%}{self.accuracy_caveat}"
        return status

    def _render_bars(self) -> Table:
        # A bar whose total is None pulses.
        time_bar = ProgressBar(self._budget_seconds, self._get_elapsed_seconds(), width=BAR_WIDTH)
        stage_total = None if self._stage_fraction is None else 1
        stage_bar = ProgressBar(stage_total, self._stage_fraction or 0, width=BAR_WIDTH)
        table = Table.grid(padding=(0, 1))
        table.add_row(time_bar, self._format_status())
        table.add_row(stage_bar, self.stage_description)
        return table
