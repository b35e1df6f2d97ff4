"""The contract of all heads, and the joint head's mixture."""

import pytest
import torch

from tests.fitting import build_member_config
from tumorboard.config.members import MEMBER_CONFIG_CLASSES
from tumorboard.models.heads import HEAD_CLASSES, build_head

SHAPES = ((4, 4, 6), (2, 2, 8))


def generate_feature_maps(image_count):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(image_count, *shape, generator=generator) for shape in SHAPES)


def test_every_config_class_has_a_head_class():
    assert HEAD_CLASSES.keys() == MEMBER_CONFIG_CLASSES.keys()


@pytest.mark.parametrize("head_name", HEAD_CLASSES)
def test_head_returns_probabilities_that_do_not_depend_on_the_batch(head_name):
    head = build_head(build_member_config(head_name), SHAPES, 3).eval()
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    feature_maps = generate_feature_maps(5)
    probabilities = head(feature_maps)
    assert probabilities.shape == (5, 3)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(5))
    torch.testing.assert_close(
        head(tuple(feature_map[:1] for feature_map in feature_maps)), probabilities[:1]
    )


def test_joint_head_returns_the_weighted_sum_and_optionally_its_softmax():
    head = build_head(build_member_config("joint"), SHAPES, 3).eval()
    softmax_head = build_head(build_member_config("joint", softmax_again=True), SHAPES, 3).eval()
    for classifier in head.tops:
        torch.nn.init.normal_(classifier.output.weight)
    softmax_head.load_state_dict(head.state_dict())
    feature_maps = generate_feature_maps(5)
    expected = 0.75 * head.tops[0](feature_maps[:1]) + 0.25 * head.tops[1](
        feature_maps[1:]
    )  # `start` is 3 and 1
    torch.testing.assert_close(head(feature_maps), expected)
    torch.testing.assert_close(softmax_head(feature_maps), expected.softmax(1))
