"""Holds open studies in the ingress's memory, so that the viewer uploads each one once."""

import secrets
import threading
from collections import OrderedDict
from dataclasses import replace

from tumorboard.errors import TumorboardError
from tumorboard.serving.messages import InferenceBackend
from tumorboard.serving.study_view import Study, StudyView, build_study_view

SLICE_OVERHEAD_BYTES = 4096  # An upper bound on the memory of a slice's prediction.


class StudyNotFoundError(TumorboardError):
    """The store has no study, or the study no slice, with the requested ID."""


class StudyStore:
    """A thread-safe cache that evicts the least recently used studies once they exceed `max_bytes`.

    The newest study is always held. Nothing is written to a disk.
    """

    def __init__(self, backend: InferenceBackend, max_bytes: int) -> None:
        self._backend = backend
        self._max_bytes = max_bytes
        self._studies = OrderedDict[str, Study]()
        self._byte_count = 0
        self._lock = threading.RLock()

    def add_study(self, study: Study) -> StudyView:
        """Store `study` under a new, unguessable ID, and return its description."""
        view = build_study_view(secrets.token_hex(16), study, self._backend.status)
        with self._lock:
            self._studies[view.id] = study
            self._byte_count += _estimate_byte_count(study)
            while self._byte_count > self._max_bytes and len(self._studies) > 1:
                self.remove_study(next(iter(self._studies)))
        return view

    def get_study(self, study_id: str) -> Study:
        """Return the study `study_id`, and mark it as the most recently used."""
        with self._lock:
            if study_id not in self._studies:
                raise StudyNotFoundError("The server does not hold this study. Open it again.")
            self._studies.move_to_end(study_id)
            return self._studies[study_id]

    def set_case_id(self, study_id: str, case_id: str | None) -> None:
        """Change the case ID of the study `study_id`."""
        with self._lock:
            self._studies[study_id] = replace(self.get_study(study_id), case_id=case_id)

    def remove_study(self, study_id: str) -> None:
        """Remove the study `study_id` if the store holds it."""
        with self._lock:
            if study := self._studies.pop(study_id, None):
                self._byte_count -= _estimate_byte_count(study)


def _estimate_byte_count(study: Study) -> int:
    return study.images.byte_count + SLICE_OVERHEAD_BYTES * len(study.slice_predictions)
