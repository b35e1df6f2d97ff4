"""The order and state of the review queue's cases, so that a page reads only its own cases.

States come from the differences between listings of file names. Each case's time is read once, and cached in
`case-times.json`. That file is disposable: missing times are read from the cases, and wrong ones are
corrected when their page is read.
"""

import json
import math
import threading
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from pydantic import TypeAdapter

from tumorboard.serving.review_case import DamagedCaseError, QueueFilter, ReviewCase
from tumorboard.serving.review_files import LISTED_DIRECTORIES, ReviewFiles, get_case_filename, parse_filename

TIMES_FILE = "case-times.json"
MIN_UNSAVED_TIME_COUNT = 200  # Fewer cases than this are quicker to read again than the file is to write.
# S3 lists 1,000 names per request, so a listing is reused for this multiple of its own duration.
S3_LISTING_REUSE_FACTOR = 20


class _Entry(NamedTuple):
    timestamp: float  # The Unix time of the case's arrival.
    decision_count: int


class ReviewIndex:
    """Lists the IDs of the cases in `files`. Its methods may be called from several threads."""

    def __init__(self, files: ReviewFiles) -> None:
        self._files = files
        # Reading a listing holds only `_listing_lock`, so that it never delays a prediction's update.
        self._listing_lock = threading.Lock()
        self._listing_expiry_time = 0.0
        self._listed_names: dict[str, set[str]] = {}  # By directory.
        self._damaged_paths: dict[str, str] = {}
        self._entries_lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._is_sorted = True  # Whether `_entries` is in the order of arrival.
        self._unsaved_count = 0

    @property
    def damaged_files(self) -> list[str]:
        """The paths of the damaged files that have been found. `list_ids` omits their cases."""
        return sorted(self._damaged_paths.values())

    def refresh_listing(self) -> None:
        """Pick up the changes that other processes have made."""
        directory = self._files.directory
        with self._listing_lock:
            start_time = time.monotonic()
            if start_time < self._listing_expiry_time:
                return
            listed_names = {name: (directory / name).list_unordered_names() for name in LISTED_DIRECTORIES}
            duration = time.monotonic() - start_time
            try:
                self._apply_listing(listed_names)
            except Exception:
                self._listed_names = {}  # The next listing applies every name again.
                raise
            if not directory.is_local:
                self._listing_expiry_time = start_time + S3_LISTING_REUSE_FACTOR * duration
            if self._unsaved_count >= MIN_UNSAVED_TIME_COUNT:
                self._save_timestamps()

    def list_ids(self, queue_filter: QueueFilter, before_timestamp: float = math.inf) -> list[str]:
        """Return the IDs that match `queue_filter` and arrived before `before_timestamp`, oldest first."""
        # Decisions alternate, so a case with an odd number of them is settled.
        remainders = {"open": (0,), "settled": (1,), "all": (0, 1)}[queue_filter]
        with self._entries_lock:
            if not self._is_sorted:
                self._entries = dict(sorted(self._entries.items(), key=lambda item: (item[1][0], item[0])))
                self._is_sorted = True
            return [
                record_id
                for record_id, (timestamp, decision_count) in self._entries.items()
                if decision_count % 2 in remainders and timestamp < before_timestamp
            ]

    def read_case(self, record_id: str) -> ReviewCase | None:
        """Read a case from its files and update its entry. Return None if it is missing or damaged."""
        try:
            case = self._files.read_case(record_id)
        except DamagedCaseError as error:
            self._damaged_paths[record_id] = error.path
            case = None
        if case is None:
            self.remove_entry(record_id)
        else:
            self.update_entry(case)
        return case

    def update_entry(self, case: ReviewCase) -> None:
        """Record the time and the state of `case`."""
        self._unsaved_count += case.id not in self._entries
        self._set_entry(case.id, _Entry(case.time.timestamp(), len(case.history)))

    def remove_entry(self, record_id: str) -> None:
        """Omit the case `record_id`. The next listing that has its file reads it again."""
        with self._entries_lock:
            self._entries.pop(record_id, None)
        for names in self._listed_names.values():
            names.discard(get_case_filename(record_id))

    def _set_entry(self, record_id: str, entry: _Entry) -> None:
        with self._entries_lock:
            if previous_entry := self._entries.get(record_id):
                self._is_sorted &= entry.timestamp == previous_entry.timestamp
            elif self._entries:
                self._is_sorted &= entry.timestamp > next(reversed(self._entries.values())).timestamp
            self._entries[record_id] = entry

    def _apply_listing(self, listed_names: dict[str, set[str]]) -> None:
        """Update the entries of the files that were added or removed since the previous listing."""
        saved_timestamps = {} if self._listed_names else self._load_timestamps()
        decision_counts: dict[str, int] = defaultdict(int)
        unread_ids = set()
        for directory_name, names in listed_names.items():
            previous_names = self._listed_names.get(directory_name, set())
            for filename in names ^ previous_names:
                if parsed_name := parse_filename(directory_name, filename):
                    record_id, decision_count = parsed_name
                    decision_counts[record_id] = max(decision_counts[record_id], decision_count)
                    if filename not in names:
                        unread_ids.add(record_id)
        self._listed_names, self._damaged_paths = listed_names, {}
        for record_id, decision_count in decision_counts.items():
            if entry := self._entries.get(record_id):
                self._set_entry(record_id, _Entry(entry.timestamp, max(entry.decision_count, decision_count)))
            elif record_id in saved_timestamps:
                self._set_entry(record_id, _Entry(saved_timestamps[record_id], decision_count))
            else:
                unread_ids.add(record_id)
        # The cases are discarded at once, because a whole queue of studies may not fit in memory.
        self._files.directory.map_reads(lambda record_id: bool(self.read_case(record_id)), unread_ids)

    def _load_timestamps(self) -> dict[str, float]:
        try:
            return TypeAdapter(dict[str, float]).validate_json(self._files.directory.read_bytes(TIMES_FILE))
        except OSError, ValueError:
            return {}

    def _save_timestamps(self) -> None:
        with self._entries_lock:
            timestamps = {record_id: entry.timestamp for record_id, entry in self._entries.items()}
        self._unsaved_count = 0
        with suppress(OSError):  # The storage may be read-only for this user.
            self._files.directory.write_bytes(TIMES_FILE, json.dumps(timestamps).encode())
