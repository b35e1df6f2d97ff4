"""Records which models have been scored on each test set, because repeated use makes a score optimistic.

The records are stored beside the runs, so they remain when a run is deleted.
"""

import re
from collections.abc import Iterable

from tumorboard.storage.cache import compute_digest
from tumorboard.storage.path import StoragePath

USAGE_DIRECTORY = "@scored"  # a run's name cannot contain "@"


def compute_test_set_key(image_hashes: Iterable[str]) -> str:
    """Return a key that depends only on the test images' content, not on their paths or the training set."""
    return compute_digest(sorted(set(image_hashes)))


def record_test_set_use(storage: StoragePath, test_set_key: str, model_name: str) -> None:
    """Record that a model was scored. Scoring it again reveals nothing new, and so counts once."""
    filename = re.sub(r"[^\w.@-]", "_", model_name)  # the name comes from a file, and must not act as a path
    (storage / USAGE_DIRECTORY / test_set_key).write_bytes(filename, b"")


def list_scored_models(storage: StoragePath, test_set_key: str) -> list[str]:
    """Return the names of the models that a search or an evaluation has scored on the test set."""
    return (storage / USAGE_DIRECTORY / test_set_key).list_names()
