"""Tracks the validation loss for early stopping and for the plateau schedule."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from tumorboard.config.training import TrainingConfig


@dataclass
class EarlyStopping:
    """The best validation loss so far, and the number of epochs and plateaus without improvement."""

    config: TrainingConfig
    best_state: dict[str, Tensor] = field(default_factory=dict)  # kept only if `config.patience` is set
    best_loss: float | None = None
    stale_epoch_count: int = 0
    plateau_count: int = 0

    @property
    def should_stop(self) -> bool:
        return self.config.patience is not None and self.stale_epoch_count >= self.config.patience

    def record_loss(self, loss: float, model: nn.Module) -> None:
        """Record the validation `loss` of `model` after an epoch. A NaN loss is never an improvement."""
        if loss < (float("inf") if self.best_loss is None else self.best_loss):
            self.best_loss, self.stale_epoch_count = loss, 0
            if self.config.patience:
                self.best_state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
            return
        self.stale_epoch_count += 1
        if self.stale_epoch_count % self.config.plateau_epochs == 0:
            self.plateau_count += 1

    def get_counters(self) -> dict[str, Any]:
        """Return the JSON-serializable fields, as keyword arguments of the constructor."""
        return {
            "best_loss": self.best_loss,
            "stale_epoch_count": self.stale_epoch_count,
            "plateau_count": self.plateau_count,
        }
