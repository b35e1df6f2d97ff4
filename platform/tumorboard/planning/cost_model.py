"""Predicts a member's time, memory and latency from its profile and from the observed throughput."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tumorboard.config.members import AnyMemberConfig
from tumorboard.planning.throughput import Throughput, WorkKind
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.training.batch_size import get_useful_batch_size
from tumorboard.training.profiler import Profile

USABLE_MEMORY_FRACTION = 0.7
GPU_WARM_UP_SECONDS = 2  # in each fine-tuned fold, to select kernels and capture CUDA graphs
LATENCY_TIMING_SECONDS = 0.3  # for each backbone of a saved member
MIN_HEAD_COST_SIZE = 100  # pixels; below it, the fixed cost of each step dominates the training of a head
MIN_IMAGES_PER_DDP_WORKER = 8  # of each batch
MAX_WORLD_SIZE = 8  # when the plan chooses it


@dataclass(frozen=True)
class MemberCost:
    """The predicted seconds of one member at one image size and one training length.

    Attributes:
        member: The member's name.
        size: The image size in pixels.
        test_load_seconds: Loading its backbones on a worker that predicts test images.
        test_seconds: Predicting the test images, with all workers in use.
        setup_seconds: Loading a frozen backbone and embedding the training images, with all workers in use.
        fold_indices: The folds that are still to be trained. It is empty only for a finished member.
        min_fold_seconds: One fold at `min_epochs`, on one whole device.
        max_fold_seconds: The same at `epochs`.
        idle_seconds: The part of a fold in which its device waits, as while weights are read and written.
        save_seconds: Combining the folds and storing the member.
        device_memory_fraction: The fraction of one device's usable memory that training takes.
        max_world_size: The number of DDP workers that one fold can use.
        epoch_fraction: The planned training length, from 0 for `min_epochs` to 1 for `epochs`.
    """

    member: str
    size: int
    test_load_seconds: float = 0
    test_seconds: float = 0
    setup_seconds: float = 0
    fold_indices: tuple[int, ...] = ()
    min_fold_seconds: float = 0
    max_fold_seconds: float = 0
    idle_seconds: float = 0
    save_seconds: float = 0
    device_memory_fraction: float = 0
    max_world_size: int = 1
    epoch_fraction: float = 0

    @property
    def fold_seconds(self) -> float:
        """One fold at the planned training length, on one whole device."""
        return self.min_fold_seconds + self.epoch_fraction * (self.max_fold_seconds - self.min_fold_seconds)

    @property
    def work_seconds(self) -> float:
        """The setup and all folds, one after another. It measures the member's share of the budget."""
        return self.setup_seconds + len(self.fold_indices) * self.fold_seconds


@dataclass(frozen=True)
class CostModel:
    """Everything that is known about the members, the data and the hardware.

    Attributes:
        members: The member configs by name, in order of priority.
        profiles: Each member's measurements at its largest size.
        train_image_count: The number of images outside the test set.
        test_image_count: The number of test images.
        fold_count: The number of validation folds; 1 means a single hold-out.
        free_memory: The bytes of RAM that are available for features.
        free_device_memory: The bytes that are available for a network and its activations.
        workers: One worker for each available GPU or, without GPUs, for each node.
        requested_world_size: The `resources.ddp` setting.
        holdout_fraction: The fraction of training images in a single hold-out.
        max_latency_seconds: The limit for predicting one image.
        train_start_seconds: The time to start Ray Train runs, which all fine-tuned members share.
        tune_start_seconds: The time to start Ray Tune and its workers.
        pool_start_seconds: The time to start the worker pool again for the test predictions. A single Ray
            Train worker makes them itself.
        finished_sizes: The image size of each member that needs no more planning: it is trained or running.
        tested: The members that have already predicted the test images.
        started: The image size and the missing folds of each partly trained member.
        cached_fractions: The fraction of features that are cached, by view key and image size.
        throughput: The speeds that were observed since profiling.
        unshared: The members that ran out of memory while they shared a GPU.
        uses_fallback: Whether the first member was made cheaper than the space defines it.
    """

    members: Mapping[str, AnyMemberConfig]
    profiles: Mapping[str, Profile]
    train_image_count: int
    test_image_count: int
    fold_count: int
    free_memory: int
    free_device_memory: int
    workers: WorkerSpec = WorkerSpec(1, 1, 0, 0)  # noqa: RUF009  # it is immutable
    requested_world_size: int | None = None
    holdout_fraction: float = 0.2
    max_latency_seconds: float = math.inf
    train_start_seconds: float = 0
    tune_start_seconds: float = 0
    pool_start_seconds: float = 0
    finished_sizes: Mapping[str, int] = field(default_factory=dict)
    tested: frozenset[str] = frozenset()
    started: Mapping[str, tuple[int, tuple[int, ...]]] = field(default_factory=dict)
    cached_fractions: Mapping[tuple[str, int], float] = field(default_factory=dict)
    throughput: Throughput = field(default_factory=Throughput)
    unshared: frozenset[str] = frozenset()
    uses_fallback: bool = False

    def estimate_cost(self, member: str, size: int, earlier: Collection[MemberCost] = ()) -> MemberCost:
        """Estimate `member` at `size`. It reuses the backbones and features of the `earlier` members."""
        if member in self.tested:
            return MemberCost(member, size)
        config, profile = self.members[member], self.profiles[member]
        scale, worker_count = self._get_pixel_ratio(member, size), self.workers.count
        head_seconds = profile.head * scale
        backbone_seconds = self.estimate_backbone_seconds(member, size)
        is_shared = size in self.get_shared_sizes(member, [c for c in earlier if c.member not in self.tested])
        backbone_count = self.fold_count if config.is_fine_tuned else int(not is_shared)
        test_load_seconds = backbone_count * (profile.load + LATENCY_TIMING_SECONDS * bool(profile.load))
        test_image_seconds = backbone_count * backbone_seconds + self.fold_count * head_seconds
        test_seconds = self.test_image_count * test_image_seconds / worker_count
        if member in self.finished_sizes:
            return MemberCost(member, size, test_load_seconds, test_seconds)

        validation_fraction = 1 / self.fold_count if self.fold_count > 1 else self.holdout_fraction
        validation_count = self.train_image_count * validation_fraction
        training_count = self.train_image_count - validation_count
        setup_seconds, idle_seconds, max_world_size = 0.0, 0.0, 1
        if config.is_fine_tuned:
            idle_seconds = 2 * profile.load + GPU_WARM_UP_SECONDS * bool(self.workers.gpus)
            fixed_seconds = idle_seconds + validation_count * (backbone_seconds + head_seconds)
            max_world_size = (
                config.batch or get_useful_batch_size(training_count)
            ) // MIN_IMAGES_PER_DDP_WORKER
            training_slowdown = self.get_slowdown("fine_tuning")
        else:
            uncached_count = self._count_uncached_images(member, size, earlier)
            setup_seconds = backbone_count * profile.load + uncached_count * backbone_seconds / worker_count
            # For profiling, a CPU compiled only the smallest size that the space gives the member.
            is_compiled = member in self.started or (size == min(config.sizes) and not self.uses_fallback)
            if uncached_count and not is_compiled:
                setup_seconds += profile.compiling
            fixed_seconds = validation_count * head_seconds
            training_slowdown = self.get_slowdown("heads")
            if self.fold_count == 1 and config.refit:
                training_count += self.train_image_count
        training_scale = self._get_training_scale(member, size)
        image_factor = training_count * training_scale * training_slowdown
        all_folds = tuple(range(self.fold_count))
        usable_bytes = max(USABLE_MEMORY_FRACTION * self.free_device_memory, 1)
        memory_fraction = profile.working_bytes * scale / usable_bytes
        # A member whose folds are all finished still needs one task, which saves it.
        missing_folds = self.started[member][1] if member in self.started else all_folds
        return MemberCost(
            member,
            size,
            test_load_seconds,
            test_seconds,
            setup_seconds,
            fold_indices=missing_folds or (0,),
            min_fold_seconds=fixed_seconds + image_factor * profile.training if missing_folds else 0,
            max_fold_seconds=fixed_seconds + image_factor * profile.most_training if missing_folds else 0,
            idle_seconds=idle_seconds if missing_folds else 0,
            save_seconds=backbone_count * profile.load,
            device_memory_fraction=max(memory_fraction, member in self.unshared),
            max_world_size=min(max(max_world_size, 1), MAX_WORLD_SIZE),
        )

    def estimate_backbone_seconds(self, member: str, size: int) -> float:
        """Estimate the seconds in which the backbone of `member` processes one image of a batch."""
        config = self.members[member]
        slowdown = self.get_slowdown("fine_tuning" if config.is_fine_tuned else "embedding")
        pass_count = 2 if config.is_fine_tuned and config.flip_averaging else 1
        return self.profiles[member].backbone * self._get_pixel_ratio(member, size) * slowdown * pass_count

    def predict_profiled_seconds(self, member: str, size: int, fold_epochs: Sequence[float]) -> float:
        """Return what the profile alone predicts for folds of `member` that trained for `fold_epochs`."""
        profiled = replace(self, throughput=Throughput(), finished_sizes={}, tested=frozenset(), started={})
        profile, config = self.profiles[member], self.members[member]
        scale = sum(fold_epochs) / len(fold_epochs) / getattr(config, "epochs", max(fold_epochs))
        profiles = {member: replace(profile, training=scale * profile.most_training)}
        cost = replace(profiled, profiles=profiles).estimate_cost(member, size)
        return len(fold_epochs) * (cost.min_fold_seconds - cost.idle_seconds / 2)  # saving is not timed

    def get_slowdown(self, kind: WorkKind) -> float:
        """Return the ratio of observed to profiled time for `kind`.

        On a CPU, slow embedding usually means that other processes compete for the cores. So it also applies
        to the kinds of work that have not been observed yet.
        """
        if kind in self.throughput.totals or self.workers.gpus:
            return self.throughput.get_slowdown(kind)
        return max(self.throughput.get_slowdown("embedding"), 1)

    def is_within_latency(self, cost: MemberCost) -> bool:
        """Check `max_latency_seconds`. A fine-tuned member runs one backbone for each fold."""
        backbone_count = self.fold_count if self.members[cost.member].is_fine_tuned else 1
        latency = self.profiles[cost.member].latency * self._get_pixel_ratio(cost.member, cost.size)
        return latency * backbone_count <= self.max_latency_seconds

    def is_within_memory(self, cost: MemberCost) -> bool:
        """Check both memories. Only the smallest size may stream its features from disk, which is slow."""
        image_bytes = self.profiles[cost.member].feature_bytes * self._get_pixel_ratio(cost.member, cost.size)
        features_fit = image_bytes * self.train_image_count <= USABLE_MEMORY_FRACTION * self.free_memory
        is_smallest = cost.size == min(self.members[cost.member].sizes) or cost.member in self.started
        return (features_fit or is_smallest) and cost.device_memory_fraction <= 1

    def get_backbone_id(self, member: str) -> object:
        """Return a value that is equal for members that can share one frozen backbone."""
        config = self.members[member]
        return member if config.is_fine_tuned else config.architecture

    def get_shared_sizes(self, member: str, earlier: Collection[MemberCost]) -> set[int]:
        """Return the sizes at which the `earlier` members already run the backbone of `member`."""
        backbone_id = self.get_backbone_id(member)
        return {cost.size for cost in earlier if self.get_backbone_id(cost.member) == backbone_id}

    def _count_uncached_images(self, member: str, size: int, earlier: Collection[MemberCost]) -> float:
        """Count the images, over all views, that are neither cached nor embedded by an `earlier` member."""
        embedded = {
            view_key
            for cost in earlier
            if cost.size == size and cost.member not in self.finished_sizes
            for view_key in self.members[cost.member].list_view_keys()
        }
        view_keys = set(self.members[member].list_view_keys()) - embedded
        return self.train_image_count * sum(
            1 - self.cached_fractions.get((key, size), 0) for key in view_keys
        )

    def _get_training_scale(self, member: str, size: int) -> float:
        """Return the cost of an epoch at `size`, relative to the member's largest size."""
        config = self.members[member]
        if not config.is_fine_tuned:
            size = max(size, min(MIN_HEAD_COST_SIZE, max(config.sizes)))
        return self._get_pixel_ratio(member, size)

    def _get_pixel_ratio(self, member: str, size: int) -> float:
        """Return the number of pixels at `size`, relative to the size that was profiled."""
        return (size / max(self.members[member].sizes)) ** 2


def scale_profile(profile: Profile, pixel_ratio: float) -> Profile:
    """Return `profile` for images with `pixel_ratio` times as many pixels."""
    return replace(
        profile,
        backbone=pixel_ratio * profile.backbone,
        head=pixel_ratio * profile.head,
        training=pixel_ratio * profile.training,
        most_training=pixel_ratio * profile.most_training,
        feature_bytes=round(pixel_ratio * profile.feature_bytes),
        working_bytes=round(pixel_ratio * profile.working_bytes),
        latency=pixel_ratio * profile.latency,
    )
