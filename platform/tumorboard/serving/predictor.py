"""The Ray Serve deployment that classifies uploads."""

# Ray inspects the method signatures, and `Model` is imported only for type checking.
from __future__ import annotations

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from ray import serve

from tumorboard.data.cases import Case, preprocess_cases
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError
from tumorboard.inference.outputs import MemberOutputs
from tumorboard.runs.run import ModelLocation
from tumorboard.serving.messages import CaseResult, ErrorResponse, ModelStatus, Upload
from tumorboard.serving.model_replica import ModelReplica, run_in_executor, to_error_response
from tumorboard.serving.server_config import ServerSettings
from tumorboard.serving.study_images import StudyImages
from tumorboard.serving.uploads import decode_studies

if TYPE_CHECKING:
    from tumorboard.runs.loaded_model import Model

MAX_BATCH_SIZE = 16


class Predictor(ModelReplica):
    """Classifies uploads, batching the images of concurrent requests."""

    def __init__(self, location: ModelLocation, settings: ServerSettings, thread_count: int) -> None:
        super().__init__(location, settings, thread_count, ThreadPoolExecutor(1))
        self._processing_executor = ThreadPoolExecutor(thread_count + 1)
        self._inference_executor = ThreadPoolExecutor(1)
        self._cached_status: tuple[ModelLocation, ModelStatus] | None = None

    async def get_status(self) -> ModelStatus:
        """Describe the served model. Its card is read once after each reload."""
        location = self._reloader.location
        if self._cached_status is None or self._cached_status[0] != location:
            status = await asyncio.to_thread(_describe_model, self._reloader.model, location)
            self._cached_status = (location, status)
        _, status = self._cached_status
        if self._reloader.load_error:
            # `/health` needs no key, so the cause, which contains storage paths, goes to the log only.
            message = "The alias's current model failed to load, so the previous model is served."
            return replace(status, reload_error=message)
        return status

    async def predict(self, uploads: list[Upload]) -> list[CaseResult] | ErrorResponse:
        """Classify each case in `uploads`."""
        response = await self._classify_uploads(uploads, returns_images=False)
        return response if isinstance(response, ErrorResponse) else [result for result, _ in response]

    async def open_cases(self, uploads: list[Upload]) -> list[tuple[CaseResult, Any]] | ErrorResponse:
        """Classify each case in `uploads`, and return its `StudyImages` too."""
        return await self._classify_uploads(uploads, returns_images=True)

    async def _classify_uploads(
        self, uploads: list[Upload], returns_images: bool
    ) -> list[tuple[CaseResult, StudyImages | None]] | ErrorResponse:
        model = self._reloader.model
        executor = self._processing_executor
        with Workspace() as workspace:
            # Decoding precedes batching, because one exception would fail every request in its batch.
            try:
                cases, notes = await run_in_executor(executor, self._read_cases, model, uploads, workspace)
                images = await run_in_executor(executor, preprocess_cases, cases, model.ensemble.preprocessor)
                case_images: Sequence[StudyImages | None] = [None] * len(cases)
                if returns_images:
                    case_images = await run_in_executor(executor, decode_studies, cases, self._settings)
            except TumorboardError as error:
                return to_error_response(error)
            # Submitting half a batch at a time keeps a volume from delaying other requests' images.
            chunk_size = MAX_BATCH_SIZE // 2
            outputs: list[MemberOutputs] = []
            for start in range(0, len(images), chunk_size):
                chunk = images[start : start + chunk_size]
                outputs += await asyncio.gather(*(self._predict_members((model, image)) for image in chunk))
            case_results = await run_in_executor(
                executor, self._fuse_outputs, model, cases, MemberOutputs.concatenate(outputs), case_images
            )
        case_results = [replace(case_result, skipped_file_notes=tuple(notes)) for case_result in case_results]
        return list(zip(case_results, case_images, strict=True))

    @serve.batch(max_batch_size=MAX_BATCH_SIZE, batch_wait_timeout_s=0)
    async def _predict_members(self, batch: list[tuple[Model, np.ndarray]]) -> list[MemberOutputs]:
        """Run the members on each (model, image) pair. Callers pass one pair, and Serve batches them."""
        # During a reload, a batch can contain images for two models.
        models_by_id = {id(model): model for model, _ in batch}
        outputs: dict[int, MemberOutputs] = {}
        for model in models_by_id.values():
            batch_indices = [index for index, (image_model, _) in enumerate(batch) if image_model is model]
            images = np.stack([batch[index][1] for index in batch_indices])
            model_outputs = await run_in_executor(
                self._inference_executor, model.ensemble.member_runner, images, np.arange(len(images))
            )
            for image_index, batch_index in enumerate(batch_indices):
                outputs[batch_index] = model_outputs.select_images([image_index])
        return [outputs[index] for index in range(len(batch))]

    def _fuse_outputs(
        self, model: Model, cases: list[Case], outputs: MemberOutputs, images: Sequence[StudyImages | None]
    ) -> list[CaseResult]:
        results = model.ensemble.iter_results(outputs, cases)
        return list(map(self._build_case_result, cases, results, images, strict=True))


def _describe_model(model: Model, location: ModelLocation) -> ModelStatus:
    from tumorboard.explain.methods import METHODS
    from tumorboard.reports.model_card import read_card, serialize_card

    model_info = model.ensemble.info.model_dump(mode="json") | {
        "members": model.ensemble.fusion.member_weights,
        "covariates": [
            covariate.model_dump(mode="json", include={"name", "categories"})
            for covariate in model.ensemble.covariates
        ],
        "methods": list(METHODS),
        "fast_methods": [name for name, method in METHODS.items() if method.is_cheap],
        "default_method": model.explainer.default_method,
    }
    try:
        card = serialize_card(location.directory, read_card(location))
    except TumorboardError, ValueError:  # A missing or corrupt card must not stop predictions.
        card = None
    return ModelStatus(model.ensemble.info.name, model_info, card, reload_error=None)
