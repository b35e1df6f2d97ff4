"""The in-memory cache of backbones and runtimes."""

from tests.fitting import FLOAT32_CPU
from tumorboard.config.architecture import Architecture
from tumorboard.models.serialization import BackboneState
from tumorboard.runtimes.backbone_cache import BackboneCache
from tumorboard.storage.path import StoragePath

ARCHITECTURES = [
    Architecture((name,), grey) for name in ("plain_cnn", "attention_cnn") for grey in (False, True)
]


def test_least_recently_used_backbone_is_evicted(tmp_path):
    cache = BackboneCache(StoragePath.from_location(tmp_path), 1)
    first, second, _ = (cache.get_backbone(architecture, 32) for architecture in ARCHITECTURES[:3])
    cache.get_backbone(ARCHITECTURES[0], 32)
    cache.get_backbone(ARCHITECTURES[3], 32)
    assert cache.get_backbone(ARCHITECTURES[0], 32) is first
    assert cache.get_backbone(ARCHITECTURES[1], 32) is not second
    assert cache.get_backbone(ARCHITECTURES[0], 64).size == 64


def test_runtime_is_shared_only_for_identical_weights(tmp_path):
    cache = BackboneCache(StoragePath.from_location(tmp_path), 1)
    backbone, runtime = cache.get_pretrained(ARCHITECTURES[0], 32, FLOAT32_CPU)
    identical = {key: tensor.clone() for key, tensor in backbone.state_dict().items()}
    modified = identical | {"mean": identical["mean"] + 1}
    assert cache.get_runtime(BackboneState(ARCHITECTURES[0], 32, identical), FLOAT32_CPU) is runtime
    assert cache.get_runtime(BackboneState(ARCHITECTURES[0], 32, modified), FLOAT32_CPU) is not runtime
