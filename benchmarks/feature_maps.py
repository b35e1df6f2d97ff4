"""Checks the feature maps of one small untrained network of every timm family, or of the named ones.

A map is correct if the input gradient of each probed position is centered near that position. Global
attention blurs that gradient, so a map also passes if it matches timm's own map of that stage. Pooling does
not depend on the order of the positions, but attention heads and explanations do.
"""

import math
import multiprocessing
import os
import re
import sys

import timm
import torch
from torch import Tensor

from tumorboard.config.architecture import Architecture
from tumorboard.models.backbones import SingleBackbone, build_backbone
from tumorboard.models.pretrained import UNTRAINED_SUFFIX, get_pretrained_config

SMALL_NAME_PATTERN = re.compile(r"atto|femto|pico|nano|xxs|tiny|_t\b|small|_s\d*\b|b0|18|26|050")
MAX_SIZE = 384
CANDIDATE_COUNT = 3
MAX_PARAMETER_COUNT = 10**8
PROBED_POSITIONS = [(0.2, 0.8), (0.8, 0.2), (0.2, 0.2), (0.8, 0.8), (0.5, 0.2), (0.2, 0.5)]  # row and column


def choose_model_name(family: str) -> str | None:
    """Return the family's smallest model among the few with the most promising names."""
    names = timm.list_models(module=family, include_tags=False)
    names.sort(key=lambda name: (not SMALL_NAME_PATTERN.search(name), len(name)))
    return min(names[:CANDIDATE_COUNT], key=count_parameters, default=None)


def count_parameters(name: str) -> float:
    try:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())
    except NotImplementedError, RuntimeError:  # the constructor reads a tensor's value
        return math.inf


def compute_position_correlation(feature_map: Tensor, pixels: Tensor) -> float:
    """Return the correlation between the probed positions and the centers of their input gradients."""
    side, coordinates = feature_map.shape[1], torch.linspace(0, 1, pixels.shape[1], device=pixels.device)
    positions, centers = [], []
    for fractions in PROBED_POSITIONS:
        row, column = (int(fraction * side) for fraction in fractions)
        features = feature_map[0, row, column]
        (gradient,) = torch.autograd.grad(features @ torch.randn_like(features), pixels, retain_graph=True)
        weights = (gradient[0, ..., 0].double() / gradient.abs().max()) ** 4
        positions += [row, column]
        centers += [float(weights.sum(axis) @ coordinates.double() / weights.sum()) for axis in (1, 0)]
    return float(torch.corrcoef(torch.tensor([positions, centers]))[0, 1])


def matches_timm_stage(backbone: SingleBackbone, feature_map: Tensor, pixels: Tensor) -> bool:
    """Return whether `feature_map` varies over the positions as one of timm's last two intermediates does."""
    normalized = ((pixels - backbone.mean) / backbone.deviation).permute(0, 3, 1, 2)
    stages = backbone.network.forward_intermediates(normalized, indices=2, intermediates_only=True)

    def center_positions(values: Tensor) -> Tensor:
        return (values - values.mean((1, 2), keepdim=True)).flatten().double()

    return any(
        torch.cosine_similarity(center_positions(stage), center_positions(feature_map), 0, 1e-30) > 0.9
        for stage in (stage.permute(0, 2, 3, 1) for stage in stages)
        if stage.shape == feature_map.shape and stage.shape[1] > 1
    )


def check_model(name: str) -> str:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if MAX_PARAMETER_COUNT < count_parameters(name) < math.inf:
        return f"SKIPPED {name}: it is too large"
    try:
        size = min(get_pretrained_config(name).input_size[-1], MAX_SIZE)
        backbone = build_backbone(Architecture((name + UNTRAINED_SUFFIX,)), size)
        pixels = (255 * torch.rand(1, size, size, 1)).requires_grad_()
        feature_maps = backbone(pixels)
        correlations = [compute_position_correlation(feature_map, pixels) for feature_map in feature_maps]
    except Exception as error:  # timm raises unrelated exception types
        return f"REJECTED {name}: {error!r}"[:200]
    (network,) = backbone.networks
    last_widths = [stage["num_chs"] for stage in getattr(network.network, "feature_info", [])][-1:]
    is_correct = feature_maps[-1].shape[3] in (network.network.num_features, *last_widths) and all(
        correlation > 0.9 or matches_timm_stage(network, feature_map, pixels)
        for feature_map, correlation in zip(feature_maps, correlations, strict=True)
    )
    shapes = [tuple(feature_map.shape[1:]) for feature_map in feature_maps]
    return f"{'ok' if is_correct else 'WRONG'} {name} {shapes} {[round(value, 2) for value in correlations]}"


def main() -> None:
    names = filter(None, map(choose_model_name, sys.argv[1:] or timm.list_modules()))
    with multiprocessing.Pool(max((os.cpu_count() or 1) // 4, 1)) as pool:
        for line in pool.imap_unordered(check_model, names):
            print(line, flush=True)


if __name__ == "__main__":
    main()
