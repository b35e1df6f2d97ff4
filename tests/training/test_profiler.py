"""Member profiles on the detected device."""

import pytest

from tests.fitting import build_member_config, get_backbone_cache
from tumorboard import TumorboardError
from tumorboard.config.members import MEMBER_CONFIG_CLASSES
from tumorboard.training.profiler import Profiler


@pytest.fixture(scope="module")
def profiler(cache):
    return Profiler(get_backbone_cache(cache, 1), "abc")


@pytest.mark.parametrize("head", MEMBER_CONFIG_CLASSES)
def test_profile_has_positive_costs(head, profiler):
    config = build_member_config(head, sizes=64)
    profile = profiler.profile_member(config)
    assert min(profile.load, profile.backbone, profile.head, profile.latency, profile.working_bytes) > 0
    assert 0 < profile.training <= profile.most_training
    # The backbone returns feature maps of 4 x 4 x 48 and 2 x 2 x 576 values, cached in 2 bytes each.
    assert profile.feature_bytes == (0 if config.is_fine_tuned else 2 * (4 * 4 * 48 + 2 * 2 * 576))


def test_unsupported_size_error_names_the_backbone_and_the_size(profiler):
    config = build_member_config("linear", backbone="inception_v3.untrained", sizes=32)
    with pytest.raises(TumorboardError, match=r"inception_v3\.untrained can't run at 32 px"):
        profiler.profile_member(config)
