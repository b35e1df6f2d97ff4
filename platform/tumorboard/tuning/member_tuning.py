"""Searches the hyperparameters of several members in one Ray Tune experiment, with an Optuna study each."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from ray import tune
from ray.tune.schedulers import FIFOScheduler, MedianStoppingRule
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from tumorboard.cluster.failures import STORAGE_ERRORS
from tumorboard.errors import TumorboardError
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.tuning.member_study import MEMBER_KEY, MemberStudy
from tumorboard.tuning.trainables import DistributedTrial, run_local_trial
from tumorboard.tuning.trial_records import TrialRecord, read_trials, write_trial
from tumorboard.tuning.tuner import run_tuner

RANDOM_TRIAL_COUNT = 4  # before TPE starts
MIN_TRIALS_TO_PRUNE = 3  # other trials that must have reached an epoch before a trial is judged at it
# The process that drives a DDP trial runs on the head node, which is not preempted, and reserves no CPU.
DDP_DRIVER_RESOURCES = {"node:__internal_head__": 0.001}

TrialHistory = Mapping[str, Sequence[TrialRecord]]  # the finished trials, by member


def run_trials(
    studies: Sequence[MemberStudy],
    workers: WorkerSpec,
    concurrency: int,
    get_elapsed_seconds: Callable[[], float],
    report_progress: Callable[[int, int], None],
    check_health: Callable[[], None],
) -> None:
    """Run the trials that the run does not hold yet, and record each one.

    Args:
        studies: The searches. They have the same deadline.
        workers: The size of one worker, and the number that train one trial together.
        concurrency: The number of trials that run at once, over all `studies`.
        get_elapsed_seconds: The clock of the deadline.
        report_progress: Called with the number of trials that have ended, and their total.
        check_health: Called continually. An exception from it stops all trials.
    """
    by_member = {study.member: study for study in studies}
    history = {study.member: read_trials(study.context.run, study.member) for study in studies}
    is_distributed = workers.world_size > 1
    trainable = tune.with_parameters(
        DistributedTrial if is_distributed else run_local_trial, studies=by_member, workers=workers
    )
    recorder = TrialRecorder(by_member, sum(map(len, history.values())), report_progress)

    def is_expired() -> bool:
        return get_elapsed_seconds() >= studies[0].deadline

    def check_trials() -> None:
        recorder.raise_error()
        check_health()

    run_tuner(
        tune.with_resources(trainable, DDP_DRIVER_RESOURCES if is_distributed else workers.resources),
        MemberSearcher(by_member, history, is_expired),
        trial_count=sum(study.search.trial_count - len(history[study.member]) for study in studies),
        concurrency=concurrency,
        # A distributed trial must end by itself, because killing it would leave its workers running.
        is_expired=lambda: not is_distributed and is_expired(),
        max_failures=0 if is_distributed else 1,
        scheduler=MemberPruner(
            {study.member: history[study.member] for study in studies if study.search.prune}
        ),
        check_health=check_trials,
        callbacks=[recorder],
    )
    recorder.raise_error()


class MemberSearcher(Searcher):
    """Suggests a trial of the member that has started the smallest fraction of its own."""

    def __init__(
        self, studies: Mapping[str, MemberStudy], history: TrialHistory, is_expired: Callable[[], bool]
    ) -> None:
        super().__init__(metric="loss", mode="min")
        self._studies, self._is_expired = studies, is_expired
        self._searchers = {name: _create_searcher(study, history[name]) for name, study in studies.items()}
        self._started_counts = {name: len(records) for name, records in history.items()}
        self._running_members: dict[str, str] = {}  # by trial ID

    def suggest(self, trial_id: str) -> Any:
        if self._is_expired():
            return self.FINISHED
        running_counts = Counter(self._running_members.values())
        fractions = {
            name: self._started_counts[name] / study.search.trial_count
            for name, study in self._studies.items()
            if self._started_counts[name] < study.search.trial_count
            and running_counts[name] < study.concurrency
        }
        if not fractions:
            return None  # Tune asks again later
        name = self._running_members[trial_id] = min(fractions, key=fractions.__getitem__)
        self._started_counts[name] += 1
        return {MEMBER_KEY: name, **(self._searchers[name].suggest(trial_id) or {})}

    def on_trial_result(self, trial_id: str, result: dict) -> None:
        self._searchers[self._running_members[trial_id]].on_trial_result(trial_id, result)

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        if name := self._running_members.pop(trial_id, None):
            self._searchers[name].on_trial_complete(trial_id, result, error)

    def save(self, checkpoint_path: str) -> None:
        """Store no state: a resumed search reads the trials' records instead."""
        Path(checkpoint_path).touch()

    def __getstate__(self) -> dict[str, Any]:
        return {}


class MemberPruner(FIFOScheduler):
    """Stops a trial that is worse than the median of its member's trials, including those in `history`.

    Members that are not in `history` are never pruned.
    """

    def __init__(self, history: TrialHistory) -> None:
        super().__init__()
        self._rules = {name: _create_stopping_rule(records) for name, records in history.items()}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict) -> str:
        rule = self._rules.get(trial.config[MEMBER_KEY])
        return rule.on_trial_result(tune_controller, trial, result) if rule else self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict) -> None:
        if rule := self._rules.get(trial.config[MEMBER_KEY]):
            rule.on_trial_complete(tune_controller, trial, result)


def _create_stopping_rule(finished: Sequence[TrialRecord]) -> MedianStoppingRule:
    """Create a median rule that has seen the losses of the `finished` trials."""
    rule: Any = MedianStoppingRule(
        time_attr="training_iteration",
        metric="loss",
        mode="min",
        grace_period=1,
        min_samples_required=MIN_TRIALS_TO_PRUNE,
        min_time_slice=math.inf,  # type: ignore[arg-type]  # never pause a trial: it has no checkpoint
    )
    for index, record in enumerate(finished):
        losses = (*record.curve, record.loss) if record.state == "complete" else record.curve
        for epoch, loss in enumerate(losses, 1):
            rule.on_trial_complete(None, index, {"training_iteration": epoch, "loss": loss})
    return rule


def _create_searcher(study: MemberStudy, finished: Sequence[TrialRecord]) -> OptunaSearch:
    """Create an Optuna searcher that knows the `finished` trials and does not repeat them."""
    distributions, storage = study.build_distributions(), optuna.storages.InMemoryStorage()
    optuna.create_study(study_name=study.member, storage=storage).add_trials(
        [record.to_optuna_trial(distributions) for record in finished]
    )
    points = None
    if study.search.method == "grid":
        tried = [record.parameters for record in finished]
        points = [point for point in study.list_grid_points() if point not in tried]
        points = points[: study.search.trial_count - len(finished)]
    sampler = optuna.samplers.TPESampler(
        seed=(study.context.seed + len(finished)) % 2**32,
        n_startup_trials=RANDOM_TRIAL_COUNT,
        constant_liar=True,  # keeps concurrent trials from sampling the same region
    )
    return OptunaSearch(
        distributions,
        metric="loss",
        mode="min",
        points_to_evaluate=points,
        sampler=sampler,
        study_name=study.member,
        storage=storage,
    )


class TrialRecorder(tune.Callback):
    """Writes each trial's record when it ends, and keeps an error that must stop the search."""

    def __init__(
        self,
        studies: Mapping[str, MemberStudy],
        finished_count: int,
        report_progress: Callable[[int, int], None],
    ) -> None:
        self._studies, self._finished_count, self._report_progress = studies, finished_count, report_progress
        self._curves: defaultdict[str, list[float]] = defaultdict(list)
        self._error: Exception | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Store no state. Tune pickles its callbacks for a restore that is never used."""
        return {}

    def raise_error(self) -> None:
        """Raise the first error that was not the fault of a trial's own settings, if there was one."""
        if self._error:
            raise self._error

    def on_trial_result(self, iteration: int, trials: list, trial: Any, result: dict, **info: Any) -> None:
        if "state" not in result:
            self._curves[trial.trial_id].append(result["loss"])

    def on_trial_recover(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
        self._curves.pop(trial.trial_id, None)

    def on_trial_complete(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
        result = trial.last_result
        state = result.get("state", "pruned")
        if state == "error":
            self._error = self._error or result["error"]
        elif state == "failed":
            self._write_record(trial, state=state, cause=result["cause"])
        elif state != "expired":
            self._write_record(trial, state=state, loss=result["loss"])

    def on_trial_error(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
        """Handle a trial whose process died. Exceptions arrive as results instead."""
        study = self._studies[trial.config[MEMBER_KEY]]
        if study.search.workers > 1:  # nothing else would free the resources of its Ray Train run
            self._error = self._error or TumorboardError(
                f"The process that drives a trial of {study.member} died. "
                "The same command resumes a named run."
            )
        else:
            self._write_record(trial, state="failed", cause="its worker died")

    def _write_record(self, trial: Any, **outcome: Any) -> None:
        study = self._studies[trial.config[MEMBER_KEY]]
        seconds = trial.last_result.get("time_total_s", 0)
        record = TrialRecord(
            parameters={key: value for key, value in trial.config.items() if key != MEMBER_KEY},
            curve=tuple(self._curves.pop(trial.trial_id, ())),
            workers=study.search.workers,
            started=time.time() - seconds,
            seconds=round(seconds, 2),
            **outcome,
        )
        try:
            write_trial(study.context.run, study.member, trial.trial_id, record)
        except STORAGE_ERRORS as error:
            self._error = self._error or error
        self._finished_count += 1
        trial_count = sum(other.search.trial_count for other in self._studies.values())
        self._report_progress(self._finished_count, trial_count)
