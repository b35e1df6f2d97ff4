"""Starts a Ray Train run in the background, and stops it cleanly."""

import time
import traceback
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tumorboard.cluster.failures import (
    MAX_WORKER_RETRIES,
    WorkerError,
    WorkerLostError,
    is_member_failure,
)
from tumorboard.cluster.process_state import pause_garbage_collection
from tumorboard.cluster.worker_process import WORKER_ENVIRONMENT, configure_worker_process
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.storage.markers import check_marker
from tumorboard.storage.path import S3_PREFIX, StoragePath

TRAIN_ENVIRONMENT = WORKER_ENVIRONMENT | {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",  # `ray.train.report` waits for this poll, by default 2 s
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Waiting for resources must not count as a failed start. The run monitor limits that wait.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "1000000",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
ABORT_TIMEOUT_SECONDS = 15


def pin_to_this_node() -> NodeAffinitySchedulingStrategy:
    """Return the scheduling strategy for the calling process's node, outside any placement group."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


class TrainRun:
    """One `TorchTrainer.fit()`, called in a Ray task on this node.

    As a task it does not block the driver, and cancelling it delivers the interrupt on which Ray Train frees
    its workers' resources. A thread could not be interrupted.

    Args:
        train_function: Runs on each of `spec.world_size` workers.
        spec: The size of the workers.
        directory: A new directory, where Ray Train keeps the checkpoints.
        max_failures: How often Ray Train restarts the workers after one has died.

    Attributes:
        future: Resolves to rank 0's return value, its node ID and the seconds that it worked.
    """

    def __init__(
        self,
        train_function: Callable[[], Any],
        spec: WorkerSpec,
        directory: StoragePath,
        max_failures: int = MAX_WORKER_RETRIES,
    ) -> None:
        options: dict[str, Any] = {
            "num_cpus": 0,
            "max_retries": 0,
            "scheduling_strategy": pin_to_this_node(),
            "runtime_env": {"env_vars": TRAIN_ENVIRONMENT},
        }
        self.spec = spec
        # Passed by reference, so that only the workers unpickle the function and import its libraries.
        run_on_worker = partial(_run_on_worker, ray.put(train_function), spec, directory)
        self._reference = ray.remote(**options)(fit_trainer).remote(
            run_on_worker, spec, directory, max_failures
        )
        self.future: Future[tuple[Any, str, float]] = self._reference.future()

    def request_abort(self) -> None:
        if not self.future.done():
            ray.cancel(self._reference, recursive=False)


def stop_train_runs(train_runs: Collection[TrainRun]) -> None:
    """Abort the `train_runs` that have not ended, and wait until their resources are free."""
    for train_run in train_runs:
        train_run.request_abort()
    wait([train_run.future for train_run in train_runs], ABORT_TIMEOUT_SECONDS)


def fit_trainer(
    run_on_worker: Callable[[], Any], spec: WorkerSpec, directory: StoragePath, max_failures: int
) -> Any:
    """Call `run_on_worker` with Ray Train, which resumes from the last checkpoint if a worker dies."""
    with pause_garbage_collection():
        import ray.train
        from ray.train.torch import TorchTrainer

    parent_path, _, name = directory.url.removeprefix(S3_PREFIX).rpartition("/")
    filesystem = _to_arrow_filesystem(directory)
    trainer = TorchTrainer(
        lambda: run_on_worker(),
        torch_config=_create_torch_config(spec.world_size),
        scaling_config=ray.train.ScalingConfig(
            num_workers=spec.world_size, use_gpu=bool(spec.gpus), resources_per_worker=spec.resources
        ),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=parent_path,
            storage_filesystem=filesystem,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=1),
            failure_config=ray.train.FailureConfig(  # type: ignore[call-arg]  # mypy sees Train V1's class
                max_failures=max_failures, controller_failure_limit=MAX_WORKER_RETRIES
            ),
        ),
    )
    try:
        outcome = trainer.fit().return_value  # type: ignore[attr-defined]  # Ray types it as Train V1
    except ray.train.WorkerGroupError as error:
        failures = list(error.worker_failures.values())
        if not all(isinstance(failure, WorkerError) for failure in failures):
            raise WorkerLostError(max_failures + 1) from error
        # When one rank runs out of memory, the others fail only because their connection to it breaks.
        outcome = max(failures, key=is_member_failure)
    if isinstance(outcome, WorkerError):
        raise outcome
    return outcome


def _run_on_worker(function_reference: ray.ObjectRef, spec: WorkerSpec, directory: StoragePath) -> Any:
    try:
        check_marker(directory)
        with pause_garbage_collection():
            configure_worker_process(spec)
            train_function = ray.get(function_reference)
        start_time = time.monotonic()
        return train_function(), ray.get_runtime_context().get_node_id(), time.monotonic() - start_time
    except Exception as error:
        failure = WorkerError(error, traceback.format_exc())
        if spec.world_size > 1:  # the other ranks are waiting for this one, so Ray Train must stop them
            raise failure from None
        return failure  # Ray Train would retry a raised exception, which would only happen again


def _create_torch_config(world_size: int) -> Any:
    """Skip the process group for a single worker: torch would open its port on all network interfaces.

    Without a `TorchConfig` to unpickle, Ray Train's controller also starts without importing torch.
    """
    from ray.train import BackendConfig
    from ray.train.torch import TorchConfig

    class SingleWorkerConfig(BackendConfig):
        backend = "none"  # `TorchTrainer` reads this attribute

    return TorchConfig() if world_size > 1 else SingleWorkerConfig()


def _to_arrow_filesystem(directory: StoragePath) -> Any:
    """Give Ray Train the storage's own S3 client, with its endpoint and retries. A disk needs none."""
    from pyarrow import fs

    return None if directory.is_local else fs.PyFileSystem(fs.FSSpecHandler(directory.filesystem))
