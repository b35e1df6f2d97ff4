"""Starts the workers, fetches weights, and rejects a hopeless time budget before any image is decoded."""

import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from tumorboard.cluster import steps
from tumorboard.cluster.steps import WorkerSurvey
from tumorboard.config.members import AnyMemberConfig
from tumorboard.data.batch_decoding import decode_entries, suppress_decoder_warnings
from tumorboard.pipeline.planning_stage import EarlyProfiles, build_plan
from tumorboard.pipeline.profiling import (
    WeightsUnavailableError,
    fetch_member_weights,
    list_pending_members,
    submit_profiling,
    survey_worker,
)
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.planning.fallbacks import apply_fallback_sizes
from tumorboard.planning.overheads import (
    PROFILING_SECONDS,
    estimate_audit_seconds,
    estimate_finalization_seconds,
    scale_overhead,
)
from tumorboard.planning.plan import Plan, check_minimum_budget
from tumorboard.runtimes.device import detect_device
from tumorboard.training.profiler import Profile

DECODING_SAMPLE_SIZE = 24
TYPICAL_TEST_FRACTION = 0.2  # for estimates before the data is split
PROFILING_MEMORY_RATIO = 12  # the GPU memory that profiling may take, relative to the network's weights


def warm_up_workers(session: SearchSession) -> Future[EarlyProfiles]:
    """Have the workers prepare for planning while the driver decodes. It does not wait for them.

    A CPU worker only loads the first backbone, because decoding would distort its measurements. GPU workers
    already profile all members that may fit.
    """
    executor, early_profiles = session.executor, Future[EarlyProfiles]()
    if not (pending := list_pending_members(session)):
        early_profiles.set_result((WorkerSurvey({}, detect_device(), 0, 0), {}))
        return early_profiles
    executor.start_workers()
    session.progress.set_stage("fetching weights")
    first_name, first_config = next(iter(pending.items()))
    is_first_needed = not session.resume_state.finished
    if is_first_needed:
        fetch_member_weights(session, first_config)
    if session.resume_state.is_fresh:  # before the other weights are downloaded
        _check_budget_before_decoding(session, first_name, first_config)

    if executor.workers.gpus:
        threading.Thread(target=_profile_early, args=(session, early_profiles), daemon=True).start()
    else:
        early_profiles.set_result((None, {}))
        step = partial(steps.load_backbone, session.run, first_config, session.index.preprocessor.channels)
        # The result is ignored, because profiling reports the same error.
        for _ in range(executor.pool_size if is_first_needed else 0):
            executor.submit_step(step)
    return early_profiles


def _profile_early(session: SearchSession, early_profiles: Future[EarlyProfiles]) -> None:
    """Submit the profiling of all members that fit in their best case, and resolve `early_profiles`."""
    try:
        survey = survey_worker(session)
        plan, futures = _build_rough_plan(session, survey), {}
        planner = plan.planner
        max_weight_bytes = planner.free_device_memory * planner.pool_workers.gpus / PROFILING_MEMORY_RATIO
        for name in planner.admit_members(plan.remaining_seconds):
            if planner.profiles[name].working_bytes <= max_weight_bytes:  # else it is profiled alone, later
                try:
                    futures[name] = submit_profiling(session, planner.members[name])
                except WeightsUnavailableError as error:
                    futures[name] = Future[Profile]()
                    futures[name].set_exception(error)
        early_profiles.set_result((survey, futures))
    except Exception as error:
        early_profiles.set_exception(error)


def _build_rough_plan(session: SearchSession, survey: WorkerSurvey) -> Plan:
    image_count = len(session.index.manifest.entries)
    test_count = int(TYPICAL_TEST_FRACTION * image_count)
    return build_plan(session, survey, image_count - test_count, test_count, min(session.space.folds))


def _check_budget_before_decoding(session: SearchSession, name: str, config: AnyMemberConfig) -> None:
    """Reject a budget that decoding and the audit alone would use up. Only then wait for a profile."""
    budget, image_count = session.budget, len(session.index.manifest.entries)
    if budget.total_seconds is None or (decoding_seconds := _estimate_decoding_seconds(session)) is None:
        return
    preparation_seconds = decoding_seconds + estimate_audit_seconds(image_count)
    if budget.remaining_seconds >= preparation_seconds + estimate_finalization_seconds(image_count):
        return
    profile = session.executor.wait_for_result(submit_profiling(session, config))
    planner = _build_rough_plan(session, survey_worker(session)).planner
    planner = replace(planner, members={name: config}, profiles={name: profile})
    planner = apply_fallback_sizes(planner, session.space.fallback_sizes, 0)
    check_minimum_budget(budget, planner, preparation_seconds + scale_overhead(PROFILING_SECONDS))


def _estimate_decoding_seconds(session: SearchSession) -> float | None:
    """Time a sample. Return None if there are unreadable files, which decoding should report first."""
    manifest, views = session.index.manifest, session.index.views
    entries = manifest.entries
    if entries[0].frame is None:
        sample = entries[:: max(len(entries) // DECODING_SAMPLE_SIZE, 1)]
    else:  # consecutive slices, so that a volume is opened once as it is in full decoding
        sample = entries[:DECODING_SAMPLE_SIZE]
    start_time = time.perf_counter()
    with suppress_decoder_warnings():
        errors = decode_entries(
            sample, str, lambda _, decoded: [view.compute(decoded) for view in views.values()]
        )
    if (errors or manifest.read_errors) and not session.space.data.skip_unreadable:
        return None
    return (time.perf_counter() - start_time) * len(entries) / len(sample) / session.executor.workers.count
