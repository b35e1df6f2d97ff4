"""Example values that several report tests share."""

from tumorboard.reports.report_text import ReportFacts, ReportText

# A spreadsheet would run this class name as a formula, and an unescaped page as a script.
INJECTION_CLASS_NAME = "=1+1</script><img src=x onerror=alert(1)>"
CLASSES = ("glioma_tumor", "meningioma_tumor", "no_tumor", "pituitary_tumor")
FACTS = ReportFacts(
    predicted_class="glioma_tumor",
    probability="91.5%",
    other_plausible_classes={"meningioma_tumor": "7.0%"},
    needs_review=True,
    review_reasons=["several classes are plausible"],
    strongest_evidence="the upper left part of the image",
)


def build_report_text(findings):
    """Returns a text whose other two sections are valid for FACTS."""
    return ReportText(
        findings=findings, recommendations="A reader should review the diagnosis.", notes="Research only."
    )
