"""A classified study, and its description for the viewer. The pydantic classes are public in the schema."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from pydantic import BaseModel

from tumorboard.data.class_names import is_healthy_class
from tumorboard.data.covariates import CovariateValues
from tumorboard.fusion.decision_thresholds import describe_decision_thresholds
from tumorboard.inference.predictions import Prediction
from tumorboard.reports.report_text import REVIEW_REASON_EXPLANATIONS, describe_class_limitations
from tumorboard.serving.messages import ModelStatus
from tumorboard.serving.study_images import PixelType, StudyImages

SLICE_MODEL_LIMITATION = (
    "The model classifies each slice by itself, and gives no result for the study as a whole."
)


@dataclass(frozen=True)
class Study:
    """One case's pixels and predictions."""

    images: StudyImages
    prediction: Prediction | None  # Of the image or the whole study. None if only slices are classified.
    slice_predictions: Sequence[Prediction]  # One for each of `images.slices`.
    case_id: str | None = None
    name: str | None = None  # The uploaded file's name.
    record_id: str | None = None  # The ID of its record in the prediction log.
    covariates: CovariateValues = field(default_factory=dict)  # Not stored, so a queued case has none.

    @property
    def model_name(self) -> str:
        """The model that made the predictions."""
        return self.slice_predictions[0].model


class SliceView(BaseModel):
    """One slice. `index` counts through all series, and `shape` is the height, width and channel count."""

    index: int
    shape: tuple[int, int, int]
    dtype: PixelType
    plane: str  # axial, coronal or sagittal, or empty if the file states no orientation.
    aspect_ratio: float  # A pixel's height divided by its width.
    prediction: Prediction


class SeriesView(BaseModel):
    """One series. By default, 0 is displayed as black and `white_level` as white."""

    name: str
    white_level: float
    slices: list[SliceView]


class StudyView(BaseModel):
    """A study that the server holds under `id`. `prediction` is null if only its slices are classified."""

    id: str
    name: str | None
    case_id: str | None
    model: str
    prediction: Prediction | None
    series: list[SeriesView]
    key_slice: int  # The index of the slice with the strongest evidence of a tumor.
    healthy_classes: list[str]
    reason_texts: dict[str, str]  # A plain-language explanation of each review reason.
    threshold_text: str | None  # Set if the class is chosen by decision thresholds.
    limitations: list[str]
    methods: list[str]
    fast_methods: list[str]  # Those that cost at most two predictions.
    default_method: str


def build_study_view(study_id: str, study: Study, status: ModelStatus) -> StudyView:
    """Describe `study`. The model card's limitations are included if `status` is of the study's model."""
    classes = list(study.slice_predictions[0].probabilities)
    thresholds = (study.prediction or study.slice_predictions[0]).decision_thresholds
    slice_views = iter(
        SliceView(
            index=index,
            shape=image.shape,
            dtype=image.dtype,
            plane=image.plane,
            aspect_ratio=image.aspect_ratio,
            prediction=prediction,
        )
        for index, (image, prediction) in enumerate(
            zip(study.images.slices, study.slice_predictions, strict=True)
        )
    )
    limitations = describe_class_limitations(classes)
    if study.prediction is None:
        limitations.append(SLICE_MODEL_LIMITATION)
    if status.name == study.model_name and status.card:
        limitations += status.card.get("limits", [])
    return StudyView(
        id=study_id,
        name=study.name,
        case_id=study.case_id,
        model=study.model_name,
        prediction=study.prediction,
        series=[
            SeriesView(
                name=series.name,
                white_level=series.white_level,
                slices=[next(slice_views) for _ in series.slices],
            )
            for series in study.images.series
        ],
        key_slice=find_key_slice_index(study.prediction, study.slice_predictions),
        healthy_classes=list(filter(is_healthy_class, classes)),
        reason_texts=REVIEW_REASON_EXPLANATIONS,
        threshold_text=describe_decision_thresholds(thresholds) if thresholds else None,
        limitations=list(dict.fromkeys(limitations)),
        methods=status.model_info.get("methods", []),
        fast_methods=status.model_info.get("fast_methods", []),
        default_method=status.model_info.get("default_method", ""),
    )


def find_key_slice_index(study_prediction: Prediction | None, slices: Sequence[Prediction]) -> int:
    """Return the index of the slice with the highest probability of the study's tumor class, or of any."""
    if study_prediction and not is_healthy_class(study_prediction.label):
        return max(range(len(slices)), key=lambda index: slices[index].probabilities[study_prediction.label])
    # The probabilities of unfamiliar slices, such as the blank ends of a volume, are arbitrary. If all
    # slices are unfamiliar, the more familiar half remains.
    ood_scores = [prediction.unfamiliarity or 0 for prediction in slices]
    familiar_indices = [index for index, score in enumerate(ood_scores) if score <= 1]
    candidates = familiar_indices or [
        index for index, score in enumerate(ood_scores) if score <= median(ood_scores)
    ]

    def get_tumor_probability(index: int) -> float:
        items = slices[index].probabilities.items()
        return max((probability for name, probability in items if not is_healthy_class(name)), default=0)

    return max(candidates, key=get_tumor_probability)
