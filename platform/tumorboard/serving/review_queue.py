"""The review queue: the served cases that need review, and the reviewers' decisions on them."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from tumorboard import migrations
from tumorboard.data.preprocessing import scale_to_uint8
from tumorboard.data.sources.pseudonyms import compute_patient_pseudonym
from tumorboard.errors import TumorboardError, suggest_closest_name
from tumorboard.serving.messages import find_max_uncertainty_index
from tumorboard.serving.review_case import (
    CaseNotFoundError,
    DamagedCaseError,
    Decision,
    DecisionConflictError,
    KeptScan,
    QueueFilter,
    ReviewCase,
    SettleRequest,
)
from tumorboard.serving.review_files import ReviewFiles
from tumorboard.serving.review_index import ReviewIndex
from tumorboard.serving.served_record import SERVED_DIRECTORY, Record
from tumorboard.serving.study_images import StudyImages
from tumorboard.storage.path import StoragePath


@dataclass(frozen=True)
class QueuePage:
    """Consecutive `cases` of the queue. `total_count` counts the matching cases on all pages."""

    cases: list[ReviewCase]
    total_count: int


class ReviewQueue:
    """The queue in `storage`. Any number of servers and commands may use it at the same time."""

    def __init__(self, storage: StoragePath) -> None:
        self._files = ReviewFiles(storage / SERVED_DIRECTORY)
        self._index = ReviewIndex(self._files)

    @property
    def damaged_files(self) -> list[str]:
        """The paths of the damaged files that this object has skipped since its latest listing."""
        return self._index.damaged_files

    def add_case(self, record: Record, kept_scan: KeptScan | None) -> None:
        """Queue `record`. If its model and input are already queued, update the case ID and the images."""
        queued_case = self._find_queued_case(record)
        case = queued_case or ReviewCase(**dict(record) | {"has_image": False})
        updates: dict[str, object] = {"case_id": record.case_id or case.case_id}
        if kept_scan and not case.has_image:
            self._files.write_images(case.id, kept_scan.images)
            updates |= {"has_image": True, "patient_pseudonym": kept_scan.patient_pseudonym}
        case = case.model_copy(update=updates)
        if case != queued_case:
            self._files.write_queued_case(case)
        if not queued_case:
            self._index.update_entry(case)

    def set_case_id(self, record_id: str, case_id: str | None) -> None:
        """Replace the case ID of the case `record_id`. Do nothing if there is no such case."""
        self._update_queued_case(record_id, case_id=case_id)

    def read_case(self, record_id: str) -> ReviewCase:
        """Return the case `record_id` with its history."""
        case = self._files.read_case(record_id)
        if case is None:
            raise CaseNotFoundError(f"The review queue has no case {record_id}.")
        return case

    def read_images(self, case: ReviewCase) -> StudyImages:
        """Return the kept images of `case`, or raise `CaseNotFoundError` if it has none."""
        return self._files.read_images(case.id)

    def read_preview_png(self, case: ReviewCase) -> bytes:
        """Return the kept image of `case`, or its most uncertain slice, as an 8-bit PNG."""
        from tumorboard.explain.explanation import encode_png

        if png := self._files.read_format2_png(case.id):
            return png
        slice_index = find_max_uncertainty_index(case.slices or [case.prediction])
        return encode_png(scale_to_uint8(self.read_images(case).slices[slice_index].decode()))

    def count_cases(self) -> tuple[int, int]:
        """Return the number of open cases and the number of settled cases."""
        self._index.refresh_listing()
        return len(self._index.list_ids("open")), len(self._index.list_ids("settled"))

    def read_page(
        self, queue_filter: QueueFilter, offset: int, limit: int | None, newest_first: bool = False
    ) -> QueuePage:
        """Return at most `limit` of the cases that match `queue_filter`, in the order of their arrival."""
        self._index.refresh_listing()
        cases: dict[str, ReviewCase | None] = {}
        # Reading a case corrects its entry in the index, which can bring other cases onto the page.
        while True:
            record_ids = self._index.list_ids(queue_filter)
            page_ids = (record_ids[::-1] if newest_first else record_ids)[offset:][:limit]
            unread_ids = [record_id for record_id in page_ids if record_id not in cases]
            if not unread_ids:
                return QueuePage(list(filter(None, map(cases.get, page_ids))), len(record_ids))
            new_cases = self._files.directory.map_reads(self._index.read_case, unread_ids)
            cases |= zip(unread_ids, new_cases, strict=True)

    def list_cases(self, queue_filter: QueueFilter = "open") -> list[ReviewCase]:
        """Return every case that matches `queue_filter`, oldest first."""
        return self.read_page(queue_filter, 0, None).cases

    def settle_case(self, record_id: str, request: SettleRequest) -> ReviewCase:
        """Record `request` for the open case `record_id`, and return the updated case."""
        case = self.read_case(record_id)
        if case.settled:
            raise DecisionConflictError(_describe_state(case))
        _validate_settle_request(case, request)
        decision = Decision(
            action="settle",
            time=datetime.now(UTC),
            label=request.label,
            note=request.note,
            slice=request.slice,
            patient_pseudonym=compute_patient_pseudonym(request.patient),
        )
        return self._append_decision(case, decision)

    def reopen_case(self, record_id: str, decision_count: int | None = None) -> ReviewCase:
        """Undo the decision that settled the case `record_id`, and return the updated case.

        `decision_count` is the length of the history that the caller has seen. If the history has grown
        since, nothing is undone.
        """
        case = self.read_case(record_id)
        if not case.settled or decision_count not in (None, len(case.history)):
            raise DecisionConflictError(_describe_state(case))
        return self._append_decision(case, Decision(action="reopen", time=datetime.now(UTC)))

    def delete_cases_before(self, cutoff: datetime) -> None:
        """Delete each case, open or settled, whose arrival and decisions all precede `cutoff`."""
        self._index.refresh_listing()
        for record_id in self._index.list_ids("all", cutoff.timestamp()):
            case = self._index.read_case(record_id)
            if case and max([case.time, *(decision.time for decision in case.history)]) < cutoff:
                self._files.delete_case(case)
                self._index.remove_entry(record_id)

    def delete_images_before(self, cutoff: datetime) -> None:
        """Delete the images that were stored before `cutoff`, and their patient pseudonyms."""
        for record_id in self._files.delete_images_before(cutoff.timestamp()):
            self._update_queued_case(record_id, has_image=False, patient_pseudonym="")

    def _find_queued_case(self, record: Record) -> ReviewCase | None:
        """Return the queued case of `record`. A damaged one counts as missing, so that it is replaced."""
        format2_id = migrations.compute_format2_case_id(
            record.prediction.model, record.input_sha256, record.case_id, record.prediction.slice
        )
        with suppress(DamagedCaseError):
            return self._files.read_queued_case(record.id) or self._files.read_queued_case(format2_id)
        return None

    def _update_queued_case(self, record_id: str, **updates: object) -> None:
        with suppress(DamagedCaseError):
            if case := self._files.read_queued_case(record_id):
                self._files.write_queued_case(case.model_copy(update=updates))

    def _append_decision(self, case: ReviewCase, decision: Decision) -> ReviewCase:
        if not self._files.append_decision(case, decision):
            raise DecisionConflictError(_describe_state(self.read_case(case.id)))
        case = case.with_history([*case.history, decision])
        self._index.update_entry(case)
        return case


def _describe_state(case: ReviewCase) -> str:
    if not case.settled:
        return f"The case {case.id} is open."
    label = case.settled.label or "none of the classes"
    return f"The case {case.id} is already settled as {label}, at {case.settled_time:%Y-%m-%d %H:%M:%S} UTC."


def _validate_settle_request(case: ReviewCase, request: SettleRequest) -> None:
    classes = case.prediction.probabilities
    if request.label is not None and request.label not in classes:
        suggestion = suggest_closest_name(request.label, classes)
        raise TumorboardError(f"{request.label} is not a class of that model. {suggestion}".strip())
    if request.slice is not None and not case.is_labeled_by_slice:
        raise TumorboardError(
            f"The label of the case {case.id} describes the whole case. Leave out the slice."
        )
    if request.slice is not None and request.slice >= len(case.slices):
        raise TumorboardError(f"The case {case.id} has the slices 0 to {len(case.slices) - 1}.")
