"""Runs a Ray Tune experiment with the options that member and fusion tuning share."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from ray import tune
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import Searcher


class HealthCheckStopper(tune.Stopper):
    """Ends the experiment once `is_expired` returns True or `check_health` raises, and keeps the exception.

    Tune then stops its trials in an orderly way, and does not wrap the exception in one of its own.
    """

    def __init__(self, check_health: Callable[[], object], is_expired: Callable[[], bool]) -> None:
        self._check_health, self._is_expired = check_health, is_expired
        self.error: Exception | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        if self.error is None:
            try:
                self._check_health()
            except Exception as error:
                self.error = error
        return self.error is not None or self._is_expired()

    def __getstate__(self) -> dict[str, Any]:
        """Store no state. Tune pickles its stopper for a restore that is never used."""
        return {}


def run_tuner(
    trainable: Any,
    searcher: Searcher,
    *,
    trial_count: int,
    concurrency: int,
    is_expired: Callable[[], bool],
    max_failures: int,
    check_health: Callable[[], object],
    callbacks: Sequence[tune.Callback] = (),
    scheduler: TrialScheduler | None = None,
) -> tune.ResultGrid:
    """Run up to `trial_count` trials on reused actors. Tune's own files are temporary.

    Tune kills the trials that still run once `is_expired` returns True, and retries a trial `max_failures`
    times. It calls `check_health` continually. An exception from that stops all trials and is then raised.
    """
    stopper = HealthCheckStopper(check_health, is_expired)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        results = tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=trial_count,
                max_concurrent_trials=concurrency,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=temporary_directory,
                verbose=0,
                stop=stopper,
                callbacks=list(callbacks),
                failure_config=tune.FailureConfig(max_failures=max_failures),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if stopper.error:
        raise stopper.error
    return results
