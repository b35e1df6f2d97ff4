"""The Ray Serve deployment that computes explanations and reports."""

# Ray inspects the method signatures, and `Model` is imported only for type checking.
from __future__ import annotations

import base64
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from tumorboard.data.cases import Case
from tumorboard.data.preprocessing import scale_to_uint8
from tumorboard.data.sources.workspace import Workspace
from tumorboard.errors import TumorboardError
from tumorboard.reports.language_model import LanguageModelEndpoint
from tumorboard.runs.run import ModelLocation
from tumorboard.serving.messages import (
    CaseResult,
    ErrorResponse,
    ExplainedPrediction,
    ExplainedStudy,
    ExplainRequest,
    ExplainStudyRequest,
    Overlay,
    ReportRequest,
    SliceReportRequest,
    SliceRequest,
    Upload,
)
from tumorboard.serving.model_replica import ModelReplica, run_in_executor, to_error_response
from tumorboard.serving.server_config import ServerSettings
from tumorboard.serving.uploads import RequestTooLargeError

if TYPE_CHECKING:
    from tumorboard.explain.explainer import ExplanationOptions
    from tumorboard.explain.explanation import Explanation
    from tumorboard.runs.loaded_model import Model

EXPLAINER_NICENESS = 15


class Explainer(ModelReplica):
    """Computes explanations and reports, one at a time.

    Its single worker thread, and every thread that it starts, runs at a low priority, so that a `Predictor`
    on the same cores takes precedence. A computation stops when its client disconnects.
    """

    def __init__(
        self,
        location: ModelLocation,
        settings: ServerSettings,
        thread_count: int,
        endpoint: LanguageModelEndpoint | None,
    ) -> None:
        super().__init__(location, settings, thread_count, ThreadPoolExecutor(1, initializer=_lower_priority))
        self._endpoint = endpoint

    async def explain(
        self, uploads: list[Upload], request: ExplainRequest
    ) -> tuple[CaseResult, ExplainedPrediction] | ErrorResponse:
        """Classify and explain the single case in `uploads`."""
        handler = partial(self._explain_case, request)
        return await self._run_until_cancelled(partial(self._process_single_case, uploads, handler))

    async def explain_study(
        self, uploads: list[Upload], request: ExplainStudyRequest
    ) -> tuple[CaseResult, ExplainedStudy] | ErrorResponse:
        """Classify the single study in `uploads`, and rank its slices and sequences."""
        handler = partial(self._explain_study, request)
        return await self._run_until_cancelled(partial(self._process_single_case, uploads, handler))

    async def create_report(
        self, uploads: list[Upload], request: ReportRequest
    ) -> tuple[CaseResult, bytes] | ErrorResponse:
        """Classify the single case in `uploads` and render its report as a PDF."""
        handler = partial(self._render_report, request)
        return await self._run_until_cancelled(partial(self._process_single_case, uploads, handler))

    async def create_overlay(self, request: SliceRequest) -> Overlay | ErrorResponse:
        """Explain one slice of an open study."""
        from tumorboard.serving.slice_rendering import render_overlay

        handler = partial(render_overlay, request)
        return await self._run_until_cancelled(
            partial(self._process_slice, request.prediction.model, handler)
        )

    async def create_slice_report(self, request: SliceReportRequest) -> bytes | ErrorResponse:
        """Render the report of one slice of an open study as a PDF."""
        from tumorboard.serving.slice_rendering import render_slice_report

        handler = partial(render_slice_report, request, self._endpoint)
        model_name = request.slice_request.prediction.model
        return await self._run_until_cancelled(partial(self._process_slice, model_name, handler))

    async def _run_until_cancelled[Result](
        self, function: Callable[[threading.Event], Result]
    ) -> Result | ErrorResponse:
        """Run `function` in the worker thread, with an event that is set if Serve cancels the request."""
        cancel_event = threading.Event()
        try:
            return await run_in_executor(self._model_executor, function, cancel_event)
        except TumorboardError as error:
            return to_error_response(error)
        finally:
            cancel_event.set()

    def _process_single_case[Result](
        self,
        uploads: list[Upload],
        handler: Callable[[Model, Case, threading.Event], Result],
        cancel_event: threading.Event,
    ) -> Result:
        model = self._reloader.model
        with Workspace() as workspace:
            cases, _ = self._read_cases(model, uploads, workspace)
            if len(cases) > 1:
                raise TumorboardError(
                    f"The request has {len(cases)} images or studies. Send one per request."
                )
            return handler(model, cases[0], cancel_event)

    def _process_slice[Result](
        self,
        model_name: str,
        handler: Callable[[Model, threading.Event], Result],
        cancel_event: threading.Event,
    ) -> Result | ErrorResponse:
        """Call `handler` only with the model `model_name`, so that it never explains another's result."""
        if self._reloader.model.ensemble.info.name != model_name:
            self._reloader.reload_if_changed()  # A predictor may have followed a promotion first.
        model = self._reloader.model
        if (served_name := model.ensemble.info.name) != model_name:
            return ErrorResponse(f"This result is from {model_name}, which {served_name} has replaced.", 409)
        return handler(model, cancel_event)

    def _explain_case(
        self, request: ExplainRequest, model: Model, case: Case, cancel_event: threading.Event
    ) -> tuple[CaseResult, ExplainedPrediction]:
        options = self._build_options(request, case, cancel_event)
        case_slice = case.get_slice(request.slice_index)
        slice_number = request.slice_index and case_slice.slice_number
        (explanation,) = model.explainer.explain(
            case_slice.decode_image(), [request.method], options, case_slice.name, slice_number
        )
        case_result = self._build_case_result(Case(case_slice.name, [case_slice]), explanation.prediction)
        return case_result, _encode_explanation(explanation)

    def _explain_study(
        self, request: ExplainStudyRequest, model: Model, case: Case, cancel_event: threading.Event
    ) -> tuple[CaseResult, ExplainedStudy]:
        from tumorboard.explain.study_explainer import explain_study

        options = self._build_options(request, case, cancel_event)
        explanation = explain_study(model.explainer, case, [request.method], options, request.top_count)
        explained_study = ExplainedStudy(
            **explanation.prediction.model_dump(),
            target=explanation.target,
            ranked_slices=explanation.ranked_slices,
            ranked_sequences=explanation.ranked_sequences,
            maps=list(map(_encode_explanation, explanation.maps)),
            overview_png=_encode_base64(explanation.overview_png()),
        )
        return self._build_case_result(case, explanation.prediction), explained_study

    def _build_options(
        self, request: ExplainRequest | ExplainStudyRequest, case: Case, cancel_event: threading.Event
    ) -> ExplanationOptions:
        from tumorboard.explain.explainer import ExplanationOptions

        if (request.sample_count or 0) > self._settings.max_samples:
            raise RequestTooLargeError(f"This server's limit is {self._settings.max_samples:,} samples.")
        return ExplanationOptions(
            target=request.target,
            samples=request.sample_count,
            seed=request.seed,
            cancel_event=cancel_event,
            covariates=case.covariates,
            case=case,
        )

    def _render_report(
        self, request: ReportRequest, model: Model, case: Case, cancel_event: threading.Event
    ) -> tuple[CaseResult, bytes]:
        from tumorboard.reports.case_report import create_case_report
        from tumorboard.reports.dicom_output import check_dicom_case, create_dicom_objects, encode_dicom_zip

        if request.as_dicom:
            check_dicom_case(case)
        report = create_case_report(
            model,
            case,
            request.methods,
            request.slice_index,
            request.case_id,
            request.notes,
            self._endpoint,
            request.target,
            cancel_event,
        )
        if report.prediction.slice is not None:  # The report covers one slice, so only that one is logged.
            case = Case(case.name, [case.get_slice(request.slice_index)])
        content = encode_dicom_zip(create_dicom_objects(report)) if request.as_dicom else report.pdf
        return self._build_case_result(case, report.prediction), content


def _encode_explanation(explanation: Explanation) -> ExplainedPrediction:
    from tumorboard.explain.explanation import encode_png

    map_npy = explanation.encode_map_npy()
    return ExplainedPrediction(
        **explanation.prediction.model_dump(),
        method=explanation.method,
        target=explanation.target,
        caption=explanation.caption,
        notes=explanation.notes,
        taught_by_masks=explanation.taught_by_masks,
        shap=explanation.shap,
        image_png=_encode_base64(encode_png(scale_to_uint8(explanation.image))),
        overlay_png=_encode_base64(explanation.overlay_png()),
        map_npy=_encode_base64(map_npy) if map_npy else None,
    )


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _lower_priority() -> None:
    if hasattr(os, "nice"):
        os.nice(EXPLAINER_NICENESS)
