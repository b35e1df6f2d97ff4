"""The Ray Tune trainables that run a member's trials: on one worker, or on several with Ray Train.

Both report `loss` after each epoch, for the scheduler. The last result of a trial that the scheduler did not
stop also has a `state`: "complete", "failed" with a `cause`, "expired" if the deadline came first, or "error"
with an `error` that must stop the search.
"""

import math
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ray import tune
from ray.util.queue import Empty, Queue

from tumorboard.cluster.failures import WorkerError, get_root_cause, is_member_failure, summarize_error
from tumorboard.cluster.train_run import TrainRun, pin_to_this_node, stop_train_runs
from tumorboard.cluster.worker_process import configure_worker_process
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.storage.markers import check_marker
from tumorboard.training.distributed import get_rank
from tumorboard.training.feature_store import DeadlineExceededError
from tumorboard.tuning.member_study import MEMBER_KEY, MemberStudy

QUEUE_POLL_SECONDS = 0.2
EXPIRED_RESULT = {"loss": math.inf, "state": "expired", "done": True}


def run_local_trial(config: dict[str, Any], studies: Mapping[str, MemberStudy], workers: WorkerSpec) -> None:
    """Train in Tune's own actor, which is reused and so keeps its features and backbone loaded."""
    study = studies[config[MEMBER_KEY]]

    def train() -> float:
        check_marker(study.context.run.storage)
        if study.is_expired():
            raise DeadlineExceededError
        configure_worker_process(workers)
        return study.train_trial(config, lambda loss: tune.report({"loss": loss}))

    tune.report(_compute_final_result(train))


class DistributedTrial(tune.Trainable):
    """Trains with DDP in a Ray Train run, and relays its losses to Tune.

    It is a class because Tune calls `cleanup` or `reset_config` when the scheduler stops the trial. Both
    abort the Ray Train run, whose workers would otherwise keep their resources.
    """

    def setup(self, config: dict[str, Any], studies: Mapping[str, MemberStudy], workers: WorkerSpec) -> None:  # type: ignore[override]
        self._studies, self._workers = studies, workers
        self._losses = Queue(actor_options={"scheduling_strategy": pin_to_this_node()})
        self._train_run: TrainRun | None = None

    def step(self) -> dict[str, Any]:
        if not self._train_run:
            study = self._studies[self.config[MEMBER_KEY]]
            if study.is_expired():
                return dict(EXPIRED_RESULT)
            directory = study.context.run.work_directory / ".trials" / self.trial_id
            train = partial(_train_on_rank, study, dict(self.config), self._losses)
            self._train_run = TrainRun(train, self._workers, directory, max_failures=0)
        future = self._train_run.future
        while not (future.done() and self._losses.empty()):
            with suppress(Empty):
                return {"loss": self._losses.get(timeout=QUEUE_POLL_SECONDS)}
        return _compute_final_result(lambda: future.result()[0])

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self._losses.get_nowait_batch(self._losses.size())
        return True

    def cleanup(self) -> None:
        if self._train_run:
            stop_train_runs([self._train_run])
            self._train_run = None


def _train_on_rank(study: MemberStudy, parameters: dict[str, Any], losses: Queue) -> float:
    return study.train_trial(parameters, losses.put if get_rank() == 0 else lambda loss: None)


def _compute_final_result(get_loss: Callable[[], float]) -> dict[str, Any]:
    """Turn a trial's loss or its exception into its last result."""
    try:
        return {"loss": get_loss(), "state": "complete", "done": True}
    except Exception as error:
        if isinstance(get_root_cause(error), DeadlineExceededError):
            return dict(EXPIRED_RESULT)
        if not is_member_failure(error):  # Tune would retry a raised exception, and could lose its type
            failure = WorkerError(get_root_cause(error), traceback.format_exc())
            return {"loss": math.inf, "state": "error", "error": failure, "done": True}
        return {"loss": math.inf, "state": "failed", "cause": summarize_error(error), "done": True}
