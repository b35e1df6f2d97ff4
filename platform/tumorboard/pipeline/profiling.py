"""Lists the members that a search still has to plan, and fetches and profiles them on the workers."""

import time
from concurrent.futures import Future
from functools import partial

from tumorboard.cluster import steps
from tumorboard.cluster.steps import WorkerSurvey
from tumorboard.config.members import AnyMemberConfig
from tumorboard.errors import TumorboardError
from tumorboard.models.pretrained import fetch_weights
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.pipeline.started_members import read_started_members
from tumorboard.training.profiler import Profile


class WeightsUnavailableError(TumorboardError):
    """Raised when pretrained weights are not cached and cannot be downloaded."""


def list_planned_members(session: SearchSession) -> dict[str, AnyMemberConfig]:
    """Return the members that the plan must consider, in order of priority.

    Those that the user has added to the run of `--from` go first. One that an interrupted search has started
    has the settings with which it started.
    """
    space, parent = session.space, session.config.parent
    added = parent.list_added_members(space) if parent else []
    started = read_started_members(session.run, space.members)
    return {
        name: started[name].config if name in started else space.members[name]
        for name in (*added, *space.members)
        if name not in session.resume_state.excluded
    }


def list_pending_members(session: SearchSession) -> dict[str, AnyMemberConfig]:
    """Return the planned members that still need a worker, to be trained or to predict the test images."""
    tested = session.resume_state.tested
    return {name: config for name, config in list_planned_members(session).items() if name not in tested}


def survey_worker(session: SearchSession) -> WorkerSurvey:
    """Ask a worker for its device, its memory and the best case of each pending member."""
    return session.executor.run_step(partial(steps.survey_worker, list_pending_members(session)))


def submit_profiling(session: SearchSession, config: AnyMemberConfig) -> Future[Profile]:
    """Fetch the weights of `config`, and have a worker measure it."""
    fetch_member_weights(session, config)
    classes, channel_count = session.index.manifest.classes, session.index.preprocessor.channels
    return session.executor.submit_step(
        partial(steps.profile_member, session.run, config, classes, channel_count)
    )


def fetch_member_weights(session: SearchSession, config: AnyMemberConfig) -> None:
    """Cache all pretrained weights that the member or its trials may use, outside the time budget."""
    variants = config.list_variants()
    for name in sorted({name for variant in variants for name in variant.networks}, key=str):
        start_time = time.monotonic()
        try:
            session.budget.exclude_time(fetch_weights(name, session.run.cache_directory))
        except TumorboardError as error:
            session.budget.exclude_time(time.monotonic() - start_time)
            raise WeightsUnavailableError(*error.args) from error
