"""Stores a running search's progress at intervals, for `tumorboard status`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tumorboard.cluster.failures import STORAGE_ERRORS
from tumorboard.cluster.heartbeats import repeat_heartbeat
from tumorboard.errors import format_count
from tumorboard.pipeline.search_config import SearchConfig
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.aliases import get_utc_time
from tumorboard.runs.run import RUN_FILE, Run
from tumorboard.runs.status import Heartbeat, remove_heartbeat, write_heartbeat


class StatusHeartbeat:
    """Copies the state of `progress` to the storage. A storage error never stops the search from here."""

    def __init__(self, config: SearchConfig, budget: TimeBudget, progress: ProgressDisplay) -> None:
        # Without a search key there are no long S3 retries, so an unreachable server does not delay the exit.
        self._run = Run(config.run.storage.with_search_key(""), config.run.name)
        self._budget, self._progress = budget, progress
        self._device: str | None = None
        self._source_runs = [source.run.name for source in (config.parent, config.teacher) if source]

    def set_workers(self, workers: WorkerSpec) -> None:
        """Report `workers` as the search's device."""
        if workers.gpus:
            self._device = format_count(max(round(workers.count * workers.gpus), 1), "GPU")
        else:
            self._device = format_count(workers.count * workers.cpus, "CPU core")

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        """Send heartbeats until the block ends. The last one is kept if the run has been stored."""
        self._send_heartbeat()
        try:
            with repeat_heartbeat(self._send_heartbeat):
                yield
        finally:
            with suppress(*STORAGE_ERRORS):
                if not self._run.directory.exists(RUN_FILE):
                    remove_heartbeat(self._run)

    def _send_heartbeat(self) -> None:
        heartbeat = Heartbeat(
            updated=get_utc_time(),
            stage=self._progress.stage_description,
            progress=self._progress.stage_progress,
            metric=self._progress.accuracy_metric,
            best_accuracy=self._progress.best_accuracy,
            device=self._device,
            elapsed_seconds=round(self._budget.elapsed_seconds, 1),
            budget_seconds=self._budget.total_seconds,
            source_runs=self._source_runs,
        )
        with suppress(*STORAGE_ERRORS):
            write_heartbeat(self._run, heartbeat)
