"""Analyses of a finished run for the leaderboard page, from its validation predictions and its trials."""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tumorboard.fusion.greedy import compute_greedy_weights
from tumorboard.fusion.protocol import OutOfFoldData
from tumorboard.metrics.classification import compute_log_loss
from tumorboard.runs.run import STUDY_FILE, Run
from tumorboard.runs.stored_predictions import StoredPredictions

if TYPE_CHECKING:
    from optuna import Study

MIN_TRIAL_COUNT = 6  # the completed trials that a study needs for parameter importances
MAX_TSNE_POINTS = 800


def collect_out_of_fold(stored: StoredPredictions, members: Sequence[str]) -> OutOfFoldData:
    """Return the validation probabilities of `members`. Every case is assigned to fold 0."""
    labels = stored.get_ground_truth("validation").labels
    probabilities = [stored.get_predictions(name, "validation").probabilities for name in members]
    return OutOfFoldData(tuple(members), np.stack(probabilities, 1), labels, np.zeros_like(labels))


def compute_member_contributions(data: OutOfFoldData) -> dict[str, float]:
    """Return how much the log loss of a greedy fusion rises without each member; empty for one member."""
    if len(data.members) < 2:
        return {}
    full_loss = _compute_greedy_loss(data)
    contributions = {}
    for member in data.members:
        other_members = [name for name in data.members if name != member]
        contributions[member] = _compute_greedy_loss(data.select_members(other_members)) - full_loss
    return contributions


def compute_tsne_embedding(data: OutOfFoldData) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of at most MAX_TSNE_POINTS sampled cases, and their t-SNE coordinates as [case, 2].

    The features are the members' log-probabilities, which are the input of the fusion.
    """
    from sklearn.manifold import TSNE

    case_indices = np.random.default_rng(0).permutation(len(data.labels))[:MAX_TSNE_POINTS]
    features = np.log(data.probabilities[case_indices].clip(1e-6)).reshape(len(case_indices), -1)
    tsne = TSNE(perplexity=min(30, len(case_indices) / 4), init="random", max_iter=400, random_state=0)
    return case_indices, tsne.fit_transform(features)


def compute_parameter_importances(run: Run) -> dict[str, dict[str, float]]:
    """Return each parameter's fraction of the importance, by the name of the run's Optuna study.

    A study is skipped unless it has MIN_TRIAL_COUNT trials, several distinct values and several parameters.
    """
    import optuna

    importances = {}
    for study in iter_studies(run):
        trials = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
        distinct_values = {trial.value for trial in trials}
        if len(trials) >= MIN_TRIAL_COUNT and len(distinct_values) > 1 and len(trials[0].params) > 1:
            with warnings.catch_warnings(action="ignore"):
                importances[study.study_name] = optuna.importance.get_param_importances(study)
    return importances


def iter_studies(run: Run) -> Iterator[Study]:
    """Yield the Optuna study of each tuned member and fusion. It is readable until the iteration ends."""
    import optuna

    if not run.directory.exists(STUDY_FILE):
        return
    database_url = f"sqlite:///{run.directory.get_local_path(STUDY_FILE)}"
    database = optuna.storages.RDBStorage(database_url, skip_table_creation=True)
    try:
        for study_name in optuna.get_all_study_names(database):
            yield optuna.load_study(study_name=study_name, storage=database)
    finally:
        database.engine.dispose()


def _compute_greedy_loss(data: OutOfFoldData) -> float:
    return compute_log_loss(data.labels, compute_greedy_weights(data) @ data.calibrated_probabilities)
