"""The state that all stages of a running search share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from tumorboard.cluster.connection import connect_cluster
from tumorboard.cluster.executor import ClusterExecutor
from tumorboard.cluster.failures import STORAGE_ERRORS
from tumorboard.config.search_space import SearchSpace
from tumorboard.errors import TumorboardError
from tumorboard.pipeline.dataset_index import DatasetIndex, reconcile_record
from tumorboard.pipeline.resume_state import ResumeState, has_training_started, load_resume_state
from tumorboard.pipeline.search_config import SearchConfig
from tumorboard.pipeline.status_heartbeat import StatusHeartbeat
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.run import Run
from tumorboard.storage.leases import acquire_lease, get_oldest_lease_time
from tumorboard.storage.local_copies import create_search_key
from tumorboard.storage.markers import mark_storage
from tumorboard.storage.pruning import get_cache_size_limit, prune_cache


@dataclass(frozen=True)
class SearchSession:
    """A search that holds its run's lease and is connected to Ray."""

    config: SearchConfig
    index: DatasetIndex
    resume_state: ResumeState
    budget: TimeBudget
    progress: ProgressDisplay
    executor: ClusterExecutor

    @property
    def run(self) -> Run:
        return self.config.run

    @property
    def space(self) -> SearchSpace:
        return self.config.space


@contextmanager
def open_search_session(
    config: SearchConfig, index: DatasetIndex, budget: TimeBudget, progress: ProgressDisplay
) -> Iterator[SearchSession | None]:
    """Take the run's lease and connect to Ray. Afterwards, prune the cache.

    Yields None if another driver finished the run before this one had the lease.
    """
    search_key = create_search_key(config.run.directory.url)
    run = Run(config.run.storage.with_search_key(search_key), config.run.name)
    cache_size_limit = get_cache_size_limit()
    try:
        with acquire_lease(run.storage, run.name) as lease, mark_storage(run.storage) as storage:
            run = Run(storage, run.name)
            config = replace(config, run=run, space=index.space)
            index = replace(index, record=reconcile_record(config, index.record))
            if run.is_finished:
                yield None
                return
            if has_started := has_training_started(run):
                budget.include_time(run.read_elapsed_seconds())
                progress.log_message(f"Resuming {run.name}.")
            progress.set_stage("starting Ray")
            heartbeat = StatusHeartbeat(config, budget, progress)
            with (
                heartbeat.run_in_background(),
                connect_cluster(
                    run, lease, config.space, len(index.manifest.entries), budget, progress, config.workers
                ) as executor,
            ):
                heartbeat.set_workers(executor.workers)
                resume_state = load_resume_state(config, index.record, has_started, executor.workers)
                yield SearchSession(config, index, resume_state, budget, progress, executor)
    except STORAGE_ERRORS as error:
        raise TumorboardError(
            f"The search stopped, because a disk or the storage failed: {str(error).rstrip('.')}. "
            f"Finished work is kept. Once the cause is fixed, the same command with --name {run.name} "
            "resumes it."
        ) from error
    with suppress(*STORAGE_ERRORS):  # the cached files may belong to another user
        prune_cache(run.cache_directory, cache_size_limit, get_oldest_lease_time(run.storage))
