"""Creates the case report: a PDF with one prediction, its explanations and a short text."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from tumorboard.data.cases import Case, CaseSlice
from tumorboard.data.covariates import CovariateValues
from tumorboard.data.preprocessing import compute_white_level
from tumorboard.errors import TumorboardError
from tumorboard.explain.explainer import Explainer, ExplanationOptions
from tumorboard.explain.explanation import (
    MAX_OVERLAY_OPACITY,
    Explanation,
    blend_heatmap,
    colorize_heatmap,
    encode_png,
)
from tumorboard.explain.study_explainer import rank_study
from tumorboard.fusion.decision_thresholds import describe_decision_thresholds
from tumorboard.inference.predictions import Prediction
from tumorboard.metrics.scores import METRIC_LABELS
from tumorboard.reports.language_model import LanguageModelEndpoint, generate_report_text
from tumorboard.reports.model_card import read_stored_card
from tumorboard.reports.pdf import ALERT_COLOR, MAX_IMAGE_SIZE, MUTED_COLOR, ReportDocument
from tumorboard.reports.report_text import (
    REVIEW_REASON_TEXTS,
    ReportFacts,
    describe_class_limitations,
    format_probability,
)
from tumorboard.runs.loaded_model import Model
from tumorboard.runs.run import ModelLocation

MAX_USER_TEXT_LENGTH = 4000  # characters
MAX_PROBABILITY_BARS = 12
HEATMAP_LEGEND = "From zero (transparent) to each heatmap's own peak (red). It is not a tumor outline."


@dataclass(frozen=True)
class CaseReport:
    """A finished report and the prediction that it shows."""

    prediction: Prediction
    pdf: bytes
    text_source: str  # a sentence that says whether the template or a language model wrote the text
    case_slice: CaseSlice  # the slice that is shown
    explanations: Sequence[Explanation]  # as shown, at most MAX_IMAGE_SIZE pixels a side


@dataclass(frozen=True)
class ReportContent:
    """The slice that a report shows, and how it is displayed."""

    image: np.ndarray  # as decoded, [height, width, channel]
    explanations: Sequence[Explanation]  # of `image`, at most MAX_IMAGE_SIZE pixels a side; may be empty
    slice_prediction: Prediction
    study_prediction: Prediction | None  # None unless a study of several slices is classified as a whole
    file_name: str | None
    case_id: str
    notes: str
    series_name: str = ""
    window: tuple[float, float] | None = None  # the values that are black and white
    opacity: float | None = None  # of a heatmap at its peak
    aspect_ratio: float = 1  # a pixel's height divided by its width
    covariates: CovariateValues = field(default_factory=dict)

    @property
    def prediction(self) -> Prediction:
        """The prediction that the report's text is about."""
        return self.study_prediction or self.slice_prediction


def create_case_report(
    model: Model,
    case: Case,
    methods: Sequence[str] = (),
    slice_index: int | None = None,
    case_id: str = "",
    notes: str = "",
    endpoint: LanguageModelEndpoint | None = None,
    target: str | None = None,
    cancel_event: threading.Event | None = None,
) -> CaseReport:
    """Predict `case`, explain `target` with `methods`, and lay out the PDF.

    `slice_index` selects the slice to show. For a study, the default is the one with the strongest
    evidence for `target`, which is by default the predicted class. `case_id` and `notes` are printed as
    given, and are never sent to `endpoint`. Setting `cancel_event` stops the explanations.
    """
    check_user_text(case_id, notes)
    explainer = model.explainer
    options = ExplanationOptions(
        target=target, cancel_event=cancel_event, covariates=case.covariates, case=case
    )
    method_names = explainer.resolve_methods(methods or _get_default_methods(explainer), options)
    study_prediction = None
    if len(case.slices) == 1 or not model.ensemble.fusion.study_rule:
        case_slice = case.get_slice(slice_index)
    else:
        # An invalid `slice_index` is rejected before the whole study is classified.
        requested_slice = None if slice_index is None else case.get_slice(slice_index)
        study = rank_study(model.ensemble, case, options)
        case_slice = requested_slice or study.ranking[0][0]
        study_prediction, options = study.prediction, study.options
    slice_number = case_slice.slice_number if len(case.slices) > 1 else None
    image = case_slice.decode_image()
    explanations = [
        explanation.shrink_to(MAX_IMAGE_SIZE)
        for explanation in explainer.explain(image, method_names, options, case_slice.name, slice_number)
    ]
    content = ReportContent(
        image,
        explanations,
        explanations[0].prediction,
        study_prediction,
        case.name,
        case_id,
        notes,
        covariates=case.covariates,
    )
    pdf, text_source = render_report(model, content, endpoint)
    return CaseReport(content.prediction, pdf, text_source, case_slice, explanations)


def check_user_text(case_id: str, notes: str) -> None:
    """Raise TumorboardError if `case_id` or `notes` is longer than MAX_USER_TEXT_LENGTH."""
    for name, text in (("case", case_id), ("notes", notes)):
        if len(text) > MAX_USER_TEXT_LENGTH:
            raise TumorboardError(
                f"A report's `{name}` can have at most {MAX_USER_TEXT_LENGTH:,} characters, but has "
                f"{len(text):,}."
            )


def render_report(
    model: Model, content: ReportContent, endpoint: LanguageModelEndpoint | None
) -> tuple[bytes, str]:
    """Return the PDF of `content`, and a sentence that says what wrote its text."""
    prediction = content.prediction
    facts = ReportFacts.from_prediction(
        prediction, _find_first_evidence_map(content.explanations, prediction.label)
    )
    report_text, text_source = generate_report_text(facts, model.classes, endpoint)
    slice_number = content.slice_prediction.slice
    slice_text = "" if slice_number is None else str(slice_number)
    if content.study_prediction:
        slice_text += ", of a study that is classified as a whole"
    file_name = PurePath(content.file_name or "").name
    header_fields = {
        "Case": content.case_id,
        "File": file_name,
        "Series": "" if content.series_name == file_name else content.series_name,
        "Slice": slice_text,
        "Colors": ", ".join(
            map(
                "{} {}".format,
                ("red", "green", "blue"),
                model.ensemble.info.sequences.channel_names,
                strict=False,
            )
        ),
        "Covariates": ", ".join(
            f"{covariate.name} {'not given' if math.isnan(code) else content.covariates[covariate.name]}"
            for covariate, code in zip(
                model.ensemble.covariates, model.ensemble.encode_covariates(content.covariates), strict=True
            )
        ),
        "Model": prediction.model,
        "Date": time.strftime("%Y-%m-%d %H:%M %Z"),
    }
    sections = {
        "Findings": report_text.findings,
        "Recommendations": report_text.recommendations,
        "Notes": f"{report_text.notes}\n{content.notes}".strip(),
    }
    return _render_pdf(content, header_fields, sections, text_source, _describe_model(model)), text_source


def _get_default_methods(explainer: Explainer) -> list[str]:
    methods = [explainer.default_method, "canny" if explainer.default_method == "gradcam" else "gradcam"]
    if len(explainer.ensemble.fusion.members) > 1 or explainer.ensemble.covariates:
        methods.append("member-shap")
    return methods


def _find_first_evidence_map(explanations: Sequence[Explanation], label: str) -> np.ndarray | None:
    """Return the first heatmap that is evidence for the class `label`, which edges and charts are not."""
    for explanation in explanations:
        if not explanation.is_chart and explanation.method != "canny" and explanation.target == label:
            return explanation.map
    return None


def _format_caption(explanation: Explanation) -> str:
    return " ".join([explanation.caption, *explanation.notes])


def _describe_model(model: Model) -> list[str]:
    """Return sentences on the model's members, classes, test accuracy and limitations."""
    members = model.ensemble.fusion.members
    sentences = [
        f"The model {'is an ensemble of' if len(members) > 1 else 'is'} {', '.join(members)}.",
        *describe_class_limitations(model.classes),
    ]
    if covariates := model.ensemble.covariates:
        sentences.insert(1, f"It also reads {', '.join(covariate.name for covariate in covariates)}.")
    card = read_stored_card(ModelLocation(model.ensemble.directory))
    if card is None:
        if model.ensemble.info.synthetic:
            sentences.append("It was trained on synthetic data.")
        return sentences
    if test_scores := card.row.test:
        metric = card.row.validation.primary_metric
        value, (low, high) = test_scores.get_estimate(metric)
        sentences.append(
            f"Its test {METRIC_LABELS[metric]} is {value:.1%} "
            f"(95% confidence interval: {low:.1%} to {high:.1%})."
        )
    return list(dict.fromkeys(sentences + card.limits))


def _render_pdf(
    content: ReportContent,
    header_fields: dict[str, str],
    sections: dict[str, str],
    text_source: str,
    model_description: list[str],
) -> bytes:
    captions = map(_format_caption, content.explanations)
    document = ReportDocument(
        "".join([*header_fields.values(), *sections.values(), text_source, *model_description, *captions])
    )
    document.add_paragraph("Case report", 18, bold=True)
    for name, value in header_fields.items():
        if value:
            document.add_paragraph(f"{name}: {value}", 9, MUTED_COLOR)
    _add_prediction(document, content.prediction)
    for title, text in sections.items():
        document.add_heading(title)
        document.add_paragraph(text)
    document.add_paragraph(text_source, 7.5, MUTED_COLOR)
    _add_explanations(document, content)
    document.add_heading("About the model")
    font_notes = ["Characters shown as [U+...] are in no installed font."] if document.lacks_glyphs else []
    document.add_paragraph(" ".join(model_description + font_notes), 8.5, MUTED_COLOR)
    return bytes(document.output())


def _add_prediction(document: ReportDocument, prediction: Prediction) -> None:
    document.add_heading(f"Prediction: {prediction.label}")
    if prediction.decision_thresholds:
        document.add_paragraph(describe_decision_thresholds(prediction.decision_thresholds))
    if prediction.needs_review:
        reasons = "; ".join(REVIEW_REASON_TEXTS[reason] for reason in prediction.review_reasons)
        document.add_paragraph(f"Needs review: {reasons}.", color=ALERT_COLOR, bold=True)
    else:
        document.add_paragraph("Not flagged for review.")
    top_classes = sorted(prediction.probabilities.items(), key=lambda item: -item[1])[:MAX_PROBABILITY_BARS]
    for name, probability in top_classes:
        document.add_bar(name, probability, format_probability(probability))


def _add_explanations(document: ReportDocument, content: ReportContent) -> None:
    explanations = content.explanations
    document.add_heading(f"Explanations for {explanations[0].target}" if explanations else "Image")
    image = explanations[0].image if explanations else content.image
    black_level, white_level = content.window or (0, compute_white_level(image))
    fractions = (image.astype(np.float64) - black_level) / (white_level - black_level)
    pixels = (255 * fractions.clip(0, 1)).round().astype(np.uint8)
    caption = "The input image."
    if content.study_prediction:
        label = content.slice_prediction.label
        probability = format_probability(content.slice_prediction.probabilities[label])
        caption += f" This slice alone: {label}, {probability}."
    images = [(encode_png(pixels), caption)]
    opacity = MAX_OVERLAY_OPACITY if content.opacity is None else content.opacity
    for explanation in explanations:
        if explanation.map is not None and not explanation.is_chart:
            overlay = blend_heatmap(pixels, explanation.map, opacity)
            images.append((encode_png(overlay), _format_caption(explanation)))
    document.add_image_grid(images, content.aspect_ratio)
    if len(images) > 1:
        color_scale = colorize_heatmap(np.linspace(0, 1, 256)[None])
        document.add_legend(encode_png(color_scale), HEATMAP_LEGEND)
    for explanation in explanations:
        if explanation.is_chart:
            document.add_chart(explanation.overlay_png(), _format_caption(explanation))
