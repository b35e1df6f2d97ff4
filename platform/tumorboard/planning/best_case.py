"""An optimistic profile of a member, which needs neither its weights nor a forward pass.

A member that does not fit the plan even at this speed is never downloaded or profiled.
"""

import torch

from tumorboard.config.architecture import Architecture
from tumorboard.config.members import AnyMemberConfig
from tumorboard.models.backbones import SingleBackbone, build_backbone
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.training.profiler import Profile

MATRIX_SIZES = {"cpu": 768, "cuda": 4096}  # large enough to reach the device's peak rate
OPENVINO_SPEEDUP = 2  # the most that it gains over torch's matrix product, with int8
PASSES_PER_TRAINED_LAYER = 2  # forward and backward; LoRA needs no third pass for the weights' gradients
BYTES_PER_PARAMETER = 4


def measure_peak_flops(device_config: DeviceConfig) -> float:
    """Return the floating-point operations per second of a large matrix product on the device."""
    size = MATRIX_SIZES[device_config.device]
    matrix = torch.rand(size, size, device=device_config.device)
    with device_config.autocast():
        matrix = matrix @ matrix / size  # converts it to the precision of training
        return 2 * size**3 / device_config.measure_seconds(lambda: matrix @ matrix)


def estimate_best_profile(config: AnyMemberConfig, peak_flops: float, device_config: DeviceConfig) -> Profile:
    """Return the profile that `config` would have if its backbone ran at `peak_flops` with no overhead."""
    flop_count, parameter_count = count_operations(config.architecture, max(config.sizes))
    seconds = flop_count / peak_flops
    min_seconds = max_seconds = 0.0
    if config.is_fine_tuned:
        has_frozen_layers = any(branch.frozen or branch.frozen_stages for branch in config.list_branches())
        epoch_seconds = seconds * (1 if has_frozen_layers else PASSES_PER_TRAINED_LAYER)
        min_seconds, max_seconds = (epoch_seconds * epochs for epochs in config.get_epoch_range())
    elif device_config.use_openvino:
        seconds /= OPENVINO_SPEEDUP
    return Profile(
        load=0,
        backbone=seconds,
        head=0,
        training=min_seconds,
        most_training=max_seconds,
        feature_bytes=0,
        working_bytes=BYTES_PER_PARAMETER * parameter_count,
        latency=seconds,
    )


def count_operations(architecture: Architecture, size: int) -> tuple[float, int]:
    """Estimate the operations for one image of `size` pixels, and count the parameters.

    The modules are created on torch's meta device, which allocates and initializes nothing.
    """
    with torch.device("meta"):
        backbone = build_backbone(architecture, size)
    flop_count = sum(_count_network_operations(network, size) for network in backbone.networks)
    return flop_count, sum(parameter.numel() for parameter in backbone.parameters())


def _count_network_operations(backbone: SingleBackbone, size: int) -> float:
    """Count two operations for each weight of a stage at each position of that stage's output."""
    modules, start, flop_count = list(backbone.network.modules()), 0, 0.0
    modules_by_name = dict(backbone.network.named_modules())
    for stage in getattr(backbone.network, "feature_info", None) or []:
        if stage["module"] in modules_by_name:
            end = modules.index(list(modules_by_name[stage["module"]].modules())[-1]) + 1
            weights = (getattr(module, "weight", None) for module in modules[start:end])
            weight_count = sum(weight.numel() for weight in weights if isinstance(weight, torch.Tensor))
            flop_count += 2 * weight_count * (size // stage.get("reduction", size)) ** 2
            start = max(start, end)
    return flop_count
