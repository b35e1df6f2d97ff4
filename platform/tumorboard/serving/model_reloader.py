"""Loads the served model, and replaces it when its alias points at another."""

import logging
import time
from dataclasses import replace

import numpy as np

from tumorboard.data.phantoms import generate_sample_pixels
from tumorboard.errors import TumorboardError
from tumorboard.runs.loaded_model import Model
from tumorboard.runs.run import ModelLocation

RETRY_INTERVAL_SECONDS = 60  # The delay before a model that failed to load is tried again.

logger = logging.getLogger("ray.serve")


class ModelReloader:
    """Holds the served model. A request reads `model` once, so a reload never affects one in progress.

    Attributes:
        model: The model that is served.
        location: Where `model` was loaded from.
        load_error: Why the alias's current model failed to load, or `None` if it is the one served.
    """

    model: Model
    location: ModelLocation

    def __init__(self, location: ModelLocation) -> None:
        """Load the model at `location`.

        For an alias, load the most recently promoted model that works, so that a broken promotion cannot
        prevent a replica from restarting.
        """
        self.load_error: str | None = None
        self._failure_times: dict[str, float] = {}  # By the URL of the model directory.
        if alias := location.alias:
            events = reversed(alias.read_promotion_stack())
            directories = [alias.models_directory / event.folder for event in events]
        else:
            directories = [location.directory]
        if not any(self._try_load(replace(location, directory=directory)) for directory in directories):
            raise TumorboardError(self.load_error)

    def reload_if_changed(self) -> None:
        """Switch to the alias's current model if it is new. If it fails to load, keep the served one."""
        alias = self.location.alias
        if not alias:
            return
        try:
            event = alias.read_current_event()
        except Exception:  # A storage outage must not stop predictions.
            logger.exception("Cannot read the alias %s", alias.name)
            return
        if not event:
            return
        directory = alias.models_directory / event.folder
        if directory == self.location.directory:
            self.load_error = None
            return
        may_retry = time.time() - self._failure_times.get(directory.url, 0) > RETRY_INTERVAL_SECONDS
        if may_retry and self._try_load(replace(self.location, directory=directory)):
            self.load_error = None

    def _try_load(self, location: ModelLocation) -> bool:
        """Load the model at `location` and run it once. Serve it and return `True` if both succeed."""
        try:
            model = Model.load(location)
            info = model.explainer.ensemble.info  # Building the explainer also validates its files.
            images = generate_sample_pixels(1, info.size, info.channels)
            if not np.isfinite(model.ensemble.predict_probabilities(images)).all():
                raise TumorboardError(f"The model in {location.directory} gives non-finite probabilities.")
        except Exception as error:  # Whatever the cause, the previous model must stay in service.
            logger.exception("Cannot load the model in %s", location.directory)
            self._failure_times[location.directory.url] = time.time()
            self.load_error = str(error)
            return False
        self.model = model
        self.location = location
        return True
