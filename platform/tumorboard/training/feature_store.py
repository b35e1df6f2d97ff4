"""A frozen backbone's feature maps of the training images, computed once and read from the cache."""

import itertools
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tumorboard.models.backbones import FeatureMaps, get_feature_shapes, pool_features
from tumorboard.runtimes.device import DeviceConfig, copy_to_device
from tumorboard.storage.cache import CachedArray, record_usage
from tumorboard.storage.path import StoragePath

INFERENCE_BATCH_SIZE = 32
MIN_SHARD_SIZE = 256  # images
MAX_SHARD_COUNT = 256


class DeadlineExceededError(Exception):
    """The deadline passed before the work produced a usable result."""


@dataclass(frozen=True)
class StoredView:
    """The cached feature maps of one view of the images, in shards that different workers may write.

    Features are stored as bfloat16, since the activations of some transformers overflow float16. A shard is
    an array with one row per image, and a JSON file that is written last and marks the shard as complete.
    """

    features_directory: StoragePath  # shared by all views
    key: str
    image_count: int

    @property
    def directory(self) -> StoragePath:
        return self.features_directory / self.key

    @property
    def shard_size(self) -> int:
        """The number of images per shard, a multiple of the batch size."""
        batch_count = math.ceil(self.image_count / MAX_SHARD_COUNT / INFERENCE_BATCH_SIZE)
        return max(MIN_SHARD_SIZE, batch_count * INFERENCE_BATCH_SIZE)

    @property
    def shards(self) -> range:
        """The indices of all shards."""
        return range(math.ceil(self.image_count / self.shard_size))

    def list_missing_shards(self) -> list[int]:
        """Return the indices of the shards that are not complete."""
        file_names = set(self.directory.list_names())
        return [index for index in self.shards if not {f"{index}.json", f"{index}.npy"} <= file_names]

    def read_embedding_seconds(self) -> float:
        """Return the total seconds that were spent computing the shards."""
        return round(sum(self.directory.read_json(f"{index}.json")["seconds"] for index in self.shards), 2)

    def write_shard(
        self, shard_index: int, compute_features: Callable[[np.ndarray], FeatureMaps], deadline: float
    ) -> None:
        """Compute and store one shard. `compute_features` receives the image indices of each batch.

        Raises:
            DeadlineExceededError: `time.time()` passed `deadline`. Nothing is stored.
        """
        record_usage(self.features_directory, self.key)
        start_time = time.time()
        first_index = shard_index * self.shard_size
        shard_indices = np.arange(first_index, min(first_index + self.shard_size, self.image_count))
        array = CachedArray(self.directory, str(shard_index))
        write_rows = None  # opened after the first batch, which determines the row width
        with ExitStack() as stack:
            for indices in split_into_batches(shard_indices):
                if time.time() > deadline:
                    raise DeadlineExceededError
                feature_maps = compute_features(indices)
                rows = torch.cat([feature_map.bfloat16().flatten(1) for feature_map in feature_maps], 1)
                if write_rows is None:  # NumPy has no bfloat16, so the bits are stored as int16
                    shape = (len(shard_indices), rows.shape[1])
                    write_rows = stack.enter_context(array.open_row_writer(shape, np.int16))
                write_rows(indices[0] - first_index, rows.view(torch.int16).cpu().numpy())
        metadata = {"shapes": get_feature_shapes(feature_maps), "seconds": time.time() - start_time}
        self.directory.write_json(f"{shard_index}.json", metadata)


class ViewReader:
    """Reads a complete `StoredView` from disk on demand, so the features may be larger than memory."""

    def __init__(self, view: StoredView) -> None:
        self.image_count = view.image_count
        self._shard_size = view.shard_size
        self._shapes = view.directory.read_json("0.json")["shapes"]
        self._paths = [view.directory.get_local_path(f"{index}.npy") for index in view.shards]
        # Memory-mapping also verifies that no file is truncated.
        self._data_offsets = [np.load(path, mmap_mode="r").offset for path in self._paths]

    def read(self, indices: np.ndarray) -> FeatureMaps:
        """Return the bfloat16 feature maps of the images at `indices`, on the CPU."""
        feature_maps = [torch.empty((len(indices), *shape), dtype=torch.bfloat16) for shape in self._shapes]
        buffers = [feature_map.view(torch.int16).numpy() for feature_map in feature_maps]
        row_bytes = sum(buffer[0].nbytes for buffer in buffers)
        shard_indices, shard_rows = np.divmod(indices, self._shard_size)
        for shard_index, positions in itertools.groupby(np.argsort(indices), shard_indices.__getitem__):
            with self._paths[shard_index].open("rb") as file:
                for position in positions:
                    file.seek(self._data_offsets[shard_index] + int(shard_rows[position]) * row_bytes)
                    for buffer in buffers:
                        file.readinto(buffer[position])
        return tuple(feature_maps)


class FeatureStore:
    """The feature maps of all views, on disk or in memory. View 0 is the only one without augmentation."""

    def __init__(self, *views: FeatureMaps | ViewReader) -> None:
        self._views = views
        self.view_count = len(views)
        self.image_count = views[0].image_count if isinstance(views[0], ViewReader) else len(views[0][0])
        self.shapes = get_feature_shapes(self.read_batch(np.arange(1), "cpu"))

    @property
    def is_on_gpu(self) -> bool:
        return not isinstance(self._views[0], ViewReader) and self._views[0][0].is_cuda

    def move_to_gpu_if_small(self, device_config: DeviceConfig) -> FeatureStore:
        """Return a store in GPU memory if there is a GPU and all views fit, or else this store."""
        feature_count = self.view_count * self.image_count * sum(map(math.prod, self.shapes))
        if not device_config.can_keep_on_gpu(feature_count * torch.bfloat16.itemsize):
            return self
        batches = split_into_batches(np.arange(self.image_count))

        def read_view(view_index: int) -> FeatureMaps:
            parts = [self.read_batch(indices, "cuda", torch.bfloat16, view_index) for indices in batches]
            return tuple(map(torch.cat, zip(*parts, strict=True)))

        return FeatureStore(*map(read_view, range(self.view_count)))

    def read_batch(
        self, indices: np.ndarray, device: str, dtype: torch.dtype = torch.float32, view_index: int = 0
    ) -> FeatureMaps:
        """Return one view's feature maps of the images at `indices`, on `device`."""
        view = self._views[view_index]
        if isinstance(view, ViewReader):
            feature_maps = view.read(indices)
        else:
            rows = copy_to_device(indices, view[0].device.type)
            feature_maps = tuple(feature_map[rows] for feature_map in view)
        return tuple(copy_to_device(feature_map, device).to(dtype) for feature_map in feature_maps)

    @cached_property
    def pooled(self) -> Tensor:
        """The average-pooled features as [view, image, feature], on the CPU."""
        return torch.stack([self._pool_view(view_index) for view_index in range(self.view_count)])

    def _pool_view(self, view_index: int) -> Tensor:
        batches = split_into_batches(np.arange(self.image_count))
        device = "cuda" if self.is_on_gpu else "cpu"
        return torch.cat(
            [pool_features(self.read_batch(indices, device, view_index=view_index)) for indices in batches]
        ).cpu()


def split_into_batches(indices: np.ndarray) -> list[np.ndarray]:
    """Split `indices` into consecutive batches of at most `INFERENCE_BATCH_SIZE`."""
    starts = range(0, len(indices), INFERENCE_BATCH_SIZE)
    return [indices[start : start + INFERENCE_BATCH_SIZE] for start in starts]
