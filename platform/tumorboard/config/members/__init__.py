"""One config class per kind of head. The `head` key of a member selects the class."""

from typing import Annotated, get_args

from pydantic import Field

from tumorboard.config.members.base import MemberConfig
from tumorboard.config.members.fine_tuned import FinetuneConfig, JointConfig, TunedMemberConfig
from tumorboard.config.members.frozen import (
    AttentionConfig,
    FrozenMemberConfig,
    KnnConfig,
    LinearConfig,
    SoftmaxConfig,
)
from tumorboard.config.members.mil import MilConfig, MilFinetuneConfig

__all__ = [
    "MEMBER_CONFIG_CLASSES",
    "AnyMemberConfig",
    "AttentionConfig",
    "FinetuneConfig",
    "FrozenMemberConfig",
    "JointConfig",
    "KnnConfig",
    "LinearConfig",
    "MemberConfig",
    "MilConfig",
    "MilFinetuneConfig",
    "SoftmaxConfig",
    "TunedMemberConfig",
]

AnyMemberConfig = Annotated[
    LinearConfig
    | SoftmaxConfig
    | KnnConfig
    | AttentionConfig
    | MilConfig
    | FinetuneConfig
    | MilFinetuneConfig
    | JointConfig,
    Field(discriminator="head"),
]

MEMBER_CONFIG_CLASSES: dict[str, type[MemberConfig]] = {
    get_args(config_class.model_fields["head"].annotation)[0]: config_class
    for config_class in get_args(get_args(AnyMemberConfig)[0])
}
