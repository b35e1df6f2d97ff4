"""The HTTP routes that take files and answer in one request, and their responses.

Their names and docstrings are part of the OpenAPI schema.
"""

import base64
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form, HTTPException, Query, Response

from tumorboard.explain import DEFAULT_TOP_COUNT
from tumorboard.inference.predictions import PredictionResult
from tumorboard.serving.messages import (
    ErrorResponse,
    ExplainedPrediction,
    ExplainedStudy,
    ExplainRequest,
    ExplainStudyRequest,
    InferenceBackend,
    ReportRequest,
)
from tumorboard.serving.middleware import RETRY_AFTER_HEADERS
from tumorboard.serving.result_logger import ResultLogger
from tumorboard.serving.upload_fields import UploadFields

MAX_CASE_ID_LENGTH = 128
MAX_TOP_COUNT = 8

CaseIdField = Annotated[
    str | None,
    Form(
        max_length=MAX_CASE_ID_LENGTH,
        description="Your identifier for the case. It is logged, so never use a patient ID.",
    ),
]


@dataclass(frozen=True)
class ReportParameters:
    """The query parameters and form fields of `/report` and `/report/dicom`."""

    uploads: UploadFields
    method: Annotated[list[str] | None, Query(max_length=6)] = None
    target: str | None = None
    slice: int | None = None
    case_id: CaseIdField = None
    notes: Annotated[str, Form()] = ""


def create_upload_router(backend: InferenceBackend, result_logger: ResultLogger) -> APIRouter:
    """Define the routes that classify, explain and report uploaded files."""
    router = APIRouter()

    @router.post("/predict/batch")
    async def predict_batch(
        uploads: UploadFields,
        response: Response,
        case_id: CaseIdField = None,
    ) -> list[PredictionResult]:
        """Classify each image, volume or DICOM study, and return a list of results."""
        case_results = unwrap_response(await backend.predict(uploads))
        response.headers.update(await result_logger.log_results(case_results, "predict", case_id))
        return [case_result.result for case_result in case_results]

    @router.post("/predict")
    async def predict(
        uploads: UploadFields,
        response: Response,
        case_id: CaseIdField = None,
    ) -> PredictionResult | list[PredictionResult]:
        """Classify one image, volume or DICOM study. If the files contain several, return a list."""
        results = await predict_batch(uploads, response, case_id)
        return results if len(results) > 1 else results[0]

    @router.post(
        "/explain", response_model=ExplainedPrediction, responses={200: {"content": {"image/png": {}}}}
    )
    async def explain(
        uploads: UploadFields,
        method: str | None = None,
        target: str | None = None,
        slice: int | None = None,
        samples: int | None = None,
        seed: int = 0,
        format: Literal["json", "png"] = "json",
        case_id: CaseIdField = None,
    ) -> Response:
        """Classify and explain one image, or one `slice` of a volume. `format=png` returns the overlay."""
        request = ExplainRequest(method, target, slice, samples, seed)
        case_result, prediction = unwrap_response(await backend.explain(uploads, request))
        headers = await result_logger.log_results([case_result], "explain", case_id)
        headers["X-Method"] = prediction.method
        if format == "png":
            return Response(base64.b64decode(prediction.overlay_png), headers=headers, media_type="image/png")
        return Response(prediction.model_dump_json(), headers=headers, media_type="application/json")

    @router.post("/explain/study")
    async def explain_study(
        uploads: UploadFields,
        response: Response,
        method: str | None = None,
        target: str | None = None,
        top: Annotated[int, Query(ge=0, le=MAX_TOP_COUNT)] = DEFAULT_TOP_COUNT,
        samples: int | None = None,
        seed: int = 0,
        case_id: CaseIdField = None,
    ) -> ExplainedStudy:
        """Classify one study, rank its slices and sequences by their evidence, and map the `top` slices."""
        request = ExplainStudyRequest(method, target, top, samples, seed)
        case_result, explained_study = unwrap_response(await backend.explain_study(uploads, request))
        response.headers.update(await result_logger.log_results([case_result], "explain", case_id))
        return explained_study

    @router.post(
        "/report",
        name="report",
        response_class=Response,
        responses={200: {"content": {"application/pdf": {}}}},
    )
    async def create_report(parameters: Annotated[ReportParameters, Depends()]) -> Response:
        """Classify one case and return its report as a PDF."""
        return create_pdf_response(*await create_logged_report(backend, result_logger, parameters))

    return router


async def create_logged_report(
    backend: InferenceBackend,
    result_logger: ResultLogger,
    parameters: ReportParameters,
    as_dicom: bool = False,
) -> tuple[bytes, dict[str, str]]:
    """Create the report that `parameters` describe and log its result. Return it with the log's headers."""
    uploads, case_id = parameters.uploads, parameters.case_id
    request = ReportRequest(
        parameters.method or [],
        parameters.slice,
        case_id or "",
        parameters.notes,
        parameters.target,
        as_dicom,
    )
    case_result, content = unwrap_response(await backend.create_report(uploads, request))
    return content, await result_logger.log_results([case_result], "report", case_id)


def create_pdf_response(pdf: bytes, headers: dict[str, str]) -> Response:
    """Return `pdf` as a download, with `headers`."""
    headers = headers | {"Content-Disposition": 'attachment; filename="report.pdf"'}
    return Response(pdf, headers=headers, media_type="application/pdf")


def unwrap_response[Result](response: Result | ErrorResponse) -> Result:
    """Return a replica's `response`, or raise it as an `HTTPException` if it is an error."""
    if isinstance(response, ErrorResponse):
        headers = RETRY_AFTER_HEADERS if response.status_code == 503 else None
        raise HTTPException(response.status_code, replace_surrogates(response.detail), headers)
    return response


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which a client's text can contain and UTF-8 cannot encode."""
    return text.encode(errors="replace").decode()
