"""Loads the model that a command's MODEL argument names."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tumorboard.runs.loaded_model import Model


def load_model(model_name: str, storage_location: str | None) -> Model:
    """Load a run's winner, an alias or a model directory. An unknown name fails before torch is imported."""
    from tumorboard.runs.run import locate_model
    from tumorboard.storage.path import open_storage

    location = locate_model(open_storage(storage_location), model_name)

    from tumorboard.runs.loaded_model import Model

    return Model.load(location)
