"""Computes the overlay and the report of one slice of an open study. It imports torch."""

import base64
import threading

import numpy as np

from tumorboard.explain.explainer import ExplanationOptions
from tumorboard.explain.explanation import Explanation, colorize_heatmap, encode_png
from tumorboard.reports.language_model import LanguageModelEndpoint
from tumorboard.runs.loaded_model import Model
from tumorboard.serving.messages import Overlay, SliceReportRequest, SliceRequest

MAX_OVERLAY_SIZE = 1024  # pixels


def render_overlay(request: SliceRequest, model: Model, cancel_event: threading.Event) -> Overlay:
    """Return a chart, or the heatmap in color with its value as the alpha channel."""
    explanation = _explain_slice(request, model, cancel_event).shrink_to(MAX_OVERLAY_SIZE)
    heatmap = explanation.map
    if heatmap is None or explanation.is_chart:
        png = explanation.overlay_png()
    else:
        png = encode_png(np.dstack([colorize_heatmap(heatmap), (255 * heatmap).round().astype(np.uint8)]))
    return Overlay(
        method=explanation.method,
        target=explanation.target,
        caption=explanation.caption,
        notes=explanation.notes,
        is_chart=explanation.is_chart,
        png=base64.b64encode(png).decode(),
    )


def render_slice_report(
    request: SliceReportRequest,
    endpoint: LanguageModelEndpoint | None,
    model: Model,
    cancel_event: threading.Event,
) -> bytes:
    """Return the PDF. It prints the predictions in `request`, which are those that the viewer shows."""
    from tumorboard.reports.case_report import ReportContent, check_user_text, render_report
    from tumorboard.reports.pdf import MAX_IMAGE_SIZE

    check_user_text(request.case_id, request.notes)
    slice_request = request.slice_request
    explanations = []
    if slice_request.method:
        explanations.append(_explain_slice(slice_request, model, cancel_event).shrink_to(MAX_IMAGE_SIZE))
    content = ReportContent(
        image=slice_request.image.decode(),
        explanations=explanations,
        slice_prediction=slice_request.prediction,
        study_prediction=request.study_prediction,
        file_name=request.file_name,
        case_id=request.case_id,
        notes=request.notes,
        series_name=request.series_name,
        window=request.window,
        opacity=request.opacity,
        aspect_ratio=slice_request.image.aspect_ratio,
        covariates=slice_request.covariates,
    )
    return render_report(model, content, endpoint)[0]


def _explain_slice(request: SliceRequest, model: Model, cancel_event: threading.Event) -> Explanation:
    options = ExplanationOptions(
        target=request.target, cancel_event=cancel_event, covariates=request.covariates
    )
    return model.explainer.explain(request.image.decode(), [request.method], options)[0]
