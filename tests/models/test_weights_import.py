"""Imported weights must give the features of the network that was saved, or be rejected by name."""

import argparse
import hashlib
import json
from copy import deepcopy
from datetime import date

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from tests import weights
from tumorboard import TumorboardError
from tumorboard.config.loading import load_space
from tumorboard.models.backbones import build_backbone
from tumorboard.models.pretrained import resolve_backbone_name
from tumorboard.models.weights_import import import_weights
from tumorboard.storage.path import StoragePath

SIZE = 64
PIXELS = torch.randint(256, (2, SIZE, SIZE, 1), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def create_lab_network(name="test_resnet", seed=0, **options):
    torch.manual_seed(seed)
    network = timm.create_model(name, num_classes=3, **options).eval()
    for parameter in network.parameters():  # timm initializes some to 0, which would hide the layers below
        parameter.data += 0.02 * torch.randn_like(parameter)
    return network


STATE = create_lab_network().state_dict()


def add_prefix(prefix, state=STATE):
    return {prefix + key: tensor for key, tensor in state.items()}


def load_member(directory, **settings):
    member = {"head": "linear", "backbone": "test_resnet", "depths": "last"} | settings
    space = load_space(None, {"members.lab": member}, None, resolve_backbone_name)
    return import_weights(space, StoragePath.from_location(directory / "cache")).members["lab"]


def assert_same_features(directory, config, network, mean=None, std=None):
    """Compares with plain timm, on pixels that are normalized with `mean` and `std`."""
    mean = torch.tensor(mean or network.pretrained_cfg["mean"])
    std = torch.tensor(std or network.pretrained_cfg["std"])
    backbone = build_backbone(config.architecture, SIZE, StoragePath.from_location(directory / "cache"))
    expected = network.forward_features(((PIXELS / 255 - mean) / std).permute(0, 3, 1, 2))
    torch.testing.assert_close(backbone(PIXELS)[0], backbone.to_feature_map(expected), atol=1e-4, rtol=1e-4)


def write_model_directory(directory, network, **config):
    directory.mkdir(parents=True)
    safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))


CHECKPOINTS = {
    "plain": STATE,
    "ddp-and-compile": add_prefix("module._orig_mod."),
    "timm-script": {
        "state_dict": STATE,
        "state_dict_ema": create_lab_network(seed=1).state_dict(),
        "args": argparse.Namespace(rate=0.1),
        "metric": np.float64(0.9),
    },
    "training-loop": {"model": add_prefix("module."), "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
    "other-wrapper": {"net": add_prefix("module."), "epoch": 3},
    "lightning": {"state_dict": add_prefix("encoder.") | {"projection.weight": torch.ones(2, 2)}},
    "replaced-classifier": {key.replace("fc.", "fc.1."): tensor for key, tensor in STATE.items()},
    "no-classifier": {key: tensor for key, tensor in STATE.items() if not key.startswith("fc.")},
}


@pytest.mark.parametrize("layout", [*CHECKPOINTS, "safetensors"])
def test_checkpoint_gives_the_features_of_the_saved_network(tmp_path, layout):
    path = tmp_path / "lab.ckpt"
    if layout == "safetensors":
        safetensors.torch.save_file(STATE, path)
    else:
        torch.save(CHECKPOINTS[layout], path)
    config = load_member(tmp_path, checkpoint=path)
    assert config.networks[0].sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
    path.unlink()
    assert_same_features(tmp_path, config, create_lab_network())


@pytest.mark.parametrize("grey", [False, True])
def test_directory_provides_the_arguments_and_the_normalization(tmp_path, grey):
    arguments = {"depth": 2, "in_chans": 1, "img_size": SIZE}
    network = create_lab_network("test_vit", **arguments)
    normalization = {"mean": [0.2], "std": [0.3]}
    write_model_directory(
        tmp_path / "lab", network, architecture="test_vit", model_args=arguments, pretrained_cfg=normalization
    )
    config = load_member(tmp_path, backbone=f"local-dir:{tmp_path / 'lab'}", grey=grey)
    assert_same_features(tmp_path, config, network, **normalization)


def test_transformer_from_another_image_size_keeps_its_position_embedding(tmp_path):
    network = create_lab_network("test_vit", img_size=SIZE)
    torch.save(network.state_dict(), tmp_path / "lab.pt")
    config = load_member(tmp_path, backbone="test_vit", checkpoint=tmp_path / "lab.pt")
    assert_same_features(tmp_path, config, network)


def test_hub_backbone_is_carried_to_a_site_without_a_network(tmp_path, monkeypatch, command):
    backbone, network = "hf-hub:lab/resnet@v2", create_lab_network()
    write_model_directory(tmp_path / "lab/resnet/v2", network, architecture="test_resnet", license="mit")
    flags = ["--set", f"members={{lab: {{head: linear, backbone: '{backbone}'}}}}"]
    with monkeypatch.context() as patch:
        patch.setattr(
            huggingface_hub, "hf_hub_download", lambda name, file, revision: tmp_path / name / revision / file
        )
        command("weights", *flags, "--storage", tmp_path / "carried")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(TumorboardError, match="hf-hub:lab/resnet@v2 could not be downloaded"):
        load_member(tmp_path, backbone=backbone)
    command("weights", *flags, "--from", tmp_path / "carried", "--storage", tmp_path)
    config = load_member(tmp_path, backbone=backbone)
    assert (config.networks[0].source, config.networks[0].license) == (backbone, "mit")
    assert_same_features(tmp_path, config, network)


def test_cache_keys_follow_the_content_instead_of_the_path(tmp_path):
    for name in ("first.pt", "copy.pt"):
        safetensors.torch.save_file(STATE, tmp_path / name)
    first = load_member(tmp_path, checkpoint=tmp_path / "first.pt")
    assert load_member(tmp_path, checkpoint=tmp_path / "copy.pt").list_view_keys() == first.list_view_keys()

    other_network = create_lab_network(seed=1)
    safetensors.torch.save_file(other_network.state_dict(), tmp_path / "first.pt")
    swapped = load_member(tmp_path, checkpoint=tmp_path / "first.pt")
    assert swapped != first
    assert swapped.list_view_keys() != first.list_view_keys()
    assert_same_features(tmp_path, swapped, other_network)


def test_searched_checkpoints_are_relative_to_the_space_and_are_read_only_once(tmp_path):
    for seed in (0, 1):
        torch.save(create_lab_network(seed=seed).state_dict(), tmp_path / f"{seed}.pt")
    member = "{head: linear, backbone: test_resnet, depths: last, search: {over: {checkpoint: [0.pt, 1.pt]}}}"
    (tmp_path / "space.yaml").write_text(f"members: {{lab: {member}}}")
    space = load_space(str(tmp_path / "space.yaml"), {}, None, resolve_backbone_name)
    config = import_weights(space, StoragePath.from_location(tmp_path / "cache")).members["lab"]
    (tmp_path / "1.pt").unlink()
    trial_config = config.get_trial_config({"checkpoint": config.search.over["checkpoint"][1]})
    assert_same_features(tmp_path, trial_config, create_lab_network(seed=1))


def remove_key(state, key):
    return {name: tensor for name, tensor in state.items() if name != key}


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (remove_key(STATE, "layer2.0.conv1.weight"), r"Missing keys:\n  layer2\.0\.conv1\.weight$"),
        (STATE | {"layer9.weight": torch.ones(1)}, r"Unexpected keys:\n  layer9\.weight$"),
        (STATE | {"bn1.bias": torch.ones(5)}, r"size mismatch for bn1\.bias"),
        (STATE | {"bn1.bias": STATE["bn1.bias"] * torch.nan}, r"NaN or infinite values:\n  bn1\.bias$"),
        (create_lab_network("test_vit").state_dict(), r"(?s)Missing keys:\n  conv1.*Unexpected.*pos_embed"),
        (create_lab_network(in_chans=4).state_dict(), r"conv1\.0 weight shape \(\d+, 4,"),
        ({"student": STATE, "teacher": deepcopy(STATE)}, r"(?s)several networks.*'student\.'.*'teacher\.'"),
        ({"model": STATE, "date": date(2020, 1, 1)}, r"pickled datetime\.date"),
        ({"epoch": 3}, "contains no state dict"),
        (b"version https://git-lfs.github.com/spec/v1", "neither a safetensors file nor"),
        (None, "does not exist"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_checkpoint_that_does_not_fit_is_rejected_with_the_cause(tmp_path, checkpoint, message):
    path = tmp_path / "lab.pt"
    if isinstance(checkpoint, bytes):
        path.write_bytes(checkpoint)
    elif checkpoint:
        torch.save(checkpoint, path)
    with pytest.raises(TumorboardError, match=message) as error:
        load_member(tmp_path, checkpoint=path)
    assert str(error.value).startswith("members.lab: ")
    assert str(path) in str(error.value)
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": ["test_resnet", "test_vit"], "checkpoint": "lab.pt"}, "needs a single backbone"),
        ({"backbone": "plain_cnn", "checkpoint": "lab.pt"}, "only be imported for timm models"),
        ({"backbone": "owner/model"}, "Write hf-hub:OWNER/REPOSITORY"),
        ({"backbone": "local-dir:absent"}, "has no config.json"),
        ({"backbone": "local-dir:transformers"}, "not in timm's format"),
        ({"backbone": "local-dir:reserved"}, "remove checkpoint_path from the model_args"),
        (
            {"search": {"over": {"backbone": [weights.SMALL_BACKBONE], "checkpoint": ["lab.pt"]}}},
            "together with its backbone",
        ),
    ],
)
def test_invalid_source_is_rejected_with_the_cause(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    network = torch.nn.Linear(1, 1)
    write_model_directory(tmp_path / "transformers", network, architectures=["ResNetModel"])
    arguments = {"checkpoint_path": "other.pt"}
    write_model_directory(tmp_path / "reserved", network, architecture="test_resnet", model_args=arguments)
    with pytest.raises(TumorboardError, match=message):
        load_member(tmp_path, **settings)
