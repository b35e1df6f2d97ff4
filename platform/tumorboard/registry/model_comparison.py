"""Compares a candidate for promotion with the model that an alias points at."""

import math
from typing import NamedTuple

from tumorboard.metrics.scores import METRIC_LABELS, AccuracyMetric, Objective, Scores
from tumorboard.metrics.ties import compare_with_leader
from tumorboard.registry.paired_cases import PairedCases, load_stored_cases, pair_cases
from tumorboard.reports.row_details import describe_loss_difference
from tumorboard.reports.score_tables import describe_accuracy
from tumorboard.runs.leaderboard import Row
from tumorboard.runs.run import Run
from tumorboard.runs.stored_predictions import Subset


class ScoredModel(NamedTuple):
    """A model's leaderboard row, and where its predictions are stored."""

    row: Row
    data_fingerprint: str
    run: Run | None  # None if the run was deleted or is in another storage


class ModelComparison(NamedTuple):
    """The result of `compare_models`."""

    summary: list[str]  # lines with both models' scores
    regression: str | None  # a sentence, if the candidate is significantly worse


def compare_models(candidate: ScoredModel, current: ScoredModel) -> ModelComparison:
    """Describe both models' scores and, if they are comparable, test whether `candidate` is worse."""
    subset = _select_comparable_subset(candidate, current)
    metric = candidate.row.validation.primary_metric
    summary = [
        f"{role} {model.row.label}: validation {describe_accuracy(model.row.validation, metric)}, "
        f"test {describe_accuracy(_get_scores(model, 'test'), metric)}."
        for role, model in (("Current model", current), ("Candidate", candidate))
    ]
    if subset is None:
        note = (
            "These scores are not comparable, because the data, the classes or the kind of split differ. "
            "Use `tumorboard compare --data PATH` to score both models on one data set."
        )
        return ModelComparison([*summary, note], None)
    if paired_cases := _load_paired_cases(candidate, current, subset):
        metrics: list[Objective] = [metric]
        if candidate.row.objective == current.row.objective:
            metrics.append(candidate.row.objective)
        difference = _find_paired_regression(paired_cases, metrics)
    else:
        scores = (_get_scores(candidate, subset), _get_scores(current, subset))
        difference = _find_unpaired_regression(*scores, metric)
    if difference is None:
        return ModelComparison(
            [*summary, f"The candidate is not significantly worse on {subset} data."], None
        )
    return ModelComparison(
        summary, f"It is significantly worse than {current.row.label} on {subset} data: {difference}."
    )


def _get_scores(model: ScoredModel, subset: Subset) -> Scores:
    scores: Scores = getattr(model.row, subset)
    return scores


def _select_comparable_subset(candidate: ScoredModel, current: ScoredModel) -> Subset | None:
    """Prefer the same validation cases, then the same test cases, then two splits of the same data."""
    first, second = candidate.row, current.row
    has_same_protocol = (first.split_by, first.scored_by) == (second.split_by, second.scored_by)
    if not has_same_protocol or first.validation.by_class.keys() != second.validation.by_class.keys():
        return None
    if first.split == second.split:
        return "validation"
    if first.test_set == second.test_set:
        return "test"
    return "validation" if candidate.data_fingerprint == current.data_fingerprint else None


def _load_paired_cases(candidate: ScoredModel, current: ScoredModel, subset: Subset) -> PairedCases | None:
    """Pair the current model's predictions, which come first, with the candidate's.

    Return None if a run is unavailable, or if the runs' cases in `subset` or their labels differ.
    """
    if not (candidate.run and current.run):
        return None
    cases = pair_cases(
        load_stored_cases(current.run, current.row.name, subset),
        load_stored_cases(candidate.run, candidate.row.name, subset),
    )
    return None if cases.omitted_count else cases


def _find_paired_regression(cases: PairedCases, metrics: list[Objective]) -> str | None:
    """Describe the first of `metrics` in which the leaderboard's paired test finds the second model worse."""
    for metric in metrics:
        _, difference = compare_with_leader(cases.compute_block_losses(metric))
        if difference.loss > 0 and not difference.tied:
            return describe_loss_difference(metric, difference)
    return None


def _find_unpaired_regression(candidate: Scores, current: Scores, metric: AccuracyMetric) -> str | None:
    """Describe the difference in `metric` if its interval excludes 0, by Newcombe's square-and-add method."""
    candidate_value, (_, candidate_high) = candidate.get_estimate(metric)
    current_value, (current_low, _) = current.get_estimate(metric)
    margin = math.hypot(candidate_high - candidate_value, current_value - current_low)
    if current_value - candidate_value <= margin:
        return None
    return f"its {METRIC_LABELS[metric]} is {candidate_value:.1%}, against {current_value:.1%}"
