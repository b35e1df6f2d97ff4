"""Runs work in a thread pool or on other nodes, and reports all unreadable files in one error."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from tumorboard.errors import TumorboardError, format_list

MAX_THREADS = 16  # limits memory, because each thread may hold a decoded volume

# Calls each task, possibly on another node, and returns the results in order. It takes the tasks lazily.
TaskMapper = Callable[[Iterable[partial[Any]]], Iterable[Any]]


def run_tasks[Result](tasks: Iterable[partial[Result]], map_tasks: TaskMapper | None) -> Iterator[Result]:
    """Yield the results of `tasks` from `map_tasks` or, if that is None, from calls in this thread."""
    return iter(map_tasks(tasks)) if map_tasks else (task() for task in tasks)


def map_capturing_errors[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result | TumorboardError]:
    """Return `function(item)` for each item in order, or the `TumorboardError` that the call raised."""

    def call_function(item: Item) -> Result | TumorboardError:
        try:
            return function(item)
        except TumorboardError as error:
            return error.with_traceback(None)  # the traceback's frames would keep pixel arrays alive

    items = list(items)
    if len(items) == 1:
        return [call_function(items[0])]
    # Freeing a block of this size raises glibc's dynamic mmap threshold, so that smaller blocks are reused.
    # Otherwise page faults on each image's temporary arrays take 40% of the time.
    np.empty(30 * 2**20, np.uint8)
    with ThreadPoolExecutor(min((os.cpu_count() or 1) + 1, MAX_THREADS)) as pool:
        return list(pool.map(call_function, items))


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `function(item)` for each item in order, or raise one error that lists all failed items."""
    results = map_capturing_errors(function, items)
    raise_read_errors([str(result) for result in results if isinstance(result, TumorboardError)])
    return [result for result in results if not isinstance(result, TumorboardError)]


def raise_read_errors(messages: Sequence[str], advice: str = "") -> None:
    """Raise one `TumorboardError` with all `messages`, followed by `advice`. Do nothing if there are none."""
    if not messages:
        return
    summary = messages[0]
    if len(messages) > 1:
        summary = f"{len(messages)} images can't be used:{format_list(messages, max_count=len(messages))}"
    raise TumorboardError(f"{summary}\n{advice}".strip())
