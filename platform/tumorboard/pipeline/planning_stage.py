"""Plans the search from the time budget, and profiles only the members that the plan may hold."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from tumorboard.cluster.failures import is_out_of_memory
from tumorboard.cluster.steps import WorkerSurvey
from tumorboard.data.dataset import PixelArrays
from tumorboard.data.splits import MIN_GROUPS, compute_max_fold_count
from tumorboard.models.member import read_member_metadata
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.profiling import (
    WeightsUnavailableError,
    list_planned_members,
    submit_profiling,
    survey_worker,
)
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.pipeline.started_members import read_started_members
from tumorboard.planning import overheads
from tumorboard.planning.fallbacks import apply_fallback_sizes
from tumorboard.planning.fold_count import choose_fold_count
from tumorboard.planning.overheads import scale_overhead
from tumorboard.planning.plan import Plan, check_minimum_budget
from tumorboard.planning.planner import Planner
from tumorboard.storage.cache import record_usage
from tumorboard.training.profiler import Profile
from tumorboard.training.training_set import get_stored_views

FUSION_TUNING_FRACTION = 0.025  # of the time
MAX_FUSION_TUNING_SECONDS = 30
STUDENT_SPEEDUP = 5.5  # the backbone's; it leaves a margin for the head above the promised factor of 5

EarlyProfiles = tuple[WorkerSurvey | None, Mapping[str, Future[Profile]]]


def create_plan(
    session: SearchSession,
    dataset: PreparedDataset,
    early_profiles: Future[EarlyProfiles],
    teacher_latency_ms: float | None,
) -> Plan:
    """Plan the members and the fold count. Reject a new search whose budget can't fit its first member.

    `early_profiles` holds what the workers began to measure while the images were decoded.
    """
    session.progress.set_stage("measuring the hardware")
    survey, futures = session.executor.wait_for_result(early_profiles)
    survey, split = survey or survey_worker(session), dataset.split
    fold_counts, fallback_sizes = _list_fold_counts(session, dataset), session.space.fallback_sizes
    overheads.forget_slowdown()  # it was measured while the workers started
    plan = build_plan(session, survey, len(split.train), len(split.test), min(fold_counts))
    if dataset.side_dependent_classes:
        members = {name: config.with_side_dependent_labels() for name, config in plan.planner.members.items()}
        plan.planner = replace(plan.planner, members=members)
    plan.planner = read_stored_progress(session, plan, dataset.pixels, split.train)
    profile_plausible_members(session, plan, fold_counts, futures)

    case_count = len(set(dataset.manifest.case_ids[split.train]))
    planner = choose_fold_count(
        plan.profiled_planner, fold_counts, plan.remaining_seconds, fallback_sizes, case_count
    )
    plan.planner = replace(planner, members={**plan.planner.members, **planner.members})
    if teacher_latency_ms is not None:
        max_latency_seconds = teacher_latency_ms / 1000 / STUDENT_SPEEDUP
        plan.planner = planner = planner.with_single_student(max_latency_seconds, plan.remaining_seconds)
    if session.resume_state.is_fresh:
        check_minimum_budget(
            session.budget, replace(planner, fold_count=min(planner.fold_count, *session.space.folds))
        )
    return plan


def build_plan(
    session: SearchSession, survey: WorkerSurvey, train_count: int, test_count: int, fold_count: int
) -> Plan:
    """Return a plan in which each pending member has only the best case of `survey` as its profile."""
    space, state, budget = session.space, session.resume_state, session.budget
    workers = session.executor.workers
    free_memory = min(survey.free_memory, workers.memory or survey.free_memory)
    planner = Planner(
        members=list_planned_members(session),
        profiles=survey.best_profiles,
        train_image_count=train_count,
        test_image_count=test_count,
        fold_count=fold_count,
        free_memory=free_memory,
        free_device_memory=survey.free_device_memory if workers.gpus else free_memory,
        workers=workers,
        requested_world_size=space.resources.ddp,
        holdout_fraction=space.holdout,
        max_latency_seconds=(space.limits.latency_ms or math.inf) / 1000,
        train_start_seconds=scale_overhead(overheads.TRAIN_START_SECONDS),
        tune_start_seconds=scale_overhead(overheads.TUNE_START_SECONDS + overheads.WORKER_START_SECONDS),
        pool_start_seconds=scale_overhead(overheads.WORKER_START_SECONDS) if workers.count > 1 else 0,
        finished_sizes={
            name: read_member_metadata(run.directory, name).size for name, run in state.finished.items()
        },
        tested=state.tested,
        has_even_pace=space.pace == "even",
    ).with_worker_count(session.executor.count_live_workers(workers.count))
    tuning_seconds = min(FUSION_TUNING_FRACTION * budget.remaining_seconds, MAX_FUSION_TUNING_SECONDS)
    start_seconds = scale_overhead(overheads.TUNE_START_SECONDS)
    # If starting Ray Tune would take longer than the tuning, the fusions get only what the members leave.
    reserved_seconds = tuning_seconds + start_seconds if tuning_seconds > start_seconds else 0
    reserved_seconds += overheads.estimate_finalization_seconds(train_count + test_count)
    deadline = (math.inf if budget.total_seconds is None else budget.total_seconds) - reserved_seconds
    return Plan(planner, budget, deadline, survey.device_config, set(survey.best_profiles), {})


def profile_plausible_members(
    session: SearchSession,
    plan: Plan,
    fold_counts: Sequence[int] = (),
    futures: Mapping[str, Future[Profile]] | None = None,
) -> None:
    """Measure each member that would fit `plan` in its best case, with the least of `fold_counts`.

    `futures` are measurements that have already been submitted. Only the first member must be measurable.
    """
    while name := _find_plausible_member(session, plan, fold_counts or [plan.planner.fold_count]):
        try:
            future = (futures or {}).get(name) or submit_profiling(session, plan.planner.members[name])
            profile = session.executor.wait_for_result(future)
        except Exception as error:
            is_needed = name == next(iter(plan.planner.members)) or name in plan.planner.finished_sizes
            if not is_needed and is_out_of_memory(error):
                plan.exclude_member(name, "it ran out of memory at its largest size")
            elif (
                not is_needed and isinstance(error, WeightsUnavailableError) and math.isfinite(plan.deadline)
            ):
                plan.exclude_member(name, "its weights could not be downloaded (see `tumorboard weights`)")
            else:
                raise
        else:
            plan.planner = replace(plan.planner, profiles={**plan.planner.profiles, name: profile})
            plan.unprofiled.remove(name)


def read_stored_progress(
    session: SearchSession, plan: Plan, pixels: PixelArrays, rows: np.ndarray
) -> Planner:
    """Return the planner of `plan` with the features that are cached and the folds that are finished."""
    run, planner = session.run, plan.planner
    views = {
        (view_key, size): view
        for config in planner.members.values()
        for size in (*config.sizes, *session.space.fallback_sizes)
        for view_key, view in get_stored_views(
            pixels, rows, config, size, plan.device_config, run.cache_directory
        ).items()
    }
    cached_fractions = {
        key: 1 - len(view.list_missing_shards()) / len(view.shards) for key, view in views.items()
    }
    for key, view in views.items():
        if cached_fractions[key]:  # keeps another search from pruning what this plan counts on
            record_usage(view.features_directory, view.key)
    started = {
        name: (member.size, tuple(member.list_missing_folds(planner.fold_count)))
        for name, member in read_started_members(run, planner.members).items()
    }
    return replace(planner, cached_fractions=cached_fractions, started=started)


def _find_plausible_member(session: SearchSession, plan: Plan, fold_counts: Sequence[int]) -> str | None:
    """Return the first member that needs a measured profile, or None if there is none."""
    planner, seconds = plan.planner, plan.remaining_seconds
    needed = {*planner.finished_sizes, *(planner.members if session.config.teacher else ())}
    if plan.unprofiled - needed:
        # Once several folds hold a fine-tuned member, the plan will not choose a single hold-out.
        several = min((count for count in fold_counts if count > 1), default=1)
        admitted = replace(plan.profiled_planner, fold_count=several).admit_members(seconds)
        has_fine_tuned = any(planner.members[name].is_fine_tuned for name in admitted)
        planner = replace(planner, fold_count=several if has_fine_tuned else min(fold_counts))
        needed |= set(
            apply_fallback_sizes(planner, session.space.fallback_sizes, seconds).admit_members(seconds)
        )
    return next((name for name in planner.members if name in plan.unprofiled & needed), None)


def _list_fold_counts(session: SearchSession, dataset: PreparedDataset) -> list[int]:
    """Return the space's fold counts, lowered to what the smallest class's number of groups allows."""
    if dataset.stored_folds is not None:
        return [int(dataset.stored_folds.max()) + 1]
    rows = dataset.split.train
    max_count = compute_max_fold_count(dataset.manifest.labels[rows], dataset.groups[rows])
    can_hold_out = max_count > MIN_GROUPS + 1
    return [
        min(count, max_count) if count > 1 or can_hold_out else MIN_GROUPS for count in session.space.folds
    ]
