"""The content of the PDF case report, and what it sends to a language model."""

import tumorboard
from tests import scans
from tests.reports.examples import build_report_text
from tumorboard.data.phantoms import generate_phantom


def test_pdf_contains_every_section(searched, model, command, tmp_path):
    scan = scans.make_phantom_png(77)
    scans.write_files(tmp_path, {"scan.png": scan})
    pdf_path = tmp_path / "output/report.pdf"
    command("report", "first", tmp_path / "scan.png", "--out", pdf_path, "--storage", searched.storage)
    text = scans.extract_pdf_text(pdf_path.read_bytes())
    prediction = model.predict(scan)
    expected_texts = [
        "Research output",
        "File: scan.png",
        prediction.model,
        "Date: 20",
        f"Prediction: {prediction.label}",
        *model.classes,
        "Findings",
        "Recommendations",
        "Notes",
        "comes from a template.",
        "Grad-CAM: where",
        "Its test accuracy is",
    ]
    assert [expected for expected in expected_texts if expected not in text] == []
    assert ("Needs review" in text) == prediction.needs_review


def test_pdf_explains_the_requested_target_with_only_the_requested_method(model):
    scan = scans.make_phantom_png(77)
    label = model.predict(scan).label
    target = next(name for name in model.classes if name != label)
    text = scans.extract_pdf_text(tumorboard.report(model, scan, methods=["gradcam"], target=target))
    assert f"Prediction: {label}" in text
    assert f"Explanations for {target}" in text
    assert "SHAP" not in text
    assert "The first heatmap is strongest" not in text  # it is no evidence for the predicted class


def test_pdf_prints_other_scripts_and_markup_verbatim(model, tmp_path):
    scans.write_files(tmp_path, {"снимок.png": scans.make_phantom_png(77)})
    notes = "Όγκος 脑膜瘤 しゅよう 종양 **not bold** <b>{nb}</b>"
    text = scans.extract_pdf_text(tumorboard.report(model, tmp_path / "снимок.png", notes=notes))
    assert "снимок.png" in text
    assert notes in text


def test_openai_variables_do_not_enable_a_language_model(model, stub_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", stub_server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET-key")
    pdf = tumorboard.report(model, scans.make_phantom_png(5))
    assert "comes from a template." in scans.extract_pdf_text(pdf)
    assert stub_server.requests == []


def test_language_model_writes_the_text_without_receiving_private_data(
    model, stub_server, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "SECRET-key")
    scan_path = tmp_path / "Jane-Doe.dcm"
    scan_path.write_bytes(scans.encode_dicom(generate_phantom("glioma", 5)[0], PatientID="SECRET-7"))
    stub_server.reply = build_report_text(f"Most like {model.predict(scan_path).label}.").model_dump_json()
    pdf = tumorboard.report(
        model, scan_path, case="SECRET-case", notes="SECRET", llm_url=stub_server.url, llm_model="small"
    )
    text = scans.extract_pdf_text(pdf)
    assert "Most like" in text
    assert "written by the language model small" in text
    (request,) = stub_server.requests
    assert len(request) < 2500  # too short to hold an image
    assert "SECRET" not in request
    assert "Jane" not in request
