"""The `resources` section of a search space."""

from typing import Literal

from pydantic import Field

from tumorboard.settings import Settings


class ResourceConfig(Settings):
    """Limits on a search's use of the cluster. A run does not record them, so they may differ on resume."""

    workers: int | None = Field(None, ge=1)  # the number of GPUs, or of nodes if there are none
    gpus: bool | Literal["auto"] = "auto"
    ddp: int | None = Field(None, ge=1)  # workers per fold of a fine-tuned member
    concurrent_trials: int | None = Field(None, ge=1)
    wait: float = Field(900, ge=0)  # the timeout in seconds for a node to become available
