"""The leaderboard as one self-contained HTML file.

This module computes every score and statistical test. templates/leaderboard.js only draws them.
"""

import re
import time
from collections.abc import Sequence
from typing import Any

from tumorboard.metrics.curves import compute_curves
from tumorboard.metrics.scores import METRIC_LABELS
from tumorboard.metrics.subgroups import MERGED_SUBGROUP
from tumorboard.reports.caveats import get_sampling_unit, list_caveats, list_winner_warnings
from tumorboard.reports.row_details import (
    MEMBER_SUMMARY_KEYS,
    describe_friedman_test,
    describe_loss_difference,
    describe_paired_tests,
)
from tumorboard.reports.score_tables import (
    CLASS_METRIC_LABELS,
    PERCENTAGE_METRICS,
    describe_binary_scores,
    describe_majority_baseline,
    describe_review_scores,
)
from tumorboard.reports.subgroup_tables import MERGED_SUBGROUP_NOTE
from tumorboard.reports.templating import load_template
from tumorboard.runs import insights
from tumorboard.runs.comparison import Comparison
from tumorboard.runs.leaderboard import Row
from tumorboard.runs.ranking import Ranking
from tumorboard.runs.run import AUDIT_DIRECTORY, WORST_ERRORS_FILE, Run
from tumorboard.runs.stored_predictions import SUBSETS
from tumorboard.storage.cache import compute_digest

MAX_DETAILED_ROWS = 24  # the best rows of a ranking get charts, settings and paired tests
MAX_DETAILED_RUNS = 3
MODEL_KEY_DECIMALS = 9


def render_leaderboard_page(rankings: Sequence[Ranking], with_scans: bool) -> str:
    """Return the page's HTML. It contains no scan unless `with_scans` adds each winner's worst errors."""
    # Mappings are passed as lists of pairs, because Jinja's `tojson` sorts the keys of a dictionary.
    page_data = {
        "metrics": list(METRIC_LABELS.items()),
        "classMetrics": list(CLASS_METRIC_LABELS.items()),
        "percentageMetrics": PERCENTAGE_METRICS,
        "mergedSubgroup": {"name": MERGED_SUBGROUP, "note": MERGED_SUBGROUP_NOTE},
        "memberSummaryKeys": MEMBER_SUMMARY_KEYS,
        "rankings": [_serialize_ranking(ranking, with_scans) for ranking in rankings],
    }
    template = load_template("leaderboard.html")
    return template.render(page_data=page_data, date=time.strftime("%Y-%m-%d"), with_scans=with_scans)


def _serialize_ranking(ranking: Ranking, with_scans: bool) -> dict[str, Any]:
    comparison = Comparison(ranking)
    record = ranking.runs[ranking.leader.run].read_record()
    detailed_rows = [
        row for rank, row in enumerate(ranking.rows) if rank < MAX_DETAILED_ROWS or row.cheapest_tie
    ]
    model_rows = [row for row in detailed_rows if row.kind != "baseline"]
    friedman_result = comparison.run_friedman_test(model_rows)
    return {
        "runs": list(ranking.runs),
        "classes": record.classes,
        "samplingUnit": get_sampling_unit(record),
        "caveats": list_winner_warnings(ranking.rows) + list_caveats(record, ranking.rows),
        "primaryMetric": ranking.leader.validation.primary_metric,
        "baselineText": describe_majority_baseline(ranking.leader.validation, "validation"),
        "friedmanText": friedman_result and describe_friedman_test(friedman_result, len(model_rows)),
        "rows": [_serialize_row(row) for row in ranking.rows],
        "rowDetails": [[row.label, _collect_row_details(comparison, row)] for row in detailed_rows],
        "pairedTests": [
            [f"{first.label} {second.label}", describe_paired_tests(first, second, difference, tests)]
            for first, second, difference, tests in comparison.compare_pairs(detailed_rows)
        ],
        "runInsights": [
            [run_name, _collect_run_insights(ranking, run_name, comparison, with_scans)]
            for run_name in list(ranking.runs)[:MAX_DETAILED_RUNS]
        ],
    }


def _serialize_row(row: Row) -> dict[str, Any]:
    assert row.to_leader
    return row.model_dump() | {
        "label": row.label,
        "subgroupNames": {
            subset: [
                [name, list(scores.subgroups)] for name, scores in getattr(row, subset).by_subgroup.items()
            ]
            for subset in SUBSETS
        },
        "modelKey": _compute_model_key(row),
        "differenceText": describe_loss_difference(row.objective, row.to_leader),
        "binaryText": row.test and describe_binary_scores(row.test),
        "reviewText": row.test and row.test.review and describe_review_scores(row.test.review),
    }


def _compute_model_key(row: Row) -> str:
    """Return a key that is equal for rows with the same members, weights and test predictions.

    Validation scores cannot identify a model: a fusion that selects one member is refitted in each fold.
    """
    if row.test is None:
        return row.label
    scores = [row.test.log_loss, row.test.brier]
    scores += [class_scores.recall or 0 for class_scores in row.test.by_class.values()]
    scores += [class_scores.precision or 0 for class_scores in row.test.by_class.values()]
    weights = sorted((name, round(weight, MODEL_KEY_DECIMALS)) for name, weight in row.members.items())
    return compute_digest(weights, [round(score, MODEL_KEY_DECIMALS) for score in scores])


def _collect_row_details(comparison: Comparison, row: Row) -> dict[str, Any]:
    stored = comparison.load_predictions(row.run)
    member_costs = comparison.load_costs(row.run)
    curves_by_subset = {
        subset: compute_curves(stored.get_ground_truth(subset), stored.get_predictions(row.name, subset))
        for subset in SUBSETS
    }
    return curves_by_subset | {
        "settings": list(comparison.flatten_settings(row).items()),
        "learningCurves": [
            [name, curve] for name in row.members if (curve := member_costs.read_metadata(name).get("curve"))
        ],
    }


def _collect_run_insights(
    ranking: Ranking, run_name: str, comparison: Comparison, with_scans: bool
) -> dict[str, Any]:
    run = ranking.runs[run_name]
    rows = [row for row in ranking.rows if row.run == run_name]
    stored = comparison.load_predictions(run_name)
    classes = comparison.ground_truth.classes
    out_of_fold = insights.collect_out_of_fold(stored, [row.name for row in rows if row.kind == "member"])
    case_indices, coordinates = insights.compute_tsne_embedding(out_of_fold)
    winner_name = next(row.name for row in rows if row.winner)
    is_error = stored.get_predictions(winner_name, "validation").decisions != out_of_fold.labels
    return {
        "winner": winner_name,
        "memberContributions": list(insights.compute_member_contributions(out_of_fold).items()),
        "parameterImportances": [
            [study, [[_format_parameter_name(name, classes), value] for name, value in importances.items()]]
            for study, importances in insights.compute_parameter_importances(run).items()
        ],
        "embedding": [
            [round(x, 2), round(y, 2), int(out_of_fold.labels[index]), bool(is_error[index])]
            for index, (x, y) in zip(case_indices, coordinates.tolist(), strict=True)
        ],
        "worstErrors": _read_worst_errors(run) if with_scans else [],
    }


def _format_parameter_name(name: str, classes: Sequence[str]) -> str:
    """Replace the name of a class weight, such as `class-2`, with the name of its class."""
    match = re.fullmatch(r"class-(\d+)", name)
    return classes[int(match[1])] if match and int(match[1]) < len(classes) else name


def _read_worst_errors(run: Run) -> list[dict[str, Any]]:
    audit_directory = run.directory / AUDIT_DIRECTORY
    if not audit_directory.exists(WORST_ERRORS_FILE):
        return []
    return audit_directory.read_table(WORST_ERRORS_FILE).to_dict("records")
