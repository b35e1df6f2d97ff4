"""Configs of members whose head is trained on the cached features of a frozen backbone."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tumorboard.config.architecture import Architecture, Depths
from tumorboard.config.backbone_names import BackboneNames
from tumorboard.config.imported_weights import NetworkSource
from tumorboard.config.members.base import CheckpointPath, MemberConfig
from tumorboard.config.training import ClassWeights, TrainingConfig


class FrozenMemberConfig(MemberConfig):
    """The base class for a head on a frozen backbone."""

    backbone: BackboneNames
    checkpoint: CheckpointPath = None
    depths: Depths = "both"
    views: int = Field(1, ge=1, le=32)  # the original images and `views - 1` augmented copies

    is_fine_tuned: ClassVar[Literal[False]] = False
    uses_pooled_features: ClassVar[bool] = True  # whether the head reads only each feature map's mean

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.networks, self.grey, self.depths)

    @property
    def caches_pooled_features(self) -> bool:
        """Whether only means are cached. Other depths keep full maps, which an attention head may share."""
        return self.uses_pooled_features and self.depths == "last"

    def list_network_sources(self) -> list[NetworkSource]:
        names = (self.backbone,) if isinstance(self.backbone, str) else self.backbone
        return [(name, self.checkpoint) for name in names]

    def list_view_keys(self) -> list[str]:
        base_key = f"{self.architecture}{'-means' * self.caches_pooled_features}"
        return [base_key, *(f"{base_key} {index} {self.augmentation}" for index in range(1, self.views))]

    @model_validator(mode="after")
    def _validate_checkpoint(self) -> Self:
        if self.checkpoint and not isinstance(self.backbone, str):
            raise ValueError("checkpoint needs a single backbone. In a list, use local-dir: backbones")
        return self


class LinearConfig(FrozenMemberConfig):
    """Logistic regression on average-pooled features."""

    head: Literal["linear"]
    penalty: float = Field(0.01, gt=0)  # the coefficient of the sum of squared weights in the loss
    class_weights: ClassWeights = None


class SoftmaxTrainingConfig(TrainingConfig):
    """The training of a linear layer with dropout, as a member's head or as a KNN's auxiliary head."""

    dropout: float = Field(0.3, ge=0, lt=1)
    epochs: float = Field(15, gt=0)
    rate: float = Field(1e-3, gt=0)
    batch: int = Field(64, ge=2)


class SoftmaxConfig(FrozenMemberConfig, SoftmaxTrainingConfig):
    """A linear layer with dropout on average-pooled features, trained by gradient descent."""

    head: Literal["softmax"]


class KnnConfig(FrozenMemberConfig):
    """Distance-weighted nearest neighbors on average-pooled features."""

    head: Literal["knn"]
    neighbours: int = Field(5, ge=1)
    standardise: bool = True
    auxiliary: SoftmaxTrainingConfig | None = None  # provides gradients for explanations only

    def get_trial_config(self, values: Mapping[str, Any]) -> MemberConfig:
        """Evaluate the auxiliary head itself if only it is searched, since it doesn't affect predictions."""
        config = self.with_values(values)
        if not (config.auxiliary and all(key.startswith("auxiliary.") for key in values)):
            return config
        shared_settings = config.model_dump(include=set(FrozenMemberConfig.model_fields))
        return SoftmaxConfig(head="softmax", **shared_settings, **config.auxiliary.model_dump())


class AttentionConfig(FrozenMemberConfig, TrainingConfig):
    """Attention pooling over patch features, supervised by tumor masks where they exist."""

    head: Literal["attention"]
    width: int = Field(128, ge=1)
    queries: int = Field(4, ge=1)
    dropout: float = Field(0.2, ge=0, lt=1)
    mask_weight: float = Field(0.5, ge=0)
    flip: bool = True
    side_features: bool = False  # also pool the difference between the image's right and left halves
    epochs: float = Field(10, gt=0)
    min_epochs: float = Field(4, gt=0)
    weight_decay: float = Field(0.1, ge=0)
    rate: float = Field(2e-3, gt=0)
    batch: int = Field(32, ge=2)

    uses_pooled_features: ClassVar[bool] = False

    @property
    def uses_masks(self) -> bool:
        return self.mask_weight > 0
