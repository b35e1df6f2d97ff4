"""The training loop for heads and whole networks, in one process or as one rank of a DDP group."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tumorboard.config.training import TrainingConfig
from tumorboard.metrics.classification import compute_log_loss
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.training.checkpoints import BackgroundSaver, CheckpointStore
from tumorboard.training.cuda_graphs import WARM_UP_STEP_COUNT
from tumorboard.training.distributed import broadcast_from_rank_zero, get_rank, get_world_size
from tumorboard.training.early_stopping import EarlyStopping
from tumorboard.training.feature_store import split_into_batches
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.loaders import BatchLoader, iter_batches
from tumorboard.training.optimizers import ParameterGroup, compute_rate_factor
from tumorboard.training.schedule_clock import ScheduleClock
from tumorboard.training.train_step import LossModule, TrainStep
from tumorboard.training.weight_averaging import WeightAverage

VALIDATION_PART_COUNT = 10  # early stopping validates on one part of the training groups
SYNCHRONIZATION_INTERVAL = 8  # steps between reading the loss and the time, which waits for the GPU
SEGMENT_STEP_COUNT = 100  # a checkpoint can start each epoch, and each segment of a longer one
SEED_STRIDE = 10_007  # between the seeds of consecutive steps; epochs and ranks fill the gap


@dataclass(frozen=True)
class TrainingTask:
    """A model on its device, and the functions through which the loop trains and evaluates it."""

    model: nn.Module  # holds every trained parameter
    compute_loss: Callable[[Any], Tensor]  # receives the output of `load_batch`
    predict: Callable[[np.ndarray], Tensor]  # image indices to the result of `Head.compute_outputs`
    load_batch: BatchLoader = lambda indices, generator: indices
    begin_epoch: Callable[[int], None] = lambda epoch: None
    parameter_groups: Sequence[ParameterGroup] | None = None  # defaults to all parameters at `config.rate`
    prefetches: bool = True  # whether `load_batch` is slow enough to run in threads while a GPU trains
    has_static_batches: bool = False  # whether batches are tuples of tensors with fixed shapes


class CurvePoint(NamedTuple):
    """One point of a learning curve."""

    epoch: float
    training_loss: float
    held_out_loss: float


@dataclass(frozen=True)
class TrainingResult:
    """What a training run did, including the part before it was resumed."""

    step_count: int
    epochs: float
    rate: float  # the configured peak learning rate
    curve: tuple[CurvePoint, ...]  # empty without `FoldData.curve_indices`


def train_model(
    task: TrainingTask, config: TrainingConfig, data: FoldData, options: TrainingOptions
) -> TrainingResult:
    """Train `task.model` in place until `config.epochs`, the deadline or early stopping ends the run.

    In a DDP group, every rank calls this function and trains on its shard of each batch. All randomness
    derives from `options.seed` and the step, so a resumed run ends with the same weights as an uninterrupted
    one. The model is left in evaluation mode.

    Raises:
        FloatingPointError: Training diverged.
    """
    if config.needs_validation_split:
        data = data.with_validation_split(VALIDATION_PART_COUNT, options.seed)
    return _TrainingLoop(task, config, data, options).run()


def create_train_step(task: TrainingTask, config: TrainingConfig, device_config: DeviceConfig) -> TrainStep:
    """Create the optimization step of `task`, with a new optimizer."""
    groups = task.parameter_groups or [ParameterGroup(list(task.model.parameters()), config.rate)]
    loss_module = LossModule(task.model, task.compute_loss)
    return TrainStep(loss_module, groups, config, device_config, task.has_static_batches)


def create_divergence_error(step: int, loss: float, rate: float) -> FloatingPointError:
    """Create the error for a non-finite `loss` at `step`, where `rate` is the configured learning rate."""
    return FloatingPointError(f"Training diverged at step {step} (loss={loss}, rate={rate:g}). Lower `rate`.")


class _TrainingLoop:
    """The mutable state of one call of `train_model`."""

    def __init__(
        self, task: TrainingTask, config: TrainingConfig, data: FoldData, options: TrainingOptions
    ) -> None:
        self._task, self._config, self._data, self._options = task, config, data, options
        self._train_step = create_train_step(task, config, options.device_config)
        world_size = get_world_size()

        self._image_count = len(data.train_indices)
        min_batch_size = 2 * world_size if world_size > 1 else 1  # batch normalization needs two per rank
        self._batch_size = max(min(config.batch, self._image_count), min_batch_size)
        self._max_steps = math.ceil(config.epochs * self._image_count / self._batch_size)
        # Half of `min_epochs` runs even if the deadline has passed.
        self._min_steps = self._max_steps * config.get_epoch_range()[0] / config.epochs / 2

        self._step = 0  # the number of completed steps
        self._epoch = 0
        self._time_progress = 0.0  # the elapsed fraction of the available time, across resumed runs
        self._checkpoint_time = time.time()
        self._weight_average = WeightAverage()
        self._early_stopping = EarlyStopping(config)
        self._curve: list[CurvePoint] = []
        self._step_losses: list[Tensor] = []  # since the last point of the curve

    @property
    def _completed_epochs(self) -> float:
        return self._step * self._batch_size / self._image_count

    @property
    def _epoch_step(self) -> int:
        """The number of completed steps that started in the current epoch."""
        return self._step * self._batch_size % self._image_count // self._batch_size

    def run(self) -> TrainingResult:
        store = self._options.checkpoint_store
        if store:
            self._load_checkpoint(store)
        with BackgroundSaver(store) if store else nullcontext() as saver:
            self._train_remaining_steps(saver)
            if saver:
                saver.wait_until_saved()
        self._train_step.release_memory()
        self._task.model.load_state_dict(self._weight_average.state, strict=False)
        self._record_curve_point(self._completed_epochs)
        self._restore_best_state()
        self._task.model.eval()
        return TrainingResult(self._step, self._completed_epochs, self._config.rate, tuple(self._curve))

    def _train_remaining_steps(self, saver: BackgroundSaver | None) -> None:
        task, first_step = self._task, self._step
        steps = range(first_step, self._max_steps)
        batches = iter_batches(
            task.load_batch, self._data.train_indices, self._batch_size, steps, self._options, task.prefetches
        )
        create_clock = partial(ScheduleClock, self._options.deadline, fraction=self._time_progress)
        clock = create_clock(first_step)
        self._begin_segment()
        with closing(batches):  # stops the prefetching threads when the loop exits early
            for batch in batches:
                if self._step - first_step == WARM_UP_STEP_COUNT + 1 and task.has_static_batches:
                    # Compilation and graph capture must not use up the learning rate's warm-up.
                    clock = create_clock(self._step)
                progress = self._update_progress(clock)
                if progress >= 1:
                    return
                epoch = self._step * self._batch_size // self._image_count
                if is_new_epoch := epoch > self._epoch:
                    self._epoch = epoch
                    self._evaluate_epoch()
                    if self._early_stopping.should_stop:
                        return
                if self._step > first_step and (is_new_epoch or self._epoch_step % SEGMENT_STEP_COUNT == 0):
                    if saver:
                        self._save_checkpoint_if_due(saver)
                    self._begin_segment()
                self._run_step(batch, progress)

    def _update_progress(self, clock: ScheduleClock) -> float:
        """Return the completed fraction of the run, in steps or in time, whichever is ahead."""
        is_synchronous = self._options.device_config.device == "cpu" and get_world_size() == 1
        if is_synchronous or self._step % SYNCHRONIZATION_INTERVAL == 1:  # directly after reading the loss
            clock.measure(self._step)
        self._time_progress = min(clock.get_fraction(self._step), self._step / self._min_steps)
        return max((self._step + 0.5) / self._max_steps, self._time_progress)

    def _begin_segment(self) -> None:
        """Reseed torch, so that a run that resumes here draws the same random numbers."""
        seed = self._options.seed + self._epoch * get_world_size() + get_rank()
        torch.manual_seed(seed + self._epoch_step * SEED_STRIDE)
        self._task.begin_epoch(self._epoch)

    def _run_step(self, batch: Any, progress: float) -> None:
        plateau_count = self._early_stopping.plateau_count
        rate_factor = compute_rate_factor(self._config, progress, self._completed_epochs, plateau_count)
        loss = self._train_step.run(batch, rate_factor)
        if self._step % SYNCHRONIZATION_INTERVAL == 0:
            if progress > 1 - self._config.weight_averaging:
                self._weight_average.add_sample(self._task.model)
            loss_value = broadcast_from_rank_zero(loss.item())
            if not math.isfinite(loss_value):
                raise create_divergence_error(self._step, loss_value, self._config.rate)
        self._step_losses.append(loss)
        self._step += 1

    def _evaluate_epoch(self) -> None:
        """Update the curve and early stopping, and report the validation result if training continues."""
        self._record_curve_point(self._epoch)
        if self._data.validation_indices is None:
            return
        probabilities = self._validate_model(self._data.validation_indices)
        if self._options.report_validation and not self._early_stopping.should_stop:
            if not np.isfinite(probabilities).all():
                raise create_divergence_error(self._step, math.nan, self._config.rate)
            self._options.report_validation(probabilities)

    def _validate_model(self, indices: np.ndarray) -> np.ndarray:
        """Record the validation loss, and return its probabilities. Batch statistics differ between ranks."""
        probabilities = broadcast_from_rank_zero(self._predict(indices))
        loss = compute_log_loss(self._data.labels[indices], probabilities)
        self._early_stopping.record_loss(loss, self._task.model)
        return probabilities

    def _record_curve_point(self, epoch: float) -> None:
        indices = self._data.curve_indices
        if indices is not None and self._step_losses:
            training_loss = float(torch.stack(self._step_losses).mean())
            held_out_loss = compute_log_loss(self._data.labels[indices], self._predict(indices))
            self._curve.append(CurvePoint(round(epoch, 2), training_loss, held_out_loss))
        self._step_losses.clear()

    def _restore_best_state(self) -> None:
        if self._data.validation_indices is None or not self._early_stopping.best_state:
            return
        if not self._early_stopping.should_stop:  # the final weights have not been validated yet
            self._validate_model(self._data.validation_indices)
        self._task.model.load_state_dict(self._early_stopping.best_state)

    @torch.no_grad()
    def _predict(self, indices: np.ndarray) -> np.ndarray:
        # `model.train()` would not restore the modes: frozen stages stay in evaluation mode during training.
        training_modes = {module: module.training for module in self._task.model.modules()}
        self._task.model.eval()
        # Evaluation would compile every block again, for each batch size.
        stance = torch.compiler.set_stance("force_eager") if self._task.has_static_batches else nullcontext()
        with self._options.device_config.autocast(), stance:
            outputs = torch.cat([self._task.predict(batch) for batch in split_into_batches(indices)])
        for module, is_training in training_modes.items():
            module.training = is_training
        return self._data.pool_outputs(indices, outputs)

    def _save_checkpoint_if_due(self, saver: BackgroundSaver) -> None:
        if not broadcast_from_rank_zero(
            time.time() - self._checkpoint_time >= self._config.checkpoint_seconds
        ):
            return
        states = {
            "model": self._task.model.state_dict(),
            "best_model": self._early_stopping.best_state,
            "averaged_model": self._weight_average.state,
        }
        metadata = {
            "image_count": self._step * self._batch_size,  # another device may choose another batch size
            "epoch": self._epoch,
            "time_progress": self._time_progress,
            "scaler": self._train_step.scaler.state_dict(),
            "early_stopping": self._early_stopping.get_counters(),
            "averaged_count": self._weight_average.sample_count,
            "curve": [list(point) for point in self._curve],
        }
        saver.save(states | self._train_step.get_optimizer_states(), metadata)
        self._checkpoint_time = time.time()

    def _load_checkpoint(self, store: CheckpointStore) -> None:
        if (checkpoint := store.load()) is None:
            return
        states, metadata = checkpoint
        self._task.model.load_state_dict(states["model"])
        self._train_step.load_optimizer_states(states)
        self._weight_average = WeightAverage(states.get("averaged_model", {}), metadata["averaged_count"])
        if metadata["scaler"]:  # empty if the checkpoint comes from a device that did not use float16
            self._train_step.scaler.load_state_dict(metadata["scaler"])
        self._step, self._epoch = math.ceil(metadata["image_count"] / self._batch_size), metadata["epoch"]
        self._time_progress = metadata["time_progress"]
        best_state = states.get("best_model", {})
        self._early_stopping = EarlyStopping(self._config, best_state, **metadata["early_stopping"])
        self._curve = [CurvePoint(*point) for point in metadata["curve"]]
