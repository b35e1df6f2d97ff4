"""Class activation maps and attention maps, which reuse the feature maps of the prediction.

Grad-CAM's gradients are not averaged over positions (HiResCAM, by Draelos and Carin). Under average pooling
the gradient is the same at every position, so the result equals Grad-CAM. Under attention pooling, averaging
would highlight patches that the head ignores.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor

from tumorboard.explain.protocol import Attribution, AttributionRequest
from tumorboard.explain.surrogate import compute_class_margin
from tumorboard.models.backbones import FeatureMaps
from tumorboard.models.heads.attention import AttentionHead
from tumorboard.models.heads.protocol import Head
from tumorboard.models.member import Member

MIN_RECTIFIED_ACTIVATION = -0.4  # SiLU, GELU and hard swish never output less
ACTIVATION_EXPONENT = 5  # selected by the pointing game on validation images
MASK_TRAINING_NOTE = "The attention behind this map was trained with tumor masks."

# Takes a head, one image's feature maps and the target index. Returns [row, column] heatmaps of any sizes.
HeadHeatmapFunction = Callable[[Head, FeatureMaps, int], list[Tensor]]


def compute_gradcam(request: AttributionRequest) -> Attribution:
    """Compute Grad-CAM, with each member weighted by its contribution to the prediction."""
    terms = [(member, weight, compute_head_gradcam) for member, weight in request.weighted_members]
    return Attribution(_combine_heatmaps(request, terms), request.surrogate_notes)


def compute_gradcam_plus_plus(request: AttributionRequest) -> Attribution:
    """Compute Grad-CAM++, and fall back to Grad-CAM for members that violate its assumptions.

    Grad-CAM++ assumes that no feature is negative and that all positions have the same weight.
    """
    unsupported_names = [
        member.name
        for member, _ in request.weighted_members
        if isinstance(member.heads[0], AttentionHead)
        or request.feature_maps[member.folds[0][0]][-1].min() < MIN_RECTIFIED_ACTIVATION
    ]
    terms = [
        (
            member,
            weight,
            compute_head_gradcam if member.name in unsupported_names else compute_head_gradcam_plus_plus,
        )
        for member, weight in request.weighted_members
    ]
    notes = []
    if unsupported_names:
        notes.append(
            "Grad-CAM++ is not valid for negative features or attention heads, so Grad-CAM was used for "
            f"{', '.join(unsupported_names)}."
        )
    replaced_by = "gradcam" if len(unsupported_names) == len(terms) else None
    return Attribution(_combine_heatmaps(request, terms), notes + request.surrogate_notes, replaced_by)


def compute_attention(request: AttributionRequest) -> Attribution:
    """Compute the attention heads' own map. If some were trained with masks, use only those."""
    attention_members = _get_attention_members(request)
    if not attention_members:
        return _fall_back_to_gradcam(request)
    supervised = [(member, weight) for member, weight in attention_members if member.metadata.taught_by_masks]
    if not supervised:
        terms = [(member, weight, _compute_query_maps) for member, weight in attention_members]
        return Attribution(_combine_heatmaps(request, terms))

    # The weighted geometric mean of the first query's maps: masks supervise only that query.
    size = request.ensemble.info.size
    total_weight = sum(weight for _, weight in supervised)
    log_heatmap = np.zeros((size, size), np.float32)
    for member, weight in supervised:
        fold_maps = [
            _compute_query_maps(head, request.feature_maps[backbone_key], request.target_index)[0]
            for backbone_key, head in member.folds
        ]
        mean_log_map = torch.stack(fold_maps).clamp_min(1e-9).log().mean(0).cpu().numpy()
        log_heatmap += weight / total_weight * cv2.resize(mean_log_map, (size, size))
    heatmap = cv2.GaussianBlur(np.exp(log_heatmap), (0, 0), size / 45)
    return Attribution(heatmap, [MASK_TRAINING_NOTE], taught_by_masks=True)


def compute_focus(request: AttributionRequest) -> Attribution:
    """Weight each patch's gradient by its activation, and multiply the maps of all attention members.

    Attention that was trained without masks also covers background and healthy tissue, but weakly and not in
    every member. The exponent and the product both suppress those patches.
    """
    attention_members = _get_attention_members(request)
    if not attention_members:
        return _fall_back_to_gradcam(request)
    size = request.ensemble.info.size
    total_weight = sum(weight for _, weight in attention_members)
    heatmap = np.ones((size, size), np.float32)
    for member, weight in attention_members:
        fold_maps = []
        for backbone_key, head in member.folds:
            feature_maps = request.feature_maps[backbone_key]
            features, gradient = _compute_feature_gradients(head, feature_maps, request.target_index)[0]
            fold_map = gradient.norm(dim=2) * features.norm(dim=2) ** ACTIVATION_EXPONENT
            fold_maps.append(fold_map / fold_map.mean().clamp_min(1e-30))
        mean_map = torch.stack(fold_maps).mean(0).cpu().numpy()
        smoothed_map = cv2.GaussianBlur(cv2.resize(mean_map, (size, size)), (0, 0), size / 32).clip(0)
        heatmap *= smoothed_map ** (weight / total_weight)
    uses_masks = any(member.metadata.taught_by_masks for member, _ in attention_members)
    return Attribution(heatmap, [MASK_TRAINING_NOTE] if uses_masks else [], taught_by_masks=uses_masks)


def compute_head_gradcam(head: Head, feature_maps: FeatureMaps, target_index: int) -> list[Tensor]:
    """Return one signed [row, column] Grad-CAM heatmap for each feature map that `head` reads."""
    pairs = _compute_feature_gradients(head, feature_maps, target_index)
    return [(features * gradient).sum(2) for features, gradient in pairs]


def compute_head_gradcam_plus_plus(head: Head, feature_maps: FeatureMaps, target_index: int) -> list[Tensor]:
    """Return the Grad-CAM++ heatmap (Chattopadhay et al., 2018) of the deepest feature map."""
    features, gradient = _compute_feature_gradients(head, feature_maps, target_index)[-1]
    features, gradient = features.relu(), gradient.relu()
    alpha = 1 / (2 + features.sum((0, 1)) * gradient)
    return [features @ (alpha * gradient).sum((0, 1))]


def _get_attention_members(request: AttributionRequest) -> list[tuple[Member, float]]:
    """Return the members that have an attention head, each with its weight in the fusion."""
    ensemble = request.ensemble
    pairs = zip(ensemble.member_runner.members, ensemble.fusion.rule.shares, strict=True)
    return [(member, weight) for member, weight in pairs if isinstance(member.heads[0], AttentionHead)]


def _fall_back_to_gradcam(request: AttributionRequest) -> Attribution:
    attribution = compute_gradcam(request)
    notes = ["No member has an attention head.", *attribution.notes]
    return replace(attribution, notes=notes, replaced_by="gradcam")


@torch.no_grad()
def _compute_query_maps(head: Head, feature_maps: FeatureMaps, target_index: int) -> list[Tensor]:
    """Return the [row, column] attention weights of each query. They do not depend on `target_index`."""
    assert isinstance(head, AttentionHead)
    cam_features = head.compute_cam_features(feature_maps)
    return list(head.compute_log_attention(cam_features)[0].exp().unflatten(1, cam_features[0].shape[1:3]))


def _compute_feature_gradients(
    head: Head, feature_maps: FeatureMaps, target_index: int
) -> list[tuple[Tensor, Tensor]]:
    """Return each of the head's CAM features with the target's gradient, both as [row, column, feature]."""
    with torch.no_grad():
        cam_features = head.compute_cam_features(feature_maps)
    with torch.enable_grad():
        cam_features = tuple(features.detach().requires_grad_() for features in cam_features)
        gradients = torch.autograd.grad(compute_class_margin(head, cam_features, target_index), cam_features)
    pairs = zip(cam_features, gradients, strict=True)
    return [(features.detach()[0], gradient[0]) for features, gradient in pairs]


def _combine_heatmaps(
    request: AttributionRequest, terms: Sequence[tuple[Member, float, HeadHeatmapFunction]]
) -> np.ndarray:
    """Sum each member's heatmaps over its folds, scale the peak to its weight, and add up the members."""
    size = request.ensemble.info.size
    combined = np.zeros((size, size), np.float32)
    for member, weight, compute_heatmaps in terms:
        heatmaps = [
            cv2.resize(heatmap.cpu().numpy(), (size, size))
            for backbone_key, head in member.folds
            for heatmap in compute_heatmaps(head, request.feature_maps[backbone_key], request.target_index)
        ]
        member_heatmap = np.sum(heatmaps, axis=0).clip(0)
        combined += weight * member_heatmap / max(member_heatmap.max(), 1e-12)
    return combined
