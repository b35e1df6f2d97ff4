"""Trainers for heads on frozen features, one per file."""

from tumorboard.config.members import FrozenMemberConfig
from tumorboard.training.feature_store import FeatureStore
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.heads.attention import AttentionTrainer
from tumorboard.training.heads.gradient_descent import GradientDescentTrainer
from tumorboard.training.heads.knn import KnnTrainer
from tumorboard.training.heads.linear import LinearTrainer
from tumorboard.training.heads.mil import MilTrainer
from tumorboard.training.heads.protocol import HeadTrainer
from tumorboard.training.heads.softmax import SoftmaxTrainer

# By the config's `head`. Any other head uses `GradientDescentTrainer`.
HEAD_TRAINERS: dict[str, type[HeadTrainer]] = {
    "linear": LinearTrainer,
    "softmax": SoftmaxTrainer,
    "knn": KnnTrainer,
    "attention": AttentionTrainer,
    "mil": MilTrainer,
}


def create_head_trainer(
    config: FrozenMemberConfig, features: FeatureStore, data: FoldData, options: TrainingOptions
) -> HeadTrainer:
    """Create the trainer for one fold's head of `config`."""
    return HEAD_TRAINERS.get(config.head, GradientDescentTrainer)(config, features, data, options)
