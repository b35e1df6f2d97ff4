"""The measured quality of a model's explanation methods, and the selection of its default method."""

from typing import ClassVar

from tumorboard.settings import Settings
from tumorboard.storage.path import StoragePath

EXPLANATION_SCORES_FILE = "explanations.json"


class MethodScores(Settings):
    """One method's scores on validation images. The field names are stored in explanations.json."""

    name: str
    images: int  # the number of images behind `deletion` and `insertion`
    deletion: float  # the predicted class's mean probability with the map's strongest pixels blurred
    insertion: float  # the same with all other pixels blurred
    masked_images: int  # the number of images behind `pointing` and `iou`
    pointing: float | None  # the fraction of images on which the map's peak lies in the mask
    iou: float | None
    seconds: float  # for one image and one fold
    taught_by_masks: bool = False  # whether the method shows attention that was trained with masks

    def format_cells(self) -> list[str]:
        """Return one table cell for each of `ExplanationScores.HEADINGS`."""
        return [
            f"{self.name} (trained with masks)" if self.taught_by_masks else self.name,
            str(self.images),
            f"{self.deletion:.3f}",
            f"{self.insertion:.3f}",
            str(self.masked_images),
            *("-" if fraction is None else f"{fraction:.1%}" for fraction in (self.pointing, self.iou)),
            f"{self.seconds:.2f}",
        ]


class ExplanationScores(Settings):
    """The content of explanations.json."""

    HEADINGS: ClassVar = (
        "method",
        "images",
        "deletion",
        "insertion",
        "with masks",
        "pointing",
        "IoU",
        "seconds",
    )

    default: str  # the method to use when none is requested
    reason: str  # why it was selected, as a clause that follows a colon
    methods: list[MethodScores]  # includes the baselines `centre` and `random`


def read_explanation_scores(model_directory: StoragePath) -> ExplanationScores | None:
    """Read the model's explanation scores, or return None if they have not been measured."""
    if not model_directory.exists(EXPLANATION_SCORES_FILE):
        return None
    return ExplanationScores.model_validate(model_directory.read_json(EXPLANATION_SCORES_FILE))


def select_default_method(method_scores: list[MethodScores], cheap_methods: list[str]) -> ExplanationScores:
    """Select the one of `cheap_methods` that localizes best, among those that beat `random` on deletion.

    Without masks, the lowest deletion score wins. If no method beats `random`, the first one is selected.
    """
    random_deletion = next(scores.deletion for scores in method_scores if scores.name == "random")
    faithful = [
        scores
        for scores in method_scores
        if scores.name in cheap_methods and scores.deletion < random_deletion
    ]
    if not faithful:
        reason = "it is the fallback, because no fast method has a better deletion score than a random map."
        return ExplanationScores(default=cheap_methods[0], reason=reason, methods=method_scores)
    best = max(faithful, key=lambda scores: (scores.pointing or 0, scores.iou or 0, -scores.deletion))
    criterion = (
        "has the best deletion score (there are no masks to compare with)"
        if best.pointing is None
        else "matches the masks best"
    )
    reason = f"it {criterion} among the fast methods whose deletion score is better than a random map's."
    return ExplanationScores(default=best.name, reason=reason, methods=method_scores)
