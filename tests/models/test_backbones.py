"""Backbones, compared with timm's own outputs."""

import math
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from tests import weights
from tumorboard import migrations
from tumorboard.config.architecture import Architecture
from tumorboard.config.loading import load_space
from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.models.backbones import build_backbone, get_feature_shapes
from tumorboard.models.heads import build_head
from tumorboard.models.pretrained import UNTRAINED_SUFFIX, is_untrained, resolve_backbone_name


@torch.no_grad()
def compute_feature_maps(backbone, images):
    return backbone(backbone.to_input_tensor(images))


@pytest.mark.parametrize(
    ("name", "expected_sides"),
    [
        ("resnet18", [14, 7]),
        ("densenet121", [14, 7]),
        ("convnext_atto", [14, 7]),
        ("vit_tiny_patch16_224", [14, 14]),
        ("deit_tiny_distilled_patch16_224", [14, 14]),
        ("swin_tiny_patch4_window7_224", [14, 7]),
        ("inception_v3", [12, 5]),
        ("legacy_xception", [14, 7]),
        ("mobilevit_xxs", [14, 7]),
        ("vgg11", [14, 7]),
    ],
)
def test_each_architecture_family_returns_two_channels_last_feature_maps(name, expected_sides):
    backbone = build_backbone(Architecture((resolve_backbone_name(name),)), 224)
    shapes = get_feature_shapes(compute_feature_maps(backbone, generate_sample_pixels(1, 256, 1)))
    assert [shape[:2] for shape in shapes] == [(side, side) for side in expected_sides]
    assert shapes[-1][2] == backbone.network.num_features


@pytest.mark.parametrize("depths", ["both", "last"])
def test_hiera_returns_its_last_stage_with_the_tokens_in_image_order(depths):
    backbone = build_backbone(Architecture(("hiera_tiny_224.untrained",), depths=depths), 224)
    images = np.zeros((2, 224, 224, 1), np.uint8)
    images[1, 32:64, 160:192] = 255  # the position in row 1 and column 5 of 7
    original, changed = compute_feature_maps(backbone, images)[-1]
    assert original.shape == (7, 7, backbone.network.num_features)
    assert divmod(int((changed - original).norm(dim=2).argmax()), 7) == (1, 5)


@pytest.mark.parametrize("name", ["efficientvim_m1", "hieradet_small", "pit_ti_224"])
def test_irregular_family_returns_its_last_stage_at_half_the_resolution(name):
    backbone = build_backbone(Architecture((f"{name}.untrained",)), 256)
    first, last = get_feature_shapes(compute_feature_maps(backbone, generate_sample_pixels(1, 256, 1)))
    side = math.ceil(first[0] / 2)
    assert last == (side, side, backbone.network.feature_info[-1]["num_chs"])


def test_stored_member_on_hiera_keeps_the_features_that_it_was_trained_on():
    stored_fields = migrations.upgrade_member_metadata({})
    current = Architecture(("hiera_tiny_224.untrained",))
    stored = replace(current, corrects_feature_maps=stored_fields["corrects_feature_maps"])
    feature_maps = compute_feature_maps(build_backbone(stored, 224), generate_sample_pixels(1, 224, 1))
    assert get_feature_shapes(feature_maps) == ((14, 14, 384), (14, 14, 384))
    assert str(stored) == "hiera_tiny_224.untrained" != str(current)


def test_early_depths_truncate_a_transformer_and_return_its_blocks_at_one_and_two_thirds():
    name, images = "vit_tiny_patch16_224.untrained", generate_sample_pixels(2, 64, 1)
    full = build_backbone(Architecture((name,)), 64)
    truncated = build_backbone(Architecture((name,), depths="early"), 64)
    inputs = ((torch.from_numpy(images) - full.mean) / full.deviation).permute(0, 3, 1, 2)
    expected = full.network.forward_intermediates(inputs, [3, 7], norm=True, intermediates_only=True)
    torch.testing.assert_close(
        compute_feature_maps(truncated, images), [output.permute(0, 2, 3, 1) for output in expected]
    )
    assert truncated.list_stage_names() == full.list_stage_names()[:8]
    assert len(truncated.network.blocks) == 8


def test_early_depths_do_not_truncate_a_hierarchical_network():
    backbone = build_backbone(Architecture(("resnet18.untrained",), depths="early"), 64)
    feature_maps = compute_feature_maps(backbone, generate_sample_pixels(1, 64, 1))
    assert [feature_map.shape[3] for feature_map in feature_maps] == [256, 512]


def test_last_feature_map_matches_timm(cache):
    images = generate_sample_pixels(2, 224, 1)
    network = timm.create_model(weights.SMALL_BACKBONE, pretrained=True).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = network.forward_features((torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - mean) / std)
    backbone = build_backbone(Architecture((weights.SMALL_BACKBONE,)), 224, cache)
    actual = compute_feature_maps(backbone, images)[-1].permute(0, 3, 1, 2)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_grey_backbone_sums_the_first_layer_and_scales_inputs_to_plus_or_minus_one(cache):
    grey = build_backbone(Architecture((weights.SMALL_BACKBONE,), grey=True), 64, cache)
    color = build_backbone(Architecture((weights.SMALL_BACKBONE,)), 64, cache)
    expected_weight = color.network.conv_stem.weight.sum(1, keepdim=True)
    torch.testing.assert_close(grey.network.conv_stem.weight, expected_weight)
    pixels = torch.from_numpy(generate_sample_pixels(2, 64, 3))
    expected = grey.network.forward_features(pixels[..., :1].permute(0, 3, 1, 2) / 127.5 - 1)
    torch.testing.assert_close(grey(pixels)[-1].permute(0, 3, 1, 2), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "message"), [("resnet188", "Did you mean resnet18"), ("resnet18.a1_in2k", "resnet18.a1_in1k")]
)
def test_unknown_backbone_name_error_suggests_the_closest_name(name, message):
    with pytest.raises(ValueError, match=message):
        resolve_backbone_name(name)


@pytest.mark.parametrize("space_name", ["dynamic-ensemble", "lightgbm-stack", "majority-vote", "llm-report"])
def test_architectures_of_the_paper_spaces_produce_finite_gradients(space_name):
    for config in load_space(space_name, {}, resolve_backbone=resolve_backbone_name).members.values():
        untrained_names = tuple(
            name if is_untrained(name) else name.partition(".")[0] + UNTRAINED_SUFFIX
            for name in config.architecture.networks
        )
        backbone = build_backbone(replace(config.architecture, networks=untrained_names), 96).train()
        feature_maps = backbone(torch.from_numpy(generate_sample_pixels(2, 96, 1)))
        head = build_head(config, get_feature_shapes(feature_maps), 4)
        logits = head.compute_logits(head.compute_cam_features(feature_maps))
        torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1])).backward()
        gradients = [parameter.grad for parameter in backbone.parameters() if parameter.grad is not None]
        assert all(gradient.isfinite().all() for gradient in gradients)
        assert any(parameter.grad.any() for parameter in head.parameters() if parameter.requires_grad)
