"""Starts the Ray Train runs that fine-tune members, reports their members, and handles their failures."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tumorboard.cluster.failures import WorkerLostError, get_root_cause, is_out_of_memory
from tumorboard.cluster.fine_tuning import (
    cancel_member,
    fine_tune_folds,
    get_train_directory,
    list_open_tasks,
    read_cancellation,
)
from tumorboard.models.member import list_saved_members
from tumorboard.pipeline.stored_outputs import predict_and_write_outputs
from tumorboard.pipeline.training_state import TrainingState, describe_failure
from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.fold_schedule import RunSchedule
from tumorboard.storage.path import StoragePath
from tumorboard.training.folds import MemberInProgress

RETRY_OUTCOME = "ran out of memory on a shared GPU, and starts again on a whole one"


@dataclass(frozen=True)
class ActiveRun:
    """A Ray Train run, with the folds that were still missing when it started."""

    schedule: RunSchedule
    deadline: float
    directory: StoragePath
    future: Future[Any]


class FineTuningStage:
    """The fine-tuned members that are in training, and their runs."""

    def __init__(self, state: TrainingState, test_rows: np.ndarray) -> None:
        self._state, self._executor, self._context = state, state.session.executor, state.context
        self._on_saved = None
        if self._executor.workers.count == 1:  # a new pool would add its start-up, and no throughput
            run, pixels = self._context.run, self._context.data.pixels
            self._on_saved = partial(predict_and_write_outputs, run, pixels, test_rows)
        self._runs: list[ActiveRun] = []
        self._members: dict[str, MemberInProgress] = {}
        self._unreported: dict[str, tuple[MemberCost, float, float]] = {}  # the cost, start and stretch
        self._required_members: set[str] = set()

    @property
    def is_running(self) -> bool:
        return bool(self._runs)

    @property
    def names(self) -> set[str]:
        """The members that this stage has started."""
        return set(self._members)

    @property
    def busy_worker_count(self) -> int:
        """The number of GPUs or nodes that the runs hold."""
        whole, specs = self._executor.workers, [run.schedule.workers for run in self._runs]
        return math.ceil(sum(spec.count * (spec.gpus or spec.cpus / whole.cpus) for spec in specs))

    def start_runs(self, costs: Sequence[MemberCost], schedules: Sequence[RunSchedule]) -> None:
        """Start the members of `schedules`. `costs` holds all planned members, whose tests must still fit."""
        plan, planner = self._state.plan, self._state.get_planner()
        deadline = plan.deadline - planner.estimate_test_seconds(costs) - planner.pool_start_seconds
        tasks = {task.member: task for schedule in schedules for task in schedule.tasks}
        for cost in costs:
            if task := tasks.get(cost.member):
                if not plan.planner.finished_sizes:  # a search needs a model
                    self._required_members.add(cost.member)
                self._members[cost.member] = self._state.start_member(cost)
                stretch = task.seconds / cost.fold_seconds if cost.fold_seconds else 1
                self._unreported[cost.member] = cost, plan.budget.elapsed_seconds, stretch
        for schedule in schedules:
            self._submit_run(schedule, deadline)

    def wait_for_runs(self) -> None:
        """Wait until all runs have ended."""
        self.check_runs()
        while self._runs:
            self._executor.wait_for_any([run.future for run in self._runs])
            self.check_runs()
            self._show_progress()
        for name in self._members:
            self._context.run.work_directory.remove(name)
            if name in self._state.plan.planner.unshared and name not in self._state.outcomes:
                self._state.reset_member(name)
        self._context.run.work_directory.remove(".train")
        self._members.clear()

    def check_runs(self) -> None:
        """Replace each run that has failed, and report the members that have ended."""
        for run in [run for run in self._runs if run.future.done()]:
            if run in self._runs:  # handling an earlier failure may have stopped it
                self._runs.remove(run)
                if error := run.future.exception():
                    self._handle_failure(run, error)
        saved = list_saved_members(self._context.run.directory) if self._unreported else []
        for name in list(self._unreported):
            if name in saved:
                self._state.complete_member(*self._unreported.pop(name))
            elif outcome := read_cancellation(self._members[name]):
                del self._unreported[name]
                if outcome == RETRY_OUTCOME:
                    self._state.session.progress.log_message(f"  {name}: {outcome}")
                else:
                    self._state.drop_member(name, outcome)

    def _submit_run(self, schedule: RunSchedule, deadline: float) -> None:
        """Start a run for the tasks of `schedule` that are still open, if there are any."""
        if tasks := tuple(list_open_tasks(self._context, self._members, schedule.tasks)):
            members = {task.member: self._members[task.member] for task in tasks}
            required = frozenset(self._required_members)
            function = partial(
                fine_tune_folds, self._context, members, tasks, deadline, required, self._on_saved
            )
            directory = get_train_directory(self._context.run) / str(time.time_ns())
            future = self._executor.submit_train_run(function, schedule.workers, directory)
            self._runs.append(ActiveRun(replace(schedule, tasks=tasks), deadline, directory, future))

    def _handle_failure(self, run: ActiveRun, error: BaseException) -> None:
        """Cancel the member that `run` was training, and continue its other members in a new run.

        Workers that die cancel no member if the run has finished a fold or stored a checkpoint.
        """
        tasks = list_open_tasks(self._context, self._members, run.schedule.tasks)
        name = (tasks or run.schedule.tasks)[0].member
        outcome = describe_failure(name, error)
        has_checkpoint = any(file.key.endswith(".safetensors") for file in run.directory.list_files())
        has_progressed = has_checkpoint or len(tasks) < len(run.schedule.tasks)
        if tasks and not (has_progressed and isinstance(get_root_cause(error), WorkerLostError)):
            if is_out_of_memory(error) and 0 < run.schedule.workers.gpus < 1:
                planner = self._state.plan.planner
                self._state.plan.planner = replace(planner, unshared=planner.unshared | {name})
                outcome = RETRY_OUTCOME
            cancel_member(self._members[name], outcome)
            self._stop_runs_without_work()
        self._submit_run(run.schedule, run.deadline)

    def _stop_runs_without_work(self) -> None:
        idle = [
            run for run in self._runs if not list_open_tasks(self._context, self._members, run.schedule.tasks)
        ]
        self._executor.cancel_futures([run.future for run in idle])
        self._runs = [run for run in self._runs if run not in idle]

    def _show_progress(self) -> None:
        if names := list(self._unreported):
            fold_count = self._context.data.fold_count
            missing_count = sum(len(self._members[name].list_missing_folds(fold_count)) for name in names)
            total = fold_count * len(self._members)
            description = f"{', '.join(names)}: fine-tuning with Ray Train"
            self._state.session.progress.set_stage_counts(description, "fold", total - missing_count, total)
