"""The validation of a language model's text against the facts."""

import pytest

from tests.reports.examples import CLASSES, FACTS, build_report_text
from tumorboard.reports.report_text import validate_text

HEALTHY_CLASSES = ("notumor", "glioma")
HEALTHY_FACTS = FACTS.model_copy(update={"predicted_class": "notumor", "other_plausible_classes": {}})


def test_text_that_states_only_the_facts_is_accepted():
    text = build_report_text("The model finds a glioma (91.5%); meningioma, at 7.0%, is also plausible.")
    assert validate_text(text, FACTS, CLASSES) is None


@pytest.mark.parametrize(
    ("findings", "expected_reason"),
    [
        ("Glioma, or a pituitary tumour.", "names another class"),
        ("Glioma. There is no tumor.", "names another class"),
        ("Glioma, or a metastasis.", "names another diagnosis"),
        ("Glioma, likely a glioblastoma.", "names another diagnosis"),
        ("Glioma at 99%.", "gives a number"),
        ("A glioma of two centimetres.", "gives a number"),
        ("A grade IV glioma.", "gives a number"),
        ("Glioma is at 7.0%, and meningioma at 91.5%.", "gives a number"),
        ("There is no evidence of glioma.", "denies the predicted class"),
        ("Glioma is ruled out.", "denies the predicted class"),
        ("Meningioma is likely.", "does not name the predicted class"),
        ("Glioma. No review is needed.", "does not ask for the review"),
    ],
)
def test_text_that_departs_from_the_facts_is_rejected(findings, expected_reason):
    assert expected_reason in validate_text(build_report_text(findings), FACTS, CLASSES)


def test_negation_in_a_healthy_class_name_is_accepted():
    text = build_report_text("The model finds no tumour.")
    assert validate_text(text, HEALTHY_FACTS, HEALTHY_CLASSES) is None


def test_lesion_is_rejected_for_a_healthy_prediction():
    text = build_report_text("No tumor, but a small mass.")
    assert validate_text(text, HEALTHY_FACTS, HEALTHY_CLASSES) == "it names another diagnosis"
