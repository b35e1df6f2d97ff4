"""The pipeline's one handle on the cluster."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from functools import partial
from typing import Any

from tumorboard.cluster.nodes import list_placement_groups
from tumorboard.cluster.run_monitor import RunMonitor
from tumorboard.cluster.train_run import TrainRun, stop_train_runs
from tumorboard.cluster.worker_pool import WorkerPool
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.storage.path import StoragePath

POLL_SECONDS = 1


class ClusterExecutor:
    """Runs steps on the actor pool and fine-tuning on Ray Train, and returns futures for both.

    The pool holds all of the search's resources. It starts with the first step, and `stop_pool` frees them
    for Ray Train and Ray Tune, which can run beside each other.

    Attributes:
        workers: One worker for each GPU or, without GPUs, for each node.
        monitor: Checked during every wait.
        busy_seconds: The time spent working, by node ID and by the step's function name.
    """

    def __init__(
        self, workers: WorkerSpec, storage: StoragePath, monitor: RunMonitor, progress: ProgressDisplay
    ) -> None:
        self.workers, self.monitor, self._progress = workers, monitor, progress
        self._storage = storage
        self.busy_seconds: dict[str, dict[str, float]] = {}
        self._usage_lock = threading.Lock()
        self._pool_spec = workers.share_gpus(workers.max_workers_per_gpu)
        self._pool: WorkerPool | None = None
        self._train_runs: list[TrainRun] = []
        self._live_fraction = 1.0
        self._foreign_groups = set(list_placement_groups())  # those of other jobs
        self._is_closed = False

    def count_live_workers(self, requested_count: int) -> int:
        """Scale `requested_count` by the fraction of the pool's actors that were last seen up."""
        self._update_live_fraction()
        return max(int(requested_count * self._live_fraction), 1)

    @property
    def pool_size(self) -> int:
        """The number of steps that can run at once."""
        return self.count_live_workers(self._pool_spec.count)

    @property
    def has_pool(self) -> bool:
        return self._pool is not None

    def start_workers(self, spec: WorkerSpec | None = None) -> WorkerPool:
        """Start the pool unless it is running. A `spec` that differs from the pool's replaces its actors."""
        if self._is_closed:  # a background thread has outlived the search
            raise CancelledError
        if spec and spec != self._pool_spec:
            self.stop_pool()
            self._pool_spec = spec
        if not self._pool:
            self._pool = WorkerPool(
                self._pool_spec, self._record_usage, self._progress.log_message, self._storage
            )
        return self._pool

    def stop_pool(self) -> None:
        """Stop the pool's actors, which frees their resources."""
        if self._pool:
            self._update_live_fraction()
            self._ignore_foreign_groups()
            pool, self._pool = self._pool, None
            pool.stop_workers()

    def release_workers(self) -> None:
        """Stop the pool and all Ray Train runs."""
        self.stop_pool()
        stop_train_runs(self._train_runs)
        self._train_runs.clear()

    def close(self) -> None:
        """Release the workers, and refuse further steps."""
        self._is_closed = True
        self.release_workers()

    def submit_step[T](self, step: partial[T], progress_directory: StoragePath | None = None) -> Future[T]:
        """Queue `step` for the pool. It stores its checkpoints, if it has any, in `progress_directory`."""
        return self.start_workers().submit_step(step, progress_directory)

    def run_step[T](self, step: partial[T]) -> T:
        """Run `step` on the pool and return its result."""
        return self.wait_for_result(self.submit_step(step))

    def map_steps[T](self, steps: Iterable[partial[T]]) -> Iterator[T]:
        """Yield the results of `steps` in order. Steps are consumed lazily, because they may hold images."""
        futures: deque[Future[T]] = deque()
        for step in steps:
            futures.append(self.submit_step(step))
            if len(futures) > 2 * self.pool_size:
                yield self.wait_for_result(futures.popleft())
        yield from map(self.wait_for_result, futures)

    def submit_train_run(
        self, train_function: partial[None], spec: WorkerSpec, directory: StoragePath
    ) -> Future[Any]:
        """Start a Ray Train run with its checkpoints in `directory`. Its workers wait for `stop_pool`."""
        self._ignore_foreign_groups()
        train_run = TrainRun(train_function, spec, directory)
        self._train_runs.append(train_run)

        def record_usage(future: Future[tuple[Any, str, float]]) -> None:
            if not future.exception():
                _, node_id, seconds = future.result()
                self._record_usage(node_id, train_function.func.__name__, seconds)

        train_run.future.add_done_callback(record_usage)
        return train_run.future

    def cancel_futures(self, futures: Collection[Future[Any]]) -> None:
        """Abort the Ray Train runs among `futures`, and drop the steps that have not started."""
        if train_runs := [train_run for train_run in self._train_runs if train_run.future in futures]:
            stop_train_runs(train_runs)
        else:
            for future in futures:
                future.cancel()

    def check_health(self, spec: WorkerSpec) -> bool:
        """Call `RunMonitor.check_health` for work that needs one worker or DDP group of `spec`."""
        return self.monitor.check_health(spec.resources, spec.world_size, self._is_blocked)

    def wait_for_any(self, futures: Collection[Future[Any]]) -> None:
        """Wait until one of `futures` is done, for at most a second."""
        spec = next((run.spec for run in self._train_runs if not run.future.done()), self._pool_spec)
        self.check_health(self._pool_spec if self._pool else spec)
        wait(futures, POLL_SECONDS, FIRST_COMPLETED)

    def wait_for_result[T](self, future: Future[T]) -> T:
        """Return the result of `future`, or raise its exception."""
        while not future.done():
            self.wait_for_any([future])
        return future.result()

    def _update_live_fraction(self) -> None:
        if self._pool and (fraction := self._pool.live_fraction) is not None:
            self._live_fraction = fraction

    def _is_blocked(self) -> bool:
        """Return whether all work waits for resources. Ray Train and Ray Tune wait in placement groups."""
        if self._pool:
            return self._pool.live_fraction == 0
        states = {state for key, state in list_placement_groups().items() if key not in self._foreign_groups}
        return states == {"PENDING"}

    def _ignore_foreign_groups(self) -> None:
        """Ray does not name a placement group's job, but none is this search's while it has no run."""
        if not self._is_closed and all(run.future.done() for run in self._train_runs):
            self._foreign_groups = set(list_placement_groups())

    def _record_usage(self, node_id: str, step_name: str, seconds: float) -> None:
        with self._usage_lock:
            node_seconds = self.busy_seconds.setdefault(node_id, {})
            node_seconds[step_name] = round(node_seconds.get(step_name, 0) + seconds, 2)
