"""What a model predicts for held-out data. `tumorboard monitor` compares served predictions with it."""

from tumorboard.metrics.reference_rates import ReferenceRate, compute_max_design_effect
from tumorboard.runs.leaderboard import Row
from tumorboard.runs.run import SPLIT_FILE, Run, get_out_of_fold_file
from tumorboard.settings import Settings


class MonitoringReference(Settings):
    """Summary statistics that identify no patient. The field names are stored in card.json."""

    class_mix: dict[str, float]  # by class, the fraction of the validation cases that is predicted as it
    review: ReferenceRate
    unfamiliar: ReferenceRate
    flagged_accuracy: float | None  # on the validation cases that are flagged for review; None without any


def build_monitoring_reference(run: Run, row: Row) -> MonitoringReference:
    """Apply the review rule of the leaderboard `row` to its stored validation predictions."""
    # These modules import torch and pandas, which reading a stored reference does not need.
    import numpy as np

    from tumorboard.inference.model_directory import read_model
    from tumorboard.inference.outputs import aggregate_by_study
    from tumorboard.models.ood_detector import IN_DISTRIBUTION_QUANTILE
    from tumorboard.runs.stored_predictions import StoredPredictions

    info, fusion = read_model(run.model_directory if row.winner else run.get_row_directory(row.name))
    tables = [run.directory.read_table(get_out_of_fold_file(name)) for name in fusion.members]
    study_ids = None
    if row.scored_by == "study":
        study_ids = run.directory.read_table(SPLIT_FILE)["case"].to_numpy()[tables[0]["row"]]
    member_probabilities = np.stack([np.stack(table["probabilities"]) for table in tables], 1)
    stored = StoredPredictions(run)
    predictions, truth = stored.get_predictions(row.name, "validation"), stored.get_ground_truth("validation")
    reasons = info.compute_review_reasons(predictions, aggregate_by_study(member_probabilities, study_ids))
    is_flagged = np.any(list(reasons.values()), axis=0)

    # Validation stores no out-of-distribution scores. The detector is calibrated to a known rate, which the
    # test set shows to be too low if the training set is small.
    test_rate = row.test.review.unfamiliar if row.test and row.test.review else 0
    unfamiliar = ReferenceRate(
        rate=max(round(1 - IN_DISTRIBUTION_QUANTILE, 6), test_rate),
        cases=(row.test or row.validation).images,
        design_effect=compute_max_design_effect(truth.groups),
    )
    review = ReferenceRate.from_flags(is_flagged, truth.groups)
    class_counts = np.bincount(predictions.decisions, minlength=len(info.classes))
    is_correct = predictions.decisions == truth.labels
    return MonitoringReference(
        class_mix=dict(zip(info.classes, (class_counts / class_counts.sum()).tolist(), strict=True)),
        # An unfamiliar case is flagged too.
        review=review.model_copy(update={"rate": review.rate + (1 - review.rate) * unfamiliar.rate}),
        unfamiliar=unfamiliar,
        flagged_accuracy=is_correct[is_flagged].mean() if is_flagged.any() else None,
    )
