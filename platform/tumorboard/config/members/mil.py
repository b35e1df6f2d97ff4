"""Configs of members that learn from a study's label by multiple-instance learning (MIL)."""

from typing import ClassVar, Literal

from pydantic import Field

from tumorboard.config.members.fine_tuned import FinetuneConfig
from tumorboard.config.members.frozen import AttentionConfig
from tumorboard.settings import Settings


class BagConfig(Settings):
    """How a training step samples and scores a bag, which is a set of slices of one study."""

    bag_size: int = Field(16, ge=2)  # slices; a step has `batch // bag_size` bags
    slice_weight: float = Field(0.2, ge=0)  # of the loss of each slice by itself


class MilConfig(AttentionConfig, BagConfig):
    """Attention pooling over the frozen patch features of all slices of a study."""

    head: Literal["mil"]  # type: ignore[assignment]

    pools_slices: ClassVar[bool] = True


class MilFinetuneConfig(FinetuneConfig, BagConfig):
    """The same pooling on a backbone that is adapted, by default with LoRA."""

    head: Literal["mil-finetune"]  # type: ignore[assignment]
    pooling: Literal["attention"] = "attention"  # type: ignore[assignment]
    lora: int = Field(8, ge=0)
    flip_averaging: Literal[False] = False

    pools_slices: ClassVar[bool] = True
