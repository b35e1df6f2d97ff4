"""Formats scores as plain-text tables."""

from collections.abc import Iterator, Mapping, Sequence

from rich.cells import cell_len

from tumorboard.data.class_names import is_healthy_class
from tumorboard.metrics.majority_baseline import compute_majority_baseline
from tumorboard.metrics.scores import (
    METRIC_LABELS,
    PERCENTAGE_METRIC_LABELS,
    AccuracyMetric,
    ReviewScores,
    Scores,
)

# The label of each field of `ClassScores` that tables show.
CLASS_METRIC_LABELS = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "specificity": "specificity",
    "auc": "AUC",
}
PERCENTAGE_METRICS = (*PERCENTAGE_METRIC_LABELS, "f1")


def format_table(
    header_rows: Sequence[Sequence[str]], rows: Sequence[Sequence[str]], text_columns: int = 1
) -> Iterator[str]:
    """Yield the lines of a table. The first `text_columns` columns align left, and the others right.

    Rich's own table is not used, because it takes a second for a thousand rows.
    """
    widths = [max(map(cell_len, column)) for column in zip(*header_rows, *rows, strict=True)]
    separator_row = ["-" * width for width in widths]
    for cells in [*header_rows, separator_row, *rows]:
        padded_cells = (
            cell + " " * (width - cell_len(cell)) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        yield "  ".join(padded_cells).rstrip()


def format_metric(metric: str, value: float | None) -> str:
    """Format the field `metric` as a percentage without its sign, or else with three decimals."""
    if value is None:
        return "-"
    return f"{100 * value:.1f}" if metric in PERCENTAGE_METRICS else f"{value:.3f}"


def format_accuracy(scores: Scores | None, metric: AccuracyMetric) -> str:
    """Format `metric` and its bootstrap interval in percent, such as `93.8 (85.0-98.1)`."""
    if scores is None:
        return "not scored"
    return _format_estimate(metric, *scores.get_estimate(metric))


def describe_accuracy(scores: Scores, metric: AccuracyMetric) -> str:
    """Return a phrase such as `balanced accuracy 93.8% (95% interval: 85.0% to 98.1%)`."""
    value, (low, high) = scores.get_estimate(metric)
    return f"{METRIC_LABELS[metric]} {value:.1%} (95% interval: {low:.1%} to {high:.1%})"


def describe_majority_baseline(scores: Scores, subset: str) -> str:
    """Return a sentence on the majority-class baseline of the cases of `scores`, which are named `subset`."""
    baseline = compute_majority_baseline(scores)
    return (
        f"The majority-class baseline, which always predicts {baseline.class_name}, scores "
        f"{baseline.accuracy:.1%} accuracy and {baseline.balanced_accuracy:.1%} balanced accuracy on the "
        f"{subset} data."
    )


def format_binary_rows(columns: Sequence[Scores]) -> list[list[str]]:
    """Return the table rows of sensitivity, specificity and AUC, or none unless there are two classes.

    The positive class is the one that is not named as healthy, and otherwise the second.
    """
    classes = list(columns[0].by_class)
    if len(classes) != 2:
        return []
    negative_class, positive_class = sorted(classes, key=is_healthy_class, reverse=True)
    labels = {
        "recall": f"sensitivity (recall of {positive_class})",
        "specificity": f"specificity (recall of {negative_class})",
        "auc": "AUC",
    }
    class_scores = [scores.by_class[positive_class].model_dump() for scores in columns]
    return [
        [
            label,
            *(
                _format_estimate(metric, values[metric], values[f"{metric}_interval"])
                for values in class_scores
            ),
        ]
        for metric, label in labels.items()
    ]


def describe_binary_scores(scores: Scores) -> str:
    """Return the sensitivity, specificity and AUC as a phrase. It is empty unless there are two classes."""
    return ", ".join(map(" ".join, format_binary_rows([scores])))


def format_metric_rows(columns: Sequence[Scores]) -> list[list[str]]:
    """Return one table row for each overall metric: its label, then its value in each of `columns`."""
    accuracy_metrics: list[AccuracyMetric] = ["accuracy", "balanced_accuracy"]
    if any(scores.primary_metric == "balanced_accuracy" for scores in columns):
        accuracy_metrics.reverse()
    binary_rows = format_binary_rows(columns)
    # For two classes, the averages of recall and of specificity both equal the balanced accuracy.
    omitted_metrics = [*accuracy_metrics, *(["recall", "specificity", "auc"] if binary_rows else [])]
    return [
        ["cases", *(f"{scores.images:,}" for scores in columns)],
        *(
            [METRIC_LABELS[metric], *(format_accuracy(scores, metric) for scores in columns)]
            for metric in accuracy_metrics
        ),
        *binary_rows,
        ["accuracy, Wilson interval", *(_format_interval(scores.wilson_interval) for scores in columns)],
        *(
            [label, *(format_metric(metric, getattr(scores, metric)) for scores in columns)]
            for metric, label in METRIC_LABELS.items()
            if metric not in omitted_metrics
        ),
    ]


def format_class_rows(scores: Scores) -> list[list[str]]:
    """Return one table row for each class: its name, its number of cases, then CLASS_METRIC_LABELS."""
    return [
        [
            class_name,
            f"{class_scores.images:,}",
            *(format_metric(metric, getattr(class_scores, metric)) for metric in CLASS_METRIC_LABELS),
        ]
        for class_name, class_scores in scores.by_class.items()
    ]


def add_patient_columns(scores_by_title: Mapping[str, Scores | None]) -> dict[str, Scores]:
    """Drop the missing scores, and follow each of the others with its per-patient scores if it has them."""
    columns = {}
    for title, scores in scores_by_title.items():
        if scores:
            columns[title] = scores
            if scores.by_patient:
                columns[f"{title}, by patient"] = scores.by_patient
    return columns


def format_score_tables(scores_by_title: Mapping[str, Scores | None]) -> Iterator[str]:
    """Yield the lines of one table of overall metrics, then of a per-class table for each of its columns."""
    columns = add_patient_columns(scores_by_title)
    yield from format_table([["", *columns]], format_metric_rows(list(columns.values())))
    for title, scores in columns.items():
        yield ""
        yield from format_table([[title, "cases", *CLASS_METRIC_LABELS.values()]], format_class_rows(scores))
        if scores.review:
            yield describe_review_scores(scores.review)


def describe_review_scores(review: ReviewScores) -> str:
    """Return sentences on how many cases are flagged for review, and on the prediction sets' coverage."""
    errors = "" if review.errors_caught is None else f", including {review.errors_caught:.1%} of the errors"
    class_name, min_coverage = min(review.set_coverage.items(), key=lambda item: item[1])
    return (
        f"{review.needs_review:.1%} of the cases are flagged for review{errors}. {review.unfamiliar:.1%} are "
        f"unlike the training images. A prediction set has {review.set_size:.2f} classes on average, and "
        f"contains the true class for at least {min_coverage:.1%} of each class (lowest: {class_name})."
    )


def _format_estimate(metric: str, value: float | None, interval: tuple[float, float] | None) -> str:
    if interval is None:
        return format_metric(metric, value)
    return f"{format_metric(metric, value)} ({'-'.join(format_metric(metric, end) for end in interval)})"


def _format_interval(interval: tuple[float, float]) -> str:
    return f"{100 * interval[0]:.1f}-{100 * interval[1]:.1f}"
