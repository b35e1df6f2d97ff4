"""Trains the planned members: first the heads on frozen features, and then all fine-tuned members at once."""

from dataclasses import replace
from functools import partial

import numpy as np

from tumorboard.cluster.steps import TrainingContext
from tumorboard.data.splits import MIN_GROUPS, assign_folds
from tumorboard.errors import TumorboardError, format_list
from tumorboard.fusion.protocol import OutOfFoldData
from tumorboard.models.member import list_saved_members
from tumorboard.pipeline.fine_tuning_stage import FineTuningStage
from tumorboard.pipeline.frozen_stage import FrozenStage
from tumorboard.pipeline.planning_stage import profile_plausible_members
from tumorboard.pipeline.prediction_stage import store_test_outputs
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.pipeline.training_state import TrainingState, read_probabilities
from tumorboard.pipeline.trial_stage import tune_fine_tuned_members, tune_frozen_members
from tumorboard.planning.fallbacks import shrink_fine_tuned_member
from tumorboard.planning.overheads import TRAIN_START_OVERLAP_FRACTION
from tumorboard.planning.plan import Plan
from tumorboard.planning.planner import Planner
from tumorboard.planning.trial_schedule import schedule_fine_tuning_trials


def train_members(
    session: SearchSession, dataset: PreparedDataset, context: TrainingContext, plan: Plan
) -> OutOfFoldData:
    """Train and save the members that fit, and return their probabilities on the validation rows."""
    state = TrainingState(session, context, plan)
    for name in plan.planner.finished_sizes:
        state.record_outcome(name, "already trained")
    while state.plan_members():  # another round spends what faster or failed members have left
        _train_round(state, dataset)
        profile_plausible_members(session, plan)
        if not state.plan_members():
            _shrink_next_member(state)
    _report_exclusions(state)

    data, saved = context.data, list_saved_members(session.run.directory)
    names = tuple(name for name in session.space.members if name in saved)
    if not names:
        causes = format_list([f"{name}: {outcome}" for name, outcome in state.outcomes.items()])
        raise TumorboardError(f"No member could be trained:{causes}")
    probabilities = np.stack([read_probabilities(session.run, name) for name in names], 1).astype(np.float64)
    labels, folds = data.labels[data.is_validated], data.folds[data.is_validated]
    if data.fold_count == 1:  # the fusions need folds of the hold-out to be scored on
        folds = assign_folds(labels, data.groups[data.is_validated], MIN_GROUPS, context.seed)
    studies = None if data.studies is None else data.studies[data.is_validated]
    return OutOfFoldData(
        names, probabilities, labels, folds, studies, vote_weights=session.space.vote_weights
    )


def _train_round(state: TrainingState, dataset: PreparedDataset) -> None:
    """Train all members of the current plan. The pool hands its resources over to Ray Train only once."""
    executor, fine_tuning = state.session.executor, FineTuningStage(state, dataset.split.test)
    tune_frozen_members(state)
    FrozenStage(state, partial(_try_fine_tuning_early, state, fine_tuning)).run()
    if not fine_tuning.is_running and not state.plan_members():
        return
    if executor.has_pool:  # it still has the frozen members' backbones loaded
        _try_fine_tuning_early(state, fine_tuning, 0)
        store_test_outputs(
            state.session, dataset, state.plan.planner.finished_sizes.keys() - fine_tuning.names
        )
        state.plan.planner = _with_tested_members(state.plan.planner, fine_tuning)
        executor.stop_pool()
    if not fine_tuning.is_running:
        _start_fine_tuning(state, fine_tuning)
    fine_tuning.wait_for_runs()


def _shrink_next_member(state: TrainingState) -> None:
    """Spend the time that is left on a cheaper variant of a fine-tuned member, if one fits."""
    plan, session = state.plan, state.session
    if shrunk := shrink_fine_tuned_member(
        state.get_planner(), session.space.fallback_sizes, plan.remaining_seconds
    ):
        plan.planner = replace(
            plan.planner,
            members={**plan.planner.members, **shrunk.members},
            profiles={**plan.planner.profiles, **shrunk.profiles},
        )


def _try_fine_tuning_early(state: TrainingState, fine_tuning: FineTuningStage, pool_seconds: float) -> bool:
    """Start Ray Train if its workers would wait no longer than the `pool_seconds` of training that are left.

    Its controller then starts while the pool works. Return whether Ray Train is running.
    """
    planner = state.get_planner()
    pool_seconds += planner.estimate_test_seconds([])
    is_time = pool_seconds <= TRAIN_START_OVERLAP_FRACTION * planner.train_start_seconds
    # An autoscaler would start nodes for the waiting workers.
    if is_time and not fine_tuning.is_running and not planner.workers.autoscales:
        planner = _with_tested_members(planner, fine_tuning)
        _, costs = planner.split_by_kind(planner.plan_members(state.plan.remaining_seconds))
        if costs and not schedule_fine_tuning_trials(planner, costs, state.plan.remaining_seconds).limits:
            state.plan.planner = _with_tested_members(state.plan.planner, fine_tuning)
            _start_fine_tuning(state, fine_tuning, has_trials=False)
    return fine_tuning.is_running


def _start_fine_tuning(state: TrainingState, fine_tuning: FineTuningStage, has_trials: bool = True) -> None:
    """Run the trials, and then start the folds of all planned members on the workers that are free."""
    tune_fine_tuned_members(state, fine_tuning, has_trials)
    planner = state.get_planner()
    planner = planner.with_worker_count(planner.workers.count - fine_tuning.busy_worker_count)
    _, costs = planner.split_by_kind(planner.plan_members(state.plan.remaining_seconds))
    fine_tuning.start_runs(costs, planner.schedule_folds(costs))


def _with_tested_members(planner: Planner, fine_tuning: FineTuningStage) -> Planner:
    """Reserve no more time for the test predictions that the pool makes before it stops."""
    return replace(planner, tested=frozenset(planner.finished_sizes.keys() - fine_tuning.names))


def _report_exclusions(state: TrainingState) -> None:
    """Name the cause for each member that was left out. All that only lack time share one line."""
    planner, exclusions = state.plan.planner, state.plan.exclusions
    causes = exclusions | {name: planner.explain_exclusion(name) for name in planner.pending_members}
    for name, cause in causes.items():
        if cause:
            state.record_outcome(name, f"left out, because {cause}")
    late = [name for name in state.session.space.members if name in state.session.resume_state.excluded]
    if late := late + [name for name, cause in causes.items() if not cause]:
        state.session.progress.log_message(f"  Left out for lack of time: {', '.join(late)}.")
