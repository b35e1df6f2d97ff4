"""Low-rank adaptation (Hu et al., 2021) of a network's linear layers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional


class LoraLinear(nn.Module):
    """A frozen linear layer plus a trained update of rank `rank`, which starts at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        down = torch.randn(rank, base.in_features) / math.sqrt(base.in_features)
        self.down = nn.Parameter(down.to(base.weight.device))
        self.up = nn.Parameter(base.weight.new_zeros(base.out_features, rank))

    @property
    def weight(self) -> Tensor:
        """The merged weight. Some attention modules read it instead of calling the layer."""
        return self.base.weight + self.up @ self.down

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    def forward(self, features: Tensor) -> Tensor:
        return self.base(features) + functional.linear(functional.linear(features, self.down), self.up)


@contextmanager
def apply_lora(network: nn.Module, rank: int) -> Iterator[int]:
    """Train only low-rank updates of the trainable linear layers, and merge them into `network` on exit.

    Yields the number of adapted layers. The stored model is an ordinary network, so predictions cost no more.
    """
    adapters = [
        (parent, name, LoraLinear(child, rank))
        for parent in network.modules()
        for name, child in parent.named_children()
        if isinstance(child, nn.Linear) and child.weight.requires_grad
    ]
    network.requires_grad_(False)
    for parent, name, adapter in adapters:
        parent.set_submodule(name, adapter)
    yield len(adapters)
    with torch.no_grad():
        for parent, name, adapter in adapters:
            adapter.base.weight.copy_(adapter.weight)
            parent.set_submodule(name, adapter.base)
