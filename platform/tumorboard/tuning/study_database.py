"""Stores Optuna studies in the run's `study.db`, which optuna-dashboard can open."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial

from tumorboard.runs.run import STUDY_FILE
from tumorboard.storage.path import StoragePath


def store_studies(directory: StoragePath, studies: Mapping[str, Sequence[FrozenTrial]]) -> None:
    """Add `studies` to the database in `directory`, replacing stored studies of the same names."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, STUDY_FILE)
        if directory.exists(STUDY_FILE):
            path.write_bytes(directory.read_bytes(STUDY_FILE))
        database = optuna.storages.RDBStorage(f"sqlite:///{path}")
        for name, trials in studies.items():
            if name in optuna.get_all_study_names(database):
                optuna.delete_study(study_name=name, storage=database)
            optuna.create_study(study_name=name, storage=database).add_trials(trials)
        database.remove_session()
        database.engine.dispose()
        directory.write_bytes(STUDY_FILE, path.read_bytes())
