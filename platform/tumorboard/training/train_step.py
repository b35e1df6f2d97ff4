"""One optimization step: forward pass, backward pass, gradient clipping and the weight update."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tumorboard.config.training import TrainingConfig
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.training.checkpoints import StateDicts
from tumorboard.training.cuda_graphs import CapturedStep
from tumorboard.training.distributed import get_world_size
from tumorboard.training.optimizers import CAPTURABLE_OPTIMIZERS, ParameterGroup, create_optimizer

OPTIMIZER_STATE_PREFIX = "optimizer."  # followed by a parameter's index in a checkpoint


class LossModule(nn.Module):
    """Wraps the loss computation, because DDP requires it to be the `forward` of one module."""

    def __init__(self, model: nn.Module, compute_loss: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model = model
        self._compute_loss = compute_loss

    def forward(self, batch: Any) -> Tensor:
        return self._compute_loss(batch)


class TrainStep:
    """Owns the optimizer and the loss scaler. A step never waits for the GPU."""

    def __init__(
        self,
        loss_module: nn.Module,
        groups: Sequence[ParameterGroup],
        config: TrainingConfig,
        device_config: DeviceConfig,
        has_static_batches: bool,
    ) -> None:
        self._config, self._device_config = config, device_config
        is_distributed = get_world_size() > 1
        uses_graph = (
            has_static_batches
            and device_config.device == "cuda"
            and config.optimiser in CAPTURABLE_OPTIMIZERS
            and not is_distributed
        )
        self._optimizer = create_optimizer(config, groups, uses_graph)
        self._parameters = [tensor for group in self._optimizer.param_groups for tensor in group["params"]]
        self.scaler = torch.GradScaler(device_config.device, enabled=device_config.precision == "float16")
        # `find_unused_parameters` would also allow unused layers, but synchronizes with the host every step.
        self._loss_module = (
            nn.parallel.DistributedDataParallel(loss_module, static_graph=True)
            if is_distributed
            else loss_module
        )
        self._captured_step = CapturedStep(self._update_weights) if uses_graph else None

    def run(self, batch: Any, rate_factor: float) -> Tensor:
        """Train on `batch` at `rate_factor` times each group's peak rate, and return the detached loss."""
        for group in self._optimizer.param_groups:
            if self._captured_step:
                group["lr"].fill_(group["peak_rate"] * rate_factor)
            else:
                group["lr"] = group["peak_rate"] * rate_factor
        return (self._captured_step or self._update_weights)(batch)

    def release_memory(self) -> None:
        """Free the gradients and the CUDA graph, which a reference cycle would keep allocated."""
        self._captured_step = None
        self._optimizer.zero_grad()

    def get_optimizer_states(self) -> StateDicts:
        """Return each parameter's optimizer state, under its name in a checkpoint."""
        states = self._optimizer.state_dict()["state"]
        return {f"{OPTIMIZER_STATE_PREFIX}{index}": state for index, state in states.items()}

    def load_optimizer_states(self, states: StateDicts) -> None:
        """Load the entries of `states` that came from `get_optimizer_states`."""
        parameter_states = {
            int(name.removeprefix(OPTIMIZER_STATE_PREFIX)): state
            for name, state in states.items()
            if name.startswith(OPTIMIZER_STATE_PREFIX)
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": parameter_states})
        # A fused optimizer assumes, without checking, that its state has the parameter's memory layout.
        for parameter, state in self._optimizer.state.items():
            state |= {
                key: torch.empty_like(parameter).copy_(value) for key, value in state.items() if value.ndim
            }

    def _update_weights(self, batch: Any) -> Tensor:
        self._optimizer.zero_grad()
        with self._device_config.autocast():
            loss = self._loss_module(batch)
        self.scaler.scale(loss).backward()
        if self._config.gradient_clipping:
            self.scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._parameters, self._config.gradient_clipping)
        self.scaler.step(self._optimizer)
        self.scaler.update()
        return loss.detach()
