"""Iterates over training batches in a seeded order, and prefetches them in threads for a GPU."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from tumorboard.runtimes.device import DeviceConfig
from tumorboard.training.distributed import get_rank, get_world_size
from tumorboard.training.fold_data import TrainingOptions

# Maps image indices to the input of the loss. It must be thread-safe and use only the given generator.
BatchLoader = Callable[[np.ndarray, np.random.Generator], Any]


def iter_batches(
    load_batch: BatchLoader,
    train_indices: np.ndarray,
    batch_size: int,
    steps: range,
    options: TrainingOptions,
    prefetches: bool,
) -> Generator[Any]:
    """Yield this rank's shard of the batch of each step in `steps`.

    A batch depends only on the seed, the step and the rank, so a resumed run receives the same batches.
    """
    rank, world_size = get_rank(), get_world_size()
    index_batches = _iter_shuffled_indices(train_indices, batch_size, options.seed)
    loaders = (
        partial(load_batch, indices[rank::world_size], np.random.default_rng([options.seed, step, rank]))
        for step, indices in itertools.islice(enumerate(index_batches), steps.start, steps.stop)
    )
    if prefetches and options.device_config.loader_thread_count:
        yield from _prefetch_batches(loaders, options.device_config)
    else:
        yield from (load() for load in loaders)


def _iter_shuffled_indices(indices: np.ndarray, batch_size: int, seed: int) -> Iterator[np.ndarray]:
    """Yield full batches endlessly from consecutive permutations of `indices`."""
    generator = np.random.default_rng(seed)
    pending = np.empty(0, np.int64)
    while True:
        while len(pending) < batch_size:
            pending = np.concatenate([pending, generator.permutation(indices)])
        yield pending[:batch_size]
        pending = pending[batch_size:]


def _prefetch_batches(loaders: Iterable[Callable[[], Any]], device_config: DeviceConfig) -> Iterator[Any]:
    """Call `loaders` in a thread pool, two per thread in advance, and yield their results in order."""
    thread_count = device_config.loader_thread_count
    initializer = None
    if device_config.device == "cuda":  # the current GPU is thread-local
        initializer = partial(torch.cuda.set_device, torch.cuda.current_device())
    futures = deque[Future[Any]]()
    with ThreadPoolExecutor(thread_count, initializer=initializer) as executor:
        for load in loaders:
            futures.append(executor.submit(load))
            if len(futures) > 2 * thread_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
