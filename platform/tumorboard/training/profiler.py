"""Measures the time and memory that a member needs on this machine, using a few synthetic images."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch

from tumorboard.config.architecture import Architecture
from tumorboard.config.members import AnyMemberConfig, FrozenMemberConfig, TunedMemberConfig
from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.errors import TumorboardError
from tumorboard.models.backbones import FeatureShapes, build_backbone
from tumorboard.models.heads import build_head
from tumorboard.runtimes.backbone_cache import BackboneCache
from tumorboard.runtimes.backends import move_to_device
from tumorboard.runtimes.device import DeviceConfig, detect_device
from tumorboard.runtimes.openvino_runtime import OpenVinoRuntime
from tumorboard.training.batch_size import MIN_BATCH_SIZE, count_saved_bytes
from tumorboard.training.cuda_graphs import WARM_UP_STEP_COUNT
from tumorboard.training.feature_store import FeatureStore
from tumorboard.training.fine_tuning import prepare_task
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.heads import create_head_trainer
from tumorboard.training.image_source import ImageSource
from tumorboard.training.loop import create_train_step

BUILD_SECONDS = 0.3  # to construct a backbone's modules
WEIGHT_BYTES_PER_SECOND = 2e8  # to read or write a backbone
COMPILE_TO_LOAD_RATIO = 6
OVERHEAD_FACTOR = 1.1  # over the best timing, since a full pass also resizes, reads and writes
WEIGHT_COPY_COUNT = 4  # in memory at once, such as weights, gradients and two optimizer moments
BYTES_PER_FEATURE = 2  # bfloat16


@dataclass(frozen=True)
class Profile:
    """A member's costs in seconds and bytes at its largest size. The field names are stored in plan.json.

    All but `load` grow with the number of pixels.
    """

    load: float  # to make the backbone ready to run
    backbone: float  # per image, in a batch
    head: float  # per image, for one fold's head
    training: float  # per image and fold, at the minimum epoch count
    most_training: float  # the same at the maximum epoch count
    feature_bytes: int  # per image, in the cache
    working_bytes: int  # of memory while the network runs
    latency: float = 0  # of the backbone for a single image
    compiling: float = 0  # to compile the backbone for a size other than the profiled one


@dataclass(frozen=True)
class _BackboneProfile:
    load_seconds: float
    compile_seconds: float
    seconds_per_image: float
    latency_seconds: float
    weight_bytes: int
    features: FeatureStore  # of the synthetic images


def choose_profiled_size(config: AnyMemberConfig, device_config: DeviceConfig) -> int:
    """On a CPU, the smallest size is quicker to time, and its compiled graph is likelier to be used."""
    return min(config.sizes) if device_config.device == "cpu" else max(config.sizes)


class Profiler:
    """Profiles members on the detected device. Each backbone is timed once, in its fastest runtime."""

    def __init__(self, backbone_cache: BackboneCache, classes: Sequence[str]) -> None:
        self._backbone_cache = backbone_cache
        self._classes = classes
        self._device_config = detect_device()
        self._backbone_profiles: dict[tuple[Architecture, int, DeviceConfig], _BackboneProfile] = {}

    @property
    def _sample_size(self) -> int:
        return 32 if self._device_config.device == "cuda" else max(8, torch.get_num_threads())

    def profile_member(self, config: AnyMemberConfig) -> Profile:
        """Profile `config` at its largest size, or raise TumorboardError if it cannot run at that size."""
        size = max(config.sizes)
        try:
            return self._profile_at_size(config, size)
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:  # timm raises all of these
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise TumorboardError(
                f"{config.architecture} can't run at {size} px: {cause}. Give the member other sizes."
            ) from error

    def _profile_at_size(self, config: AnyMemberConfig, size: int) -> Profile:
        key = (config.architecture, size, self._device_config.adapt_to_member(config))
        if key not in self._backbone_profiles:
            self._backbone_profiles[key] = self._profile_backbone(*key)
        backbone = self._backbone_profiles[key]
        head_seconds = self._time_head_inference(config, backbone.features)
        feature_bytes, working_bytes = 0, WEIGHT_COPY_COUNT * backbone.weight_bytes
        if config.is_fine_tuned:
            epoch_seconds, activation_bytes = self._time_fine_tuning(config, size, backbone.features.shapes)
            min_seconds, max_seconds = (epoch_seconds * epochs for epochs in config.get_epoch_range())
            working_bytes += 2 * activation_bytes
        else:
            min_seconds, max_seconds = self._time_head_training(config, backbone.features)
            feature_bytes = _compute_feature_bytes(config, backbone.features.shapes)
        return Profile(
            load=backbone.load_seconds,
            backbone=backbone.seconds_per_image,
            head=head_seconds,
            training=min_seconds,
            most_training=max_seconds,
            feature_bytes=feature_bytes,
            working_bytes=working_bytes,
            latency=backbone.latency_seconds,
            compiling=backbone.compile_seconds,
        )

    def _profile_backbone(
        self, architecture: Architecture, size: int, device_config: DeviceConfig
    ) -> _BackboneProfile:
        backbone, runtime = self._backbone_cache.get_pretrained(architecture, size, device_config)
        images = generate_sample_pixels(self._sample_size, size, self._backbone_cache.channels)
        features = FeatureStore(tuple(feature_map.bfloat16().cpu() for feature_map in runtime(images)))
        seconds_per_image = device_config.measure_seconds(lambda: runtime(images)) / len(images)
        weight_bytes = sum(parameter.nbytes for parameter in backbone.parameters())
        load_seconds = BUILD_SECONDS + weight_bytes / WEIGHT_BYTES_PER_SECOND
        if isinstance(runtime, OpenVinoRuntime):
            latency_seconds = seconds_per_image * torch.get_num_threads()  # an image runs on one core
            compile_seconds = COMPILE_TO_LOAD_RATIO * load_seconds
        else:  # in torch, a single image takes far longer than its share of a batch
            latency_seconds = device_config.measure_seconds(lambda: runtime(images[:1]), repeats=1)
            compile_seconds = 0.0
        return _BackboneProfile(
            load_seconds=load_seconds,
            compile_seconds=compile_seconds,
            seconds_per_image=OVERHEAD_FACTOR * seconds_per_image,
            latency_seconds=latency_seconds,
            weight_bytes=weight_bytes,
            features=features,
        )

    @torch.no_grad()
    def _time_head_inference(self, config: AnyMemberConfig, features: FeatureStore) -> float:
        """Return the seconds per image."""
        device, indices = self._device_config.device, np.arange(features.image_count)
        head = build_head(config, features.shapes, len(self._classes)).to(device).eval()
        seconds = self._device_config.measure_seconds(lambda: head(features.read_batch(indices, device)))
        return seconds / len(indices)

    def _time_head_training(self, config: FrozenMemberConfig, features: FeatureStore) -> tuple[float, float]:
        """Return the seconds per image, at the minimum and at the maximum epoch count."""
        indices = np.arange(features.image_count)
        data = FoldData(indices, labels=np.zeros_like(indices), groups=indices, classes=self._classes)
        trainer = create_head_trainer(config, features, data, TrainingOptions(0, self._device_config))
        min_seconds, max_seconds = trainer.estimate_seconds_per_image()
        return OVERHEAD_FACTOR * min_seconds, OVERHEAD_FACTOR * max_seconds

    def _time_fine_tuning(
        self, config: TunedMemberConfig, size: int, shapes: FeatureShapes
    ) -> tuple[float, int]:
        """Return the seconds per image and epoch, and the bytes that a batch saves for its backward pass."""
        device_config = self._device_config
        backbone = move_to_device(
            build_backbone(config.architecture, size, self._backbone_cache.cache), device_config
        )
        head = build_head(config, shapes, len(self._classes)).to(device_config.device)
        indices = np.arange(min(config.batch or math.inf, max(MIN_BATCH_SIZE, self._sample_size)))
        pixels = generate_sample_pixels(len(indices), size, 1)
        images = ImageSource(pixels.__getitem__, len(indices), size, device_config)
        data = FoldData(indices, labels=np.zeros_like(indices), groups=indices, classes=self._classes)
        sample_config = config.model_copy(update={"batch": len(indices), "compile": False})
        with ExitStack() as stack:
            task, sample_config = prepare_task(
                stack, sample_config, backbone, head, images, data, device_config
            )
            batch = task.load_batch(indices, np.random.default_rng(0))
            with device_config.autocast():
                saved_bytes = count_saved_bytes(task.compute_loss, batch)
            train_step = create_train_step(task, sample_config, device_config)
            for _ in range(WARM_UP_STEP_COUNT if device_config.device == "cuda" else 0):
                train_step.run(batch, 0)
            seconds = device_config.measure_seconds(lambda: train_step.run(batch, 0), repeats=3)
            train_step.release_memory()
        return seconds / len(indices), saved_bytes * (config.batch or len(indices)) // len(indices)


def _compute_feature_bytes(config: FrozenMemberConfig, shapes: FeatureShapes) -> int:
    """Return the bytes that all views of one image take in the cache."""
    feature_count = sum(shape[-1] if config.caches_pooled_features else math.prod(shape) for shape in shapes)
    return BYTES_PER_FEATURE * config.views * feature_count
