"""The viewer's HTTP routes, which upload a study once and then read it slice by slice.

Their names and docstrings are part of the OpenAPI schema.
"""

from typing import Annotated, Self

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, FiniteFloat, model_validator

from tumorboard.inference.predictions import Prediction
from tumorboard.serving.messages import InferenceBackend, Overlay, SliceReportRequest, SliceRequest
from tumorboard.serving.middleware import VERSION_HEADER, encode_model_name
from tumorboard.serving.result_logger import ResultLogger
from tumorboard.serving.served_record import Record
from tumorboard.serving.study_store import StudyNotFoundError, StudyStore
from tumorboard.serving.study_view import Study, StudyView
from tumorboard.serving.upload_fields import UploadFields
from tumorboard.serving.upload_routes import (
    MAX_CASE_ID_LENGTH,
    CaseIdField,
    create_pdf_response,
    unwrap_response,
)


class CaseIdCorrection(BaseModel):
    """A study's correct case ID."""

    case_id: Annotated[str, Field(max_length=MAX_CASE_ID_LENGTH)] | None


class DisplayedSlice(BaseModel):
    """How a slice is displayed. `window` has the values that are black and white. No `method`, no overlay."""

    method: str | None = None
    target: str | None = None
    window: tuple[FiniteFloat, FiniteFloat] | None = None
    opacity: Annotated[float, Field(ge=0, le=1)] | None = None
    notes: str = ""

    @model_validator(mode="after")
    def check_window(self) -> Self:
        """Reject a `window` without a positive width."""
        if self.window and self.window[0] >= self.window[1]:
            raise ValueError("the first value of `window` must be below the second")
        return self


def create_study_upload_router(
    backend: InferenceBackend, store: StudyStore, result_logger: ResultLogger
) -> APIRouter:
    """Define the routes that add, change and remove a study. The API key protects them."""
    router = APIRouter(prefix="/studies")

    @router.post("")
    async def open_studies(
        uploads: UploadFields,
        response: Response,
        case_id: CaseIdField = None,
    ) -> list[StudyView]:
        """Classify each image, volume or DICOM study, and hold its pixels in memory for the viewer."""
        opened_cases = unwrap_response(await backend.open_cases(uploads))
        case_results = [case_result for case_result, _ in opened_cases]
        response.headers.update(await result_logger.log_results(case_results, "predict", case_id))
        views = []
        for case_result, images in opened_cases:
            result = case_result.result
            study = Study(
                images=images,
                prediction=result if isinstance(result, Prediction) else result.study,
                slice_predictions=[result] if isinstance(result, Prediction) else result.slices,
                case_id=case_id,
                name=result.path,
                record_id=Record.from_case_result(case_result, "predict", case_id).id,
                covariates=uploads[0].covariates,
            )
            views.append(store.add_study(study))
        return views

    @router.patch("/{id}", status_code=204)
    async def correct_case_id(id: str, correction: CaseIdCorrection) -> None:
        """Change a study's case ID, in the review queue too."""
        case_id = correction.case_id or None
        await result_logger.set_case_id(store.get_study(id).record_id, case_id)
        store.set_case_id(id, case_id)

    @router.delete("/{id}", status_code=204)
    async def close_study(id: str) -> None:
        """Remove a study from the server's memory. Its log record and its review case remain."""
        store.remove_study(id)

    return router


def create_slice_router(backend: InferenceBackend, store: StudyStore) -> APIRouter:
    """Define the routes that read a slice. They log nothing, because its prediction is already logged."""
    router = APIRouter(prefix="/studies/{id}/slices/{index}")

    def find_study(study_id: str, slice_index: int) -> Study:
        study = store.get_study(study_id)
        slice_count = len(study.slice_predictions)
        if not 0 <= slice_index < slice_count:
            raise StudyNotFoundError(f"The slice index must be from 0 to {slice_count - 1}.")
        return study

    @router.get("", response_class=Response, responses={200: {"content": {"application/octet-stream": {}}}})
    async def get_slice_pixels(id: str, index: int) -> Response:
        """Return the slice's little-endian values, in the `shape` and `dtype` that the study lists."""
        content = find_study(id, index).images.slices[index].content
        return Response(
            content, media_type="application/octet-stream", headers={"Content-Encoding": "deflate"}
        )

    @router.get("/overlay")
    async def get_slice_overlay(
        id: str, index: int, response: Response, method: str | None = None, target: str | None = None
    ) -> Overlay:
        """Explain the slice with the model that classified it. Return 409 if that model has been replaced."""
        study = find_study(id, index)
        response.headers[VERSION_HEADER] = encode_model_name(study.model_name)
        return unwrap_response(await backend.create_overlay(_build_request(study, index, method, target)))

    @router.post("/report", response_class=Response, responses={200: {"content": {"application/pdf": {}}}})
    async def create_slice_report(id: str, index: int, display: DisplayedSlice) -> Response:
        """Return the PDF report of the slice as it is displayed, or 409 if its model has been replaced."""
        study = find_study(id, index)
        series = study.images.get_series(index)
        request = SliceReportRequest(
            slice_request=_build_request(study, index, display.method, display.target),
            study_prediction=study.prediction if len(study.slice_predictions) > 1 else None,
            file_name=study.name,
            series_name=series.name,
            window=display.window or (0, series.white_level),
            opacity=display.opacity,
            case_id=study.case_id or "",
            notes=display.notes,
        )
        pdf = unwrap_response(await backend.create_slice_report(request))
        return create_pdf_response(pdf, {VERSION_HEADER: encode_model_name(study.model_name)})

    return router


def _build_request(study: Study, slice_index: int, method: str | None, target: str | None) -> SliceRequest:
    """By default, the target is the study's class, or else the slice's."""
    prediction = study.slice_predictions[slice_index]
    target = target or (study.prediction or prediction).label
    return SliceRequest(study.images.slices[slice_index], prediction, method, target, study.covariates)
