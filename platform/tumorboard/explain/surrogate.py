"""One differentiable score of the pixels that represents the ensemble, even if its fusion has no gradient."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.models.backbones import Backbone, FeatureMaps
from tumorboard.models.heads.protocol import Head
from tumorboard.models.member import Member
from tumorboard.runtimes.backends import move_to_device
from tumorboard.runtimes.device import DeviceConfig, detect_device

MIN_GRADIENT_SIMILARITY = 0.98  # the cosine similarity of a reduced-precision gradient to float32's


class GradientBackbone(nn.Module):
    """A copy of a backbone for gradient methods, so that their hooks never affect a concurrent prediction."""

    def __init__(self, backbone: Backbone, device_config: DeviceConfig) -> None:
        super().__init__()
        self.backbone = move_to_device(copy.deepcopy(backbone), device_config).requires_grad_(False)
        self._device_config = device_config
        is_cpu_bfloat16 = device_config.device == "cpu" and device_config.precision == "bfloat16"
        for module in self.backbone.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.to(device_config.dtype)  # autocast would otherwise convert the weights at every call
            if is_cpu_bfloat16 and hasattr(module, "fused_attn"):
                module.fused_attn = False  # type: ignore[assignment]  # its backward pass is slow there

    def forward(self, pixels: Tensor) -> FeatureMaps:
        """Compute float32 feature maps of square, float [image, row, column, channel] pixels of any size."""
        size = pixels.shape[1]
        if size != self.backbone.size:
            # Predictions resize with OpenCV. As a matrix product, the same resize is differentiable.
            identity = np.eye(size, dtype=np.float32)
            resize_weights = cv2.resize(identity, (size, self.backbone.size), interpolation=cv2.INTER_AREA)
            resize_matrix = torch.from_numpy(resize_weights).to(pixels.device)
            pixels = torch.einsum("ah,nhwc,bw->nabc", resize_matrix, pixels, resize_matrix).contiguous()
        with self._device_config.autocast():
            return tuple(feature_map.float() for feature_map in self.backbone(pixels))


class GradientBackboneCache:
    """Creates each `GradientBackbone` on first use, in the fastest precision with accurate gradients."""

    def __init__(self, channel_count: int) -> None:
        self.device_config = detect_device()
        self._channel_count = channel_count
        self._backbones: dict[str, GradientBackbone] = {}

    def get_backbones(self, member: Member) -> dict[str, GradientBackbone]:
        """Return the copies of `member`'s backbones, by backbone key."""
        for key, state in member.backbones.items():
            if key not in self._backbones:
                self._backbones[key] = self._copy_backbone(state.backbone)
        return {key: self._backbones[key] for key in member.backbones}

    def _copy_backbone(self, backbone: Backbone) -> GradientBackbone:
        fast_copy = GradientBackbone(backbone, self.device_config)
        if self.device_config.precision == "float32":
            return fast_copy
        float32_copy = GradientBackbone(backbone, replace(self.device_config, precision="float32"))
        similarity = torch.cosine_similarity(
            self._compute_sample_gradient(fast_copy), self._compute_sample_gradient(float32_copy), 0
        )
        return fast_copy if similarity >= MIN_GRADIENT_SIMILARITY else float32_copy

    @torch.enable_grad()
    def _compute_sample_gradient(self, backbone: GradientBackbone) -> Tensor:
        """Return the flattened gradient of a fixed sum of features at a fixed synthetic image."""
        image = generate_sample_pixels(1, backbone.backbone.size, self._channel_count)
        pixels = torch.from_numpy(image).to(self.device_config.device).float().requires_grad_()
        pooled_features = backbone(pixels)[-1].mean((1, 2))[0]
        return torch.autograd.grad(pooled_features[::2].sum(), pixels)[0].flatten()


class SurrogateScore(nn.Module):
    """The weighted sum of the members' class margins for the target.

    Each member's margin is divided by the range of its logits on the explained image, whose features are
    `feature_maps`, so that members with different logit scales are comparable.
    """

    def __init__(
        self,
        backbone_cache: GradientBackboneCache,
        weighted_members: Sequence[tuple[Member, float]],
        feature_maps: dict[str, FeatureMaps],
        target_index: int,
    ) -> None:
        super().__init__()
        self._device = backbone_cache.device_config.device
        self._target_index = target_index
        self._backbones_by_key: dict[str, GradientBackbone] = {}
        self._terms: list[tuple[str, Head, float]] = []  # each fold's backbone key, head and weight
        for member, weight in weighted_members:
            self._backbones_by_key |= backbone_cache.get_backbones(member)
            with torch.no_grad():
                fold_logits = [
                    head.compute_logits(head.compute_cam_features(feature_maps[key]))
                    for key, head in member.folds
                ]
            logits = torch.cat(fold_logits)
            logit_range = max(float((logits.amax(1) - logits.amin(1)).sum()), 1e-6)
            self._terms += [(key, head, weight / logit_range) for key, head in member.folds]
        # Captum hooks registered submodules. The heads are not registered, because predictions share them.
        self.backbones = nn.ModuleList(self._backbones_by_key.values())

    def to_input_tensor(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the backbones' device as float32."""
        return torch.tensor(array, dtype=torch.float32, device=self._device)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return one score for each image of float [image, row, column, channel] `pixels`."""
        feature_maps = {key: backbone(pixels) for key, backbone in self._backbones_by_key.items()}
        margins = [
            weight
            * compute_class_margin(head, head.compute_cam_features(feature_maps[key]), self._target_index)
            for key, head, weight in self._terms
        ]
        return torch.stack(margins).sum(0)


def compute_class_margin(head: Head, cam_features: FeatureMaps, target_index: int) -> Tensor:
    """Return the target's logit minus the mean logit: what raises all classes is evidence for none."""
    logits = head.compute_logits(cam_features)
    return logits[:, target_index] - logits.mean(1)
