"""The warnings that accompany a ranking's scores in the terminal, on the page and in the model card."""

from collections.abc import Sequence

from tumorboard.metrics.scores import BASELINE_ROW_NAME, COVARIATE_BASELINE_ROW_NAME, METRIC_LABELS
from tumorboard.runs.leaderboard import Row
from tumorboard.runs.run import RunRecord

# By baseline row: what it reads, and what a high score of it means.
BASELINE_DESCRIPTIONS = {
    BASELINE_ROW_NAME: (
        "Image size, file type and background",
        "A model may be recognizing the images' source instead of the diagnosis.",
    ),
    COVARIATE_BASELINE_ROW_NAME: (
        "The covariates",
        "If one of them was recorded after the diagnosis, it leaks the label.",
    ),
}


def list_caveats(record: RunRecord, rows: Sequence[Row]) -> list[str]:
    """Return the reasons why the scores of `rows` may overstate the accuracy on new patients."""
    caveats = []
    for name, (inputs, risk) in BASELINE_DESCRIPTIONS.items():
        baseline = next((row for row in rows if row.name == name and row.kind == "baseline"), None)
        if baseline and baseline.test and baseline.validation.is_far_above_chance(len(record.classes)):
            metric = baseline.validation.primary_metric
            caveats.append(
                f"{inputs} alone score {getattr(baseline.test, metric):.1%} test {METRIC_LABELS[metric]} "
                f"(the row {name}). {risk}"
            )
    if record.split_by == "image":
        caveats.append(
            "The data was split by image. Duplicates and patients occur in both training and test, so the "
            "scores are inflated."
        )
    elif (optimism := rows[0].inferred_group_optimism) is not None:
        caveats.append(f"Patient IDs are missing, so groups were inferred. {describe_optimism(optimism)}")
    elif not record.by_patient:
        caveats.append("Patient IDs are missing, so scores on new patients may be lower than these.")
    if record.synthetic:
        caveats.append("The data is synthetic: these scores say nothing about real scans.")
    return caveats


def describe_optimism(optimism: float) -> str:
    """Return sentences on the measured `optimism` of inferred groups, a difference of two accuracies."""
    return (
        f"In a benchmark with hidden IDs, the accuracy on inferred groups was {100 * abs(optimism):.1f} "
        f"points {'lower' if optimism < 0 else 'higher'} than on the true patients. This data may differ."
    )


def list_winner_warnings(rows: Sequence[Row]) -> list[str]:
    """Return a paragraph for each winner among the ranked `rows` that has warnings."""
    return [
        f"The winner {row.label} may be unusable. {' '.join(row.warnings)} Only --force promotes it."
        for row in rows
        if row.winner and row.warnings
    ]


def get_sampling_unit(record: RunRecord) -> str:
    """Return the plural noun for what confidence intervals and tests treat as independent."""
    if record.split_by == "image":
        return "images"
    return "patients" if record.by_patient else "groups"
