import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

import tumorboard
from tumorboard.data.phantoms import CLASSES, generate_example_png
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.protocol import OutOfFoldData
from tumorboard.inference.model_directory import read_model, save_model
from tumorboard.storage.path import StoragePath

MEMBERS = ("mobilenet-attention", "mobilenet-knn", "tuned")  # of the `searched` run


def fit_fusion(method_name):
    """Fit a fusion with class weights to simulated outputs of MEMBERS, the last of which is noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(len(CLASSES), size=300)
    signal = np.eye(len(CLASSES))[labels][:, None] * np.array([1.5, 1.5, 0])[:, None]
    probabilities = softmax(rng.normal(size=signal.shape) + signal, axis=-1)
    data = OutOfFoldData(MEMBERS, probabilities, labels, np.arange(len(labels)) % 3)
    method = FUSION_METHODS[method_name](data, "log_loss")
    return replace(method.fit(method.get_initial_parameters()), class_weights=(1.0, 2.0, 1.0, 0.5))


@pytest.fixture
def save_with_fusion(searched, model, tmp_path):
    """Saves the run's members in `tmp_path` with a new fusion, and returns the model's info and fusion."""

    def save_with_fusion(method_name):
        fusion = fit_fusion(method_name)
        info = model.ensemble.info.model_copy(update={"member_powers": (1.0,) * len(fusion.members)})
        run_directory = StoragePath.from_location(searched.run_directory)
        save_model(StoragePath.from_location(tmp_path), info, fusion, run_directory)
        return info, fusion

    return save_with_fusion


@pytest.fixture
def model_copy(searched, tmp_path):
    return shutil.copytree(searched.run_directory / "model", tmp_path / "model")


@pytest.mark.parametrize("method_name", FUSION_METHODS)
def test_saved_model_is_read_back_unchanged(method_name, save_with_fusion, tmp_path):
    expected = save_with_fusion(method_name)
    assert read_model(StoragePath.from_location(tmp_path)) == expected


@pytest.mark.parametrize("method_name", ["soft-vote", "lightgbm"])
def test_saved_model_with_a_linear_or_tree_rule_can_be_explained(method_name, save_with_fusion, tmp_path):
    save_with_fusion(method_name)
    assert tumorboard.load(tmp_path).explain(generate_example_png()).map.max() == 1


def test_truncated_weights_are_rejected(model_copy):
    weights_path = min((model_copy / "backbones").iterdir())
    weights_path.write_bytes(weights_path.read_bytes()[:1000])
    with pytest.raises(tumorboard.TumorboardError, match="damaged or incomplete"):
        tumorboard.load(model_copy)


def test_newer_model_format_is_rejected(model_copy):
    (model_copy / "model.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(tumorboard.TumorboardError, match="newer tumorboard: it has format 99"):
        tumorboard.load(model_copy)
