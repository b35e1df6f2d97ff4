"""The log of served predictions.

Each request is one file, `STORAGE/@served/log/DAY/HOUR/NAME.jsonl`, with one `Record` per line.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from pydantic import ValidationError

from tumorboard.serving.review_case import KeptScan
from tumorboard.serving.review_queue import ReviewQueue
from tumorboard.serving.served_record import SERVED_DIRECTORY, Record
from tumorboard.storage.path import StoragePath


@dataclass(frozen=True)
class PredictionLog:
    """Reads and writes the prediction log in `storage`, and queues the cases that need review."""

    storage: StoragePath

    @cached_property
    def review_queue(self) -> ReviewQueue:
        """The queue in the same storage. It holds locks, so a log that has used it cannot be pickled."""
        return ReviewQueue(self.storage)

    @property
    def _directory(self) -> StoragePath:
        return self.storage / SERVED_DIRECTORY / "log"

    def add_records(self, records: Sequence[Record], kept_scans: Sequence[KeptScan | None]) -> str:
        """Log one request's `records`, and queue those that need review.

        `kept_scans` has an element for each record. Return the log file's name, relative to `log/` and
        without its suffix. The file is complete when this method returns.
        """
        for record, kept_scan in zip(records, kept_scans, strict=True):
            # Explaining one slice of a volume does not classify the case, so it is not queued.
            is_whole_case = record.route == "predict" or record.prediction.slice is None
            if is_whole_case and record.prediction.needs_review:
                self.review_queue.add_case(record, kept_scan)
        log_id = f"{records[0].time:%Y-%m-%d/%H/%M%S}-{secrets.token_hex(8)}"
        lines = "".join(record.model_dump_json() + "\n" for record in records)
        self._directory.write_bytes(f"{log_id}.jsonl", lines.encode())
        return log_id

    def set_case_id(self, record_id: str, case_id: str | None) -> None:
        """Correct the case ID of the record `record_id` in the review queue, if it is queued."""
        self.review_queue.set_case_id(record_id, case_id)

    def iter_records(
        self, since: datetime | None = None, damaged_files: list[str] | None = None
    ) -> Iterator[Record]:
        """Yield the records that are not older than `since`, oldest first.

        An invalid line is skipped, and the path of its file is appended to `damaged_files`.
        """
        first_day = _format_day(since) if since else ""
        for day in self._directory.list_names():
            if day >= first_day:
                records = _read_day(self._directory / day, [] if damaged_files is None else damaged_files)
                yield from (record for record in records if not since or record.time >= since)

    def delete_days_before(self, cutoff: datetime) -> None:
        """Delete the log of each UTC day that ended before `cutoff`."""
        for day in self._directory.list_names():
            if day < _format_day(cutoff):
                self._directory.remove(day)


def _format_day(time: datetime) -> str:
    return time.astimezone(UTC).date().isoformat()


def _read_day(directory: StoragePath, damaged_files: list[str]) -> list[Record]:
    """Return the records in one day's `directory`, sorted by time."""
    # The temporary files of unfinished writes are hidden.
    keys = [
        file.key for file in directory.list_files() if file.key.endswith(".jsonl") and "/." not in file.key
    ]
    records = []
    for key, content in zip(keys, directory.map_reads(directory.read_optional_bytes, keys), strict=True):
        is_damaged = content == b""
        for line in (content or b"").splitlines():
            try:
                records.append(Record.model_validate_json(line))
            except ValidationError:
                is_damaged = True
        if is_damaged:
            damaged_files.append((directory / key).url)
    return sorted(records, key=lambda record: record.time)
