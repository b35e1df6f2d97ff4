"""Adds the covariates to a search: a fusion that reads them, and a baseline that reads nothing else."""

from dataclasses import dataclass, replace

import numpy as np

from tumorboard.data.covariates import encode_manifest
from tumorboard.fusion.covariate_fusion import CovariateTrainer
from tumorboard.fusion.limits import Latencies
from tumorboard.fusion.nested_validation import Candidate
from tumorboard.fusion.protocol import OutOfFoldData
from tumorboard.pipeline.fusion_stage import build_constraints
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.training.training_set import TrainingSet


@dataclass(frozen=True)
class CovariateResults:
    """What the covariates add to the leaderboard. It is empty if the search has none."""

    candidates: tuple[Candidate, ...] = ()
    baseline_probabilities: np.ndarray | None = None  # [manifest row, class], of the covariates alone
    test_codes: np.ndarray | None = None  # [test row, covariate]


def fit_covariate_fusion(
    session: SearchSession,
    dataset: PreparedDataset,
    training_set: TrainingSet,
    out_of_fold: OutOfFoldData,
    latencies: Latencies,
) -> CovariateResults:
    """Train the covariate member and the meta-learner on the rows of `out_of_fold`."""
    if not dataset.covariates:
        return CovariateResults()
    rows, test_rows = training_set.rows[training_set.is_validated], dataset.split.test
    codes = encode_manifest(dataset.covariates, dataset.manifest)
    data = replace(out_of_fold, covariate_codes=codes[rows])
    trainer = CovariateTrainer(data, dataset.covariates, dataset.groups[rows])
    probabilities = np.zeros((len(codes), len(dataset.manifest.classes)))
    probabilities[rows], probabilities[test_rows] = trainer.predict_baseline(codes[test_rows])
    candidate = trainer.build_candidate(build_constraints(session, dataset, latencies))
    return CovariateResults((candidate,), probabilities, codes[test_rows])
