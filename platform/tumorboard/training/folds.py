"""The files of a member in training: a checkpoint per running fold, and a result per finished fold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tumorboard.config.members import AnyMemberConfig
from tumorboard.metrics.classification import compute_log_loss
from tumorboard.models.backbones import Backbone, FeatureShapes, build_backbone
from tumorboard.models.heads import build_head
from tumorboard.models.heads.protocol import Head
from tumorboard.models.member import load_head_state
from tumorboard.storage.cache import compute_digest
from tumorboard.storage.path import StoragePath
from tumorboard.training.checkpoints import CheckpointFile


@dataclass(frozen=True)
class TrainedFold:
    """One fold's trained model and its outputs for the fold's held-out images."""

    backbone: Backbone | None  # None for a frozen backbone, which all folds share
    head: Head
    shapes: FeatureShapes
    probabilities: np.ndarray  # [held-out image, class]
    pooled_features: Tensor  # [held-out image, feature] from `backbone`; empty if that is None
    is_quantized: bool = False  # whether the weights of `backbone` are exactly representable in int8
    mirrored_probabilities: np.ndarray | None = None  # of the mirror images, with `flip_averaging`


@dataclass(frozen=True)
class FoldStatistics:
    """Measurements from training one fold. The field names are part of the stored format."""

    epochs: list[float]  # one value, or none for a head that is not trained in epochs
    curve: list[tuple[float, float, float]]  # epoch, training loss and held-out loss
    agrees: list[bool]  # per sampled image, whether a surrogate head predicts the same class as the head
    seconds: float


@dataclass(frozen=True)
class MemberInProgress:
    """A member at one input size. All its state is in storage, so any worker can train or resume any fold."""

    name: str
    config: AnyMemberConfig
    size: int
    work_directory: StoragePath  # shared by all members of a run

    @property
    def directory(self) -> StoragePath:
        """The directory of this member's files, which is specific to its size and config."""
        config_digest = compute_digest(self.config.model_dump(mode="json"))[:8]
        return self.work_directory / self.name / f"{self.size}-{config_digest}"

    def get_checkpoint_file(self, fold_index: int) -> CheckpointFile:
        """Return the default checkpoint store of a fold."""
        return CheckpointFile(self.directory, f"{fold_index}-checkpoint")

    def list_missing_folds(self, fold_count: int) -> list[int]:
        """Return the indices of the folds that are not finished."""
        file_names = self.directory.list_names()
        return [
            index for index in range(fold_count) if self._get_fold_file(index).file_name not in file_names
        ]

    def save_fold(self, fold_index: int, fold: TrainedFold, statistics: FoldStatistics) -> None:
        """Store a finished fold, and remove its default checkpoint."""
        states: dict[str, dict[str, Any]] = {
            "backbone": fold.backbone.state_dict() if fold.backbone else {},
            "head": fold.head.state_dict(),
            "unseen": {"probabilities": torch.from_numpy(fold.probabilities), "pooled": fold.pooled_features},
        }
        if fold.mirrored_probabilities is not None:
            states["unseen"]["mirrored"] = torch.from_numpy(fold.mirrored_probabilities)
        metadata = vars(statistics) | {"shapes": fold.shapes, "int8": fold.is_quantized}
        self._get_fold_file(fold_index).save(states, metadata)
        self.directory.remove(self.get_checkpoint_file(fold_index).file_name)

    def load_fold(self, fold_index: int) -> tuple[TrainedFold, FoldStatistics]:
        """Load a finished fold onto the CPU."""
        content = self._get_fold_file(fold_index).load()
        if content is None:
            raise FileNotFoundError(f"Fold {fold_index} of member {self.name} is not in {self.directory}.")
        states, metadata = content
        shapes = tuple(map(tuple, metadata.pop("shapes")))
        probabilities, pooled_features = states["unseen"]["probabilities"].numpy(), states["unseen"]["pooled"]
        head = build_head(self.config, shapes, probabilities.shape[1]).eval()
        load_head_state(head, states["head"])
        backbone = None
        if self.config.is_fine_tuned:
            backbone = build_backbone(self.config.architecture, self.size)
            backbone.load_state_dict(states["backbone"])
        mirrored = states["unseen"]["mirrored"].numpy() if "mirrored" in states["unseen"] else None
        is_quantized = metadata.pop("int8")
        fold = TrainedFold(backbone, head, shapes, probabilities, pooled_features, is_quantized, mirrored)
        return fold, FoldStatistics(**metadata)

    def _get_fold_file(self, fold_index: int) -> CheckpointFile:
        return CheckpointFile(self.directory, str(fold_index))


def collect_probabilities(
    folds: Sequence[TrainedFold], fold_indices: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the validated images' probabilities, and whether they use flip averaging, which must help.

    `fold_indices` and `labels` have one entry per image. An image of no fold has the index -1.
    """
    is_validated = fold_indices >= 0
    order = np.argsort(np.argsort(fold_indices[is_validated], kind="stable"))
    probabilities = np.concatenate([fold.probabilities for fold in folds])[order]
    mirrored = [fold.mirrored_probabilities for fold in folds if fold.mirrored_probabilities is not None]
    if not mirrored:
        return probabilities, False
    averaged, labels = (probabilities + np.concatenate(mirrored)[order]) / 2, labels[is_validated]
    is_better = compute_log_loss(labels, averaged) < compute_log_loss(labels, probabilities)
    return (averaged if is_better else probabilities), bool(is_better)
