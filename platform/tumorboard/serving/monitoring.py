"""Summarizes a model's prediction log in windows of consecutive scans, and detects drift of its inputs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import batched
from statistics import fmean
from typing import NamedTuple, Self

from pydantic import BaseModel

from tumorboard.errors import TumorboardError
from tumorboard.metrics.reference_rates import ReferenceRate
from tumorboard.reports.model_card import read_monitoring_reference
from tumorboard.runs.monitoring_reference import MonitoringReference
from tumorboard.runs.run import ModelLocation
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.served_record import Record
from tumorboard.storage.path import StoragePath

MIN_WINDOW_SIZE = 20  # scans; a smaller window gets no limits
MAX_DAYS = 36_500


class ScanSummary(NamedTuple):
    """One served image or study. A volume without a study prediction has the fractions of its slices."""

    time: datetime
    input_sha256: str
    class_fractions: Mapping[str, float]
    review_fraction: float
    unfamiliar_fraction: float

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Summarize `record`. Its most uncertain slice would not represent a volume, so all slices count."""
        is_by_slice = bool(record.slices) and record.prediction.slice is not None
        predictions = record.slices if is_by_slice else [record.prediction]
        label_counts = Counter(prediction.label for prediction in predictions)
        return cls(
            record.time,
            record.input_sha256,
            {label: count / len(predictions) for label, count in label_counts.items()},
            fmean(prediction.needs_review for prediction in predictions),
            fmean("unfamiliar" in prediction.review_reasons for prediction in predictions),
        )


class Window(BaseModel, frozen=True):
    """The statistics of consecutive scans. The field names are public."""

    start: datetime
    end: datetime
    scans: int
    class_mix: dict[str, float]
    review_rate: float
    review_limit: float  # 1 if the window has too few scans for a limit
    unfamiliar_rate: float
    unfamiliar_limit: float
    has_drifted: bool  # whether a rate exceeds its limit
    reviewed: int  # the number of these scans that a reviewer has settled
    agreed: int  # the number of those whose label is the predicted one


class MonitoringReport(BaseModel, frozen=True):
    """The result of `tumorboard.monitor_model`. The field names are public."""

    model: str
    has_drifted: bool  # as in the latest window
    reference: MonitoringReference
    windows: list[Window]  # oldest first; only the first can be incomplete
    reviewed: int  # includes cases that are no longer in the log
    agreed: int
    other_models: dict[str, int]  # by model name, the number of logged predictions that are not counted
    damaged_files: list[str]


def build_monitoring_report(
    location: ModelLocation, storage: StoragePath, window_size: int, days: float | None
) -> MonitoringReport:
    """Summarize the predictions that the model at `location` logged in `storage` in the last `days`."""
    if window_size < MIN_WINDOW_SIZE:
        raise TumorboardError(f"The window has {window_size} scans, and needs at least {MIN_WINDOW_SIZE}.")
    if days is not None and not 0 < days <= MAX_DAYS:
        raise TumorboardError(f"The number of days is {days:g}. It must be above 0, and at most {MAX_DAYS}.")
    since = None if days is None else datetime.now(UTC) - timedelta(days)
    model_name, reference = read_monitoring_reference(location)
    prediction_log = PredictionLog(storage)
    damaged_files: list[str] = []
    scans, other_models = _collect_scans(prediction_log.iter_records(since, damaged_files), model_name)
    logged_hashes = {scan.input_sha256 for scan in scans}
    agreement_by_hash = {
        case.input_sha256: case.settled.label == case.reviewed_prediction.label
        for case in prediction_log.review_queue.list_cases("settled")
        if case.settled and case.prediction.model == model_name
        if not since or case.time >= since or case.input_sha256 in logged_hashes
    }
    # Windows are counted back from the latest scan, so that the window that decides is always complete.
    windows = [
        summarize_window(reversed_scans[::-1], reference, agreement_by_hash)
        for reversed_scans in batched(reversed(scans), window_size, strict=False)
    ][::-1]
    return MonitoringReport(
        model=model_name,
        has_drifted=bool(windows) and windows[-1].has_drifted,
        reference=reference,
        windows=windows,
        reviewed=len(agreement_by_hash),
        agreed=sum(agreement_by_hash.values()),
        other_models=other_models,
        damaged_files=damaged_files,
    )


def summarize_window(
    scans: Sequence[ScanSummary], reference: MonitoringReference, agreement_by_hash: Mapping[str, bool]
) -> Window:
    """Compare `scans`, oldest first, with `reference`.

    The class mix does not count as drift, because it follows the prevalence even if the images do not change.
    """

    def compute_limit(reference_rate: ReferenceRate) -> float:
        return reference_rate.compute_limit(len(scans)) if len(scans) >= MIN_WINDOW_SIZE else 1

    review_rate, review_limit = fmean(scan.review_fraction for scan in scans), compute_limit(reference.review)
    unfamiliar_rate = fmean(scan.unfamiliar_fraction for scan in scans)
    unfamiliar_limit = compute_limit(reference.unfamiliar)
    agreements = [
        agreement_by_hash[scan.input_sha256] for scan in scans if scan.input_sha256 in agreement_by_hash
    ]
    return Window(
        start=scans[0].time,
        end=scans[-1].time,
        scans=len(scans),
        class_mix={
            name: fmean(scan.class_fractions.get(name, 0) for scan in scans) for name in reference.class_mix
        },
        review_rate=review_rate,
        review_limit=review_limit,
        unfamiliar_rate=unfamiliar_rate,
        unfamiliar_limit=unfamiliar_limit,
        has_drifted=review_rate > review_limit or unfamiliar_rate > unfamiliar_limit,
        reviewed=len(agreements),
        agreed=sum(agreements),
    )


def _collect_scans(records: Iterable[Record], model_name: str) -> tuple[list[ScanSummary], dict[str, int]]:
    """Return each input of `model_name` once, at its first upload, and the other models' record counts."""
    scans_by_hash: dict[str, ScanSummary] = {}
    other_models = Counter[str]()
    for record in records:
        if record.prediction.model != model_name:
            other_models[record.prediction.model] += 1
        # An explanation or a report of one slice does not classify its volume.
        elif record.route == "predict" or record.prediction.slice is None:
            scans_by_hash.setdefault(record.input_sha256, ScanSummary.from_record(record))
    return list(scans_by_hash.values()), dict(other_models)
