"""The images that members are trained on, and the cache locations of their frozen features."""

import hashlib
from dataclasses import dataclass

import numpy as np

from tumorboard.config.members import MemberConfig
from tumorboard.data.dataset import PixelArrays
from tumorboard.models.backbones import FEATURES_VERSION
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.storage.cache import compute_digest
from tumorboard.storage.path import StoragePath
from tumorboard.training.feature_store import StoredView


@dataclass(frozen=True)
class TrainingSet:
    """All images outside the test set. `rows` indexes `pixels`, and the other arrays align with `rows`."""

    pixels: PixelArrays
    rows: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    folds: np.ndarray  # the fold that holds each image out; -1 for the training side of a single hold-out
    classes: tuple[str, ...]
    studies: np.ndarray | None = None  # a study index per image, if labels apply to whole studies
    teacher_probabilities: np.ndarray | None = None  # [image, class], for distillation

    @property
    def fold_count(self) -> int:
        return int(self.folds.max()) + 1

    @property
    def is_validated(self) -> np.ndarray:
        """The mask of the images that receive an out-of-fold prediction."""
        return self.folds >= 0


def get_stored_views(
    pixels: PixelArrays,
    rows: np.ndarray,
    config: MemberConfig,
    size: int,
    device_config: DeviceConfig,
    cache: StoragePath,
) -> dict[str, StoredView]:
    """Return the cache location of each view of `config`, by view key. A fine-tuned member has no views."""
    rows_hash = hashlib.sha256(rows.astype("<i8").data).hexdigest()
    views = {}
    for view_key in config.list_view_keys():
        key = compute_digest(
            FEATURES_VERSION, pixels.images.key, rows_hash, view_key, size, str(device_config)
        )
        views[view_key] = StoredView(cache / "features", key, len(rows))
    return views
