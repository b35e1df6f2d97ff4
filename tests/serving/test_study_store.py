"""What the server holds for the viewer, and how it describes a study."""

from types import SimpleNamespace

import numpy as np
import pytest

from tumorboard.inference.predictions import Prediction
from tumorboard.reports.report_text import REVIEW_REASON_EXPLANATIONS, REVIEW_REASON_TEXTS
from tumorboard.serving.messages import ModelStatus
from tumorboard.serving.study_images import Series, SliceImage, StudyImages
from tumorboard.serving.study_store import StudyNotFoundError, StudyStore
from tumorboard.serving.study_view import Study, find_key_slice_index

BACKEND = SimpleNamespace(status=ModelStatus("stub", model_info={}, card=None, reload_error=None))


def create_prediction(unfamiliarity=0.5, **probabilities):
    return Prediction(
        path=None,
        model="stub",
        label=max(probabilities, key=probabilities.get),
        probabilities=probabilities,
        entropy=0,
        disagreement=0,
        unfamiliarity=unfamiliarity,
        prediction_set=[],
        needs_review=False,
        review_reasons=[],
    )


def create_study(**probabilities):
    """Returns a study of one image that takes about 100,000 bytes."""
    noise = np.random.default_rng(0).integers(256, size=(100, 1000, 1), dtype=np.uint8)
    images = StudyImages((Series("T1", 255, (SliceImage.from_pixels(noise, 0),)),))
    prediction = create_prediction(**probabilities)
    return Study(images, prediction, [prediction])


def test_least_recently_used_study_is_evicted():
    store, study = StudyStore(BACKEND, max_bytes=250_000), create_study(glioma=1)
    first_id, second_id = store.add_study(study).id, store.add_study(study).id
    store.get_study(first_id)
    third_id = store.add_study(study).id
    assert store.get_study(first_id) == store.get_study(third_id) == study
    with pytest.raises(StudyNotFoundError):
        store.get_study(second_id)


@pytest.mark.parametrize(("other_class", "is_expected"), [("meningioma", True), ("no_tumor", False)])
def test_model_without_a_healthy_class_says_so(other_class, is_expected):
    view = StudyStore(BACKEND, max_bytes=1).add_study(create_study(glioma=0.6, **{other_class: 0.4}))
    assert any("a healthy scan is still assigned" in text for text in view.limitations) == is_expected


def test_key_slice_has_the_strongest_tumor_evidence():
    slices = [
        create_prediction(glioma=0.95, meningioma=0.05, no_tumor=0, unfamiliarity=9),
        create_prediction(glioma=0, meningioma=0, no_tumor=1),
        create_prediction(glioma=0.8, meningioma=0.1, no_tumor=0.1),
        create_prediction(glioma=0.2, meningioma=0.7, no_tumor=0.1),
    ]
    assert find_key_slice_index(None, slices) == 2
    assert find_key_slice_index(create_prediction(no_tumor=1), slices) == 2
    assert find_key_slice_index(create_prediction(meningioma=1), slices) == 3


def test_every_review_reason_has_an_explanation():
    assert REVIEW_REASON_EXPLANATIONS.keys() == REVIEW_REASON_TEXTS.keys()
