"""Writes a request's results to the prediction log and the metrics before they are sent."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

from fastapi import HTTPException

from tumorboard.serving.messages import CaseResult
from tumorboard.serving.middleware import RETRY_AFTER_HEADERS, VERSION_HEADER, encode_model_name
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.prometheus_metrics import ServerMetrics
from tumorboard.serving.review_case import KeptScan
from tumorboard.serving.served_record import Record

MAX_NOTE_LENGTH = 600  # characters in the X-Left-Out header, before percent-encoding


@dataclass(frozen=True)
class ResultLogger:
    """Logs results. Without a `prediction_log`, it only updates `metrics`."""

    prediction_log: PredictionLog | None
    metrics: ServerMetrics

    async def log_results(
        self, results: Sequence[CaseResult], route: str, case_id: str | None
    ) -> dict[str, str]:
        """Log `results` and return the response's headers. A result that is not logged is never sent."""
        records = [Record.from_case_result(result, route, case_id) for result in results]
        headers = {VERSION_HEADER: encode_model_name(records[0].prediction.model)}
        if results[0].skipped_file_notes:
            # The notes name uploaded files, which may contain any character.
            notes = " ".join(results[0].skipped_file_notes)[:MAX_NOTE_LENGTH]
            headers["X-Left-Out"] = quote(notes, safe=" ,:").strip()
        if self.prediction_log:
            kept_scans = [KeptScan.from_case_result(result) for result in results]
            with _translate_storage_errors():
                headers["X-Log-Id"] = await asyncio.to_thread(
                    self.prediction_log.add_records, records, kept_scans
                )
        if route == "predict":
            for record in records:
                self.metrics.record_prediction(record.prediction)
        return headers

    async def set_case_id(self, record_id: str | None, case_id: str | None) -> None:
        """Change the case ID of the record `record_id` if it is in the review queue."""
        if self.prediction_log and record_id:
            with _translate_storage_errors():
                await asyncio.to_thread(self.prediction_log.set_case_id, record_id, case_id)


@contextmanager
def _translate_storage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # S3 errors do not all derive from OSError.
        raise HTTPException(
            503, "Cannot write the prediction to the log in the storage.", RETRY_AFTER_HEADERS
        ) from error
