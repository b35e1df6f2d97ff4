"""Opens a search's Ray session, log, monitor and executor, and closes them again."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tumorboard.cluster.executor import ClusterExecutor
from tumorboard.cluster.failures import STORAGE_ERRORS, WorkerError, get_root_cause, summarize_error
from tumorboard.cluster.nodes import Resources, discover_workers
from tumorboard.cluster.run_monitor import RunMonitor
from tumorboard.cluster.session import open_ray_session
from tumorboard.config.search_space import SearchSpace
from tumorboard.errors import TumorboardError
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.run import LOG_FILE, RUN_FILE, Run
from tumorboard.storage import local_copies
from tumorboard.storage.leases import Lease
from tumorboard.storage.signals import defer_signals

RESOURCE_POLL_SECONDS = 0.5
CLEANUP_TIMEOUT_SECONDS = 10


@contextmanager
def connect_cluster(
    run: Run,
    lease: Lease,
    space: SearchSpace,
    image_count: int,
    budget: TimeBudget,
    progress: ProgressDisplay,
    assigned_workers: WorkerSpec | None = None,
) -> Iterator[ClusterExecutor]:
    """Start or join Ray, find the workers unless they are assigned, and monitor `run` during the block.

    An exception from a worker leaves the block as an error that names its cause. Its traceback is logged.
    """
    with ExitStack() as stack:
        log_path = Path(
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)), LOG_FILE
        )
        log = stack.enter_context(log_path.open("a", buffering=1, encoding="utf-8"))
        monitor = RunMonitor(run, lease, budget, progress, space.resources.wait, log_path.read_bytes)
        stack.enter_context(monitor.run_heartbeats())
        stack.enter_context(open_ray_session(log))
        stack.callback(_delete_local_copies, run)

        def wait_for_resources(resources: Resources) -> None:
            monitor.check_health(resources, is_blocked=lambda: True)
            time.sleep(RESOURCE_POLL_SECONDS)

        elapsed_seconds = budget.elapsed_seconds
        workers = assigned_workers or discover_workers(space, image_count, wait_for_resources)
        budget.exclude_time(budget.elapsed_seconds - elapsed_seconds)
        executor = ClusterExecutor(workers, run.storage, monitor, progress)
        stack.callback(executor.close)
        try:
            yield executor
        except (ray.exceptions.RayError, WorkerError) as error:
            print(error, file=log)
            raise _translate_error(error, run) from error


def _translate_error(error: Exception, run: Run) -> BaseException:
    cause = get_root_cause(error)
    if isinstance(cause, (TumorboardError, *STORAGE_ERRORS)):
        return cause
    summary = str(cause).strip().rpartition("\n")[2] if cause is error else summarize_error(cause)
    has_log = run.directory.exists(RUN_FILE)  # a run has no files until it has been planned
    details = f"The traceback is in {run.directory / LOG_FILE}." if has_log else str(error)
    return TumorboardError(
        f"The search stopped, because a Ray worker raised {type(cause).__name__}: {summary}\n{details}"
    )


@defer_signals()
def _delete_local_copies(run: Run) -> None:
    """Delete each node's copies of S3 objects, which include scans."""
    if run.storage.is_local:
        return
    search_key = run.storage.search_key
    local_copies.delete_copies(search_key)
    delete_copies = ray.remote(num_cpus=0)(local_copies.delete_copies)
    with suppress(ray.exceptions.RayError):  # a later search deletes what is left
        references = [
            delete_copies.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(search_key)
            for node in ray.nodes()
            if node["Alive"]
        ]
        ray.wait(references, num_returns=len(references), timeout=CLEANUP_TIMEOUT_SECONDS)
