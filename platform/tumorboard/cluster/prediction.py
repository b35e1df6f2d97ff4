"""Classifies batches of cases on a running Ray cluster, whose nodes need no access to the files."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import ray

from tumorboard.cluster.failures import WorkerLostError, get_root_cause, summarize_error
from tumorboard.cluster.nodes import find_free_workers
from tumorboard.cluster.session import has_cluster_address, open_ray_session
from tumorboard.cluster.worker_pool import WorkerPool
from tumorboard.data.cases import Case
from tumorboard.data.decoder import open_source
from tumorboard.errors import TumorboardError, format_count
from tumorboard.inference.ensemble import Ensemble
from tumorboard.inference.predictions import PredictionResult
from tumorboard.runs.loaded_model import Model
from tumorboard.storage.path import StoragePath

BATCHES_PER_WORKER = 2  # that are submitted at a time; bounds the file contents in memory

BatchOutput = tuple[list[PredictionResult], list[str]]  # the results and the error messages


@dataclass(frozen=True)
class PredictionPool:
    """Workers that each load the model in `model_files` once."""

    workers: WorkerPool
    model_files: ray.ObjectRef  # the content of each file of the model directory, by key

    def classify_batches(
        self, batches: Iterable[Sequence[Case]], errors: list[str]
    ) -> Iterator[list[PredictionResult]]:
        """Yield each batch's results in order. `errors` receives a message for each unreadable file."""
        pending: deque[tuple[Future[BatchOutput], dict[str, str]]] = deque()

        def collect_oldest() -> list[PredictionResult]:
            future, read_errors = pending.popleft()
            results, worker_errors = future.result()
            errors.extend(read_errors.values())
            errors.extend(error for error in worker_errors if not error.startswith(tuple(read_errors)))
            return results

        for batch in batches:
            cases, read_errors = _embed_files(batch)
            future = self.workers.submit_step(partial(classify_batch, self.model_files, cases))
            pending.append((future, read_errors))
            if len(pending) >= BATCHES_PER_WORKER * self.workers.spec.count:
                yield collect_oldest()
        while pending:
            yield collect_oldest()


@contextmanager
def open_prediction_pool(
    model: Model, batch_count: int, log_message: Callable[[str], None]
) -> Iterator[PredictionPool | None]:
    """Yield a pool on the cluster at RAY_ADDRESS, or None without one, or if it is busy or of no use."""
    if batch_count < 2 or not has_cluster_address():
        yield None
        return
    with ExitStack() as stack:
        stack.enter_context(open_ray_session(stack.enter_context(tempfile.TemporaryFile("w"))))
        if not (spec := find_free_workers()):
            log_message("The cluster has no free node, so this machine predicts.")
            yield None
            return
        spec = replace(spec, count=min(spec.count, batch_count))
        log_message(f"Predicting on {format_count(spec.count, 'worker')}.")
        directory = model.ensemble.directory
        model_files = ray.put({file.key: directory.read_bytes(file.key) for file in directory.list_files()})
        workers = WorkerPool(spec, lambda *_: None, log_message)
        stack.callback(workers.stop_workers)
        try:
            yield PredictionPool(workers, model_files)
        except (ray.exceptions.RayError, WorkerLostError) as error:
            cause = get_root_cause(error)
            raise TumorboardError(
                f"The prediction stopped, because a Ray worker raised {type(cause).__name__}: "
                f"{summarize_error(cause)}"
            ) from error


def classify_batch(model_files: ray.ObjectRef, cases: Sequence[Case]) -> BatchOutput:
    """Classify `cases` on a worker."""
    errors: list[str] = []
    return list(_load_model(model_files).classify_cases(cases, errors)), errors


@cache
def _load_model(model_files: ray.ObjectRef) -> Model:
    with tempfile.TemporaryDirectory(prefix="tumorboard-model-") as path:
        directory = StoragePath.from_location(path)
        for key, content in ray.get(model_files).items():
            directory.write_bytes(key, content)
        return Model(Ensemble.load(directory))


def _embed_files(cases: Sequence[Case]) -> tuple[list[Case], dict[str, str]]:
    """Return `cases` with contents in place of paths, and an error message by name for each unreadable file.

    Such a file gets empty content, so that the worker treats its study as incomplete.
    """
    read_errors = {}

    @cache
    def read_content(source: Path | bytes, name: str) -> bytes:
        try:
            with open_source(source, name) as file:
                return file.read()
        except TumorboardError as error:
            read_errors[f"{name} "] = str(error)
            return b""

    return [case.map_sources(read_content) for case in cases], read_errors
