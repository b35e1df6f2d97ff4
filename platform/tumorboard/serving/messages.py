"""The values that pass between the HTTP routes and the replicas that hold the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic import BaseModel

from tumorboard.data.covariates import CovariateValues
from tumorboard.explain.shapley import Shap
from tumorboard.explain.study_evidence import SequenceEvidence, SliceEvidence
from tumorboard.inference.predictions import Prediction, PredictionResult
from tumorboard.serving.study_images import SliceImage, StudyImages


@dataclass(frozen=True)
class Upload:
    """One file of a multipart request. `covariates` and `series` are equal for all files of a request."""

    filename: str | None
    content: bytes
    covariates: CovariateValues = field(default_factory=dict)
    series: Sequence[str] | None = None  # As in `Model.predict`.


@dataclass(frozen=True)
class ExplainRequest:
    """The parameters of `POST /explain`. `None` selects the default."""

    method: str | None
    target: str | None
    slice_index: int | None
    sample_count: int | None
    seed: int


@dataclass(frozen=True)
class ExplainStudyRequest:
    """The parameters of `POST /explain/study`. `None` selects the default."""

    method: str | None
    target: str | None
    top_count: int
    sample_count: int | None
    seed: int


@dataclass(frozen=True)
class ReportRequest:
    """The parameters of `POST /report`."""

    methods: Sequence[str]
    slice_index: int | None
    case_id: str
    notes: str
    target: str | None = None
    as_dicom: bool = False  # Whether to return a zip of DICOM files instead of the PDF.


@dataclass(frozen=True)
class SliceRequest:
    """A slice of an open study to explain. Only the model of its `prediction` may do so."""

    image: SliceImage
    prediction: Prediction
    method: str | None
    target: str
    covariates: CovariateValues = field(default_factory=dict)


@dataclass(frozen=True)
class SliceReportRequest:
    """A slice as the viewer displays it. Without a method in `slice_request`, the report has no overlay."""

    slice_request: SliceRequest
    study_prediction: Prediction | None
    file_name: str | None
    series_name: str
    window: tuple[float, float]
    opacity: float | None
    case_id: str
    notes: str


@dataclass(frozen=True)
class ErrorResponse:
    """An HTTP error that a replica returns instead of raising.

    Ray would log a raised exception, and `detail` can contain the name of an uploaded file.
    """

    detail: str
    status_code: int = 422


@dataclass(frozen=True)
class CaseResult:
    """The prediction for one image, volume or study, with the data that the prediction log needs."""

    result: PredictionResult
    input_sha256: str
    skipped_file_notes: tuple[str, ...] = ()  # Describes the request's files that were skipped.
    images: StudyImages | None = None  # Anonymized. Set only if `keep_images` is on and review is needed.
    patient_pseudonym: str = ""  # Set only with `images`.


@dataclass(frozen=True)
class ModelStatus:
    """A predictor's description of the model that it serves."""

    name: str
    model_info: dict[str, Any]  # The body of `GET /model`.
    card: dict[str, Any] | None
    reload_error: str | None  # Set while the alias points at a model that failed to load.


class ExplainedPrediction(Prediction, frozen=True):
    """A prediction with its explanation. `image_png`, `overlay_png` and `map_npy` are base64-encoded."""

    method: str
    target: str
    caption: str
    notes: list[str]
    taught_by_masks: bool  # Whether the map comes from attention that tumor masks supervised.
    shap: Shap | None
    image_png: str
    overlay_png: str
    map_npy: str | None


class ExplainedStudy(Prediction, frozen=True):
    """A study's prediction, with the strongest evidence first. `overview_png` is base64-encoded."""

    target: str
    ranked_slices: list[SliceEvidence]
    ranked_sequences: list[SequenceEvidence]
    maps: list[ExplainedPrediction]
    overview_png: str


class Overlay(BaseModel):
    """One slice's explanation. `png` is base64-encoded: a chart, or else a heatmap to draw on the slice."""

    method: str
    target: str
    caption: str
    notes: list[str]
    is_chart: bool
    png: str


class InferenceBackend(Protocol):
    """The interface through which the routes reach the model, so that they do not depend on Ray."""

    @property
    def status(self) -> ModelStatus:
        """The most recently polled status. Reading it never waits for a replica."""

    @property
    def is_ready(self) -> bool:
        """Whether a predictor has responded recently."""

    async def predict(self, uploads: list[Upload]) -> list[CaseResult] | ErrorResponse:
        """Classify each case in `uploads`."""

    async def explain(
        self, uploads: list[Upload], request: ExplainRequest
    ) -> tuple[CaseResult, ExplainedPrediction] | ErrorResponse:
        """Classify and explain the single case in `uploads`."""

    async def explain_study(
        self, uploads: list[Upload], request: ExplainStudyRequest
    ) -> tuple[CaseResult, ExplainedStudy] | ErrorResponse:
        """Classify the single study in `uploads`, and rank its slices and sequences."""

    async def create_report(
        self, uploads: list[Upload], request: ReportRequest
    ) -> tuple[CaseResult, bytes] | ErrorResponse:
        """Classify the single case in `uploads` and render its report as a PDF."""

    async def open_cases(self, uploads: list[Upload]) -> list[tuple[CaseResult, StudyImages]] | ErrorResponse:
        """Classify each case in `uploads`, and return its pixels too."""

    async def create_overlay(self, request: SliceRequest) -> Overlay | ErrorResponse:
        """Explain one slice of an open study."""

    async def create_slice_report(self, request: SliceReportRequest) -> bytes | ErrorResponse:
        """Render the report of one slice of an open study as a PDF."""


def find_max_uncertainty_index(predictions: Sequence[Prediction]) -> int:
    """Return the index of the prediction with the highest entropy, preferring those that need review."""
    return max(
        range(len(predictions)),
        key=lambda index: (predictions[index].needs_review, predictions[index].entropy),
    )
