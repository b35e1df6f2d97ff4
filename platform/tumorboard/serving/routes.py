"""The FastAPI app, and its routes that describe the server and the model.

The OpenAPI schema is public. Its operation IDs derive from each route's `name`, its parameter names from the
route functions' parameters, and its schema names from the pydantic classes. Docstrings become descriptions.
"""

from typing import Any, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.exceptions import HTTPException as StarletteHTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from tumorboard.errors import TumorboardError
from tumorboard.reports.report_text import REVIEW_REASON_EXPLANATIONS
from tumorboard.reports.templating import load_template
from tumorboard.serving.dicom_routes import create_dicom_router
from tumorboard.serving.messages import InferenceBackend
from tumorboard.serving.middleware import RETRY_AFTER_HEADERS, AuthMiddleware
from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.prometheus_metrics import ServerMetrics
from tumorboard.serving.result_logger import ResultLogger
from tumorboard.serving.review_routes import ERROR_STATUS_CODES, create_review_router
from tumorboard.serving.server_config import KeyHashes, ServerSettings
from tumorboard.serving.study_routes import create_slice_router, create_study_upload_router
from tumorboard.serving.study_store import StudyNotFoundError, StudyStore
from tumorboard.serving.upload_routes import create_upload_router, replace_surrogates

MAX_REPORTED_VALIDATION_ERRORS = 5


class Problem(BaseModel):
    """The body of every error response. `detail` states the cause."""

    detail: str


class Health(BaseModel):
    """The server's state. `problem` is set while the alias points at a model that failed to load."""

    status: Literal["ok"]
    model: str
    problem: str | None = None


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status_code: {"model": Problem} for status_code in (400, 401, 403, 404, 408, 409, 413, 422, 503)
}


def create_api(
    backend: InferenceBackend,
    prediction_log: PredictionLog | None,
    key_hashes: KeyHashes,
    settings: ServerSettings,
) -> FastAPI:
    """Create the FastAPI app. Without a `prediction_log`, it logs nothing and has no `/review` routes."""
    api = FastAPI(
        title="tumorboard",
        summary="Research software, not a medical device.",
        # The pages at /docs and /redoc would load their scripts from a CDN.
        docs_url=None,
        redoc_url=None,
        responses=ERROR_RESPONSES,
        form_limits={"max_files": settings.max_file_count},
    )
    metrics = ServerMetrics()
    api.add_middleware(RequestBodyLimitMiddleware, max_body_size=settings.max_body_mb * 2**20)
    api.add_middleware(
        AuthMiddleware, backend=backend, key_hashes=key_hashes, settings=settings, metrics=metrics
    )
    result_logger = ResultLogger(prediction_log, metrics)
    api.state.study_store = study_store = StudyStore(backend, settings.max_study_mb * 2**20)
    slice_router = create_slice_router(backend, study_store)
    api.include_router(_create_public_router(backend))
    for router in (
        create_upload_router(backend, result_logger),
        create_dicom_router(backend, result_logger),
        create_study_upload_router(backend, study_store, result_logger),
        slice_router,
        _create_model_router(backend, metrics),
    ):
        api.include_router(router, dependencies=_describe_security("ApiKey"))
    if prediction_log:
        review_router = create_review_router(prediction_log, study_store, settings)
        api.include_router(review_router, dependencies=_describe_security("ReviewKey"))
        api.include_router(slice_router, prefix="/review", dependencies=_describe_security("ReviewKey"))

    @api.exception_handler(StarletteHTTPException)
    async def handle_http_error(request: Request, error: StarletteHTTPException) -> Response:
        # Starlette's form parser reports `max_files` as 400, and has no exception class for it.
        if error.status_code == 400 and error.detail.startswith("Too many files"):
            detail = (
                f"The request has more than {settings.max_file_count:,} files, and this server's limit is "
                f"{settings.max_slices:,} slices."
            )
            return JSONResponse({"detail": detail}, 413)
        return await http_exception_handler(request, error)

    @api.exception_handler(TumorboardError)
    async def handle_tumorboard_error(request: Request, error: TumorboardError) -> JSONResponse:
        status_code = (ERROR_STATUS_CODES | {StudyNotFoundError: 404}).get(type(error), 422)
        return JSONResponse({"detail": replace_surrogates(str(error))}, status_code)

    @api.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
        messages = []
        for field_error in error.errors()[:MAX_REPORTED_VALIDATION_ERRORS]:
            field_name = ".".join(map(str, field_error["loc"][1:])) or "body"
            messages.append(f"{field_name}: {field_error['msg']}.")
        return JSONResponse({"detail": replace_surrogates(" ".join(messages))}, 422)

    return api


def _create_public_router(backend: InferenceBackend) -> APIRouter:
    """Define the routes that need no key."""
    router = APIRouter()
    page_html = load_template("serve.html").render()
    review_page_html = load_template("review.html").render(reason_texts=REVIEW_REASON_EXPLANATIONS)

    @router.get("/", include_in_schema=False)
    async def get_page() -> HTMLResponse:
        return HTMLResponse(page_html)

    @router.get("/review/page", include_in_schema=False)
    async def get_review_page() -> HTMLResponse:
        return HTMLResponse(review_page_html)

    @router.get("/health", name="health")
    async def get_health() -> Health:
        """Report that the server is alive, without waiting for a replica."""
        return Health(status="ok", model=backend.status.name, problem=backend.status.reload_error)

    @router.get("/ready", name="ready")
    async def check_readiness() -> Health:
        """Report that a predictor is responding, or return 503."""
        if not backend.is_ready:
            raise HTTPException(503, "No predictor replica is responding.", RETRY_AFTER_HEADERS)
        return await get_health()

    return router


def _create_model_router(backend: InferenceBackend, metrics: ServerMetrics) -> APIRouter:
    """Define the routes that describe the served model and its load."""
    router = APIRouter()

    @router.get("/model", name="model")
    async def get_model_info() -> dict[str, Any]:
        """Return the served model's classes, members, explanation methods and settings."""
        return backend.status.model_info

    @router.get("/card", name="card")
    async def get_card() -> dict[str, Any]:
        """Return the served model's card."""
        card = backend.status.card
        if card is None:
            raise HTTPException(404, "This model has no card. Serve its run, or promote that run.")
        return card

    @router.get(
        "/metrics",
        name="prometheus",
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}},
    )
    async def get_metrics() -> Response:
        """Return the Prometheus metrics."""
        return Response(metrics.render_text(), media_type="text/plain; version=0.0.4")

    return router


def _describe_security(scheme_name: str) -> list[Any]:
    """Return dependencies that only add a bearer scheme to the schema. `AuthMiddleware` checks the key."""
    return [Depends(HTTPBearer(scheme_name=scheme_name, auto_error=False))]
