"""Tunes the fusions' parameters with Ray Tune and Optuna.

A fusion is scored on each validation fold by a copy that was tuned on the other folds only. So a tuned method
needs one Optuna study for each fold, and one on all rows for the parameters that are saved. Starting a Tune
trial costs more than fitting a fusion, so each Tune trial evaluates one point of every study.
"""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import optuna
from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from tumorboard.cluster.failures import MAX_WORKER_RETRIES
from tumorboard.config.search_space import SearchSpace
from tumorboard.fusion.average import fit_single_member
from tumorboard.fusion.limits import Constraints
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.nested_validation import Candidate, cross_validate, get_fitting_subsets
from tumorboard.fusion.protocol import FusionMethod, OutOfFoldData, Parameters
from tumorboard.storage.path import StoragePath
from tumorboard.tuning.study_database import store_studies
from tumorboard.tuning.tuner import run_tuner

MAX_CONCURRENT_FUSION_TRIALS = 4  # by default; TPE learns only from trials that have finished
RANDOM_TRIAL_COUNT = 5  # before TPE starts


def search_fusions(
    data: OutOfFoldData,
    space: SearchSpace,
    constraints: Constraints,
    run_directory: StoragePath,
    *,
    seed: int,
    max_seconds: float,
    concurrency: int,
    report_progress: Callable[[int, int], None],
    check_health: Callable[[], object],
    get_time: Callable[[], float] = time.monotonic,
) -> list[Candidate]:
    """Return a validated candidate for each member alone, and then for each fusion of `space`.

    Tuning ends after `max_seconds` on the clock `get_time`. If that is 0, Ray Tune is not started and the
    fusions keep their initial parameters.
    """
    deadline = get_time() + max_seconds
    subsets = get_fitting_subsets(data)
    candidates = [
        cross_validate(
            name, "member", data, [fit_single_member(subset, name) for subset in subsets], constraints
        )
        for name in data.members
    ]
    trial_counts = space.get_fusion_trial_counts()
    names = [name for name in trial_counts if len(data.members) > 1 or name == "class-weighted"]
    methods = {
        _format_study_name(name, index): FUSION_METHODS[name](subset, space.objective, space.tuning.get(name))
        for index, subset in enumerate(map(constraints.select_members_within_latency, subsets))
        for name in names
    }

    storage = optuna.storages.InMemoryStorage()
    tuned_methods = {study: method for study, method in methods.items() if trial_counts[method.name]}
    if tuned_methods and max_seconds > 0:
        searcher = MultiStudySearcher(tuned_methods, trial_counts, storage, seed, report_progress)
        results = run_tuner(
            tune.with_parameters(FusionTrainable, methods=tuned_methods),
            searcher,
            trial_count=searcher.round_count,
            concurrency=concurrency,
            is_expired=lambda: get_time() > deadline,
            max_failures=MAX_WORKER_RETRIES,
            check_health=check_health,
        )
        if results.errors:
            raise results.errors[0]
        final_studies = {
            name: optuna.load_study(
                study_name=_format_study_name(name, len(subsets) - 1), storage=storage
            ).trials
            for name in names
            if trial_counts[name]
        }
        store_studies(run_directory, final_studies)

    for name in names:
        studies = [_format_study_name(name, index) for index in range(len(subsets))]
        fusions = [
            methods[study].fit(
                _find_best_parameters(storage, study) or methods[study].get_initial_parameters()
            )
            for study in studies
        ]
        candidates.append(cross_validate(name, "fusion", data, fusions, constraints))
    return candidates


class MultiStudySearcher(Searcher):
    """Suggests the next parameters of several Optuna studies as one Tune trial.

    Args:
        methods: The fusion method of each study, by study name.
        trial_counts: The number of trials of each method, by method name.
        storage: Receives the studies.
        seed: Seeds every study's sampler.
        report_progress: Called with the number of rounds that have started, and their total.
    """

    def __init__(
        self,
        methods: Mapping[str, FusionMethod],
        trial_counts: Mapping[str, int],
        storage: optuna.storages.BaseStorage,
        seed: int,
        report_progress: Callable[[int, int], None],
    ) -> None:
        super().__init__(metric="loss", mode="min")
        self._trial_counts = {study: trial_counts[method.name] for study, method in methods.items()}
        self.round_count = max(self._trial_counts.values())
        self._report_progress = report_progress
        self._studies_by_trial: dict[str, list[str]] = {}
        self._searchers = {
            study: OptunaSearch(
                method.suggest_parameters,
                metric="loss",
                mode="min",
                points_to_evaluate=[method.get_initial_parameters()],
                sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIAL_COUNT),
                study_name=study,
                storage=storage,
            )
            for study, method in methods.items()
        }

    def suggest(self, trial_id: str) -> dict[str, Any]:
        """Spread each study's trials evenly over the rounds, so that a time limit shortens all alike."""
        index = len(self._studies_by_trial)
        studies = self._studies_by_trial[trial_id] = [
            study
            for study, count in self._trial_counts.items()
            if math.ceil((index + 1) * count / self.round_count) > math.ceil(index * count / self.round_count)
        ]
        self._report_progress(index, self.round_count)
        return {"points": [(study, self._searchers[study].suggest(trial_id)) for study in studies]}

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        losses = dict((result or {}).get("losses", []))
        for study in self._studies_by_trial[trial_id]:
            self._searchers[study].on_trial_complete(trial_id, {"loss": losses.get(study)}, error)

    def save(self, checkpoint_path: str) -> None:
        """Store no state: tuning takes seconds, so a resumed search repeats it."""
        Path(checkpoint_path).touch()

    def __getstate__(self) -> dict[str, Any]:
        return {}


class FusionTrainable(tune.Trainable):
    """Computes the loss at each point that `MultiStudySearcher` suggested."""

    def setup(self, config: dict[str, Any], methods: Mapping[str, FusionMethod]) -> None:  # type: ignore[override]
        self._methods = methods

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        losses = [(study, self._methods[study].compute_loss(point)) for study, point in self.config["points"]]
        return {"losses": losses, "loss": min(loss for _, loss in losses), "done": True}


def _format_study_name(method_name: str, subset_index: int) -> str:
    return f"{method_name} {subset_index}"


def _find_best_parameters(storage: optuna.storages.BaseStorage, study_name: str) -> Parameters | None:
    if study_name not in optuna.get_all_study_names(storage):
        return None
    study = optuna.load_study(study_name=study_name, storage=storage)
    trials = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    return min(trials, key=lambda trial: trial.values[0]).params if trials else None
