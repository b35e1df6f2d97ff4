"""Trains members in the test process, without Ray."""

import functools
import tempfile

from tests import weights
from tumorboard.config.members import MEMBER_CONFIG_CLASSES
from tumorboard.runtimes.backbone_cache import BackboneCache
from tumorboard.runtimes.device import DeviceConfig, detect_device
from tumorboard.storage.path import StoragePath
from tumorboard.training.folds import MemberInProgress
from tumorboard.training.member_trainer import MemberTrainer

FLOAT32_CPU = DeviceConfig("cpu", "float32", use_openvino=False)

get_backbone_cache = functools.cache(BackboneCache)


def build_member_config(head, **settings):
    """Return a config of the given `head` on the small test backbone, with `settings` applied."""
    branches = {
        "pretrained": {"backbone": weights.SMALL_BACKBONE, "frozen_stages": 2, "start": 3},
        "cnn": {"backbone": "attention_cnn"},
    }
    defaults = {"branches": branches} if head == "joint" else {"backbone": weights.SMALL_BACKBONE}
    if head == "mil-finetune":
        defaults["lora"] = 0  # the backbone has no linear layers
    return MEMBER_CONFIG_CLASSES[head](head=head, **defaults | settings)


def create_member_trainer(data, cache, device_config=None):
    """Return a trainer with seed 0, on the detected device unless `device_config` is given."""
    channel_count = data.pixels.images.read().shape[-1]
    return MemberTrainer(data, get_backbone_cache(cache, channel_count), 0, device_config or detect_device())


def fit_member(data, cache, name, config, size, device_config=None):
    """Train all folds, and return the member and its out-of-fold probabilities."""
    trainer = create_member_trainer(data, cache, device_config)
    with tempfile.TemporaryDirectory() as work_directory:
        member = MemberInProgress(name, config, size, StoragePath.from_location(work_directory))
        for fold_index in range(data.fold_count):
            trainer.train_fold(member, fold_index)
        return trainer.assemble_member(member)
