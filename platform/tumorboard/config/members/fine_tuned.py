"""Configs of members whose backbone is trained together with the head, on augmented images."""

from typing import ClassVar, Literal

from pydantic import Field

from tumorboard.config.architecture import Architecture, Depths
from tumorboard.config.backbone_names import BackboneName
from tumorboard.config.imported_weights import NetworkSource
from tumorboard.config.members.base import CheckpointPath, MemberConfig
from tumorboard.config.members.frozen import AttentionConfig
from tumorboard.config.training import TrainingConfig
from tumorboard.settings import Settings


class ClassifierConfig(Settings):
    """One network and the layers on top of it."""

    backbone: BackboneName
    checkpoint: CheckpointPath = None
    frozen_stages: int = Field(0, ge=0)  # counted as in timm's `feature_info`
    pooling: Literal["mean", "max", "flatten"] = "mean"
    hidden: int = Field(0, ge=0)  # the width of a hidden layer, or 0 for none


class BranchConfig(ClassifierConfig):
    """A classifier with its learning rate and its weight among a member's classifiers."""

    frozen: bool = False
    rate: float | None = Field(None, gt=0)  # defaults to the member's `rate`
    start: float = Field(1, gt=0)  # the weight in the first epoch
    step: float = Field(0, ge=0)  # the change of the weight per epoch, until it reaches `bound`
    bound: float | None = Field(None, gt=0)

    def get_weight(self, epoch: int) -> float:
        """Return the scheduled weight in the zero-based `epoch`, before normalization."""
        total_change = (self.bound or self.start) - self.start
        return self.start + max(-self.step * epoch, min(self.step * epoch, total_change))


class TunedMemberConfig(MemberConfig, TrainingConfig):
    """The base class for a member whose backbone is fine-tuned, separately in each fold."""

    dropout: float = Field(0, ge=0, lt=1)
    epochs: float = Field(8, gt=0)
    # `training.recipe` replaces None by the architecture's default, and `batch` by the device's.
    rate: float | None = Field(None, gt=0)  # type: ignore[assignment]
    batch: int | None = Field(None, ge=2)  # type: ignore[assignment]
    gradient_clipping: float | None = Field(None, ge=0)  # type: ignore[assignment]
    layer_decay: float | None = Field(None, gt=0, le=1)  # each layer's rate relative to the next one's
    drop_path: float | None = Field(None, ge=0, lt=1)
    lora: int = Field(0, ge=0)  # the rank of the adapters, or 0 to train the weights themselves
    flip_averaging: bool = False  # also predict the mirror image, if that lowers the validation loss
    compile: bool | None = None  # whether to use `torch.compile`; by default for long runs on a GPU
    int8: bool = False  # store the weights in 8 bits if the predictions stay within tolerance

    is_fine_tuned: ClassVar[Literal[True]] = True

    def list_branches(self) -> list[BranchConfig]:
        """Return one branch per network, in the order of `architecture.networks`."""
        raise NotImplementedError

    def list_network_sources(self) -> list[NetworkSource]:
        return [(branch.backbone, branch.checkpoint) for branch in self.list_branches()]


class FinetuneConfig(TunedMemberConfig, ClassifierConfig):
    """A single fine-tuned network."""

    head: Literal["finetune"]
    pooling: Literal["mean", "max", "flatten", "attention"] = "mean"  # type: ignore[assignment]
    depths: Depths = "both"
    mask_weight: float = Field(0.5, ge=0)  # of the mask loss, which needs attention pooling
    side_features: bool = False  # as in `AttentionConfig`; it needs attention pooling

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.networks, self.grey, self.depths)

    @property
    def attention_config(self) -> AttentionConfig | None:
        """The config of the head, if it pools with attention. `hidden` then sets its width."""
        if self.pooling != "attention":
            return None
        width = {"width": self.hidden} if self.hidden else {}
        shared_settings = self.model_dump(include={"backbone", "dropout", "side_features"})
        return AttentionConfig(head="attention", **shared_settings, **width)

    @property
    def uses_masks(self) -> bool:
        return self.pooling == "attention" and self.mask_weight > 0

    def list_branches(self) -> list[BranchConfig]:
        return [BranchConfig.model_construct(**self.model_dump(include=set(ClassifierConfig.model_fields)))]


class JointConfig(TunedMemberConfig):
    """Several networks that are trained through a weighted sum of their probabilities."""

    head: Literal["joint"]
    branches: dict[str, BranchConfig] = Field(min_length=2)
    weights: Literal["scheduled", "learned"] = "scheduled"
    softmax_again: bool = False  # apply softmax to the sum, as the paper does; it flattens the probabilities

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.networks, self.grey, "last")

    def list_branches(self) -> list[BranchConfig]:
        return list(self.branches.values())
