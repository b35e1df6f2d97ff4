import json

import cv2
import numpy as np
import pandas as pd
import pytest

import tumorboard
from tests import scans
from tumorboard.data.phantoms import CLASSES, generate_phantom


def generate_pixels(label, patient):
    return generate_phantom(label, patient)[0]


@pytest.fixture
def binary_files(tmp_path):
    """Writes 12 scans to the class directories `yes` and `no` in `tmp_path`, and returns them by path."""
    files = {}
    for index in range(12):
        label = CLASSES[index % 4]
        directory = "no" if label == "no_tumor" else "yes"
        files[f"{directory}/{index}.png"] = scans.make_phantom_png(200 + index, label)
    scans.write_files(tmp_path, files)
    return files


def test_unseen_part_of_the_training_data_is_the_test_set(storage_copy, phantoms, command):
    winner = tumorboard.leaderboard(storage=storage_copy)[0]
    result = json.loads(command("evaluate", "first", phantoms, "--json", "--storage", storage_copy))
    assert (result["copies"], result["unseen"]["images"], result["all"]["images"]) == (64, 16, 80)
    assert result["unseen"]["log_loss"] == pytest.approx(winner.test.log_loss, abs=1e-4)
    assert [path.parent.name for path in storage_copy.glob("@scored/*/*")] == [winner.test_set]


def test_transformed_training_images_are_excluded_with_their_patients(searched, tmp_path, command):
    transforms = [np.fliplr, np.rot90, lambda image: cv2.resize(image, (300, 300)), lambda image: image // 2]
    duplicates = [
        (patient, label, transform(generate_pixels(label, patient)))
        for patient, label, transform in zip(range(4, 8), CLASSES, transforms, strict=True)
    ]
    new_image_of_a_training_patient = (4, "glioma", generate_pixels("glioma", 900))
    new_patients = [
        (patient, CLASSES[patient % 4], generate_pixels(CLASSES[patient % 4], patient))
        for patient in range(100, 112)
    ]
    table = []
    for index, (patient, label, pixels) in enumerate(
        [*duplicates, new_image_of_a_training_patient, *new_patients]
    ):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), pixels)
        table.append({"path": f"{index}.jpg", "label": label.title(), "patient": f"other-{patient}"})
    pd.DataFrame(table).to_csv(tmp_path / "labels.csv", index=False)
    lines = command("evaluate", searched.run_directory / "model", tmp_path / "labels.csv").splitlines()
    assert lines[0].startswith("Accuracy on the 12 images from patients that first@")
    assert lines[1].startswith("4 of 17 images are copies")
    assert "5 are left out" in lines[2]


def test_unknown_class_is_rejected_with_the_setting_that_maps_it(searched, binary_files, tmp_path):
    with pytest.raises(tumorboard.TumorboardError, match=r"matches none of the model's.*data\.classes\."):
        tumorboard.evaluate(searched.run_directory / "model", tmp_path)


def test_overlapping_class_mappings_are_rejected(searched, binary_files, tmp_path):
    settings = {"data.classes.no": "no_tumor+glioma", "data.classes.yes": "glioma+meningioma"}
    with pytest.raises(tumorboard.TumorboardError, match="shares one of the model's classes"):
        tumorboard.evaluate(searched.run_directory / "model", tmp_path, settings=settings)


def test_class_mapped_to_several_model_classes_sums_their_probabilities(
    searched, model, binary_files, tmp_path
):
    settings = {"data.classes.no": "no_tumor", "data.classes.yes": "glioma+meningioma+pituitary"}
    scores = tumorboard.evaluate(searched.run_directory / "model", tmp_path, settings=settings).unseen
    predictions = model.predict(list(binary_files.values()))
    healthy_probability = np.array([prediction.probabilities["no_tumor"] for prediction in predictions])
    is_healthy = [path.startswith("no/") for path in binary_files]
    expected_loss = -np.log(np.where(is_healthy, healthy_probability, 1 - healthy_probability)).mean()
    assert scores.log_loss == pytest.approx(expected_loss, abs=1e-3)
    assert [class_scores.images for class_scores in scores.by_class.values()] == [9, 3]
