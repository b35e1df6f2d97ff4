"""State dicts as safetensors files, and backbones whose torch module is built on demand."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Self

import safetensors.torch
import torch
from torch import Tensor

from tumorboard.config.architecture import Architecture
from tumorboard.models.backbones import Backbone, build_backbone
from tumorboard.storage.cache import compute_digest
from tumorboard.storage.path import StoragePath


class BackboneState:
    """A backbone's architecture, input size and weights.

    `content_hash` is enough to find a cached OpenVINO graph, so prediction can skip building the module and
    importing timm.
    """

    def __init__(self, architecture: Architecture, size: int, tensors: Mapping[str, Tensor]) -> None:
        self.architecture = architecture
        self.size = size
        self.tensors = tensors

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> Self:
        """Wrap an existing module without copying its weights."""
        state = cls(backbone.architecture, backbone.size, backbone.state_dict())
        state.backbone = backbone
        return state

    @cached_property
    def content_hash(self) -> str:
        """A digest of the architecture, the input size and all weights."""
        weights_hash = hashlib.sha256()
        for key in sorted(self.tensors):
            weights_hash.update(self.tensors[key].cpu().contiguous().numpy().data)
        return compute_digest(str(self.architecture), self.size, weights_hash.hexdigest())

    @cached_property
    def backbone(self) -> Backbone:
        """The torch module, which is built on first access."""
        backbone = build_backbone(self.architecture, self.size)
        backbone.load_state_dict(self.tensors, assign=True)
        return backbone


def write_state_dict(directory: StoragePath, key: str, state: Mapping[str, Tensor]) -> None:
    """Atomically write `state`, whose tensors may be on any device, to the file `key` in `directory`."""
    cpu_state = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in state.items()
    }
    with directory.write_atomically(key) as temporary_path:
        # `safetensors.torch.save_file` would make the file readable only by its owner.
        temporary_path.write_bytes(safetensors.torch.save(cpu_state))


def read_state_dict(directory: StoragePath, key: str) -> dict[str, Tensor]:
    """Read the file `key` into CPU tensors that stay valid if the file changes later."""
    if directory.is_local or directory.search_key:  # memory-mapping needs one copy instead of two
        mapped_state = safetensors.torch.load_file(directory.get_local_path(key))
        return {name: tensor.clone() for name, tensor in mapped_state.items()}
    return safetensors.torch.load(directory.read_bytes(key))
