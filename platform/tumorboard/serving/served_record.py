"""`Record`: one served case, as the prediction log and the review queue store it."""

from datetime import UTC, datetime
from typing import Self

from pydantic import Field

from tumorboard.inference.predictions import Prediction
from tumorboard.serving.messages import CaseResult, find_max_uncertainty_index
from tumorboard.settings import Settings
from tumorboard.storage.cache import compute_digest

SERVED_DIRECTORY = "@served"  # Not a valid run name, so it cannot collide with a run.
MAX_NOTE_LENGTH = 1000


class Settlement(Settings):
    """A reviewer's decision. `label` is one of the model's classes, or null if none of them applies."""

    label: str | None
    note: str = Field("", max_length=MAX_NOTE_LENGTH)


class Record(Settings):
    """One served case. It contains no file name and no patient field."""

    id: str  # A digest of the model and the input, and of the slice if a request asked for only one.
    time: datetime
    route: str
    case_id: str | None
    input_sha256: str
    prediction: Prediction  # For the image or the study; failing that, for the most uncertain slice.
    slices: list[Prediction]
    has_image: bool = False
    settled: Settlement | None = None  # Always None in the log.
    settled_time: datetime | None = None

    @classmethod
    def from_case_result(cls, case_result: CaseResult, route: str, case_id: str | None) -> Self:
        """Create the record of `case_result` without its file names, which can identify a patient."""
        result = case_result.result
        predictions = [
            prediction.model_copy(update={"path": None}) for prediction, _ in result.list_predictions()
        ]
        slice_predictions = [] if isinstance(result, Prediction) else predictions[: len(result.slices)]
        has_case_prediction = len(predictions) > len(slice_predictions)
        prediction = predictions[-1 if has_case_prediction else find_max_uncertainty_index(predictions)]
        requested_slice = result.slice if isinstance(result, Prediction) else None
        return cls(
            id=compute_digest(prediction.model, case_result.input_sha256, requested_slice),
            time=datetime.now(UTC),
            route=route,
            case_id=case_id,
            input_sha256=case_result.input_sha256,
            prediction=prediction,
            slices=slice_predictions,
            has_image=case_result.images is not None and prediction.needs_review,
        )
