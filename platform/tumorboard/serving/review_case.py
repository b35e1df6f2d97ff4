"""The values of the review queue: a case, the decisions on it, and the errors of its operations."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from tumorboard.errors import TumorboardError
from tumorboard.inference.predictions import Prediction
from tumorboard.serving.messages import CaseResult, find_max_uncertainty_index
from tumorboard.serving.served_record import Record, Settlement
from tumorboard.serving.study_images import StudyImages
from tumorboard.settings import Settings

MAX_PATIENT_ID_LENGTH = 128

QueueFilter = Literal["open", "settled", "all"]


class CaseNotFoundError(TumorboardError):
    """The review queue has no case, or no image, with the requested ID."""


class DecisionConflictError(TumorboardError):
    """The case is not in the state that a decision requires, because another decision preceded it."""


class DamagedCaseError(TumorboardError):
    """The file at `path`, which belongs to a case, cannot be parsed."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path} is damaged. Restore it from a backup, or delete it.")
        self.path = path


class SettleRequest(Settlement):
    """A reviewer's decision. `label` is one of the model's classes, or null if none of them applies.

    If the model classifies single slices of a volume, `slice` is the one that `label` describes, counted
    through all series. It defaults to the most uncertain slice. `patient` is the patient's ID in the training
    data, of which only a pseudonym is stored.
    """

    slice: int | None = Field(None, ge=0)
    patient: str = Field("", max_length=MAX_PATIENT_ID_LENGTH)


class Decision(Settings):
    """One entry of a case's history. `reopen` undoes the preceding `settle`, and has only a time."""

    action: Literal["settle", "reopen"]
    time: datetime
    label: str | None = None
    note: str = ""
    slice: int | None = None
    patient_pseudonym: str = ""


class ReviewCase(Record):
    """A queued case. `history` lists its decisions, oldest first, and `settled` is the one in effect."""

    patient_pseudonym: str = ""  # Of the patient ID in the uploaded files. It is kept only with the images.
    history: list[Decision] = Field(default_factory=list)

    @property
    def is_labeled_by_slice(self) -> bool:
        """Whether the case is a volume, and its model has no prediction for a whole study."""
        return bool(self.slices) and self.prediction.slice is not None

    @property
    def reviewed_slice_index(self) -> int | None:
        """The index in `slices` that the label describes, or None if it describes the whole case."""
        if not self.is_labeled_by_slice:
            return None
        chosen_index = self.history[-1].slice if self.history else None
        return self.slices.index(self.prediction) if chosen_index is None else chosen_index

    @property
    def reviewed_prediction(self) -> Prediction:
        """The model's prediction for what the label describes."""
        index = self.reviewed_slice_index
        return self.prediction if index is None else self.slices[index]

    def list_kept_slice_indices(self, kept_slice_count: int) -> list[int]:
        """Return the index in `slices` of each kept slice. Version 0.2.0 kept only the most uncertain one."""
        if kept_slice_count < len(self.slices):
            return [find_max_uncertainty_index(self.slices)]
        return list(range(kept_slice_count))

    def with_history(self, history: list[Decision]) -> Self:
        """Return a copy with `history`, and with the `settled` and `settled_time` that follow from it."""
        settlement = settled_time = None
        if history and (decision := history[-1]).action == "settle":
            settlement, settled_time = Settlement(label=decision.label, note=decision.note), decision.time
        return self.model_copy(
            update={"history": history, "settled": settlement, "settled_time": settled_time}
        )


@dataclass(frozen=True)
class KeptScan:
    """What the queue stores of a flagged upload if `keep_images` is on."""

    images: StudyImages
    patient_pseudonym: str = ""

    @classmethod
    def from_case_result(cls, case_result: CaseResult) -> Self | None:
        """Return the scan of `case_result`, or None if it has no images."""
        images = case_result.images
        return None if images is None else cls(images, case_result.patient_pseudonym)
