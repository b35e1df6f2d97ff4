"""The fine-tuning recipe: defaults by architecture, layer decay, drop path and LoRA."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from timm.layers import DropPath

from tests.fitting import build_member_config
from tumorboard import TumorboardError
from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.models.backbones import build_backbone, get_feature_shapes
from tumorboard.models.heads import build_head
from tumorboard.runtimes.backends import TorchRuntime
from tumorboard.runtimes.device import detect_device
from tumorboard.training.fine_tuning import fine_tune_model, prepare_task
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.image_source import ImageSource

TRANSFORMER, CONVNEXT, RESNET = "test_vit.untrained", "test_convnext.untrained", "test_resnet.untrained"
INDICES = np.arange(32)
DATA = FoldData(INDICES, INDICES % 2, INDICES, "ab")
PIXELS = generate_sample_pixels(32, 32, 1)


def build_parts(backbone_name, **settings):
    config, device_config = (
        build_member_config("finetune", backbone=backbone_name, **settings),
        detect_device(),
    )
    backbone = build_backbone(config.architecture, 32)
    shapes = get_feature_shapes(TorchRuntime(backbone, device_config)(PIXELS[:1]))
    head = build_head(config, shapes, 2).to(device_config.device)
    return config, backbone, head, ImageSource(PIXELS.__getitem__, 32, 32, device_config), DATA


def get_rates(backbone_name, **settings):
    """Return each parameter's peak rate by name, the resolved config and the model."""
    task, config = prepare_task(ExitStack(), *build_parts(backbone_name, **settings), detect_device())
    rates = {tensor: group.peak_rate for group in task.parameter_groups for tensor in group.parameters}
    assert len(rates) == sum(len(group.parameters) for group in task.parameter_groups)
    return {name: rates[tensor] for name, tensor in task.model.named_parameters()}, config, task.model


def test_batch_norm_network_trains_all_layers_at_one_rate():
    rates, config, model = get_rates(RESNET)
    assert set(rates.values()) == {1e-3}
    assert config.gradient_clipping == 0
    assert not any(isinstance(module, DropPath) for module in model.modules())


@pytest.mark.parametrize("backbone_name", [TRANSFORMER, CONVNEXT])
def test_layer_norm_network_gets_a_low_rate_that_decays_toward_the_input(backbone_name):
    rates, config, model = get_rates(backbone_name)
    backbone_rates = [rate for name, rate in rates.items() if name.startswith("backbone")]
    assert backbone_rates[0] < backbone_rates[-1] <= 1e-4
    assert rates["head.output.weight"] == 1e-3
    assert config.gradient_clipping == 1
    assert any(isinstance(module, DropPath) and module.training for module in model.modules())


def test_settings_override_the_recipe():
    rates, config, _ = get_rates(TRANSFORMER, rate=0.01, layer_decay=0.5, gradient_clipping=0)
    first, second = (rates[f"backbone.network.blocks.{index}.attn.qkv.weight"] for index in (0, 1))
    assert (first / second, max(rates.values()), config.gradient_clipping) == (0.5, 0.01, 0)


def test_lora_changes_each_linear_weight_by_a_low_rank_matrix_and_nothing_else():
    config, backbone, *parts = build_parts(TRANSFORMER, lora=2, epochs=3, rate=0.01)
    before = {key: tensor.clone() for key, tensor in backbone.state_dict().items()}
    fine_tune_model(config, backbone, *parts, TrainingOptions(0, detect_device()))
    after = backbone.state_dict()
    assert list(after) == list(before)
    changes = {key: after[key] - before[key] for key in before if not after[key].equal(before[key])}
    assert {key.split(".", 3)[3] for key in changes} == {
        f"{layer}.weight" for layer in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    }
    assert {int(torch.linalg.matrix_rank(change, atol=1e-6)) for change in changes.values()} == {2}


def test_lora_rejects_a_network_without_linear_layers():
    with pytest.raises(TumorboardError, match="no linear layers to adapt"):
        get_rates(RESNET, lora=4)
