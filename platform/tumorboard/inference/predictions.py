"""The results that users receive: a `Prediction` for an image, and a `StudyPrediction` for several slices.

The field names are public: they are the attributes in Python and the keys in JSON and HTTP responses. A class
docstring here would become part of the server's OpenAPI schema.
"""

from pydantic import BaseModel

from tumorboard.fusion.decision_thresholds import format_threshold


class Prediction(BaseModel, frozen=True):
    path: str | None  # None for an image that was passed as bytes
    slice: int | None = None  # the slice number; None for a 2D image
    model: str
    label: str
    probabilities: dict[str, float]  # by class name
    # By class name; `label` has the highest ratio of probability to threshold. None without class weights.
    decision_thresholds: dict[str, float] | None = None
    entropy: float  # of `probabilities`, in nats
    disagreement: float  # the Jensen-Shannon divergence of the members, in nats
    unfamiliarity: float | None  # the out-of-distribution score; above 1, it is unlike the training images
    prediction_set: list[str]  # the plausible classes, most probable first
    needs_review: bool
    review_reasons: list[str]
    sequences: list[str] = []  # the model's MRI sequences that were recognized in the input
    missing_sequences: list[str] = []  # those that the input lacks, as some training studies did

    def describe_decision(self) -> str:
        """Return a phrase with the decision threshold if `label` is not the most probable class, else ""."""
        top_class, top_probability = max(self.probabilities.items(), key=lambda item: item[1])
        if not self.decision_thresholds or self.probabilities[self.label] == top_probability:
            return ""
        return (
            f"decision threshold {format_threshold(self.decision_thresholds[self.label])}; "
            f"{top_class} is more probable, at {top_probability:.1%}"
        )

    def list_predictions(self) -> list[tuple[Prediction, str]]:
        """Return this prediction with an empty caption, in the form of `StudyPrediction.list_predictions`."""
        return [(self, "")]


class StudyPrediction(BaseModel, frozen=True):
    path: str | None
    study: Prediction | None  # None unless the model was trained on labels of whole studies
    slices: list[Prediction]

    def list_predictions(self) -> list[tuple[Prediction, str]]:
        """Return each slice's prediction and then the study's, with a caption such as "slice 3"."""
        predictions = [(prediction, f"slice {prediction.slice}") for prediction in self.slices]
        if self.study:
            predictions.append((self.study, "study"))
        return predictions


PredictionResult = Prediction | StudyPrediction
