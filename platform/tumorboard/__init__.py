"""Search, rank and serve brain MRI classifiers. Research software, not a medical device."""

from tumorboard.api.models import (
    DEFAULT_WINDOW_SIZE,
    compare_models,
    evaluate,
    export_model,
    load,
    monitor_model,
    promote,
)
from tumorboard.api.predictions import create_dicom_report, report, write_predictions
from tumorboard.api.runs import delete_run, get_status, leaderboard, list_statuses
from tumorboard.api.searches import cross_validate, distill, search
from tumorboard.errors import TumorboardError

__all__ = [
    "DEFAULT_WINDOW_SIZE",
    "TumorboardError",
    "compare_models",
    "create_dicom_report",
    "cross_validate",
    "delete_run",
    "distill",
    "evaluate",
    "export_model",
    "get_status",
    "leaderboard",
    "list_statuses",
    "load",
    "monitor_model",
    "promote",
    "report",
    "search",
    "write_predictions",
]
