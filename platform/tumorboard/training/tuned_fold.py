"""Produces one fold of a fine-tuned member: training, its held-out predictions and the optional refit."""

import copy
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tumorboard.config.members import TunedMemberConfig
from tumorboard.models.backbones import Backbone, FeatureMaps, get_feature_shapes, pool_features
from tumorboard.models.heads import build_head
from tumorboard.models.heads.attention import AttentionHead
from tumorboard.models.quantization import dequantize_state_dict, is_within_tolerance, quantize_state_dict
from tumorboard.runtimes.backends import move_to_device
from tumorboard.training.checkpoints import CheckpointStore, StateDicts
from tumorboard.training.distributed import broadcast_from_rank_zero
from tumorboard.training.feature_store import split_into_batches
from tumorboard.training.fine_tuning import fine_tune_model
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.folds import TrainedFold
from tumorboard.training.image_source import ImageSource
from tumorboard.training.loop import CurvePoint, TrainingResult

SAMPLE_SIZE = 16  # images, for timing and for the feature statistics of an attention head
TRAINING_TO_INFERENCE_RATIO = 3
MIN_COMPILED_SECONDS = 120  # of training, to repay `torch.compile`
TUNED_STD_FLOOR = 1  # a feature that is nearly constant at first may not stay so
REFIT_FRACTION = 0.3  # of the epochs and of the time


class TunedFoldTrainer:
    """Fine-tunes `backbone` in place with a new head."""

    def __init__(
        self,
        config: TunedMemberConfig,
        backbone: Backbone,
        images: ImageSource,
        data: FoldData,
        options: TrainingOptions,
    ) -> None:
        self._images, self._data, self._options = images, data, options
        self._device_config = device_config = options.device_config
        self._backbone = move_to_device(backbone, device_config).eval()
        sample = images.read_batch(np.random.default_rng(0).permutation(data.train_indices)[:SAMPLE_SIZE])
        feature_maps = self._compute_features(backbone, sample)  # also the warm-up for the timing
        device_config.synchronize()
        start_time = time.time()
        self._compute_features(backbone, sample)
        device_config.synchronize()
        self._inference_seconds = (time.time() - start_time) / len(sample)  # per image

        self._shapes = get_feature_shapes(feature_maps)
        self._head = build_head(config, self._shapes, len(data.classes)).to(device_config.device)
        if isinstance(self._head, AttentionHead):
            # Batch normalization gives other features in training mode, and updates its statistics there.
            feature_maps = self._compute_features(copy.deepcopy(backbone).train(), sample)
            self._head.fit_standardizers(feature_maps, TUNED_STD_FLOOR)
        self._config = config.model_copy(update={"compile": self._should_compile(config)})

    def train(self, held_out_indices: np.ndarray, refits: bool) -> tuple[TrainedFold, TrainingResult]:
        """Train, and predict `held_out_indices`, all by the deadline.

        With `refits`, training then continues with those images too. Their probabilities stay those of the
        model that had not seen them. With `config.int8`, the fold has a quantized backbone if its
        predictions stay within tolerance.
        """
        config = self._config
        pass_count = 1 + config.flip_averaging + config.int8 + refits
        pass_seconds = self._inference_seconds * len(held_out_indices)
        deadline = self._options.deadline - pass_count * pass_seconds
        if refits:
            validated, result = self._train_and_refit(held_out_indices, deadline, pass_seconds)
            fold = self._evaluate(self._backbone, held_out_indices)
        else:
            result = self._train_phase(config, self._data, replace(self._options, deadline=deadline))
            fold = self._evaluate(self._backbone, held_out_indices)
            validated = self._collect_predictions(held_out_indices, fold.probabilities)
        if config.int8:
            backbone = copy.deepcopy(self._backbone)
            backbone.load_state_dict(dequantize_state_dict(quantize_state_dict(backbone.state_dict())))
            quantized_fold = replace(self._evaluate(backbone, held_out_indices), is_quantized=True)
            if is_within_tolerance(fold.probabilities, quantized_fold.probabilities):
                fold = quantized_fold
        if refits or not fold.is_quantized:
            fold = replace(fold, probabilities=validated["plain"].numpy())
        if config.flip_averaging:
            fold = replace(fold, mirrored_probabilities=validated["mirrored"].numpy())
        return fold, result

    def _train_and_refit(
        self, held_out_indices: np.ndarray, deadline: float, pass_seconds: float
    ) -> tuple[dict[str, Tensor], TrainingResult]:
        config, data, store = self._config, self._data, self._options.checkpoint_store
        states, metadata = (store and store.load()) or ({}, {})
        if "validated" in states:  # the checkpoint is from the refit
            validated, first = states["validated"], TrainingResult(**metadata["validated"])
            first = replace(first, curve=tuple(CurvePoint(*point) for point in first.curve))
        else:
            first_deadline = time.time() + (1 - REFIT_FRACTION) * (deadline - time.time())
            first_options = replace(self._options, deadline=first_deadline)
            first = self._train_phase(_scale_epochs(config, 1 - REFIT_FRACTION), data, first_options)
            probabilities = self._predict(self._backbone, held_out_indices)[0]
            validated = self._collect_predictions(held_out_indices, probabilities)

        # The held-out images are new to the model, so they appear twice per epoch.
        indices = np.concatenate([data.train_indices, held_out_indices, held_out_indices])
        epoch_ratio = len(data.train_indices) / len(indices)
        refit_config = _scale_epochs(config, REFIT_FRACTION * epoch_ratio)
        refit_options = replace(
            self._options,
            seed=self._options.seed + 1_000,
            deadline=deadline + (1 + config.flip_averaging) * pass_seconds,
            checkpoint_store=store and _RefitCheckpointStore(store, validated, first),
        )
        # Early stopping would validate on images that the first phase trained on.
        refit_config = refit_config.model_copy(update={"schedule": "cosine", "patience": None})
        refit_data = replace(data, train_indices=indices, curve_indices=None)
        second = self._train_phase(refit_config, refit_data, refit_options)
        epochs = first.epochs + second.epochs / epoch_ratio
        return validated, replace(first, step_count=first.step_count + second.step_count, epochs=epochs)

    def _train_phase(
        self, config: TunedMemberConfig, data: FoldData, options: TrainingOptions
    ) -> TrainingResult:
        return fine_tune_model(config, self._backbone, self._head, self._images, data, options)

    def _should_compile(self, config: TunedMemberConfig) -> bool:
        if config.compile is not None or self._device_config.device == "cpu":
            return bool(config.compile)
        image_count = config.epochs * len(self._data.train_indices)
        training_seconds = TRAINING_TO_INFERENCE_RATIO * self._inference_seconds * image_count
        seconds = min(training_seconds, self._options.deadline - time.time())
        return broadcast_from_rank_zero(seconds > MIN_COMPILED_SECONDS)

    def _collect_predictions(self, indices: np.ndarray, probabilities: np.ndarray) -> dict[str, Tensor]:
        """Return `probabilities` as `plain` and, with `flip_averaging`, those of the `mirrored` images."""
        predictions = {"plain": probabilities}
        if self._config.flip_averaging:
            predictions["mirrored"] = self._predict(self._backbone, indices, is_mirrored=True)[0]
        return {name: torch.from_numpy(values) for name, values in predictions.items()}

    def _evaluate(self, backbone: Backbone, indices: np.ndarray) -> TrainedFold:
        return TrainedFold(backbone, self._head, self._shapes, *self._predict(backbone, indices))

    @torch.no_grad()
    def _predict(
        self, backbone: Backbone, indices: np.ndarray, is_mirrored: bool = False
    ) -> tuple[np.ndarray, Tensor]:
        """Return the probabilities and the pooled features of the images at `indices`, on the CPU."""
        outputs, pooled = [], []
        for pixels in map(self._images.read_batch, split_into_batches(indices)):
            feature_maps = self._compute_features(backbone, pixels.flip(2) if is_mirrored else pixels)
            outputs.append(self._head.compute_outputs(feature_maps))
            pooled.append(pool_features(feature_maps))
        return self._data.pool_outputs(indices, torch.cat(outputs)), torch.cat(pooled).cpu()

    @torch.no_grad()
    def _compute_features(self, backbone: Backbone, pixels: Tensor) -> FeatureMaps:
        with self._device_config.autocast():
            return tuple(feature_map.float() for feature_map in backbone(pixels))


@dataclass(frozen=True)
class _RefitCheckpointStore:
    """Adds the first phase's results to the refit's checkpoints, and hides the first phase's checkpoints."""

    store: CheckpointStore
    validated: dict[str, Tensor]
    result: TrainingResult

    def load(self) -> tuple[StateDicts, Any] | None:
        checkpoint = self.store.load()
        return checkpoint if checkpoint and "validated" in checkpoint[0] else None

    def save(self, states: StateDicts, metadata: Any) -> None:
        self.store.save(states | {"validated": self.validated}, metadata | {"validated": vars(self.result)})


def _scale_epochs(config: TunedMemberConfig, factor: float) -> TunedMemberConfig:
    return config.model_copy(
        update={"epochs": factor * config.epochs, "min_epochs": factor * config.min_epochs}
    )
