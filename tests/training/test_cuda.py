"""Behavior that only a GPU can show. Where there is one, the other training tests also run on it."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from tests.fitting import build_member_config, fit_member
from tests.processes import build_environment, run_command
from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.models.backbones import build_backbone, get_feature_shapes
from tumorboard.models.heads import build_head
from tumorboard.runtimes.backends import TorchRuntime
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.storage.path import StoragePath
from tumorboard.training.checkpoints import CheckpointFile
from tumorboard.training.cuda_graphs import WARM_UP_STEP_COUNT, CapturedStep
from tumorboard.training.fine_tuning import fine_tune_model
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.image_source import ImageSource

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")

DEVICE = "cuda"
PRECISIONS = ["bfloat16", "float16", "float32"]
INDICES = np.arange(64)
LABELS = INDICES % 2


def fine_tune_on_gpu(cache, precision, checkpoint_store=None, interrupted_epoch=None):
    """Train a network to detect inverted images. Return its state dict and the training probabilities."""
    images = generate_sample_pixels(64, 96, 1)
    images[LABELS == 1] = 255 - images[LABELS == 1]
    device_config = DeviceConfig(DEVICE, precision, use_openvino=False)
    config = build_member_config("finetune", epochs=12, dropout=0.2, checkpoint_seconds=0)
    torch.manual_seed(0)
    backbone = build_backbone(config.architecture, 96, cache)
    runtime = TorchRuntime(backbone, device_config)
    head = build_head(config, get_feature_shapes(runtime(images)), 2).to(DEVICE)

    def begin_epoch(epoch):
        if epoch == interrupted_epoch:
            raise SystemExit

    head.begin_epoch = begin_epoch
    options = TrainingOptions(0, device_config, checkpoint_store=checkpoint_store)
    fine_tune_model(
        config,
        backbone,
        head,
        ImageSource(images.__getitem__, 64, 96, device_config),
        FoldData(INDICES, LABELS, INDICES, "ab"),
        options,
    )
    return backbone.state_dict(), head(runtime(images)).detach().cpu().numpy()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_fine_tuning_learns_in_each_precision(precision, cache):
    _, probabilities = fine_tune_on_gpu(cache, precision)
    assert (probabilities.argmax(1) == LABELS).mean() > 0.9


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("softmax", {"rate": 0.01, "epochs": 40, "class_weights": "balanced"}),
        ("attention", {"optimiser": "sgd", "rate": 0.02, "epochs": 20, "views": 2}),
        ("finetune", {"epochs": 6, "frozen_stages": 2, "int8": True}),
    ],
)
def test_member_learns_in_float16(head, settings, training_set, cache):
    """GPUs without bfloat16 train in float16 with loss scaling."""
    config, device_config = build_member_config(head, **settings), DeviceConfig(DEVICE, "float16", False)
    _, probabilities = fit_member(training_set, cache, "member", config, 128, device_config)
    assert (probabilities.argmax(1) == training_set.labels).mean() > 0.5  # chance is 0.25


@pytest.mark.usefixtures("deterministic_algorithms")
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_resumed_fine_tuning_equals_uninterrupted_fine_tuning(precision, cache, tmp_path):
    expected_state, _ = fine_tune_on_gpu(cache, precision)
    checkpoint_file = CheckpointFile(StoragePath.from_location(tmp_path), "checkpoint")
    with pytest.raises(SystemExit):
        fine_tune_on_gpu(cache, precision, checkpoint_file, interrupted_epoch=5)
    state, _ = fine_tune_on_gpu(cache, precision, checkpoint_file)
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)


def test_batched_predictions_match_single_image_and_cpu_predictions(searched, model, phantoms):
    paths = [phantoms.parent / path for path in pd.read_csv(phantoms)["path"][:32]]
    command = ["tumorboard", "predict", "first", *paths, "--json", "--storage", searched.storage]
    cpu_environment = build_environment(CUDA_VISIBLE_DEVICES="", TUMORBOARD_RUNTIME="float32")
    cpu_lines = run_command(*command, env=cpu_environment).stdout.splitlines()

    on_cpu = [list(json.loads(line)["probabilities"].values()) for line in cpu_lines]
    batched = [list(prediction.probabilities.values()) for prediction in model.predict(paths)]
    single = [list(model.predict(path).probabilities.values()) for path in paths]

    np.testing.assert_allclose(single, batched, atol=0.05)
    np.testing.assert_allclose(on_cpu, batched, atol=0.05)


@pytest.mark.usefixtures("deterministic_algorithms")
def test_cuda_graph_trains_like_eager_steps(cache, monkeypatch):
    replay_count, replay = 0, torch.cuda.CUDAGraph.replay

    def count_replay(graph):
        nonlocal replay_count
        replay_count += 1
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", count_replay)
    state, _ = fine_tune_on_gpu(cache, "bfloat16")
    assert replay_count == 12 * 4 - WARM_UP_STEP_COUNT
    monkeypatch.setattr("tumorboard.training.cuda_graphs.WARM_UP_STEP_COUNT", 10**6)
    torch.testing.assert_close(state, fine_tune_on_gpu(cache, "bfloat16")[0], rtol=0, atol=1e-4)


def test_step_that_synchronizes_stays_eager():
    total = torch.zeros(1, device=DEVICE)
    step = CapturedStep(lambda batch: total.add_(batch[0].item()))
    for value in range(5):
        step((torch.full((1,), value, device=DEVICE),))
    assert total.item() == 10
