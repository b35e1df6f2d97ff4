"""The immutable inputs of training one model: the data of its fold, and the options of the run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tumorboard.config.training import ClassWeights
from tumorboard.data.class_names import find_class_index
from tumorboard.data.splits import assign_folds, compute_max_fold_count
from tumorboard.fusion.attention_pooling import pool_with_attention
from tumorboard.runtimes.device import DeviceConfig, copy_to_device
from tumorboard.training.checkpoints import CheckpointStore

TEACHER_WEIGHT = 0.5  # of the teacher's probabilities in a soft target; the label has the remainder


@dataclass(frozen=True)
class FoldData:
    """The labels of a training set, and the role of each image for one model.

    The `*_indices` arrays index the other arrays, which have one entry per image. The fold's held-out images
    appear only in `curve_indices`, which never affects training.
    """

    train_indices: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    classes: Sequence[str]
    masks: np.ndarray | None = None  # [image, row, column], from 0 to 255
    teacher_probabilities: np.ndarray | None = None  # [image, class]
    validation_indices: np.ndarray | None = None  # for early stopping, plateaus and scoring trials
    curve_indices: np.ndarray | None = None  # for the held-out loss of the learning curve
    studies: np.ndarray | None = None  # a study index per image, if labels apply to whole studies
    slice_labels: np.ndarray | None = None  # the targets of single slices, if `labels` are their studies'

    def get_studies(self) -> np.ndarray:
        """Return each image's study index. Without `studies`, each image is a study."""
        return np.arange(len(self.labels)) if self.studies is None else self.studies

    def pool_outputs(self, indices: np.ndarray, outputs: Tensor) -> np.ndarray:
        """Convert `Head.compute_outputs` of the images at `indices` to [image, class] probabilities.

        With attention scores, each image gets the probabilities of its study's images among `indices`.
        """
        values = outputs.cpu().numpy()
        if values.shape[1] == len(self.classes):
            return values
        return pool_with_attention(values[:, :-1], values[:, -1], self.get_studies()[indices])

    def get_labels(self, indices: np.ndarray, device: str) -> Tensor:
        """Return the class indices of the images at `indices`, on `device`."""
        return copy_to_device(self.labels[indices], device)

    def get_targets(self, indices: np.ndarray, device: str) -> Tensor:
        """Return cross-entropy targets: class indices or, with a teacher, [image, class] soft targets."""
        labels = (self.labels if self.slice_labels is None else self.slice_labels)[indices]
        if self.teacher_probabilities is None:
            return copy_to_device(labels, device)
        one_hot = np.eye(len(self.classes), dtype=np.float32)[labels]
        soft_targets = TEACHER_WEIGHT * self.teacher_probabilities[indices] + (1 - TEACHER_WEIGHT) * one_hot
        return copy_to_device(soft_targets, device)

    def compute_class_weights(self, class_weights: ClassWeights, device: str) -> Tensor | None:
        """Return one loss weight per class. `balanced` follows scikit-learn, and an unnamed class has 1."""
        if class_weights is None:
            return None
        if isinstance(class_weights, dict):
            weights = np.ones(len(self.classes))
            for class_name, weight in class_weights.items():
                weights[find_class_index(class_name, self.classes)] = weight
        else:
            counts = np.bincount(self.labels[self.train_indices], minlength=len(self.classes))
            weights = len(self.train_indices) / (len(counts) * counts.clip(1))
        return torch.from_numpy(weights).float().to(device)

    def with_validation_split(self, part_count: int, seed: int) -> Self:
        """Move about 1 / `part_count` of the training groups to `validation_indices`.

        The data is returned unchanged if it has a validation split, or if a class has too few groups.
        """
        labels, groups = self.labels[self.train_indices], self.groups[self.train_indices]
        part_count = min(part_count, compute_max_fold_count(labels, groups))
        if self.validation_indices is not None or part_count < 2:
            return self
        is_validation = assign_folds(labels, groups, part_count, seed) == 0
        return replace(
            self,
            train_indices=self.train_indices[~is_validation],
            validation_indices=self.train_indices[is_validation],
        )


@dataclass(frozen=True)
class TrainingOptions:
    """How one training run is executed, independently of its hyperparameters."""

    seed: int
    device_config: DeviceConfig
    deadline: float = math.inf  # a `time.time()` value; the schedule is shortened to meet it
    checkpoint_store: CheckpointStore | None = None  # loaded at the start, saved periodically
    # Called on every rank between epochs, with rank 0's probabilities for `FoldData.validation_indices`.
    report_validation: Callable[[np.ndarray], None] | None = None
