"""Chooses and saves the winner by its validation score, and only then scores the test set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tumorboard.audit.inspection import compute_fingerprints
from tumorboard.data.sequences.layout_inference import fit_model_layout
from tumorboard.fusion.limits import Latencies
from tumorboard.fusion.nested_validation import Candidate
from tumorboard.fusion.protocol import OutOfFoldData
from tumorboard.inference.model_directory import (
    FINGERPRINTS_FILE,
    REFERENCE_FILE,
    ModelInfo,
    read_model,
    save_model,
    write_model,
    write_run_checksums,
)
from tumorboard.inference.outputs import MemberOutputs, aggregate_by_study
from tumorboard.inference.review_rule import fit_review_rule
from tumorboard.inference.shap_reference import ShapReference
from tumorboard.metrics.scores import BASELINE_ROW_NAME, COVARIATE_BASELINE_ROW_NAME, Scores
from tumorboard.pipeline.audit_files import write_final_audit
from tumorboard.pipeline.covariate_stage import CovariateResults
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.reports.model_card import build_card, write_card
from tumorboard.runs.evaluator import Evaluator
from tumorboard.runs.leaderboard import write_rows
from tumorboard.runs.run import USAGE_FILE, Run
from tumorboard.runs.test_set_usage import compute_test_set_key, record_test_set_use
from tumorboard.storage.cache import compute_digest
from tumorboard.training.training_set import TrainingSet


@dataclass(frozen=True)
class ModelSelection:
    """The outcome of ranking on validation rows.

    Attributes:
        evaluator: Scores predictions. Its `split.train` holds only the rows that have validation predictions.
        ranking: The candidates with their validation scores. The first is the winner.
        models: Each candidate's model metadata, by name.
    """

    evaluator: Evaluator
    ranking: list[tuple[Candidate, Scores]]
    models: dict[str, ModelInfo]


def save_winner(
    session: SearchSession,
    dataset: PreparedDataset,
    training_set: TrainingSet,
    out_of_fold: OutOfFoldData,
    candidates: Sequence[Candidate],
) -> ModelSelection:
    """Rank `candidates`, store each one's fusion and review rule, and save the winner's model."""
    run, space = session.run, session.space
    split = replace(dataset.split, train=training_set.rows[training_set.is_validated])
    optimism = dataset.audit.get_optimism(dataset.groups)
    evaluator = Evaluator(dataset.manifest, dataset.groups, split, space.data, space.objective, optimism)
    (winner, scores), *others = evaluator.rank_candidates(candidates)
    session.progress.accuracy_metric = scores.primary_metric
    session.progress.best_accuracy = getattr(scores, scores.primary_metric)
    session.progress.set_stage("saving and scoring the winner")
    session.executor.monitor.send_heartbeat()  # raises if the run now belongs to another driver

    models = {
        candidate.name: _build_model_info(session, dataset, out_of_fold, candidate)
        for candidate in candidates
    }
    for candidate in candidates:
        write_model(run.get_row_directory(candidate.name), models[candidate.name], candidate.fusion)
    _write_shared_model_files(run, dataset, split.train, out_of_fold)
    write_run_checksums(run.directory)
    run.directory.remove("model")  # an interrupted attempt may have left one
    save_model(run.model_directory, *read_model(run.get_row_directory(winner.name)), run.directory)
    # The test score comes from the fusion as it is read back, so it is the score of the saved model.
    winner = replace(winner, fusion=read_model(run.model_directory)[1])
    write_final_audit(session, dataset, evaluator.get_case_rows(split.train), winner)
    return ModelSelection(evaluator, [(winner, scores), *others], models)


def score_test_set(
    session: SearchSession,
    dataset: PreparedDataset,
    selection: ModelSelection,
    test_outputs: MemberOutputs,
    latencies: Latencies,
    teacher_latency_ms: float | None,
    covariate_results: CovariateResults,
) -> None:
    """Score all rows on the test set, and write the model card and the leaderboard, which ends the run."""
    run, evaluator, record = session.run, selection.evaluator, dataset.record
    validated_rows, test_rows = evaluator.split.train, evaluator.split.test
    model_name = selection.models[selection.ranking[0][0].name].name
    test_set_key = compute_test_set_key(dataset.image_keys["hash"].iloc[test_rows])
    record_test_set_use(run.storage, test_set_key, model_name)
    protocol = [] if record.split_by == "group" else [record.split_by]
    # Runs with an equal key have comparable scores, so leaderboards rank them together.
    split_key = compute_digest(
        record.data_fingerprint, validated_rows.tolist(), test_rows.tolist(), *protocol
    )

    baselines = []
    if dataset.shortcuts:
        baselines.append(evaluator.build_baseline(BASELINE_ROW_NAME, dataset.shortcuts.probabilities))
    if (probabilities := covariate_results.baseline_probabilities) is not None:
        baselines.append(evaluator.build_baseline(COVARIATE_BASELINE_ROW_NAME, probabilities))
    if (teacher := session.config.teacher) and teacher_latency_ms is not None:
        baselines.append(teacher.build_baseline(evaluator.get_case_rows(validated_rows), teacher_latency_ms))
    rows = evaluator.score_test_set(
        run,
        (split_key, test_set_key),
        selection.ranking,
        selection.models,
        replace(test_outputs, covariate_codes=covariate_results.test_codes),
        latencies,
        baselines,
    )
    write_card(run.model_directory, build_card(run, rows, rows[0], model_name))
    run.directory.write_json(USAGE_FILE, session.executor.busy_seconds)
    session.executor.monitor.send_heartbeat()
    run.directory.remove("work")
    write_rows(run, rows)


def _build_model_info(
    session: SearchSession, dataset: PreparedDataset, out_of_fold: OutOfFoldData, candidate: Candidate
) -> ModelInfo:
    """Describe `candidate` as a model, with a review rule that is fitted on its validation predictions."""
    space, record, fusion = session.space, dataset.record, candidate.fusion
    member_probabilities = aggregate_by_study(
        out_of_fold.select_members(fusion.members).probabilities, out_of_fold.studies
    )
    labels = out_of_fold.labels[out_of_fold.case_indices]
    review_rule = fit_review_rule(
        labels, candidate.predictions, member_probabilities, fusion.rule.shares, space.review_share
    )
    return ModelInfo(
        name=f"{session.run.name}@{compute_digest(candidate.name, candidate.probabilities.tolist())[:8]}",
        row=candidate.name,
        classes=record.classes,
        size=space.max_image_size,
        channels=dataset.channel_count,
        heads=record.heads,
        series=space.data.series,
        sequences=fit_model_layout(dataset.manifest, dataset.split.train, space.data.max_slices),
        max_slices=space.data.max_slices,
        split_by=record.split_by,
        synthetic=record.synthetic,
        data_fingerprint=record.data_fingerprint,
        settings=record.settings,
        versions=record.versions,
        **review_rule.model_dump(),
    )


def _write_shared_model_files(
    run: Run, dataset: PreparedDataset, validated_rows: np.ndarray, out_of_fold: OutOfFoldData
) -> None:
    """Write the training images' fingerprints, for `evaluate`, and the reference that SHAP compares with."""
    train_rows = dataset.split.train
    fingerprints = compute_fingerprints(dataset.thumbnails, train_rows[~dataset.audit.is_blank[train_rows]])
    run.directory.write_bytes(FINGERPRINTS_FILE, fingerprints.to_bytes())
    probabilities = dict(zip(out_of_fold.members, out_of_fold.probabilities.swapaxes(0, 1), strict=True))
    reference = ShapReference.from_training_data(
        dataset.pixels.images.read(), validated_rows, out_of_fold.labels, probabilities
    )
    run.directory.write_bytes(REFERENCE_FILE, reference.to_bytes())
