"""The function of a Ray Train run, which fine-tunes the folds that the plan has assigned to it."""

import math
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from tumorboard.cluster import steps
from tumorboard.cluster.steps import TrainingContext
from tumorboard.models.member import list_saved_members
from tumorboard.planning.fold_schedule import FoldTask, allocate_fold_seconds, has_time_for_member
from tumorboard.runs.run import Run
from tumorboard.storage.path import StoragePath
from tumorboard.training.checkpoints import CheckpointFile
from tumorboard.training.distributed import broadcast_from_rank_zero, get_rank
from tumorboard.training.folds import MemberInProgress

CANCELLED_FILE = "cancelled.json"  # in a member's directory; it holds the outcome
OUT_OF_TIME_OUTCOME = "left out, because the members before it took longer than planned"


def get_train_directory(run: Run) -> StoragePath:
    """Return the parent of the directories in which Ray Train runs keep their checkpoints."""
    return run.work_directory / ".train"


def cancel_member(member: MemberInProgress, outcome: str) -> None:
    """Tell all Ray Train runs to start no further fold of `member`."""
    member.directory.write_json(CANCELLED_FILE, outcome)


def read_cancellation(member: MemberInProgress) -> str | None:
    """Return the outcome with which `member` was cancelled, or None if it was not."""
    return member.directory.read_json(CANCELLED_FILE) if member.directory.exists(CANCELLED_FILE) else None


def list_open_tasks(
    context: TrainingContext, members: Mapping[str, MemberInProgress], tasks: Sequence[FoldTask]
) -> list[FoldTask]:
    """Return the `tasks` whose fold is missing, or whose member has all its folds but is not saved."""
    saved = list_saved_members(context.run.directory)
    missing_folds = {
        name: members[name].list_missing_folds(context.data.fold_count)
        for name in {task.member for task in tasks}
        if name not in saved and not read_cancellation(members[name])
    }
    return [
        task
        for task in tasks
        if task.member in missing_folds
        and task.fold_index in (missing_folds[task.member] or [task.fold_index])
    ]


def fine_tune_folds(
    context: TrainingContext,
    members: Mapping[str, MemberInProgress],
    tasks: Sequence[FoldTask],
    deadline: float,
    required_members: Collection[str],
    on_saved: Callable[[str], None] | None = None,
) -> None:
    """Train `tasks` in turn by `deadline`, in elapsed seconds. A member's last fold also saves it.

    A member that is not one of the `required_members` is cancelled if too little time is left to begin it.
    `on_saved` is called on rank 0 with the name of each saved member.
    """
    fold_count = context.data.fold_count
    for index, task in enumerate(tasks):
        member = members[task.member]
        fold_deadline = None
        if get_rank() == 0:
            is_required = task.member in required_members
            fold_deadline = _choose_fold_deadline(context, members, tasks[index:], deadline, is_required)
        if (fold_deadline := broadcast_from_rank_zero(fold_deadline)) is None:
            continue
        store = TrainCheckpointStore(context.run, member, task.fold_index)
        steps.train_fold(context, member, task.fold_index, fold_deadline, 1, store)
        if get_rank() == 0 and not member.list_missing_folds(fold_count):
            steps.save_member(context, member)
            if on_saved:
                on_saved(member.name)


def _choose_fold_deadline(
    context: TrainingContext,
    members: Mapping[str, MemberInProgress],
    tasks: Sequence[FoldTask],
    deadline: float,
    is_required: bool,
) -> float | None:
    """Return the deadline of the first of `tasks` in elapsed seconds, or None to skip it."""
    member, fold_count = members[tasks[0].member], context.data.fold_count
    open_tasks = list_open_tasks(context, members, tasks)
    if tasks[0] not in open_tasks:
        return None
    if math.isinf(deadline):
        return deadline
    seconds = context.to_timestamp(deadline) - time.time()
    has_finished_folds = len(member.list_missing_folds(fold_count)) < fold_count
    if not (is_required or has_finished_folds or has_time_for_member(open_tasks, seconds)):
        cancel_member(member, OUT_OF_TIME_OUTCOME)
        return None
    return deadline - seconds + allocate_fold_seconds(open_tasks, seconds)


@dataclass(frozen=True)
class TrainCheckpointStore:
    """Keeps the training loop's checkpoints of one fold in Ray Train."""

    run: Run
    member: MemberInProgress
    fold_index: int

    def load(self) -> tuple[dict[str, dict[str, Tensor]], Any] | None:
        """Return the fold's last checkpoint in this Ray Train run or else in an earlier one, or None."""
        import ray.train

        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as directory:
                if content := self._get_file(StoragePath.from_location(directory)).load():
                    return content
        train_directory = get_train_directory(self.run)
        for file in sorted(train_directory.list_files(), key=lambda file: -file.modified):
            parent, _, file_name = file.key.rpartition("/")
            stored = self._get_file(train_directory / parent)
            if file_name == stored.file_name:
                with suppress(SafetensorError):  # Ray Train does not write its copy atomically
                    return stored.load()
        return None

    def save(self, states: Mapping[str, Mapping[str, Tensor]], metadata: Any) -> None:
        """Report a checkpoint. Every rank must call this, and rank 0 attaches the files."""
        import ray.train

        with tempfile.TemporaryDirectory() as directory:
            checkpoint = None
            if get_rank() == 0:
                self._get_file(StoragePath.from_location(directory)).save(states, metadata)
                checkpoint = ray.train.Checkpoint.from_directory(directory)
            ray.train.report({"member": self.member.name, "fold": self.fold_index}, checkpoint)

    def _get_file(self, directory: StoragePath) -> CheckpointFile:
        size_and_digest = self.member.directory.url.rpartition("/")[2]
        return CheckpointFile(directory, f"{self.member.name}-{size_and_digest}-fold{self.fold_index}")
