"""Decision thresholds and the single-slice flag, on a stored model whose fusion is edited."""

import json

import numpy as np
import pytest

import tumorboard
from tests import scans
from tests.runs.test_format2 import restore_storage
from tumorboard.fusion.decision_thresholds import compute_decision_thresholds, format_threshold

STUDY_RULE = {"share": 0.15, "scales": [0.5] * 4, "biases": [0] * 4}


@pytest.fixture
def create_model(tmp_path, monkeypatch):
    """Returns a function that writes the stored `linear` row with other fusion fields."""
    monkeypatch.setenv("TUMORBOARD_RUNTIME", "float32")
    storage = restore_storage(tmp_path / "runs")

    def promote_with_fusion(**fusion_fields):
        path = storage / "released/rows/linear/model.json"
        content = json.loads(path.read_text())
        path.write_text(json.dumps(content | {"fusion": content["fusion"] | fusion_fields}))
        tumorboard.promote("released", row="linear", force=True, storage=storage)
        return tumorboard.load("production", storage)

    return promote_with_fusion


def test_threshold_is_shown_where_the_label_is_not_the_most_probable_class(create_model, command, tmp_path):
    image_path = tmp_path / "scan.png"
    image_path.write_bytes(scans.make_phantom_png(100, "no_tumor"))
    model = create_model(class_weights=[333_333, 1, 1, 1])
    prediction = model.predict(image_path)
    assert prediction.label == "glioma" != max(prediction.probabilities, key=prediction.probabilities.get)
    assert prediction.decision_thresholds["glioma"] == pytest.approx(1e-6)
    flags = ["--storage", tmp_path / "runs"]
    assert "(decision threshold 0.0001%; no_tumor is" in command("predict", "production", image_path, *flags)
    card = json.loads(command("card", "production", "--json", *flags))
    assert card["decision_thresholds"] == prediction.decision_thresholds
    report = scans.extract_pdf_text(tumorboard.report(model, image_path, methods=["canny"]))
    for text in (command("card", "production", *flags), report):
        assert "thresholds are: glioma 0.0001%, meningioma 33.3%" in " ".join(text.split())


def test_study_model_flags_a_single_slice_but_not_the_slices_of_a_study(create_model):
    model = create_model(study_rule=STUDY_RULE)
    slices = scans.generate_study("glioma", 2)[0]
    image, volume = scans.encode_png(slices[5]), scans.encode_nifti(slices)
    for prediction in (model.predict(image), model.explain(image, "canny").prediction):
        assert prediction.needs_review
        assert "single_slice" in prediction.review_reasons
        assert prediction.decision_thresholds is None
    assert "single slice" in " ".join(
        scans.extract_pdf_text(tumorboard.report(model, image, methods=["canny"])).split()
    )
    result = model.predict(volume)
    for prediction in (result.study, *result.slices, model.explain(volume, "canny", slice=0).prediction):
        assert "single_slice" not in prediction.review_reasons


@pytest.mark.parametrize("class_count", [2, 5])
def test_thresholds_give_the_same_decisions_as_the_class_weights(class_count):
    rng = np.random.default_rng(0)
    weights, probabilities = rng.uniform(0.2, 5, class_count), rng.dirichlet(np.ones(class_count), 500)
    thresholds = compute_decision_thresholds("abcde"[:class_count], weights.tolist())
    ratios = probabilities / list(thresholds.values())
    assert (ratios.argmax(1) == (probabilities * weights).argmax(1)).all()
    assert (ratios.max(1) >= 1).all()


@pytest.mark.parametrize(("threshold", "expected"), [(0.2, "20.0%"), (3e-5, "0.003%"), (0.99997, "99.997%")])
def test_threshold_is_never_rounded_to_zero_or_one(threshold, expected):
    assert format_threshold(threshold) == expected
