"""The count of operations from which hopeless members are ruled out."""

import pytest

from tumorboard.config.architecture import Architecture
from tumorboard.planning.best_case import count_operations


@pytest.mark.parametrize(
    ("name", "published_macs", "published_parameters"),
    [
        ("resnet50.a1_in1k", 4.1e9, 23.5e6),
        ("convnext_base.fb_in22k_ft_in1k", 15.4e9, 87.6e6),
        ("vit_large_patch16_224.augreg_in21k", 61.6e9, 303e6),
    ],
)
def test_count_is_slightly_below_the_published_one(name, published_macs, published_parameters):
    flop_count, parameter_count = count_operations(Architecture((name,)), 224)
    assert 0.9 < flop_count / (2 * published_macs) <= 1
    assert parameter_count == pytest.approx(published_parameters, rel=0.01)
