"""The HTTP routes of the review queue. Their names and docstrings are part of the OpenAPI schema."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel

from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.retention import maintain_storage
from tumorboard.serving.review_case import (
    CaseNotFoundError,
    DecisionConflictError,
    QueueFilter,
    ReviewCase,
    SettleRequest,
)
from tumorboard.serving.review_export import export_settled_cases
from tumorboard.serving.review_table import encode_csv
from tumorboard.serving.server_config import ServerSettings
from tumorboard.serving.study_store import StudyStore
from tumorboard.serving.study_view import Study, StudyView

ERROR_STATUS_CODES: dict[type, int] = {CaseNotFoundError: 404, DecisionConflictError: 409}


class QueueSummary(BaseModel):
    """The size of the review queue. `damaged_files` names the files whose cases are not listed."""

    open_count: int
    settled_count: int
    damaged_files: list[str]
    keep_images: bool


def create_review_router(
    prediction_log: PredictionLog, study_store: StudyStore, settings: ServerSettings
) -> APIRouter:
    """Define the routes that the review key protects, and apply the retention settings while they are served.

    The routes block on the storage, so they are synchronous functions, which FastAPI runs in threads.
    """
    queue = prediction_log.review_queue
    router = APIRouter(prefix="/review", lifespan=lambda _: maintain_storage(prediction_log, settings))

    @router.get("", name="queue")
    def list_cases(
        response: Response,
        which: QueueFilter = "open",
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        order: Literal["oldest", "newest"] = "oldest",
    ) -> list[ReviewCase]:
        """List one page of the review queue. The header `X-Total-Count` counts the cases on all pages."""
        page = queue.read_page(which, offset, limit, newest_first=order == "newest")
        response.headers["X-Total-Count"] = str(page.total_count)
        return page.cases

    @router.get("/summary")
    def get_summary() -> QueueSummary:
        """Count the open and the settled cases."""
        open_count, settled_count = queue.count_cases()
        return QueueSummary(
            open_count=open_count,
            settled_count=settled_count,
            damaged_files=queue.damaged_files,
            keep_images=settings.keep_images,
        )

    @router.get(
        "/export", name="export", response_class=Response, responses={200: {"content": {"text/csv": {}}}}
    )
    def export_table(which: QueueFilter = "all") -> Response:
        """List the review queue as CSV. For training data, use `/review/dataset`."""
        headers = {"Content-Disposition": 'attachment; filename="review.csv"'}
        return Response(encode_csv(queue.list_cases(which)), headers=headers, media_type="text/csv")

    @router.get("/dataset", response_class=Response, responses={200: {"content": {"application/zip": {}}}})
    def export_dataset(directory: Annotated[Path, Depends(_create_temporary_directory)]) -> Response:
        """Export the settled cases, with their images and the reviewers' labels, as a zip for `--data`."""
        summary = export_settled_cases(queue, directory / "reviewed")
        zip_path = shutil.make_archive(str(directory / "reviewed"), "zip", directory / "reviewed")
        headers = {"X-Total-Count": str(summary.exported_count)}
        if omissions := summary.describe_omissions():
            headers["X-Left-Out"] = " ".join(omissions)
        return FileResponse(zip_path, headers=headers, media_type="application/zip", filename="reviewed.zip")

    @router.get("/{id}")
    def get_case(id: str) -> ReviewCase:
        """Return one case with its history."""
        return queue.read_case(id)

    @router.post("/{id}/settle", name="settle")
    def settle_case(id: str, request: SettleRequest) -> ReviewCase:
        """Record the reviewer's decision on an open case. Settling a settled case returns 409."""
        return queue.settle_case(id, request)

    @router.post("/{id}/undo")
    def undo_decision(id: str, decision_count: Annotated[int | None, Query(ge=1)] = None) -> ReviewCase:
        """Reopen a settled case. Return 409 if it is open, or if `history` has another length than given."""
        return queue.reopen_case(id, decision_count)

    @router.post("/{id}/study")
    def open_study(id: str) -> StudyView:
        """Load the kept images of a case for the viewer, which reads them from `/review/studies`."""
        case = queue.read_case(id)
        images = queue.read_images(case)
        predictions = case.slices or [case.prediction]
        study = Study(
            images=images,
            prediction=None if case.is_labeled_by_slice else case.prediction,
            slice_predictions=[
                predictions[index] for index in case.list_kept_slice_indices(len(images.slices))
            ],
            case_id=case.case_id,
        )
        return study_store.add_study(study)

    @router.get(
        "/{id}/image", name="image", response_class=Response, responses={200: {"content": {"image/png": {}}}}
    )
    def get_image(id: str) -> Response:
        """Return the most uncertain slice of a case. The server stores it only if `keep_images` is on."""
        return Response(queue.read_preview_png(queue.read_case(id)), media_type="image/png")

    return router


def _create_temporary_directory() -> Iterator[Path]:
    """Yield a directory that is deleted once the response has been sent, or has failed."""
    with tempfile.TemporaryDirectory(prefix="tumorboard-export-") as directory:
        yield Path(directory)
