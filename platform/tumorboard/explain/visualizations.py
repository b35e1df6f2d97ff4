"""Methods that are not evidence for a class: the image's edges, and the backbones' layer activations."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from tumorboard.data.preprocessing import convert_channels, scale_to_uint8
from tumorboard.data.studies import select_slice_indices
from tumorboard.explain.protocol import Attribution, AttributionRequest
from tumorboard.explain.surrogate import GradientBackbone
from tumorboard.models.backbones import SingleBackbone

MAX_LAYERS_PER_NETWORK = 5
CHANNELS_PER_LAYER = 3
CANNY_THRESHOLDS = (100, 200)


def detect_edges(request: AttributionRequest) -> Attribution:
    """Detect the Canny edges of the decoded image."""
    edges = cv2.Canny(convert_channels(scale_to_uint8(request.image), 1), *CANNY_THRESHOLDS)
    return Attribution(edges.astype(np.float32), ["These edges do not depend on the model."])


@torch.no_grad()
def compute_layer_maps(request: AttributionRequest) -> Attribution:
    """Summarize evenly spaced layers of each contributing member's first-fold backbone.

    The heatmap is the mean of the layers' overall responses.
    """
    backbones = {}
    for member, _ in request.weighted_members:
        backbone_key = member.folds[0][0]
        backbones[backbone_key] = request.gradient_backbones.get_backbones(member)[backbone_key]
    device = request.gradient_backbones.device_config.device
    pixels = torch.tensor(request.pixels[None], device=device).float()
    layers = {
        layer_name: _summarize_activations(activations)
        for backbone in backbones.values()
        for layer_name, activations in _capture_activations(backbone, pixels).items()
    }
    size = len(request.pixels)
    responses = [cv2.resize(layer_maps[..., 0], (size, size)) for layer_maps in layers.values()]
    return Attribution(np.mean(responses, 0), layers=layers)


def _capture_activations(backbone: GradientBackbone, pixels: Tensor) -> dict[str, Tensor]:
    """Run `backbone` on one image, and return the selected layers' outputs as [row, column, channel]."""
    activations = {}

    def record_output(network: SingleBackbone, stage: str, _: nn.Module, __: Any, output: Tensor) -> None:
        # The clone protects the output from in-place activations in later layers.
        activations[f"{network.architecture} {stage}"] = network.to_feature_map(output)[0].float().clone()

    with ExitStack() as hooks:
        for network in backbone.backbone.networks:
            stages = network.list_stage_names()
            for stage in np.array(stages)[select_slice_indices(len(stages), MAX_LAYERS_PER_NETWORK)]:
                module = network.network.get_submodule(stage)
                hooks.enter_context(module.register_forward_hook(partial(record_output, network, stage)))
        backbone(pixels)
    return activations


def _summarize_activations(activations: Tensor) -> np.ndarray:
    """Reduce [row, column, channel] to [row, column, map], with each map scaled from 0 to 1.

    The first map is the overall response: each position's distance from the mean position. The others are
    the channels with the highest variance.
    """
    centered = activations - activations.mean((0, 1))
    channel_indices = centered.std((0, 1), correction=0).argsort(descending=True)[:CHANNELS_PER_LAYER]
    maps = torch.cat([centered.norm(dim=2, keepdim=True), activations[..., channel_indices]], 2)
    maps = maps - maps.amin((0, 1))
    maps = maps / maps.amax((0, 1)).clamp_min(1e-12)
    return maps.cpu().numpy()
