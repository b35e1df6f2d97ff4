"""Heads: the modules that map a backbone's feature maps to class probabilities, one per file.

To add a head, define its config class in `config.members`, put its module in a new file here, and add a line
to `HEAD_CLASSES`. It is then fine-tuned, or trained by gradient descent on frozen features, according to the
config's base classes. Only a head with a different training procedure needs a trainer in `training.heads`.

Attribute names of the modules are keys of saved state dicts, and must not change.
"""

from collections.abc import Callable
from typing import Any

from tumorboard.config.members import FinetuneConfig, MemberConfig
from tumorboard.models.backbones import FeatureShapes
from tumorboard.models.heads.attention import AttentionHead
from tumorboard.models.heads.finetune import FinetunedHead
from tumorboard.models.heads.joint import JointHead
from tumorboard.models.heads.knn import KnnHead
from tumorboard.models.heads.linear import LinearHead
from tumorboard.models.heads.mil import MilHead
from tumorboard.models.heads.protocol import Head

# By the config's `head`. Each constructor takes the config, the feature shapes and the class count.
HEAD_CLASSES: dict[str, Callable[[Any, FeatureShapes, int], Head]] = {
    "linear": LinearHead,
    "softmax": LinearHead,
    "knn": KnnHead,
    "attention": AttentionHead,
    "mil": MilHead,
    "finetune": FinetunedHead,
    "mil-finetune": MilHead,
    "joint": JointHead,
}


def build_head(config: MemberConfig, shapes: FeatureShapes, class_count: int) -> Head:
    """Build the untrained head of `config` on the CPU, for feature maps of the given `shapes`."""
    if isinstance(config, FinetuneConfig) and config.attention_config:
        head_class = HEAD_CLASSES[config.head if config.pools_slices else "attention"]
        return head_class(config.attention_config, shapes, class_count)
    return HEAD_CLASSES[config.head](config, shapes, class_count)
