"""The loss, the optimizer and the learning-rate schedule that a `TrainingConfig` describes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from tumorboard.config.training import TrainingConfig
from tumorboard.training.fold_data import FoldData

WARMUP_FRACTION = 0.15  # of the cosine schedule
CYCLE_EPOCHS = 4
CYCLE_MIN_FACTOR = 0.1
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "adamax": partial(torch.optim.Adamax, foreach=True),
    "sgd": partial(torch.optim.SGD, momentum=0.9, fused=True),
}
CAPTURABLE_OPTIMIZERS = {"adamw", "adam"}  # whose step can be part of a CUDA graph


class ParameterGroup(NamedTuple):
    """Parameters that share a peak learning rate."""

    parameters: list[nn.Parameter]
    peak_rate: float
    weight_decay: float | None = None  # defaults to the config's


def create_criterion(config: TrainingConfig, data: FoldData, device: str) -> nn.CrossEntropyLoss:
    """Create the cross-entropy loss with the class weights and the label smoothing of `config`."""
    class_weights = data.compute_class_weights(config.class_weights, device)
    return nn.CrossEntropyLoss(class_weights, label_smoothing=config.label_smoothing)


def create_optimizer(
    config: TrainingConfig, groups: Sequence[ParameterGroup], is_capturable: bool = False
) -> torch.optim.Optimizer:
    """Create the optimizer for the parameters in `groups` that require gradients.

    A capturable optimizer reads each learning rate from a tensor on the GPU.
    """
    optimizer_groups = [
        {
            "params": trainable,
            "lr": torch.tensor(group.peak_rate, device="cuda") if is_capturable else group.peak_rate,
            "peak_rate": group.peak_rate,
            "weight_decay": config.weight_decay if group.weight_decay is None else group.weight_decay,
        }
        for group in groups
        if (trainable := [parameter for parameter in group.parameters if parameter.requires_grad])
    ]
    options = {"capturable": True} if is_capturable else {}
    optimizer = OPTIMIZERS[config.optimiser](optimizer_groups, **options)
    if config.optimiser == "sgd":
        # Fused SGD allocates momentum buffers in its first step only, and leaves them uninitialized if the
        # gradient scaler skips that step. It then fails on a parameter whose first gradient arrives later.
        for optimizer_group in optimizer.param_groups:
            for parameter in optimizer_group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def compute_rate_factor(config: TrainingConfig, progress: float, epoch: float, plateau_count: int) -> float:
    """Return the learning rate as a fraction of its peak.

    `progress` runs from 0 to 1 in steps or in time, whichever is ahead, so a cosine schedule that is
    shortened by a deadline still anneals completely. `epoch` is fractional.
    """
    match config.schedule:
        case "cosine" if progress < WARMUP_FRACTION:
            return progress / WARMUP_FRACTION
        case "cosine":
            return (1 + math.cos(math.pi * (progress - WARMUP_FRACTION) / (1 - WARMUP_FRACTION))) / 2
        case "cyclic":
            return 1 - (1 - CYCLE_MIN_FACTOR) * abs(1 - 2 * (epoch / CYCLE_EPOCHS % 1))
        case "plateau":
            return config.plateau_factor**plateau_count
    return 1
