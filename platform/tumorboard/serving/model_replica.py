"""The base class of the two Ray Serve deployments that hold the model: `Predictor` and `Explainer`.

All computation runs in threads, because Serve restarts a replica whose event loop is blocked. Modules that
import torch are imported lazily, so that the driver and the ingress can import the deployments without it.
"""

# Ray inspects the method signatures, and `Model` is imported only for type checking.
from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tumorboard.data.cases import Case
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError
from tumorboard.inference.predictions import PredictionResult
from tumorboard.runs.run import ModelLocation
from tumorboard.serving.messages import CaseResult, ErrorResponse, Upload
from tumorboard.serving.server_config import ServerSettings
from tumorboard.serving.study_images import StudyImages
from tumorboard.serving.uploads import (
    RequestTooLargeError,
    compute_input_hash,
    find_patient_pseudonym,
    read_uploaded_cases,
)
from tumorboard.storage.markers import check_marker

if TYPE_CHECKING:
    from tumorboard.runs.loaded_model import Model
    from tumorboard.serving.model_reloader import ModelReloader

POLL_INTERVAL_SECONDS = 1


class ModelReplica:
    """Loads the model in `model_executor` and, if it was named by an alias, polls for promotions."""

    def __init__(
        self,
        location: ModelLocation,
        settings: ServerSettings,
        thread_count: int,
        model_executor: ThreadPoolExecutor,
    ) -> None:
        check_marker(location.storage)
        self._settings = settings
        self._model_executor = model_executor
        self._reloader = model_executor.submit(_create_reloader, location, thread_count).result()
        if location.alias:
            # The event loop holds only a weak reference to a task.
            self._polling_task = asyncio.get_running_loop().create_task(self._poll_alias())

    async def _poll_alias(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            await run_in_executor(self._model_executor, self._reloader.reload_if_changed)

    def _read_cases(
        self, model: Model, uploads: list[Upload], workspace: Workspace
    ) -> tuple[list[Case], list[str]]:
        by_study = bool(model.ensemble.fusion.study_rule)
        covariates = uploads[0].covariates
        model.ensemble.encode_covariates(covariates)  # Rejects an invalid value before any scan is decoded.
        layout, series = model.resolve_series(uploads[0].series)
        cases, notes = read_uploaded_cases(uploads, workspace, series, by_study, self._settings, layout)
        return [replace(case, covariates=covariates) for case in cases], notes

    def _build_case_result(
        self, case: Case, result: PredictionResult, images: StudyImages | None = None
    ) -> CaseResult:
        """Add the input's hash to `result` and, if they are to be stored, the `images` of `case`."""
        predictions = [prediction for prediction, _ in result.list_predictions()]
        case_result = CaseResult(result, compute_input_hash(case))
        if self._settings.keep_images and any(prediction.needs_review for prediction in predictions):
            images = (images or StudyImages.from_case(case)).anonymize()
            return replace(case_result, images=images, patient_pseudonym=find_patient_pseudonym(case))
        return case_result


def _create_reloader(location: ModelLocation, thread_count: int) -> ModelReloader:
    import torch

    from tumorboard.serving.model_reloader import ModelReloader

    torch.set_num_threads(thread_count)
    return ModelReloader(location)


async def run_in_executor[Result](
    executor: ThreadPoolExecutor, function: Callable[..., Result], *arguments: Any
) -> Result:
    return await asyncio.get_running_loop().run_in_executor(executor, function, *arguments)


def to_error_response(error: TumorboardError) -> ErrorResponse:
    return ErrorResponse(str(error), 413 if isinstance(error, RequestTooLargeError) else 422)
