"""The page of example explanations: a few correctly classified images of each class, and some errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tumorboard.data.batch_decoding import DecodedSlice
from tumorboard.data.preprocessing import convert_channels, scale_to_uint8, threshold_mask
from tumorboard.explain.default_method import ExplanationScores
from tumorboard.explain.explanation import Explanation, overlay_heatmap
from tumorboard.inference.predictions import Prediction
from tumorboard.reports.audit_report import encode_preview
from tumorboard.reports.templating import load_template

MAX_EXAMPLES_PER_CLASS = 3
MAX_ERROR_EXAMPLES = 8
MASK_OUTLINE_COLOR = (0, 255, 0)


@dataclass(frozen=True)
class _GalleryExample:
    label: str
    prediction: Prediction
    previews: list[tuple[str, str]]  # each image's caption and base64 JPEG


class Gallery:
    """Collects examples while a model's explanations are scored."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._correct_by_class: dict[str, list[_GalleryExample]] = {}
        self._errors: list[_GalleryExample] = []

    def add_example(self, label: str, decoded: DecodedSlice, explanations: Sequence[Explanation]) -> None:
        """Add an image whose true class is `label`, unless its section is already full."""
        prediction = explanations[0].prediction
        if prediction.label == label:
            examples, max_count = self._correct_by_class.setdefault(label, []), MAX_EXAMPLES_PER_CLASS
        else:
            examples, max_count = self._errors, MAX_ERROR_EXAMPLES
        if len(examples) >= max_count:
            return
        scan_caption = "scan" if decoded.mask is None else "scan and mask"
        previews = [(scan_caption, encode_preview(_draw_mask_outline(decoded)))]
        previews += [
            (explanation.method, encode_preview(overlay_heatmap(explanation.image, explanation.map)))
            for explanation in explanations
            if explanation.map is not None
        ]
        examples.append(_GalleryExample(label, prediction, previews))

    def render_page(self, scores: ExplanationScores) -> str:
        """Return a self-contained HTML page with the table of `scores` and the examples."""
        sections = [*sorted(self._correct_by_class.items()), ("Errors", self._errors)]
        template = load_template("gallery.html")
        return template.render(model_name=self._model_name, explanation_scores=scores, sections=sections)


def _draw_mask_outline(decoded: DecodedSlice) -> np.ndarray:
    """Return the image as uint8 RGB, with the outline of its mask if it has one."""
    image = convert_channels(scale_to_uint8(decoded.image), 3).copy()
    if decoded.mask is not None:
        mask = threshold_mask(decoded.mask).astype(np.uint8)
        contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(image, contours, -1, MASK_OUTLINE_COLOR, max(len(image) // 160, 1))
    return image
