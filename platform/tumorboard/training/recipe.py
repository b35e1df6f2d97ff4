"""Prepares a network for fine-tuning, with the defaults that suit its architecture."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import nn

from tumorboard.config.members import TunedMemberConfig
from tumorboard.config.members.fine_tuned import BranchConfig
from tumorboard.errors import TumorboardError
from tumorboard.models.backbones import SingleBackbone
from tumorboard.training.lora import apply_lora
from tumorboard.training.optimizers import ParameterGroup

DROP_PATH_ATTRIBUTES = ("drop_path", "drop_path1", "drop_path2")  # of timm's residual blocks


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters whose defaults depend on the network. The fields are keys of a member."""

    rate: float
    layer_decay: float
    drop_path: float
    gradient_clipping: float
    min_head_rate: float = 0  # a new head must learn faster than a pretrained transformer may change


BATCH_NORM_RECIPE = Recipe(rate=1e-3, layer_decay=1, drop_path=0, gradient_clipping=0)
LAYER_NORM_RECIPE = Recipe(rate=1e-4, layer_decay=0.8, drop_path=0.1, gradient_clipping=1, min_head_rate=1e-3)
LORA_RECIPE = replace(LAYER_NORM_RECIPE, rate=5e-4, layer_decay=1)


def resolve_recipe(config: TunedMemberConfig, branch: BranchConfig, network: SingleBackbone) -> Recipe:
    """Return the recipe for `network`, with the values that `config` and `branch` set.

    Layer normalization marks transformers and ConvNeXts, whose pretrained features a high rate destroys.
    """
    has_layer_norm = any(isinstance(module, nn.LayerNorm | nn.RMSNorm) for module in network.modules())
    recipe = LORA_RECIPE if config.lora else LAYER_NORM_RECIPE if has_layer_norm else BATCH_NORM_RECIPE
    values = config.model_dump(include=set(vars(recipe)), exclude_none=True)
    return replace(recipe, **values | branch.model_dump(include={"rate"}, exclude_none=True))


@contextmanager
def prepare_network(
    config: TunedMemberConfig, branch: BranchConfig, network: SingleBackbone, recipe: Recipe
) -> Iterator[list[ParameterGroup]]:
    """Put the trainable parts of `network` in training mode, and yield its parameter groups."""
    if branch.frozen:
        network.requires_grad_(False)
        yield []
        return
    if recipe.drop_path:
        _insert_drop_path(network, recipe.drop_path)
    _unfreeze_stages(branch, network)
    with apply_lora(network, config.lora) if config.lora else nullcontext() as layer_count:
        if layer_count == 0:
            raise TumorboardError(f"{branch.backbone} has no linear layers to adapt, so lora must be 0.")
        yield _group_parameters(network, recipe, config.weight_decay)


@contextmanager
def compile_blocks(network: nn.Module) -> Iterator[None]:
    """Run the residual blocks through `torch.compile`. Equal blocks share one compilation."""
    blocks = [module for module in network.modules() if type(module).__name__.endswith("Block")]
    for block in blocks:
        block.forward = torch.compile(block.forward, dynamic=False)
    yield
    for block in blocks:
        del block.forward


def _insert_drop_path(network: nn.Module, probability: float) -> None:
    """Give every residual branch the same `probability`. `DropPath` is inert in evaluation mode."""
    from timm.layers import DropPath

    for module in list(network.modules()):
        for name in DROP_PATH_ATTRIBUTES:
            if isinstance(getattr(module, name, False), nn.Identity | DropPath | None):
                setattr(module, name, DropPath(probability))


def _unfreeze_stages(branch: BranchConfig, network: SingleBackbone) -> None:
    """Train all stages after `branch.frozen_stages`. Frozen stages also keep their batch statistics."""
    network.train().requires_grad_()
    if not branch.frozen_stages:
        return
    stage_names = network.list_stage_names()
    if branch.frozen_stages >= len(stage_names):
        raise TumorboardError(
            f"{branch.backbone} has {len(stage_names)} stages, so frozen_stages must be lower."
        )
    last_frozen_stage = network.network.get_submodule(stage_names[branch.frozen_stages - 1])
    last_frozen_module = list(last_frozen_stage.modules())[-1]
    modules = list(network.network.modules())
    for module in modules[: modules.index(last_frozen_module) + 1]:
        module.training = False  # `eval()` would also affect the trainable children of a container
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)


def _group_parameters(network: SingleBackbone, recipe: Recipe, weight_decay: float) -> list[ParameterGroup]:
    """With layer decay, timm assigns the layers, and exempts biases and scales from weight decay."""
    if recipe.layer_decay == 1:
        return [ParameterGroup(list(network.parameters()), recipe.rate)]
    from timm.optim import param_groups_layer_decay

    groups = param_groups_layer_decay(network.network, weight_decay, layer_decay=recipe.layer_decay)
    return [
        ParameterGroup(group["params"], recipe.rate * group["lr_scale"], group["weight_decay"])
        for group in groups
    ]
