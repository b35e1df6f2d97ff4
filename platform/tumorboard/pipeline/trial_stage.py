"""Runs the hyperparameter searches for which the plan has time, and gives each member its best settings."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tumorboard.cluster.failures import get_root_cause, is_member_failure
from tumorboard.config.members import AnyMemberConfig
from tumorboard.errors import format_count
from tumorboard.pipeline.embedding import submit_embedding
from tumorboard.pipeline.fine_tuning_stage import FineTuningStage
from tumorboard.pipeline.profiling import submit_profiling
from tumorboard.pipeline.training_state import TrainingState
from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.trial_schedule import (
    TrialSchedule,
    schedule_fine_tuning_trials,
    schedule_frozen_trials,
)
from tumorboard.training.feature_store import DeadlineExceededError
from tumorboard.tuning.member_study import MemberStudy
from tumorboard.tuning.member_tuning import run_trials
from tumorboard.tuning.study_database import store_studies
from tumorboard.tuning.trial_records import TrialRecord, read_trials

FEATURE_KEYS = {"backbone", "checkpoint", "depths", "grey"}  # searching one changes each trial's features


def tune_frozen_members(state: TrainingState) -> None:
    """Search the settings of the planned frozen members, all at once."""
    session, plan, planner = state.session, state.plan, state.get_planner()
    costs = state.plan_members()
    requested_concurrency = session.space.resources.concurrent_trials
    schedule = schedule_frozen_trials(planner, costs, plan.remaining_seconds, requested_concurrency)
    frozen, _ = planner.split_by_kind(costs)
    for cost in frozen:
        if cost.member in schedule.limits:
            _embed_shared_features(state, cost)
    _tune_members(state, frozen, schedule, lambda: None)
    for cost in frozen:  # a trial may have chosen another backbone
        config = plan.planner.members[cost.member]
        if config.architecture != planner.members[cost.member].architecture:
            profile = session.executor.wait_for_result(submit_profiling(session, config))
            plan.planner = replace(plan.planner, profiles={**plan.planner.profiles, cost.member: profile})
    state.refresh_progress()


def tune_fine_tuned_members(state: TrainingState, fine_tuning: FineTuningStage, has_trials: bool) -> None:
    """Search the settings of the planned fine-tuned members, while spare workers train the other ones.

    Without `has_trials`, the members only take the best settings of the trials that the run already holds.
    """
    planner = state.get_planner()
    _, costs = planner.split_by_kind(state.plan_members())
    requested_concurrency = state.session.space.resources.concurrent_trials
    seconds = state.plan.remaining_seconds if has_trials else 0
    schedule = schedule_fine_tuning_trials(planner, costs, seconds, requested_concurrency)
    fine_tuning.start_runs(costs, schedule.runs)
    started = state.plan.planner.finished_sizes
    _tune_members(
        state, [cost for cost in costs if cost.member not in started], schedule, fine_tuning.check_runs
    )


def _embed_shared_features(state: TrainingState, cost: MemberCost) -> None:
    """Embed on all workers what every trial of a frozen member will read."""
    session, config = state.session, state.plan.planner.members[cost.member]
    if not config.search or FEATURE_KEYS & set(config.search.over):
        return
    session.progress.set_stage(f"{cost.member}: embedding")
    for future in submit_embedding(session.executor, state.context, config, cost.size, state.plan.deadline):
        try:
            session.executor.wait_for_result(future)
        except Exception as error:  # the member's trials or its training report the expected errors
            if not is_member_failure(error) and not isinstance(get_root_cause(error), DeadlineExceededError):
                raise


def _tune_members(
    state: TrainingState, costs: Sequence[MemberCost], schedule: TrialSchedule, check_runs: Callable[[], None]
) -> None:
    """Run the trials of `schedule`, and give each member of `costs` the best settings that the run holds."""
    session, members = state.session, state.plan.planner.members
    studies = [
        MemberStudy(state.context, cost.member, members[cost.member], cost.size, session.space.objective)
        for cost in costs
        if members[cost.member].search
    ]
    unfinished = [
        replace(study, max_trial_seconds=limits.max_seconds, concurrency=limits.concurrency)
        for study in studies
        if (limits := schedule.limits.get(study.member))
        and len(read_trials(session.run, study.member)) < study.search.trial_count
    ]
    end_seconds = session.budget.elapsed_seconds + state.plan.planner.tune_start_seconds + schedule.seconds
    while unfinished:  # one Ray Tune experiment holds trials of one size
        group = [study for study in unfinished if study.search.workers == unfinished[0].search.workers]
        now = session.budget.elapsed_seconds
        deadline = now + (end_seconds - now) * len(group) / len(unfinished)
        _run_experiment(state, [replace(study, deadline=deadline) for study in group], schedule, check_runs)
        unfinished = [study for study in unfinished if study.search.workers != group[0].search.workers]
    for study in studies:
        _apply_best_trial(state, study)


def _run_experiment(
    state: TrainingState,
    studies: Sequence[MemberStudy],
    schedule: TrialSchedule,
    check_runs: Callable[[], None],
) -> None:
    session, world_size = state.session, studies[0].search.workers
    workers = replace(schedule.workers.split_cpus(world_size), world_size=world_size)
    description = f"searching {', '.join(study.member for study in studies)}"
    session.progress.set_stage(description)

    def check_health() -> None:
        if session.executor.check_health(workers):
            check_runs()

    session.executor.stop_pool()
    run_trials(
        studies,
        workers,
        min(workers.count // world_size, session.space.resources.concurrent_trials or workers.count),
        lambda: session.budget.elapsed_seconds,
        partial(session.progress.set_stage_counts, description, "trial"),
        check_health,
    )


def _apply_best_trial(state: TrainingState, study: MemberStudy) -> None:
    """Replace the member's config by one without a search. It keeps its own values if no trial completed."""
    session, planner, name = state.session, state.plan.planner, study.member
    records = read_trials(session.run, name)
    if records:
        distributions = study.build_distributions()
        store_studies(
            session.run.directory, {name: [record.to_optuna_trial(distributions) for record in records]}
        )
    complete = [record for record in records if record.state == "complete"]
    best = min(complete, key=lambda record: record.loss or 0).parameters if complete else {}
    session.progress.log_message(f"  {name}: {_summarize_trials(records, study.search.trial_count, best)}")
    config: AnyMemberConfig = study.build_config(best)
    profile = planner.profiles[name]
    if config.is_fine_tuned and study.config.is_fine_tuned:  # a trial may have chosen other epochs
        epoch_seconds = profile.most_training / study.config.epochs
        min_seconds, max_seconds = (epoch_seconds * epochs for epochs in config.get_epoch_range())
        profile = replace(profile, training=min_seconds, most_training=max_seconds)
    state.plan.planner = replace(
        planner, members={**planner.members, name: config}, profiles={**planner.profiles, name: profile}
    )


def _summarize_trials(records: Sequence[TrialRecord], trial_count: int, best: dict[str, object]) -> str:
    if not records:
        return "no time for trials, so it keeps its configured settings"
    states = Counter(record.state for record in records)
    values = ", ".join(
        f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}" for key, value in best.items()
    )
    return (
        f"{len(records)} of {format_count(trial_count, 'trial')}, {states['pruned']} stopped early, "
        f"{states['failed']} failed; {f'best: {values}' if best else 'it keeps its configured settings'}"
    )
