"""The steps that produce a member: embed feature shards, train folds, assemble them, and run trials."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
import torch

from tumorboard.config.members import AnyMemberConfig, FrozenMemberConfig, MemberConfig
from tumorboard.data.augmentation import Augmenter
from tumorboard.data.slice_labels import assign_slice_labels
from tumorboard.metrics.classification import compute_objective_loss
from tumorboard.metrics.scores import Objective
from tumorboard.models.backbones import Backbone, FeatureMaps, build_backbone
from tumorboard.models.heads.protocol import Head
from tumorboard.models.member import Member, MemberMetadata
from tumorboard.models.ood_detector import MahalanobisOodDetector
from tumorboard.models.serialization import BackboneState
from tumorboard.runtimes.backbone_cache import BackboneCache
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.storage.cache import compute_digest, record_usage
from tumorboard.training.batch_augmentation import apply_scanner_effects
from tumorboard.training.checkpoints import CheckpointStore
from tumorboard.training.distributed import broadcast_from_rank_zero, get_rank
from tumorboard.training.feature_store import FeatureStore, StoredView, ViewReader
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.folds import FoldStatistics, MemberInProgress, TrainedFold, collect_probabilities
from tumorboard.training.heads import create_head_trainer
from tumorboard.training.image_source import ImageSource
from tumorboard.training.loop import TrainingResult, create_divergence_error
from tumorboard.training.training_set import TrainingSet, get_stored_views
from tumorboard.training.tuned_fold import TunedFoldTrainer

TRIAL_PART_COUNT = 5  # a trial is scored on one part of the first fold's training groups
HELD_OUT_SAMPLE_SIZE = 128  # images, for the learning curve and the surrogate head's agreement


class MemberTrainer:
    """Runs training steps in one worker. Steps communicate only through storage, so any worker can run any.

    Every `deadline` is a `time.time()` value. In a DDP group, all ranks call `train_fold` or `run_trial`
    with the same arguments.
    """

    def __init__(
        self, data: TrainingSet, backbone_cache: BackboneCache, seed: int, device_config: DeviceConfig
    ) -> None:
        self._data = data
        self._backbone_cache = backbone_cache
        self._seed = seed
        self._device_config = device_config
        self._images = data.pixels.images.open_rows()
        self._masks = data.pixels.masks.read()[data.rows] if data.pixels.masks else None
        self._labels = data.labels
        if data.studies is not None and self._masks is not None:
            has_tumor = self._masks.any((1, 2))
            self._labels = assign_slice_labels(data.labels, data.studies, has_tumor, len(data.classes))
        self._feature_stores: dict[tuple[StoredView, ...], FeatureStore] = {}  # only the last one used
        self._image_source: ImageSource | None = None  # the same

    def embed_shard(
        self, config: MemberConfig, size: int, view_index: int, shard_index: int, deadline: float
    ) -> None:
        """Compute and cache one shard of one view of a frozen member's features.

        Raises:
            DeadlineExceededError: The shard was not finished by `deadline`.
        """
        view = self._get_views(config, size)[view_index]
        caches_pooled_features = cast(FrozenMemberConfig, config).caches_pooled_features
        _, runtime = self._backbone_cache.get_pretrained(config.architecture, size, self._device_config)
        augment = Augmenter(config.augmentation)

        def compute_features(indices: np.ndarray) -> FeatureMaps:
            images = self._read_images(indices)
            if view_index > 0:
                seed = _derive_seed(view_index, int(indices[0]))
                images = apply_scanner_effects(config.augmentation, augment(images, seed), seed)
            feature_maps = runtime(images)
            if caches_pooled_features:
                return tuple(feature_map.mean((1, 2), keepdim=True) for feature_map in feature_maps)
            return feature_maps

        view.write_shard(shard_index, compute_features, deadline)

    def train_fold(
        self,
        member: MemberInProgress,
        fold_index: int,
        deadline: float = math.inf,
        checkpoint_store: CheckpointStore | None = None,
    ) -> None:
        """Train one fold, resuming from its checkpoint if there is one, and save it in `member.directory`.

        Training is shortened to meet `deadline`. `checkpoint_store` defaults to a file in the same directory.

        Raises:
            FloatingPointError: Training diverged.
        """
        features = self._load_features(member.config, member.size)
        start_time = time.time()
        held_out_indices = np.flatnonzero(self._data.folds == fold_index)
        sample_indices = np.random.default_rng(0).permutation(held_out_indices)[:HELD_OUT_SAMPLE_SIZE]
        data = replace(
            self._get_fold_data(member.config, fold_index),
            curve_indices=sample_indices if fold_index == 0 else None,
        )
        if checkpoint_store is None:
            checkpoint_store = member.get_checkpoint_file(fold_index)
        seed = _derive_seed(self._seed, member.name, fold_index)
        options = TrainingOptions(seed, self._device_config, deadline, checkpoint_store)
        refits = member.config.refit and self._data.fold_count == 1
        fold, result = self._train_model(
            member.config, member.size, features, data, options, held_out_indices, refits
        )
        if get_rank() != 0:
            return
        statistics = FoldStatistics(
            epochs=[result.epochs] if result else [],
            curve=[point for point in result.curve if np.isfinite(point).all()] if result else [],
            agrees=self._compare_with_surrogate(fold.head, features, sample_indices) if features else [],
            seconds=time.time() - start_time,
        )
        member.save_fold(fold_index, fold, statistics)

    def assemble_member(self, member: MemberInProgress) -> tuple[Member, np.ndarray]:
        """Combine the finished folds, and return the member and its out-of-fold probabilities.

        The probabilities are [image, class], for the images where `TrainingSet.is_validated` is true.
        """
        data, config, size = self._data, member.config, member.size
        folds, statistics = zip(*map(member.load_fold, range(data.fold_count)), strict=True)
        probabilities, flip_averaging = collect_probabilities(folds, data.folds, self._labels)

        backbones: dict[str, Backbone]
        if features := self._load_features(config, size):
            backbone_keys = (f"{config.architecture}-{size}",) * len(folds)
            backbones = {backbone_keys[0]: self._backbone_cache.get_backbone(config.architecture, size)}
            ood_detector = MahalanobisOodDetector.fit(features.pooled[0], data.groups)
        else:
            backbones = {f"{member.name}-fold{index}": fold.backbone for index, fold in enumerate(folds)}
            backbone_keys = tuple(backbones)
            ood_detector = MahalanobisOodDetector.fit(folds[0].pooled_features, data.groups[data.folds == 0])

        agreements = [agrees for entry in statistics for agrees in entry.agrees]
        metadata = MemberMetadata(
            name=member.name,
            settings=config,
            size=size,
            shapes=folds[0].shapes,
            classes=len(data.classes),
            backbones=backbone_keys,
            epochs=tuple(round(epochs, 2) for entry in statistics for epochs in entry.epochs),
            curve=statistics[0].curve,
            training_seconds=round(sum(entry.seconds for entry in statistics), 2),
            embedding_seconds={
                view.key: view.read_embedding_seconds() for view in self._get_views(config, size)
            },
            stand_in_agreement=float(np.mean(agreements)) if agreements else None,
            taught_by_masks=config.uses_masks and self._masks is not None and bool(self._masks.any()),
            int8=tuple(key for key, fold in zip(backbone_keys, folds, strict=True) if fold.is_quantized),
            flip_averaging=flip_averaging,
        )
        states = {key: BackboneState.from_backbone(backbone) for key, backbone in backbones.items()}
        heads = [fold.head for fold in folds]
        return Member(metadata, states, heads, ood_detector), probabilities

    def run_trial(
        self,
        name: str,
        config: MemberConfig,
        size: int,
        objective: Objective,
        deadline: float,
        max_seconds: float,
        report_loss: Callable[[float], None],
    ) -> float:
        """Train `config` once, and return its final objective loss, which is the same on every rank.

        A trial trains and validates within the first fold's training images, so that fold's held-out images
        never influence a search.

        Args:
            name: The member's name. It seeds the split, so all its trials are scored on the same images.
            config: The config to evaluate, from `MemberConfig.get_trial_config`.
            size: The input size in pixels.
            objective: The metric whose loss is reported.
            deadline: The end of the member's whole search.
            max_seconds: The limit for this trial's training, which excludes embedding.
            report_loss: Receives the objective loss on every rank after each epoch but the last. It may stop
                the trial by raising an exception, which propagates.

        Raises:
            DeadlineExceededError: `deadline` passed while missing features were embedded.
            FloatingPointError: Training diverged.
        """
        seed = _derive_seed(self._seed, name, 0)
        data = self._get_fold_data(config, 0).with_validation_split(TRIAL_PART_COUNT, seed)
        validation_indices = data.validation_indices
        assert validation_indices is not None  # every class has at least two groups outside each fold
        labels = data.labels[validation_indices]

        def report_validation(probabilities: np.ndarray) -> None:
            report_loss(compute_objective_loss(objective, labels, probabilities))

        features = self._load_features(config, size, deadline)
        deadline = min(deadline, time.time() + max_seconds)
        options = TrainingOptions(seed, self._device_config, deadline, report_validation=report_validation)
        fold, _ = self._train_model(config, size, features, data, options, validation_indices)
        return broadcast_from_rank_zero(compute_objective_loss(objective, labels, fold.probabilities))

    def _train_model(
        self,
        member_config: MemberConfig,
        size: int,
        features: FeatureStore | None,
        data: FoldData,
        options: TrainingOptions,
        held_out_indices: np.ndarray,
        refits: bool = False,
    ) -> tuple[TrainedFold, TrainingResult | None]:
        config = cast(AnyMemberConfig, member_config)  # lets `is_fine_tuned` narrow the type
        result: TrainingResult | None
        torch.manual_seed(options.seed)
        if config.is_fine_tuned:
            backbone = build_backbone(config.architecture, size, self._backbone_cache.cache)
            fold_trainer = TunedFoldTrainer(config, backbone, self._load_images(size), data, options)
            fold, result = fold_trainer.train(held_out_indices, refits)
        else:
            assert features is not None
            fold, result = _train_head(config, features, data, options, held_out_indices, refits)
        if not broadcast_from_rank_zero(bool(np.isfinite(fold.probabilities).all())):
            if result:
                raise create_divergence_error(result.step_count, math.nan, result.rate)
            raise FloatingPointError(
                f"The {config.head} head on {config.architecture} predicts non-finite probabilities. "
                "Choose another backbone."
            )
        return fold, result

    @torch.no_grad()
    def _compare_with_surrogate(self, head: Head, features: FeatureStore, indices: np.ndarray) -> list[bool]:
        """Return per image whether the surrogate predicts the head's class, or [] if there is none."""
        if not head.surrogate_description:
            return []
        feature_maps = features.read_batch(indices, self._device_config.device)
        surrogate_logits = head.compute_logits(head.compute_cam_features(feature_maps))
        return (surrogate_logits.argmax(1) == head(feature_maps).argmax(1)).tolist()

    def _load_features(
        self, config: MemberConfig, size: int, deadline: float = math.inf
    ) -> FeatureStore | None:
        """Return a frozen member's features, embedding missing shards, or None for a fine-tuned member."""
        if config.is_fine_tuned:
            return None
        views = self._get_views(config, size)
        if views not in self._feature_stores:
            for view_index, view in enumerate(views):
                record_usage(view.features_directory, view.key)
                for shard_index in view.list_missing_shards():
                    self.embed_shard(config, size, view_index, shard_index, deadline)
            self._feature_stores = {}  # frees GPU memory first
            store = FeatureStore(*map(ViewReader, views))
            self._feature_stores[views] = store.move_to_gpu_if_small(self._device_config)
        return self._feature_stores[views]

    def _load_images(self, size: int) -> ImageSource:
        if self._image_source is None or self._image_source.size != size:
            self._image_source = None  # frees GPU memory first
            self._image_source = ImageSource(self._read_images, len(self._labels), size, self._device_config)
        return self._image_source

    def _get_views(self, config: MemberConfig, size: int) -> tuple[StoredView, ...]:
        data, cache = self._data, self._backbone_cache.cache
        return tuple(
            get_stored_views(data.pixels, data.rows, config, size, self._device_config, cache).values()
        )

    def _read_images(self, indices: np.ndarray) -> np.ndarray:
        return self._images[self._data.rows[indices]]

    def _get_fold_data(self, config: MemberConfig, fold_index: int) -> FoldData:
        return FoldData(
            train_indices=np.flatnonzero(self._data.folds != fold_index),
            labels=self._data.labels if config.pools_slices else self._labels,
            groups=self._data.groups,
            classes=self._data.classes,
            masks=self._masks,
            teacher_probabilities=self._data.teacher_probabilities,
            studies=self._data.studies,
            slice_labels=self._labels if config.pools_slices else None,
        )


def _train_head(
    config: FrozenMemberConfig,
    features: FeatureStore,
    data: FoldData,
    options: TrainingOptions,
    held_out_indices: np.ndarray,
    refits: bool,
) -> tuple[TrainedFold, TrainingResult | None]:
    """With `refits`, the fold keeps a second head that also trains on the images that the first predicted."""
    first_options = options
    if refits:  # the two heads would overwrite each other's checkpoints
        options = replace(options, checkpoint_store=None)
        share = len(data.train_indices) / (2 * len(data.train_indices) + len(held_out_indices))
        first_options = replace(options, deadline=time.time() + share * (options.deadline - time.time()))
    trainer = create_head_trainer(config, features, data, first_options)
    result = trainer.fit()
    probabilities = trainer.predict(held_out_indices)
    if refits:
        data = replace(
            data, train_indices=np.union1d(data.train_indices, held_out_indices), curve_indices=None
        )
        trainer = create_head_trainer(config, features, data, options)
        trainer.fit()
    return TrainedFold(None, trainer.head, features.shapes, probabilities, torch.empty(0)), result


def _derive_seed(*inputs: object) -> int:
    """Return a 28-bit seed that depends only on `inputs`."""
    return int(compute_digest(*inputs)[:7], 16)
