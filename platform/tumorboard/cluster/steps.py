"""The stateless steps that run on workers. Each takes storage paths, and is safe to repeat."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd
import psutil
import torch

from tumorboard.config.members import AnyMemberConfig
from tumorboard.data.dataset import PixelArrays
from tumorboard.inference.member_runner import MemberRunner
from tumorboard.inference.outputs import MemberOutputs
from tumorboard.models.member import list_saved_members, load_members
from tumorboard.planning.best_case import estimate_best_profile, measure_peak_flops
from tumorboard.planning.cost_model import scale_profile
from tumorboard.runs.run import Run, get_out_of_fold_file
from tumorboard.runtimes.backbone_cache import BackboneCache
from tumorboard.runtimes.device import DeviceConfig, detect_device
from tumorboard.storage.path import StoragePath
from tumorboard.training.checkpoints import CheckpointStore
from tumorboard.training.folds import MemberInProgress
from tumorboard.training.member_trainer import MemberTrainer
from tumorboard.training.profiler import Profile, Profiler, choose_profiled_size
from tumorboard.training.training_set import TrainingSet, get_stored_views

START_TIME_FILE = ".start_time.json"  # in the run's work directory; the driver keeps it current

# These live as long as the worker's process, so consecutive steps reuse its loaded backbones and features.
_get_backbone_cache = lru_cache(1)(BackboneCache)
_get_profiler = lru_cache(1)(Profiler)
_trainers: dict[Run, MemberTrainer] = {}


@dataclass(frozen=True)
class TrainingContext:
    """What a worker needs to train any member of `run`."""

    run: Run
    data: TrainingSet
    seed: int
    device_config: DeviceConfig

    @property
    def trainer(self) -> MemberTrainer:
        """This process's trainer for the run."""
        if self.run not in _trainers:
            channel_count = self.data.pixels.images.open_rows().shape[-1]
            backbone_cache = _get_backbone_cache(self.run.cache_directory, channel_count)
            _trainers[self.run] = MemberTrainer(self.data, backbone_cache, self.seed, self.device_config)
        return _trainers[self.run]

    def to_timestamp(self, deadline: float) -> float:
        """Convert a `deadline` in elapsed seconds of the budget to a `time.time()` value.

        The budget's start time is read from the storage, because it moves while a step waits for a node.
        """
        return (
            deadline
            if math.isinf(deadline)
            else self.run.work_directory.read_json(START_TIME_FILE) + deadline
        )


@dataclass(frozen=True)
class WorkerSurvey:
    """One worker's device, its free memory in bytes, and each member's profile in the best case."""

    best_profiles: dict[str, Profile]
    device_config: DeviceConfig
    free_memory: int
    free_device_memory: int


def survey_worker(members: Mapping[str, AnyMemberConfig]) -> WorkerSurvey:
    """Measure this worker's peak speed and its memory. It needs no weights of `members`."""
    device_config = detect_device()
    peak_flops = measure_peak_flops(device_config)
    profiles = {
        name: estimate_best_profile(config, peak_flops, device_config) for name, config in members.items()
    }
    return WorkerSurvey(
        profiles, device_config, psutil.virtual_memory().available, device_config.get_free_memory()
    )


def load_backbone(run: Run, config: AnyMemberConfig, channel_count: int) -> None:
    """Build and compile the backbone of `config` ahead of its first use."""
    backbone_cache = _get_backbone_cache(run.cache_directory, channel_count)
    device_config = detect_device().adapt_to_member(config)
    backbone_cache.get_pretrained(
        config.architecture, choose_profiled_size(config, device_config), device_config
    )


def profile_member(
    run: Run, config: AnyMemberConfig, classes: tuple[str, ...], channel_count: int
) -> Profile:
    """Time `config` on this worker, on a few generated images, and scale the result to its largest size."""
    profiler = _get_profiler(_get_backbone_cache(run.cache_directory, channel_count), classes)
    try:
        size = choose_profiled_size(config, detect_device())
        profile = profiler.profile_member(config.model_copy(update={"sizes": (size,)}))
        return scale_profile(profile, (max(config.sizes) / size) ** 2)
    finally:
        torch.cuda.empty_cache()  # other workers share the GPU


def embed_shard(
    context: TrainingContext,
    config: AnyMemberConfig,
    size: int,
    view_index: int,
    shard_index: int,
    deadline: float,
) -> tuple[int, float]:
    """Cache one shard of a frozen backbone's features, and return its image count and its seconds.

    `deadline` is in elapsed seconds of the budget.
    """
    data, cache = context.data, context.run.cache_directory
    context.trainer.embed_shard(config, size, view_index, shard_index, context.to_timestamp(deadline))
    views = get_stored_views(data.pixels, data.rows, config, size, context.device_config, cache)
    view = list(views.values())[view_index]
    image_count = min(view.shard_size, view.image_count - shard_index * view.shard_size)
    return image_count, view.directory.read_json(f"{shard_index}.json")["seconds"]


def train_fold(
    context: TrainingContext,
    member: MemberInProgress,
    fold_index: int,
    deadline: float,
    remaining_rounds: int,
    checkpoint_store: CheckpointStore | None = None,
) -> None:
    """Train one fold unless it is finished, in 1 / `remaining_rounds` of the time until `deadline`."""
    if fold_index in member.list_missing_folds(context.data.fold_count):
        fold_seconds = (context.to_timestamp(deadline) - time.time()) / remaining_rounds
        context.trainer.train_fold(member, fold_index, time.time() + fold_seconds, checkpoint_store)


def save_member(context: TrainingContext, member_in_progress: MemberInProgress) -> None:
    """Combine the finished folds, and store the member and its out-of-fold probabilities in the run."""
    directory, data = context.run.directory, context.data
    if member_in_progress.name not in list_saved_members(directory):
        member, probabilities = context.trainer.assemble_member(member_in_progress)
        table = pd.DataFrame({"row": data.rows[data.is_validated], "probabilities": list(probabilities)})
        directory.write_table(get_out_of_fold_file(member.name), table)
        member.save(directory)


def predict_images(
    cache_directory: StoragePath,
    pixels: PixelArrays,
    members_directory: StoragePath,
    member_names: Sequence[str],
    rows: np.ndarray,
    measure_latency: bool,
) -> tuple[MemberOutputs, dict[str, dict[str, float]]]:
    """Run members from their saved files on `rows` of `pixels`, and optionally time them in milliseconds."""
    images = pixels.images.open_rows()
    channel_count = images.shape[-1]
    backbone_cache = _get_backbone_cache(cache_directory, channel_count)
    members = load_members(members_directory, member_names)
    runner = MemberRunner(members, channel_count, cache_directory, backbone_cache)
    return runner(images, rows), runner.measure_latencies(images[rows[:1]][0]) if measure_latency else {}
