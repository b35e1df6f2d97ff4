"""Finds the run that trained a model."""

from tumorboard.inference import MODEL_FILE
from tumorboard.runs.run import ModelLocation, Run
from tumorboard.storage.path import StoragePath


def find_source_run(location: ModelLocation) -> Run | None:
    """Return the finished run of the model at `location`, or None if it is unavailable.

    It is the run that contains the model's directory, or the run in the model's storage that the model is
    named after. A later run with the same name does not count.
    """
    if location.run:
        return location.run
    info = location.directory.read_json(MODEL_FILE)
    if location.storage:
        run = Run(location.storage, info["name"].rpartition("@")[0])
    else:
        storage_url, _, run_name = location.directory.url.rpartition("/")[0].rpartition("/")
        run = Run(StoragePath(storage_url), run_name)
        if run.model_directory != location.directory:
            return None
    has_model = any(
        directory.exists(MODEL_FILE) and directory.read_json(MODEL_FILE)["name"] == info["name"]
        for directory in (run.model_directory, run.get_row_directory(info["row"]))
    )
    return run if has_model and run.is_finished else None
