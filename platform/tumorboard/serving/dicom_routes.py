"""The HTTP route for DICOM output. Its name and docstring are part of the OpenAPI schema."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response

from tumorboard.serving.messages import InferenceBackend
from tumorboard.serving.result_logger import ResultLogger
from tumorboard.serving.upload_routes import ReportParameters, create_logged_report


def create_dicom_router(backend: InferenceBackend, result_logger: ResultLogger) -> APIRouter:
    """Define `POST /report/dicom`."""
    router = APIRouter()

    @router.post(
        "/report/dicom", response_class=Response, responses={200: {"content": {"application/zip": {}}}}
    )
    async def create_dicom_report(parameters: Annotated[ReportParameters, Depends()]) -> Response:
        """Classify one DICOM case, and return its report and overlays as a zip of DICOM files."""
        content, headers = await create_logged_report(backend, result_logger, parameters, as_dicom=True)
        headers["Content-Disposition"] = 'attachment; filename="report.zip"'
        return Response(content, headers=headers, media_type="application/zip")

    return router
