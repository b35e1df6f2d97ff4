"""The training loop, on a one-parameter model and on a small convolutional network."""

import math
import threading
import time
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
from torch import nn

from tests.fitting import FLOAT32_CPU
from tumorboard.config.training import TrainingConfig
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.storage.path import StoragePath
from tumorboard.training.checkpoints import CheckpointFile
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.loop import TrainingResult, TrainingTask, train_model
from tumorboard.training.optimizers import OPTIMIZERS

INDICES = np.arange(100)
GROUPS = INDICES // 5
OPTIONS = TrainingOptions(seed=0, device_config=FLOAT32_CPU)
FLOAT16_OPTIONS = replace(OPTIONS, device_config=replace(FLOAT32_CPU, precision="float16"))


@dataclass
class ScalarRun:
    """The observations from `train_scalar`."""

    result: TrainingResult | None = None
    final_weight: float = 0
    weights: list[float] = field(default_factory=list)  # before each step
    train_indices: set[int] = field(default_factory=set)
    validation_indices: set[int] = field(default_factory=set)


def train_scalar(options=OPTIONS, best_weight=math.inf, step_seconds=0, **settings):
    """Train one weight with a constant gradient of -1, so that each Adam step adds the learning rate.

    The validation loss is lowest at `best_weight`.
    """
    model, run = nn.Linear(1, 1, bias=False), ScalarRun()
    nn.init.zeros_(model.weight)

    def compute_loss(indices):
        time.sleep(step_seconds)
        run.train_indices.update(indices)
        run.weights.append(model.weight.item())
        return -model.weight.sum()

    def predict(indices):
        run.validation_indices.update(indices)
        return torch.full((len(indices), 2), 1 / (1 + abs(model.weight.item() - best_weight)))

    config = TrainingConfig(**{"rate": 0.1, "batch": 10, "optimiser": "adam", "weight_decay": 0} | settings)
    data = FoldData(INDICES, np.zeros_like(INDICES), GROUPS, "ab")
    run.result = train_model(TrainingTask(model, compute_loss, predict), config, data, options)
    run.final_weight = model.weight.item()
    return run


def train_network(options=OPTIONS, interrupted_step=None, **settings):
    """Train a network with dropout and batch normalization on randomly perturbed batches.

    Returns its state dict, the loop's result, and the number of steps that this call ran.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 2))
    model.to(memory_format=torch.channels_last)
    data = FoldData(INDICES, INDICES % 2, INDICES, "ab", curve_indices=INDICES[:20])
    images = torch.randn(100, 2, 3, 3) + torch.from_numpy(data.labels)[:, None, None, None]
    step_count = 0

    def load_batch(indices, generator):
        return images[indices] + generator.normal(), data.get_labels(indices, "cpu")

    def compute_loss(batch):
        nonlocal step_count
        if step_count == interrupted_step:
            raise SystemExit
        step_count += 1
        inputs, labels = batch
        return nn.functional.cross_entropy(model(inputs), labels)

    def predict(indices):
        return model(images[indices]).float().softmax(1)

    config = TrainingConfig(**{"epochs": 6, "rate": 0.01, "batch": 10, "checkpoint_seconds": 0} | settings)
    result = train_model(TrainingTask(model, compute_loss, predict, load_batch), config, data, options)
    return model.state_dict(), result, step_count


def test_training_stops_at_the_deadline():
    run = train_scalar(replace(OPTIONS, deadline=time.time() + 1), step_seconds=0.01, epochs=600)
    assert run.result.step_count == len(run.weights) <= 101  # of 6,000
    assert run.result.epochs == run.result.step_count / 10


def test_half_of_min_epochs_runs_after_the_deadline():
    run = train_scalar(replace(OPTIONS, deadline=0), step_seconds=0.002, epochs=10, min_epochs=4)
    assert run.result.epochs == 2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_the_unfused_torch_implementation(name):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = {
        "adam": torch.optim.Adam([weight], 0.1),
        "adamw": torch.optim.AdamW([weight], 0.1, weight_decay=0),
        "adamax": torch.optim.Adamax([weight], 0.1),
        "sgd": torch.optim.SGD([weight], 0.1, momentum=0.9),
    }[name]
    for _ in range(10):
        weight.grad = -torch.ones(1)
        optimizer.step()
    run = train_scalar(epochs=1, optimiser=name, schedule="constant")
    assert run.final_weight == pytest.approx(weight.item(), rel=1e-4)


def test_early_stopping_restores_the_best_weights():
    run = train_scalar(best_weight=2.7, epochs=50, patience=2, schedule="constant")
    assert run.final_weight == pytest.approx(2.7, abs=1e-3)  # after three epochs of nine steps
    assert run.result.epochs == 5


def test_early_stopping_validates_on_groups_that_are_not_trained_on():
    run = train_scalar(best_weight=2.7, epochs=3, patience=2)
    assert len(run.validation_indices) == 10
    assert not set(GROUPS[list(run.train_indices)]) & set(GROUPS[list(run.validation_indices)])


def test_plateau_schedule_lowers_the_learning_rate():
    run = train_scalar(best_weight=0, epochs=6, schedule="plateau", plateau_epochs=2, plateau_factor=0.5)
    rate_per_epoch = np.diff(run.weights)[::9]
    np.testing.assert_allclose(rate_per_epoch, [0.1, 0.1, 0.1, 0.05, 0.05, 0.025], rtol=1e-3)


def test_cyclic_schedule_matches_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    scheduler, expected_rates = torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 20), []
    for _ in range(79):
        expected_rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    run = train_scalar(epochs=8, schedule="cyclic")
    np.testing.assert_allclose(np.diff(run.weights), expected_rates, atol=1e-5)


def test_learning_curve_has_one_point_per_epoch():
    _, result, _ = train_network()
    assert [point.epoch for point in result.curve] == [1, 2, 3, 4, 5, 6]
    assert result.curve[-1].held_out_loss < result.curve[0].held_out_loss


@pytest.mark.parametrize("time_limit", [math.inf, 300])
@pytest.mark.parametrize(
    "settings",
    [
        *({"optimiser": name} for name in OPTIMIZERS),
        {"patience": 9},
        {"weight_averaging": 0.8, "gradient_clipping": 0.1},
    ],
    ids=str,
)
def test_resumed_training_equals_uninterrupted_training(settings, time_limit, tmp_path):
    expected_state, expected_result, total_step_count = train_network(**settings)
    checkpoint_file = CheckpointFile(StoragePath.from_location(tmp_path), "checkpoint")
    options = replace(OPTIONS, deadline=time.time() + time_limit, checkpoint_store=checkpoint_file)

    with pytest.raises(SystemExit):
        train_network(options, interrupted_step=35, **settings)
    state, result, remaining_step_count = train_network(options, **settings)

    repeated_step_count = 35 + remaining_step_count - total_step_count
    assert 0 <= repeated_step_count < total_step_count / 6  # less than one epoch
    assert result == expected_result
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)


def test_float32_checkpoint_resumes_in_float16(tmp_path):
    checkpoint_file = CheckpointFile(StoragePath.from_location(tmp_path), "checkpoint")
    with pytest.raises(SystemExit):
        train_network(replace(OPTIONS, checkpoint_store=checkpoint_file), interrupted_step=35)
    _, result, remaining_step_count = train_network(
        replace(FLOAT16_OPTIONS, checkpoint_store=checkpoint_file)
    )
    assert (result.epochs, remaining_step_count) == (6, 30)


def test_prefetching_does_not_change_the_weights(monkeypatch):
    expected_state = train_network()[0]
    monkeypatch.setattr(DeviceConfig, "loader_thread_count", 3)
    torch.testing.assert_close(train_network()[0], expected_state, rtol=0, atol=0)


def test_float16_with_loss_scaling_approximates_float32():
    expected_state = train_network(optimiser="sgd")[0]
    state = train_network(FLOAT16_OPTIONS, optimiser="sgd")[0]
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0.05)


def test_divergence_error_names_the_step_the_loss_and_the_rate():
    with pytest.raises(FloatingPointError, match=r"at step 8 \(loss=nan, rate=1e\+38\)\. Lower `rate`\."):
        train_network(rate=1e38)


def test_no_checkpoint_is_written_before_checkpoint_seconds(tmp_path):
    checkpoint_file = CheckpointFile(StoragePath.from_location(tmp_path), "checkpoint")
    train_network(replace(OPTIONS, checkpoint_store=checkpoint_file), checkpoint_seconds=10**6)
    assert not checkpoint_file.exists()


def test_training_resumes_exactly_inside_a_long_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr("tumorboard.training.loop.SEGMENT_STEP_COUNT", 4)
    expected_state, _, total_step_count = train_network()
    options = replace(OPTIONS, checkpoint_store=CheckpointFile(StoragePath.from_location(tmp_path), "state"))
    with pytest.raises(SystemExit):
        train_network(options, interrupted_step=35)
    state, _, remaining_step_count = train_network(options)
    assert remaining_step_count == total_step_count - 34
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)


def test_training_continues_while_a_checkpoint_is_written():
    class BlockingStore:
        def load(self):
            return None

        def save(self, states, metadata):
            assert has_continued.wait(60)
            saved_weights.append(states["model"]["weight"].item())

    def compute_loss(indices):
        if model.weight.item() > 1.5:  # in the second epoch
            has_continued.set()
        return -model.weight.sum()

    model, has_continued, saved_weights = nn.Linear(1, 1, bias=False), threading.Event(), []
    nn.init.zeros_(model.weight)
    config = TrainingConfig(
        epochs=2, rate=0.1, batch=10, weight_decay=0, schedule="constant", checkpoint_seconds=0
    )
    options = replace(OPTIONS, checkpoint_store=BlockingStore())
    train_model(
        TrainingTask(model, compute_loss, None), config, FoldData(INDICES, INDICES, GROUPS, "a"), options
    )
    assert saved_weights == pytest.approx([1], abs=1e-3)  # a copy from the end of the first epoch


def test_weight_averaging_returns_the_mean_over_the_end_of_the_run():
    run = train_scalar(epochs=5, schedule="constant", weight_averaging=0.5)
    assert run.final_weight == pytest.approx(np.mean([3.3, 4.1, 4.9]), abs=1e-3)  # after steps 32, 40 and 48


def test_gradient_clipping_limits_the_step():
    settings = {"epochs": 1, "optimiser": "sgd", "schedule": "constant"}
    clipped, unclipped = train_scalar(gradient_clipping=0.25, **settings), train_scalar(**settings)
    assert clipped.final_weight == pytest.approx(unclipped.final_weight / 4, rel=1e-3)
