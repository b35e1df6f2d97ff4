"""Finds the work that a search does not have to do again."""

from dataclasses import dataclass

from tumorboard.models.member import list_saved_members
from tumorboard.pipeline.search_config import SearchConfig
from tumorboard.pipeline.stored_outputs import get_test_outputs_file
from tumorboard.pipeline.warm_start import SourceRun, find_equivalent_run
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.runs.run import PLAN_FILE, Run, RunRecord


@dataclass(frozen=True)
class ResumeState:
    """What an interrupted attempt, or an earlier run, has left for this search.

    Attributes:
        has_started: Whether training has begun on the run's own split.
        source_run: A finished run whose split and members are valid for this search.
        finished: The run that holds each member that is already trained.
        tested: The finished members that have also predicted the test images.
        excluded: The members that did not fit in `source_run`, under the same conditions.
    """

    has_started: bool
    source_run: SourceRun | None
    finished: dict[str, Run]
    tested: frozenset[str]
    excluded: frozenset[str]

    @property
    def is_fresh(self) -> bool:
        return not (self.has_started or self.finished)


def has_training_started(run: Run) -> bool:
    """Return whether `run` has stored its split and its plan, which is the last step before training."""
    return run.directory.exists(PLAN_FILE)


def load_resume_state(
    config: SearchConfig, record: RunRecord, has_started: bool, workers: WorkerSpec
) -> ResumeState:
    """Look for reusable members in the run itself, and in its parent or an equivalent run."""
    run, space, parent = config.run, config.space, config.parent
    if parent:
        source_run = parent if parent.has_same_data(record) else None
    else:
        source_run = find_equivalent_run(run, record, space, has_started)
    finished = dict.fromkeys(source_run.list_reusable_members(space), source_run.run) if source_run else {}
    finished |= dict.fromkeys(list_saved_members(run.directory), run)
    tested = frozenset(
        name for name, holder in finished.items() if get_test_outputs_file(holder, name).exists()
    )
    excluded = source_run.list_excluded_members(space, workers) if source_run and finished else []
    return ResumeState(has_started, source_run, finished, tested, frozenset(excluded) - finished.keys())
