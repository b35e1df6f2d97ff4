"""A case report's facts, its template text, and the validation of a language model's text."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import ConfigDict, Field

from tumorboard.data.class_names import is_healthy_class
from tumorboard.inference.predictions import Prediction
from tumorboard.settings import Settings

MAX_SECTION_LENGTH = 1500  # characters
REVIEW_REASON_TEXTS = {
    "unfamiliar": "the image is unlike the training images",
    "low_probability": "the probability is low for this class",
    "several_classes_plausible": "several classes are plausible",
    "uncertain": "the model is less confident than usual",
    "members_disagree": "the model's members disagree",
    "single_slice": "the model was validated on whole studies, but the input is a single slice",
    "missing_sequences": "the study lacks a sequence that the model was trained with",
    "other_plane": "the slices are in a plane that the model was not trained on",
    "missing_covariates": "a clinical value that the model was trained with was not given",
}
# The same reasons for a reader who does not know how the model works.
REVIEW_REASON_EXPLANATIONS = {
    "unfamiliar": (
        "This image is unlike those that the model learned from, so its probabilities may mean nothing. It "
        "may be another sequence, plane, scanner or disease."
    ),
    "low_probability": "The probability is lower than it was for almost all true cases of this class.",
    "several_classes_plausible": "More than one class fits this image, and the model cannot rule them out.",
    "uncertain": "The model is less sure than usual. Its errors are more frequent in such cases.",
    "members_disagree": "The networks that make up the model chose different classes.",
    "single_slice": "The model was validated on whole studies, and one slice may not show the finding.",
    "missing_sequences": "The study lacks an MRI sequence that the model uses, so it may be less accurate.",
    "other_plane": "The model did not learn from this plane, so its probabilities may mean nothing.",
    "missing_covariates": "A clinical value that the model uses was not given, so it may be less accurate.",
}
NO_HEALTHY_CLASS_LIMITATION = (
    "No class is named as healthy, so a healthy scan is still assigned one of the classes."
)

# A text may use a diagnosis only if the facts do, and never a number word, a size or a grade.
DIAGNOSIS_PATTERN = re.compile(
    r"\b(\w+(?:omas?|omata|itis|osis|oses|pathy)|metasta\w+|cancer\w*|malignan\w+|benign|abscess\w*|cysts?|strokes?"
    r"|infarct\w*|isch\w+mi\w+|h\w?emorrhag\w+|bleed\w*|aneurysms?|o?edema|hydrocephalus|atrophy|epilep\w+|dementia"
    r"|alzheimer\w*|parkinson\w*|infections?|fractures?|pituitary|healthy|normal|unremarkable)\b"
)
NOT_A_DIAGNOSIS_PATTERN = re.compile(r"(di|pro)a?gnos[ie]s")  # these words only end like one
NUMBER_WORD_PATTERN = re.compile(
    r"\b(zero|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|hundred|half|[cm]m|(?:centi|milli)met\w+|(?:grade|stage) (?:[iv]+|one)|(?:high|low) grade)\b"
)
NEGATION_PATTERN = (
    r"\b(no|not|non|without|negative for|rule[sd]? out|excludes?|absence of|free of|unlikely|unnecessary)\b"
)
NUMBER_PATTERN = r"\d+(?:[.,]\d+)?"
LESION_PATTERN = r"\b(tumors?|mass(es)?|lesions?|neoplasms?)\b"
# Validation replaces each plausible class's name with one private-use character, so that the words of a name
# such as `no tumor` match no other pattern. The predicted class gets the first character.
PREDICTED_CLASS_TOKEN = "\ue000"
CLASS_TOKEN_PATTERN = "[\ue000-\uf8ff]"


class ReportFacts(Settings):
    """Everything that is sent to a language model. The field names are part of its prompt."""

    predicted_class: str
    probability: str  # formatted, such as `91.5%`
    other_plausible_classes: dict[str, str]  # the rest of the prediction set, with formatted probabilities
    needs_review: bool
    review_reasons: list[str]
    strongest_evidence: str | None  # the location of the heatmap's peak, in words

    @classmethod
    def from_prediction(cls, prediction: Prediction, heatmap: np.ndarray | None) -> Self:
        """Collect the facts of `prediction` and of its first [height, width] `heatmap`, if it has one."""
        probabilities = {
            name: format_probability(prediction.probabilities[name]) for name in prediction.prediction_set
        }
        return cls(
            predicted_class=prediction.label,
            probability=probabilities.pop(prediction.label),
            other_plausible_classes=probabilities,
            needs_review=prediction.needs_review,
            review_reasons=[REVIEW_REASON_TEXTS[reason] for reason in prediction.review_reasons],
            strongest_evidence=None if heatmap is None or not heatmap.any() else _describe_peak(heatmap),
        )


class ReportText(Settings):
    """The three text sections of a case report."""

    model_config = ConfigDict(extra="ignore", str_strip_whitespace=True)

    findings: str = Field(min_length=1, max_length=MAX_SECTION_LENGTH)
    recommendations: str = Field(min_length=1, max_length=MAX_SECTION_LENGTH)
    notes: str = Field(min_length=1, max_length=MAX_SECTION_LENGTH)


def format_probability(probability: float) -> str:
    """Format `probability` as a percentage that never rounds to 0% or 100%, which would claim certainty."""
    if probability > 0.999:
        return "over 99.9%"
    return "under 0.1%" if probability < 0.001 else f"{probability:.1%}"


def describe_class_limitations(classes: Sequence[str]) -> list[str]:
    """Return sentences on what a model that has only `classes` cannot recognize."""
    sentences = [f"The model knows only {', '.join(classes)}. Any other finding still gets one of these."]
    return sentences if any(map(is_healthy_class, classes)) else [NO_HEALTHY_CLASS_LIMITATION, *sentences]


def build_template_text(facts: ReportFacts) -> ReportText:
    """Write the report's text from fixed sentences."""
    findings = f"The model predicts {facts.predicted_class}, with a probability of {facts.probability}."
    if facts.other_plausible_classes:
        others = (f"{name} ({probability})" for name, probability in facts.other_plausible_classes.items())
        findings += f" Also plausible: {', '.join(others)}."
    if facts.strongest_evidence:
        findings += f" The first heatmap is strongest in {facts.strongest_evidence}."
    if facts.needs_review:
        reasons = "; ".join(facts.review_reasons)
        recommendations = f"Have a qualified reader review this case before any use: {reasons}."
    else:
        recommendations = (
            "The model did not flag this case for review, but it can still be wrong. A qualified reader must "
            "make the decision."
        )
    return ReportText(
        findings=findings[:MAX_SECTION_LENGTH],
        recommendations=recommendations,
        notes=(
            "The model can predict only the classes that it was trained on. A heatmap shows which regions "
            "the model used, and those are not necessarily a lesion."
        ),
    )


def validate_text(report_text: ReportText, facts: ReportFacts, classes: Sequence[str]) -> str | None:
    """Return why a language model's text must be discarded, or None if it says only what `facts` do.

    `classes` holds all of the model's classes. The checks read English only, and reject in case of doubt.
    """
    plausible_classes = [facts.predicted_class, *facts.other_plausible_classes]
    text = _normalize_text(" ".join(report_text.model_dump().values()))
    text = re.sub(CLASS_TOKEN_PATTERN, " ", text)
    for name in sorted(classes, key=len, reverse=True):  # `no tumor` must be replaced before `tumor`
        pattern = _build_class_pattern(name)
        if name in plausible_classes:
            text = re.sub(pattern, chr(ord(PREDICTED_CLASS_TOKEN) + plausible_classes.index(name)), text)
        elif re.search(pattern, text):
            return "it names another class"
    if re.findall(CLASS_TOKEN_PATTERN, text)[:1] != [PREDICTED_CLASS_TOKEN]:
        return "it does not name the predicted class first"
    is_healthy = is_healthy_class(facts.predicted_class)
    prediction_pattern = PREDICTED_CLASS_TOKEN if is_healthy else f"{PREDICTED_CLASS_TOKEN}|{LESION_PATTERN}"
    if _is_negated(prediction_pattern, text):
        return "it denies the predicted class"
    if _has_unsupported_diagnosis(text, facts) or (is_healthy and re.search(LESION_PATTERN, text)):
        return "it names another diagnosis"
    if _has_unsupported_number(text, facts):
        return "it gives a number, size or grade that is not among the facts"
    if facts.needs_review and ("review" not in text or _is_negated("review", text)):
        return "it does not ask for the review that the case needs"
    return None


def _has_unsupported_diagnosis(text: str, facts: ReportFacts) -> bool:
    facts_text = _normalize_text(facts.model_dump_json())
    return any(
        word not in facts_text and not NOT_A_DIAGNOSIS_PATTERN.fullmatch(word)
        for word in DIAGNOSIS_PATTERN.findall(text)
    )


def _has_unsupported_number(text: str, facts: ReportFacts) -> bool:
    """Return whether `text` has a number other than the probability of the class token that precedes it."""
    probabilities = [facts.probability, *facts.other_plausible_classes.values()]
    class_index = 0
    for token, number in re.findall(f"({CLASS_TOKEN_PATTERN})|({NUMBER_PATTERN})", text):
        if token:
            class_index = ord(token) - ord(PREDICTED_CLASS_TOKEN)
        elif number not in re.findall(NUMBER_PATTERN, probabilities[class_index]):
            return True
    return bool(NUMBER_WORD_PATTERN.search(text))


def _is_negated(pattern: str, text: str) -> bool:
    """Return whether a negation stands shortly before or after a match of `pattern`, in the same clause."""
    negated_before = rf"{NEGATION_PATTERN}[^.;,]{{0,40}}({pattern})"
    negated_after = rf"({pattern})[^.;,]{{0,20}}{NEGATION_PATTERN}"
    return bool(re.search(f"{negated_before}|{negated_after}", text))


def _normalize_text(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"[\s_-]+", " ", folded).replace("tumour", "tumor")


def _build_class_pattern(name: str) -> str:
    """Match a class name with any spacing and an optional plural. `glioma_tumor` matches as `glioma`."""
    stem = _normalize_text(name)
    if not is_healthy_class(name):
        stem = re.sub(r"(?<=\w) ?tumors?$", "", stem)
    # Scripts such as Chinese have no spaces, and so no word boundaries.
    start = r"\b" if stem.isascii() and stem[:1].isalnum() else ""
    end = r"\b" if stem.isascii() and stem[-1:].isalnum() else ""
    letters = " ?".join(map(re.escape, stem.replace(" ", "")))
    return f"{start}{letters}s?{end}"


def _describe_peak(heatmap: np.ndarray) -> str:
    """Name the cell of a 3 by 3 grid that contains the peak of `heatmap`."""
    height, width = heatmap.shape
    row, column = np.unravel_index(heatmap.argmax(), heatmap.shape)
    vertical = ("upper", "", "lower")[3 * row // height]
    horizontal = ("left", "", "right")[3 * column // width]
    location = f"{vertical} {horizontal}".strip() or "central"
    return f"the {location} part of the image"
