"""A run's directory and its file names, and the lookup of a model by alias, run name or path."""

import json
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from tumorboard import migrations
from tumorboard.data.options import DataOptions, SplitBy
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.inference import MODEL_FILE
from tumorboard.runs.aliases import Alias, list_alias_names
from tumorboard.settings import Settings
from tumorboard.storage.leases import is_leased, list_leased_names
from tumorboard.storage.path import S3_PREFIX, StoragePath

CACHE_DIRECTORY = "cache"  # in the storage, beside the runs

# In a run's directory.
AUDIT_DIRECTORY = "audit"
OUT_OF_FOLD_DIRECTORY = "out_of_fold"
TRIALS_DIRECTORY = "trials"
CLOCK_FILE = "clock.json"
EXAMPLE_FILE = "example.png"
LEADERBOARD_FILE = "leaderboard.json"
LOG_FILE = "ray.log"
LOSSES_FILE = "losses.safetensors"
PLAN_FILE = "plan.json"
PREDICTIONS_FILE = "predictions.parquet"
RUN_FILE = "run.json"
SOURCES_FILE = "sources.json"
SPLIT_FILE = "split.parquet"
STUDY_FILE = "study.db"
USAGE_FILE = "usage.json"

SUBGROUP_COLUMN_PREFIX = "subgroup:"  # in SPLIT_FILE, followed by the name of the attribute

# In AUDIT_DIRECTORY.
LABEL_ERRORS_FILE = "label_errors.parquet"
WORST_ERRORS_FILE = "worst_errors.parquet"

RECORDED_LIBRARIES = (
    "tumorboard",
    "torch",
    "timm",
    "openvino",
    "ray",
    "optuna",
    "lightgbm",
    "albumentations",
    "numpy",
    "pillow",
)


class RunRecord(Settings):
    """The content of run.json. The field names are part of the stored format."""

    format: int = migrations.RUN_FORMAT
    settings: dict[str, Any]  # the resolved search space, the seed and the test fold
    data_fingerprint: str
    attribute_fingerprint: str = ""  # of the attributes that `data` names; empty if there are none
    classes: tuple[str, ...]
    synthetic: bool  # whether the data is generated phantoms
    by_patient: bool  # whether every image has a patient ID
    heads: bool = True  # whether preprocessing crops an image to the head and normalizes its brightness
    split_by: SplitBy = "group"
    versions: dict[str, str]  # library versions by package name

    @property
    def data_options(self) -> DataOptions:
        """The `data` section of `settings`."""
        return DataOptions.model_validate(self.settings.get("data", {}))


@dataclass(frozen=True)
class Run:
    """The address of a search's stored files. Creating one reads and writes nothing."""

    storage: StoragePath
    name: str

    @classmethod
    def from_name(cls, storage: StoragePath, name: str | None) -> Run:
        """Return the run for a new or resumed search. Validate `name`, or generate one if it is None."""
        if name is None:
            return cls(storage, generate_run_name())
        validate_name(name, "a run")
        if Alias(storage, name).read_current_event():
            raise TumorboardError(f"{name} is an alias. Choose another --name.")
        return cls(storage, name)

    @classmethod
    def open_existing(cls, storage: StoragePath, name: str) -> Run:
        """Return the run that `name` names in `storage`, or whose directory has the path `name`.

        The run may be unfinished, or a running search that has not written a file yet.
        """
        if not name:  # as a path, it would stand for the working directory
            raise TumorboardError("The name of the run is empty.")
        parent_url, _, directory_name = StoragePath.from_location(name).url.rpartition("/")
        candidates = (cls(storage, name), cls(StoragePath(parent_url), directory_name))
        for run in candidates:
            if run.directory.exists(RUN_FILE):
                return run
        for run in candidates:
            if is_leased(run.storage, run.name):
                return run
        alias_names = list_alias_names(storage)
        if name in alias_names:
            raise TumorboardError(f"{name} is an alias, but this command needs the name of a run.")
        suggestion = suggest_closest_name(name, [run.name for run in list_runs(storage)] + alias_names)
        raise TumorboardError(f"There is no run {name} in {storage}. {suggestion}".strip())

    @classmethod
    def open_finished(cls, storage: StoragePath, name: str) -> Run:
        """Return the run that `open_existing` finds. Raise TumorboardError if it has not finished."""
        run = cls.open_existing(storage, name)
        if run.is_finished:
            return run
        if is_leased(run.storage, run.name):
            raise TumorboardError(f"The run {name} is still running. See: tumorboard status {name}")
        raise TumorboardError(f"The run {name} has not finished. Repeat its command to resume it.")

    @property
    def directory(self) -> StoragePath:
        """The directory with all of the run's files."""
        return self.storage / self.name

    @property
    def model_directory(self) -> StoragePath:
        """The winner's complete model."""
        return self.directory / "model"

    @property
    def work_directory(self) -> StoragePath:
        """The finished folds and the latest checkpoints of members that are still in training."""
        return self.directory / "work"

    @property
    def cache_directory(self) -> StoragePath:
        """The cache that all runs in the storage share. Uses through this path are recorded as this run's."""
        return replace(self.storage / CACHE_DIRECTORY, cache_user=self.name)

    @property
    def is_finished(self) -> bool:
        """Whether the leaderboard exists, which a search writes last."""
        return self.directory.exists(LEADERBOARD_FILE)

    def get_row_directory(self, row_name: str) -> StoragePath:
        """Return the directory with a leaderboard row's model. Its members are in the run's directory."""
        return self.directory / "rows" / row_name

    def read_record(self) -> RunRecord:
        """Read run.json. Raise TumorboardError if it has a newer format."""
        content = migrations.upgrade_run_record(self.directory.read_json(RUN_FILE), self.name)
        return RunRecord.model_validate(content)

    def read_sources(self) -> list[str]:
        """Return the paths of the run's data, or an empty list for generated phantoms.

        Raise TumorboardError if the paths were not recorded, or if a local one no longer exists.
        """
        if self.read_record().synthetic:
            return []
        content = migrations.read_format2_file(self.directory, SOURCES_FILE)
        if content is None:
            raise TumorboardError(f"The run {self.name} does not record the path of its data. Pass --data.")
        sources: list[str] = json.loads(content)
        for source in sources:
            if not source.startswith(S3_PREFIX) and not Path(source).exists():
                raise TumorboardError(
                    f"The data of the run {self.name} is no longer at {source}. Pass its new path as --data."
                )
        return sources

    def read_matching_record(
        self, requested: RunRecord, fill_defaults: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> RunRecord | None:
        """Return the stored record if it describes the `requested` search, or None if the name is unused.

        `fill_defaults` adds the settings that did not exist when the run was stored. Raise TumorboardError if
        the name belongs to another search, or to a directory that is not a run.
        """
        if not self.directory.exists(RUN_FILE):
            if self.directory.list_names():
                raise TumorboardError(f"{self.directory} exists and is not a run. Choose another --name.")
            return None
        stored = self.read_record()
        stored_settings = migrations.unset_former_defaults(
            stored.format, fill_defaults(stored.settings), requested.settings
        )
        changed_keys = [key for key, value in requested.settings.items() if stored_settings.get(key) != value]
        if stored.data_fingerprint != requested.data_fingerprint:
            raise TumorboardError(f"The run {self.name} exists, on other data. Choose another --name.")
        if changed_keys:
            raise TumorboardError(
                f"The run {self.name} exists, with other settings ({', '.join(changed_keys)}). "
                "Choose another --name."
            )
        if stored.attribute_fingerprint != requested.attribute_fingerprint:
            raise TumorboardError(
                f"The run {self.name} exists, with other values of "
                f"{' or '.join(requested.data_options.attribute_names)}. Choose another --name."
            )
        return stored

    def read_elapsed_seconds(self) -> float:
        """Return the seconds of its time budget that the run has used so far; 0 for a new run."""
        if not self.directory.exists(CLOCK_FILE):
            return 0.0
        return float(self.directory.read_json(CLOCK_FILE)["seconds"])

    def write_elapsed_seconds(self, seconds: float) -> None:
        """Store the seconds used so far, so that a resumed search gets only the rest of its time budget."""
        self.directory.write_json(CLOCK_FILE, {"seconds": round(seconds, 1)})


@dataclass(frozen=True)
class ModelLocation:
    """A model directory, and how it was found."""

    directory: StoragePath
    storage: StoragePath | None = None  # None for a model or a run that was copied out of its storage
    run: Run | None = None  # set if the model was found as this run's winner
    alias: Alias | None = None  # set if the model was found through this alias

    @property
    def cache_directory(self) -> StoragePath | None:
        """The storage's cache, if there is a storage."""
        return self.storage and self.storage / CACHE_DIRECTORY


def locate_model(storage: StoragePath, name: str) -> ModelLocation:
    """Resolve `name` as an alias, a run in `storage`, a model's path or a run's path, in that order."""
    alias = Alias(storage, name)
    if name in list_alias_names(storage) and (event := alias.read_current_event()):
        return ModelLocation(alias.models_directory / event.folder, storage, alias=alias)
    if not Run(storage, name).directory.exists(RUN_FILE):
        directory = StoragePath.from_location(name)
        if directory.exists(MODEL_FILE):
            return ModelLocation(directory)
        run_name, _, row_name = name.partition("/")
        if run_name and row_name and Run(storage, run_name).directory.exists(RUN_FILE):
            raise TumorboardError(
                f"{name} names a row of a run. Give it an alias first, and use that: "
                f"tumorboard promote {run_name} --row {row_name} --alias NAME"
            )
    run = Run.open_finished(storage, name)
    is_in_storage = run.storage.exists(CACHE_DIRECTORY)
    return ModelLocation(run.model_directory, run.storage if is_in_storage else None, run)


def list_runs(storage: StoragePath) -> list[Run]:
    """Return the runs in `storage` by name, with the searches that have not written a file yet."""
    stored_names = {name for name in _list_run_directories(storage) if (storage / name).exists(RUN_FILE)}
    return [Run(storage, name) for name in sorted(stored_names.union(list_leased_names(storage)))]


def list_finished_runs(storage: StoragePath) -> list[Run]:
    """Return the finished runs in `storage`, sorted by name."""
    runs = (Run(storage, name) for name in _list_run_directories(storage))
    return [run for run in runs if run.is_finished]


def _list_run_directories(storage: StoragePath) -> list[str]:
    """Omit directories such as `@status`, whose files are named after runs and may look like a run's own."""
    return [name for name in storage.list_names() if not name.startswith("@")]


def generate_run_name() -> str:
    """Return a unique name that starts with the local date and time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def validate_name(name: str, kind: str) -> None:
    """Raise TumorboardError unless `name` can be a storage subdirectory. `kind` is "a run" or "an alias"."""
    if not re.fullmatch(r"\w([\w.-]{0,98}\w)?", name) or name.casefold() == CACHE_DIRECTORY:
        raise TumorboardError(
            f"'{name}' is not a valid name for {kind}. Use at most 100 letters, digits, '_', '.' and '-', "
            f"with no '.' or '-' at either end. The name '{CACHE_DIRECTORY}' is reserved."
        )


def get_out_of_fold_file(member: str) -> str:
    """Return the path of a member's out-of-fold probabilities, relative to the run's directory."""
    return f"{OUT_OF_FOLD_DIRECTORY}/{member}.parquet"


def get_library_versions() -> dict[str, str]:
    """Return the versions of the installed RECORDED_LIBRARIES. A Ray job may run tumorboard uninstalled."""
    return {
        name: distribution.version
        for name in RECORDED_LIBRARIES
        for distribution in metadata.distributions(name=name)
    }
