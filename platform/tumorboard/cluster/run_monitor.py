"""Watches a running search: its lease, its elapsed time, its log and the cluster's nodes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import ray

from tumorboard.cluster.failures import STORAGE_ERRORS
from tumorboard.cluster.heartbeats import repeat_heartbeat
from tumorboard.cluster.nodes import Resources, count_worker_slots
from tumorboard.cluster.steps import START_TIME_FILE
from tumorboard.errors import TumorboardError, format_count
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.run import LOG_FILE, RUN_FILE, Run
from tumorboard.storage.leases import Lease

LOG_UPLOAD_INTERVAL_SECONDS = 30
NODE_CHECK_INTERVAL_SECONDS = 1
MAX_CHECK_GAP_SECONDS = 5  # after a longer gap between checks the driver was working, not waiting


class RunMonitor:
    """Stores the run's progress from a background thread, and tells a waiting driver when to give up.

    Args:
        run: The run that is being written.
        lease: This driver's lease on the run.
        budget: The search's time budget. Time without a usable node is excluded from it.
        progress: Shows that the search is waiting for a node.
        node_timeout: The `resources.wait` setting, in seconds.
        read_log: Returns all of Ray's output so far.
    """

    def __init__(
        self,
        run: Run,
        lease: Lease,
        budget: TimeBudget,
        progress: ProgressDisplay,
        node_timeout: float,
        read_log: Callable[[], bytes],
    ) -> None:
        self._run, self._lease, self._budget, self._progress = run, lease, budget, progress
        self._node_timeout, self._read_log = node_timeout, read_log
        self._earlier_log = run.directory.read_bytes(LOG_FILE) if run.directory.exists(LOG_FILE) else b""
        self._stored_start_time: float | None = None
        self._heartbeat_error: Exception | None = None
        self._last_upload_time = time.monotonic()
        self._last_node_check_time = 0.0
        self._was_waiting = False
        self._node_missing_since: float | None = None

    @contextmanager
    def run_heartbeats(self) -> Iterator[None]:
        """Send heartbeats in the background until the block ends, and then upload the whole log."""
        try:
            with repeat_heartbeat(self._send_background_heartbeat):
                yield
        finally:
            with suppress(*STORAGE_ERRORS):  # the search's own error, if there is one, says more
                self._upload_log(retry=False)

    def send_heartbeat(self) -> None:
        """Store the elapsed time. Raise if another driver has taken the run over."""
        self._lease.check_ownership()
        if self._run.directory.exists(RUN_FILE) and not self._run.is_finished:
            self._run.write_elapsed_seconds(self._budget.elapsed_seconds)
            if (start_time := self._budget.start_time) != self._stored_start_time:
                self._run.work_directory.write_json(START_TIME_FILE, start_time)
                self._stored_start_time = start_time

    def check_health(
        self, resources: Resources, worker_count: int = 1, is_blocked: Callable[[], bool] = lambda: False
    ) -> bool:
        """Raise if a heartbeat failed, or if the cluster has been too small for `node_timeout`.

        Args:
            resources: What one worker needs.
            worker_count: How many workers must be up at once for the work to proceed.
            is_blocked: Tells whether other jobs hold the resources. That wait is outside the budget and
                unlimited.

        Returns:
            Whether the cluster was checked, which happens at most once a second.
        """
        if self._heartbeat_error:
            raise self._heartbeat_error
        now = time.monotonic()
        if now - self._last_node_check_time < NODE_CHECK_INTERVAL_SECONDS:
            return False
        driver_node_id = ray.get_runtime_context().get_node_id()
        if not any(node["Alive"] and node["NodeID"] == driver_node_id for node in ray.nodes()):
            raise TumorboardError(
                "Ray has died on the driver's own node. The same command resumes a named run."
            )
        has_nodes = count_worker_slots(resources) >= worker_count
        is_waiting = not has_nodes or is_blocked()
        if is_waiting and self._was_waiting:
            self._budget.exclude_time(min(now - self._last_node_check_time, MAX_CHECK_GAP_SECONDS))
        self._last_node_check_time, self._was_waiting = now, is_waiting
        self._node_missing_since = None if has_nodes else self._node_missing_since or now
        if is_waiting:
            self._progress.set_stage("waiting for free resources" if has_nodes else "waiting for a node")
        if self._node_missing_since and now - self._node_missing_since > self._node_timeout:
            size = " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
            raise TumorboardError(
                f"The cluster had no nodes for {format_count(worker_count, 'worker')} with {size} for "
                f"{self._node_timeout:g} s. See `ray status`, or raise resources.wait."
            )
        return True

    def _send_background_heartbeat(self) -> None:
        if self._heartbeat_error:
            return
        try:
            self.send_heartbeat()
            if time.monotonic() - self._last_upload_time > LOG_UPLOAD_INTERVAL_SECONDS:
                self._last_upload_time = time.monotonic()
                self._upload_log(retry=True)
        except Exception as error:
            self._heartbeat_error = error

    def _upload_log(self, retry: bool) -> None:
        directory = self._run.directory if retry else self._run.directory.with_search_key("")
        if directory.exists(RUN_FILE):
            directory.write_bytes(LOG_FILE, self._earlier_log + self._read_log())
