"""The hyperparameters of training by gradient descent."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tumorboard.settings import Settings


def _validate_class_weights(value: object) -> object:
    if isinstance(value, dict):  # YAML parses a class name such as `1` as a number
        return {str(class_name): weight for class_name, weight in value.items()}
    if value not in (None, "balanced"):
        raise ValueError("give balanced, null, or class names with their weights")
    return value


ClassWeights = Annotated[
    dict[str, Annotated[float, Field(gt=0)]] | Literal["balanced"] | None,
    BeforeValidator(_validate_class_weights),
]


class TrainingConfig(Settings):
    """The optimizer, learning-rate schedule, loss and stopping rule of the training loop."""

    epochs: float = Field(gt=0)
    min_epochs: float = Field(1, gt=0)  # the planner skips a member if there is time only for fewer
    rate: float = Field(gt=0)  # the peak learning rate
    batch: int = Field(ge=2)  # images per step, summed over all DDP workers
    optimiser: Literal["adamw", "adam", "adamax", "sgd"] = "adamw"
    weight_decay: float = Field(0.01, ge=0)
    schedule: Literal["cosine", "plateau", "cyclic", "constant"] = "cosine"
    plateau_factor: float = Field(0.2, gt=0, lt=1)
    plateau_epochs: int = Field(3, ge=1)
    patience: int | None = Field(None, ge=1)  # epochs without improvement before early stopping
    label_smoothing: float = Field(0.05, ge=0, lt=1)
    class_weights: ClassWeights = None
    gradient_clipping: float = Field(0, ge=0)  # the maximum norm of all gradients, or 0 for no limit
    weight_averaging: float = Field(0, ge=0, lt=1)  # the final fraction of the run whose weights are averaged
    checkpoint_seconds: float = Field(30, ge=0)  # the minimum time between two checkpoints

    @property
    def needs_validation_split(self) -> bool:
        """Whether training depends on a validation loss after each epoch."""
        return self.patience is not None or self.schedule == "plateau"

    def get_epoch_range(self) -> tuple[float, float]:
        """Return the minimum and the maximum number of epochs."""
        return min(self.min_epochs, self.epochs), self.epochs
