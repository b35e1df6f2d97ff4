"""What the stages that train members share: the plan, which they keep current, and each member's outcome."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from tumorboard.cluster.failures import get_root_cause, is_member_failure, summarize_error
from tumorboard.cluster.steps import TrainingContext
from tumorboard.models.member import read_member_metadata
from tumorboard.pipeline.planning_stage import read_stored_progress
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.pipeline.started_members import record_member_start
from tumorboard.planning.cost_model import MemberCost
from tumorboard.planning.plan import Plan
from tumorboard.planning.planner import Planner
from tumorboard.planning.throughput import WorkKind
from tumorboard.runs.run import Run, get_out_of_fold_file
from tumorboard.training.feature_store import DeadlineExceededError
from tumorboard.training.folds import MemberInProgress

logger = logging.getLogger(__name__)


@dataclass
class TrainingState:
    """A search's training in progress. `outcomes` describes how each member that has ended did so."""

    session: SearchSession
    context: TrainingContext
    plan: Plan
    outcomes: dict[str, str] = field(default_factory=dict)

    def get_planner(self) -> Planner:
        """Return the planner of the profiled members, for the workers that are up."""
        executor = self.session.executor
        return self.plan.profiled_planner.with_worker_count(
            executor.count_live_workers(executor.workers.count)
        )

    def plan_members(self) -> list[MemberCost]:
        """Plan the pending members for the time that is left."""
        return self.get_planner().plan_members(self.plan.remaining_seconds)

    def refresh_progress(self) -> None:
        """Read again which features are cached and which folds are finished."""
        data, plan = self.context.data, self.plan
        plan.planner = read_stored_progress(self.session, plan, data.pixels, data.rows)

    def start_member(self, cost: MemberCost) -> MemberInProgress:
        """Record that the member of `cost` starts. Later plans reserve only its test predictions."""
        planner = self.plan.planner
        self.plan.planner = planner.with_finished([cost])
        return record_member_start(self.context.run, cost.member, planner.members[cost.member], cost.size)

    def reset_member(self, name: str) -> None:
        """Discard the folds of the member `name`, and make it pending again."""
        planner = self.plan.planner
        self.context.run.work_directory.remove(name)
        self.plan.planner = replace(
            planner,
            finished_sizes={key: size for key, size in planner.finished_sizes.items() if key != name},
            started={key: progress for key, progress in planner.started.items() if key != name},
        )

    def record_observation(self, kind: WorkKind, predicted_seconds: float, observed_seconds: float) -> None:
        """Correct later estimates. `predicted_seconds` must be the profile's, without any correction."""
        planner = self.plan.planner
        throughput = planner.throughput.with_observation(kind, predicted_seconds, observed_seconds)
        self.plan.planner = replace(planner, throughput=throughput)

    def complete_member(self, cost: MemberCost, start_seconds: float, stretch: float) -> None:
        """Report the saved member of `cost`, and learn from its speed.

        `stretch` is how much longer than on one whole device its folds were expected to take.
        """
        run, data, name = self.context.run, self.context.data, cost.member
        metadata = read_member_metadata(run.directory, name)
        if metadata.epochs and metadata.training_seconds:
            planner = self.plan.planner
            predicted_seconds = planner.predict_profiled_seconds(name, cost.size, metadata.epochs)
            kind: WorkKind = "fine_tuning" if planner.members[name].is_fine_tuned else "heads"
            self.record_observation(kind, predicted_seconds, metadata.training_seconds / stretch)
        score = "trained"  # a study's score needs the study rule, which is fitted with the fusions
        if data.studies is None:
            labels = data.labels[data.is_validated]
            score = self.session.progress.record_member_accuracy(labels, read_probabilities(run, name))
        details = f", {np.mean(metadata.epochs):.1f} epochs" if metadata.epochs else ""
        details += ", stored as int8" if metadata.int8 else ""
        seconds = self.plan.budget.elapsed_seconds - start_seconds
        self.record_outcome(name, f"{score}, at {cost.size} px{details}, in {seconds:.0f} s")

    def drop_member(self, name: str, outcome: str) -> None:
        """Report that the member `name` has ended without a result, and free its share of the plan."""
        self.plan.planner = self.plan.planner.without_members([name])
        self.record_outcome(name, outcome)

    def record_outcome(self, name: str, outcome: str) -> None:
        self.outcomes[name] = outcome
        self.session.progress.log_message(f"  {name}: {outcome}")


def describe_failure(member: str, error: BaseException) -> str:
    """Return the outcome of a `member` that raised `error`, or raise an error that must stop the search."""
    is_late = isinstance(get_root_cause(error), DeadlineExceededError)
    if not is_late and not is_member_failure(error):
        raise error
    logger.error("The member %s failed: %s", member, error)
    return "ran out of time" if is_late else f"failed: {summarize_error(error)}"


def read_probabilities(run: Run, member: str) -> np.ndarray:
    """Return the out-of-fold probabilities of the saved `member`, as [image, class]."""
    return np.stack(run.directory.read_table(get_out_of_fold_file(member))["probabilities"])
