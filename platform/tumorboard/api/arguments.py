"""Converts the arguments that several API functions accept."""

from __future__ import annotations  # so that inspect.signature works without the typing-only imports

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tumorboard.errors import TumorboardError

if TYPE_CHECKING:
    from tumorboard.runs.leaderboard import SearchResult
    from tumorboard.runs.run import ModelLocation

Location = str | os.PathLike[str]


def list_sources(data: Location | Sequence[Location]) -> list[str]:
    sources = [data] if isinstance(data, str | os.PathLike) else data
    if not sources:
        raise TumorboardError("data is an empty list. A search takes None for generated phantoms.")
    return [os.fspath(source) for source in sources]


def find_model_location(model: Location | SearchResult, storage: Location | None) -> ModelLocation:
    from tumorboard.runs.run import locate_model
    from tumorboard.storage.path import open_storage

    return locate_model(open_storage(storage), to_location(model))


def choose_storage(run: Location | SearchResult, storage: Location | None) -> Location | None:
    return storage if storage or isinstance(run, str | os.PathLike) else run.run.storage.url


def to_location(run: Location | SearchResult) -> str:
    return os.fspath(run) if isinstance(run, str | os.PathLike) else run.run.directory.url
