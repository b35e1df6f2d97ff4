"""Runs stateless steps on long-lived Ray actors, which keep their imports and backbones loaded."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from functools import partial
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from tumorboard.cluster.failures import MAX_WORKER_RETRIES, WorkerLostError
from tumorboard.cluster.worker_process import WORKER_ENVIRONMENT, configure_worker_process
from tumorboard.errors import TumorboardError
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.storage.markers import check_marker
from tumorboard.storage.path import StoragePath

STARTUP_GRACE_SECONDS = 5  # an actor that is not up by then has no free node
WORKER_LOSS_ERRORS = (RayActorError, OutOfMemoryError)

logger = logging.getLogger(__name__)


class StepWorker:
    """The Ray actor. It holds no state that a restart would have to restore."""

    def get_node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def run_step(self, step: Callable[[], Any], spec: WorkerSpec, storage: StoragePath | None) -> Any:
        check_marker(storage)
        configure_worker_process(spec)
        return step()


class WorkerPool:
    """One actor for each worker of `spec`, behind the standard `concurrent.futures` interface.

    Ray schedules the actors and asks the autoscaler for their nodes. One that dies is replaced. An actor
    takes steps whenever it is up, so nodes may join and leave. `ray.util.ActorPool` is not used, because it
    would send steps to an actor whose node is gone and then wait for it forever.

    Args:
        spec: The number and size of the actors.
        record_usage: Called with the node ID, the function's name and the seconds of each finished step.
        log_message: Tells the user about a lost worker.
        storage: The storage that the steps use. A step fails on a node that does not see its marker.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        record_usage: Callable[[str, str, float], None],
        log_message: Callable[[str], None],
        storage: StoragePath | None = None,
    ) -> None:
        self.spec, self._record_usage, self._log_message = spec, record_usage, log_message
        self._storage = storage
        self._start_time = time.monotonic()
        self._executor = ThreadPoolExecutor(spec.count)
        self._stopped: Future[None] = Future()
        self._idle_actors: SimpleQueue[Any] = SimpleQueue()
        self._startups: dict[Any, Future[Any]] = {}  # by actor; done once the actor is up
        options: dict[str, Any] = {
            "num_cpus": spec.cpus,
            "num_gpus": spec.gpus,
            "max_restarts": MAX_WORKER_RETRIES,
            "runtime_env": {"env_vars": WORKER_ENVIRONMENT},
        }
        print(f"Starting {spec.count} step workers with {spec.resources} each.")  # goes to ray.log
        self._actor_class = ray.remote(**options)(StepWorker)
        for _ in range(spec.count):
            self._start_actor()

    @property
    def live_fraction(self) -> float | None:
        """The fraction of the actors that are up, or None while it is too early to tell."""
        if time.monotonic() - self._start_time < STARTUP_GRACE_SECONDS:
            return None
        return sum(startup.done() for startup in list(self._startups.values())) / self.spec.count

    def submit_step[T](self, step: partial[T], progress_directory: StoragePath | None = None) -> Future[T]:
        """Run `step` on the next idle actor. It must be safe to repeat, as it is after a worker's death.

        The count of its workers' deaths starts again whenever a file in `progress_directory` has changed.
        """
        return self._executor.submit(self._run_step, step, progress_directory)

    def stop_workers(self) -> None:
        """Cancel all steps and kill the actors, which frees their resources."""
        self._stopped.set_result(None)
        for _ in range(self.spec.count):
            self._idle_actors.put(None)  # wakes a thread that waits for an actor
        self._executor.shutdown(cancel_futures=True)
        for actor in self._startups:
            ray.kill(actor)

    def _run_step[T](self, step: partial[T], progress_directory: StoragePath | None) -> T:
        death_count, known_files = 0, set[object]()
        while death_count <= MAX_WORKER_RETRIES:
            actor, node_id = self._acquire_actor()
            start_time = time.monotonic()
            try:
                result = self._wait_for_result(actor.run_step.remote(step, self.spec, self._storage))
            except WORKER_LOSS_ERRORS as error:
                self._handle_worker_loss(actor, error)
                files = progress_directory.list_files() if progress_directory else []
                complete_files = {file for file in files if not file.key.startswith(".")}
                death_count = 1 if complete_files - known_files else death_count + 1
                known_files |= complete_files
                continue
            except Exception:
                self._idle_actors.put(actor)
                raise
            self._idle_actors.put(actor)
            self._record_usage(node_id, step.func.__name__, time.monotonic() - start_time)
            return result
        raise WorkerLostError(death_count)

    def _acquire_actor(self) -> tuple[Any, str]:
        """Wait for an actor that answers. One that died while it was idle does not count against a step."""
        while (actor := self._idle_actors.get()) is not None:
            if error := self._startups[actor].exception():  # as when a node lacks a dependency
                self._idle_actors.put(actor)
                if isinstance(error, RayActorError) and not error.actor_init_failed:
                    raise TumorboardError(
                        f"A worker died {MAX_WORKER_RETRIES + 1} times while it started. Check that its node "
                        f"has free memory and can import tumorboard. {str(error).strip().splitlines()[-1]}"
                    ) from error
                raise error
            try:
                return actor, self._wait_for_result(actor.get_node_id.remote())
            except WORKER_LOSS_ERRORS as error:
                self._handle_worker_loss(actor, error)
        raise CancelledError

    def _handle_worker_loss(self, actor: Any, error: Exception) -> None:
        logger.error("%s", error)
        self._log_message(
            "A worker was lost. Its step continues from the last checkpoint on the next free one."
        )
        ray.kill(actor)  # a new actor may restart as often as this one could at first
        del self._startups[actor]
        self._start_actor()

    def _start_actor(self) -> None:
        actor: Any = self._actor_class.remote()
        startup = self._startups[actor] = actor.get_node_id.options(max_task_retries=-1).remote().future()
        startup.add_done_callback(lambda _: self._idle_actors.put(actor))

    def _wait_for_result(self, reference: ray.ObjectRef) -> Any:
        """Wait as `ray.get` does, but also end when the pool stops, even if Ray itself has died."""
        future = reference.future()
        wait([future, self._stopped], return_when=FIRST_COMPLETED)
        if self._stopped.done():
            raise CancelledError
        return future.result()
