"""A search as the command line, Python or a Ray job asks for it."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tumorboard.cluster.process_state import pause_garbage_collection
from tumorboard.errors import TumorboardError
from tumorboard.pipeline.job_paths import resolve_input_path, resolve_output_path
from tumorboard.pipeline.mlflow_tracking import check_mlflow_setup, log_search
from tumorboard.runs.leaderboard import SearchResult
from tumorboard.runs.ranking import build_rankings
from tumorboard.runs.run import Run
from tumorboard.storage.path import S3_PREFIX, StoragePath, resolve_storage_location

if TYPE_CHECKING:
    from tumorboard.pipeline.search_config import SearchConfig

Location = str | os.PathLike[str]
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class SearchRequest:
    """The unchecked arguments of `search` or `distill`."""

    data: Sequence[Location]  # an empty list stands for generated phantoms
    space: Location | None
    overrides: Mapping[str, Any]  # by the dotted keys of --set
    test_fold: int | None
    name: str | None
    seed: int
    storage: Location | None
    from_run: str | None = None
    teacher: str | None = None  # the run whose winner is distilled
    mlflow: bool = False  # whether to log the finished run to MLflow

    def run_search(self, start_time: float, quiet: bool = False) -> SearchResult:
        """Run the search, whose time budget counts from `start_time`."""
        if self.mlflow:
            check_mlflow_setup()
        with pause_garbage_collection():
            config = self.resolve_config()

            from tumorboard.pipeline.search import run_search

        run_search(config, start_time + config.import_seconds, quiet)
        result = SearchResult(config.run, build_rankings([config.run])[0].rows)
        if self.mlflow:
            log_search(result)
        return result

    def resolve_config(self) -> SearchConfig:
        """Load what the arguments name. Checks that need no torch come first: its import is slow."""
        storage = StoragePath.from_location(resolve_output_path(resolve_storage_location(self.storage)))
        teacher_run = None if self.teacher is None else Run.open_finished(storage, self.teacher)
        name = f"{teacher_run.name[:92]}-student" if teacher_run and self.name is None else self.name
        run = Run.from_name(storage, name)
        parent_run = None if self.from_run is None else Run.open_finished(storage, self.from_run)
        sources = [resolve_input_path(os.fspath(source)) for source in self.data]
        _check_sources_exist(sources)
        if not 0 <= self.seed <= MAX_SEED:
            raise TumorboardError(f"The seed must be from 0 to {MAX_SEED}.")

        from tumorboard.config.loading import load_space
        from tumorboard.models.pretrained import resolve_backbone_name
        from tumorboard.models.weights_import import import_weights
        from tumorboard.pipeline.search_config import SearchConfig
        from tumorboard.pipeline.teacher import Teacher
        from tumorboard.pipeline.warm_start import SourceRun

        space_name = None if self.space is None else resolve_input_path(os.fspath(self.space))
        teacher, parent, inherited, test_fold = None, None, None, self.test_fold
        if teacher_run:
            teacher = Teacher(teacher_run)
            sources = sources or teacher_run.read_sources()
            space_name = space_name or "student"
            inherited, test_fold = teacher.get_student_settings(), teacher.test_fold
        elif parent_run:
            parent = SourceRun(parent_run)
            if parent.record.settings.get("teacher"):
                raise TumorboardError(
                    f"{parent_run.name} is a student. Start from its teacher, or distill the teacher again."
                )
            sources = sources or parent_run.read_sources()
            inherited = parent.get_inherited_settings(has_new_space=space_name is not None)
            test_fold = parent.test_fold if test_fold is None else test_fold
        else:
            space_name = space_name or "default"
        space = load_space(space_name, self.overrides, inherited, resolve_backbone_name)
        import_start_time = time.monotonic()
        space = import_weights(space, run.cache_directory)
        import_seconds = time.monotonic() - import_start_time
        if parent:
            space = parent.add_larger_members(space)
        return SearchConfig(
            run, sources, space, test_fold, self.seed, parent, teacher, import_seconds=import_seconds
        )


def _check_sources_exist(sources: Sequence[str]) -> None:
    for source in sources:
        if not source.startswith(S3_PREFIX) and not Path(source).expanduser().exists():
            raise TumorboardError(
                f"{source} does not exist. Pass a directory of class directories, a zip or a table."
            )
