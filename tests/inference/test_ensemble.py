import shutil
import sys

import cv2
import numpy as np
import pytest
import skimage.data
from scipy import stats

import tumorboard
from tests import scans
from tests.processes import run_command
from tumorboard.data.phantoms import CLASSES, generate_example_png


def stack_probabilities(predictions):
    return np.array([list(prediction.probabilities.values()) for prediction in predictions])


@pytest.fixture
def image_paths(phantoms):
    return sorted((phantoms.parent / "images").iterdir())


@pytest.fixture
def model_copy(searched, tmp_path):
    """A model directory outside any storage, with a space in its path."""
    return shutil.copytree(searched.run_directory / "model", tmp_path / "copied model")


def test_copied_model_predicts_single_images_as_the_original_predicts_a_batch(model, model_copy, image_paths):
    copied_model = tumorboard.load(model_copy)
    actual = stack_probabilities(copied_model.predict(path) for path in image_paths[:6])
    np.testing.assert_allclose(actual, stack_probabilities(model.predict(image_paths[:6])), atol=0.01)


def test_compiled_model_predicts_and_explains_without_importing_timm_or_ray(storage_copy, image_paths):
    tumorboard.promote("first", row="mobilenet-attention", force=True, storage=storage_copy)
    program = (
        "import sys, tumorboard; "
        "print(tumorboard.load('production', sys.argv[1]).explain(sys.argv[2]).prediction.label, "
        "*{'timm', 'ray'} & sys.modules.keys())"
    )
    expected_label = tumorboard.load("production", storage_copy).predict(image_paths[0]).label
    result = run_command(sys.executable, "-c", program, storage_copy, image_paths[0])
    assert result.stdout.split() == [expected_label]


def test_float32_runtime_agrees_with_the_default_runtime(model, model_copy, image_paths, monkeypatch):
    default_probabilities = stack_probabilities(model.predict(image_paths))
    monkeypatch.setenv("TUMORBOARD_RUNTIME", "float32")
    float32_probabilities = stack_probabilities(tumorboard.load(model_copy).predict(image_paths))
    assert np.abs(float32_probabilities - default_probabilities).mean() < 0.02


def test_fields_of_a_prediction_are_consistent(model):
    prediction = model.predict(generate_example_png())
    assert prediction.entropy == pytest.approx(stats.entropy(list(prediction.probabilities.values())))
    assert prediction.label in prediction.prediction_set
    assert ("several_classes_plausible" in prediction.review_reasons) == (len(prediction.prediction_set) > 1)


def test_photographs_text_noise_and_blank_images_are_flagged_as_unfamiliar(model):
    text = cv2.putText(np.zeros((300, 300), np.uint8), "Report 12", (10, 150), 0, 1.5, 255, 3)
    noise = np.random.default_rng(0).integers(256, size=(200, 200), dtype=np.uint8)
    black, white = np.zeros_like(noise), np.full_like(noise, 255)
    images = [skimage.data.astronaut(), skimage.data.camera(), text, noise, black, white]
    for prediction in model.predict([scans.encode_png(image) for image in images]):
        assert prediction.needs_review
        assert "unfamiliar" in prediction.review_reasons


def test_scans_of_new_patients_are_rarely_flagged_as_unfamiliar(model):
    images = [scans.make_phantom_png(500 + index, CLASSES[index % 4]) for index in range(40)]
    assert sum("unfamiliar" in prediction.review_reasons for prediction in model.predict(images)) <= 3
