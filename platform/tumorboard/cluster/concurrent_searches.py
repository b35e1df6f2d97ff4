"""Runs independent searches at once, each on an equal share of the cluster's workers."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

import ray

from tumorboard.cluster.failures import get_root_cause
from tumorboard.cluster.nodes import discover_workers, list_world_sizes
from tumorboard.cluster.process_state import override_environment
from tumorboard.cluster.session import has_cluster_address, open_ray_session
from tumorboard.cluster.train_run import ABORT_TIMEOUT_SECONDS, pin_to_this_node
from tumorboard.config.search_space import SearchSpace
from tumorboard.errors import TumorboardError, format_count
from tumorboard.planning.worker_spec import WorkerSpec, divide_workers

INHERITED_VARIABLE_PREFIXES = ("TUMORBOARD_", "AWS_", "HF_")

Search = Callable[[WorkerSpec], object]


def may_have_several_workers() -> bool:
    """Return False if a search would certainly run on one worker, without starting Ray to find out."""
    import torch

    return ray.is_initialized() or has_cluster_address() or torch.cuda.device_count() > 1


def run_searches_concurrently(
    searches: Mapping[str, Search],
    space: SearchSpace,
    image_count: int,
    log_message: Callable[[str], None],
) -> bool:
    """Drive each of `searches` in a Ray task on this node, and wait until all have finished.

    If the cluster holds only one search at a time, nothing runs and the result is False. An error in one
    search stops the others.
    """
    with Path(os.devnull).open("w") as log, open_ray_session(log):  # each search writes its own log
        workers = discover_workers(space, image_count * len(searches), lambda _: time.sleep(1))
        concurrency, share = divide_workers(workers, len(searches), max(list_world_sizes(space).values()))
        if concurrency == 1:
            return False
        log_message(f"Running {concurrency} searches at once, each on {format_count(share.count, 'worker')}.")
        variables = {
            key: value for key, value in os.environ.items() if key.startswith(INHERITED_VARIABLE_PREFIXES)
        }
        task: Any = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_drive_search)
        task = task.options(scheduling_strategy=pin_to_this_node())
        pending, running = deque(searches), dict[ray.ObjectRef, str]()
        try:
            while pending or running:
                while pending and len(running) < concurrency:
                    name = pending.popleft()
                    running[task.remote(searches[name], share, Path.cwd(), variables)] = name
                (reference,), _ = ray.wait(list(running))
                name = running.pop(reference)
                try:
                    ray.get(reference)
                except ray.exceptions.RayError as error:
                    raise TumorboardError(f"{name}: {get_root_cause(error)}") from error
                log_message(f"  {name} has finished.")
        finally:
            for reference in running:  # the interrupt lets a search release its lease and its workers
                ray.cancel(reference, recursive=False)
            if running:
                ray.wait(list(running), num_returns=len(running), timeout=2 * ABORT_TIMEOUT_SECONDS)
    return True


def _drive_search(search: Search, workers: WorkerSpec, directory: Path, variables: Mapping[str, str]) -> None:
    with chdir(directory), override_environment(variables):
        search(workers)
