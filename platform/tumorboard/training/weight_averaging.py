"""Stochastic weight averaging: the mean of the weights over the end of a training run."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass
class WeightAverage:
    """The running mean of a model's trained parameters and of its floating-point buffers."""

    state: dict[str, Tensor] = field(default_factory=dict)
    sample_count: int = 0

    @torch.no_grad()
    def add_sample(self, model: nn.Module) -> None:
        """Add the current weights of `model` to the mean."""
        tensors: dict[str, Tensor] = {
            name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad
        }
        tensors |= {name: tensor for name, tensor in model.named_buffers() if tensor.is_floating_point()}
        self.sample_count += 1
        if self.sample_count == 1:
            self.state = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            return
        self.state = {name: self.state[name].to(tensor.device) for name, tensor in tensors.items()}
        torch._foreach_lerp_([*self.state.values()], [*tensors.values()], 1 / self.sample_count)
