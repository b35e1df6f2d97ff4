"""The model is the stored run of format 2, which has every head and every fusion."""

import json
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tumorboard
from tests import scans
from tests.runs.test_format2 import STORED_RUN_DIRECTORY, restore_storage
from tumorboard import TumorboardError
from tumorboard.data.phantoms import CLASSES
from tumorboard.export.fusion_graph import build_rule_module
from tumorboard.export.source_copy import UNUSED_LIBRARIES
from tumorboard.fusion.methods import FUSION_METHODS
from tumorboard.fusion.study_rule import StudyRule
from tumorboard.inference.model_directory import read_model
from tumorboard.models.heads.finetune import FinetunedHead
from tumorboard.storage.path import StoragePath

RUN_WITHOUT_TRAINING_LIBRARIES = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "tumorboard", "timm", "lightgbm", "ray", *{UNUSED_LIBRARIES}]))
sys.path.insert(0, ".")
runpy.run_path("predict.py", run_name="__main__")
"""


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("TUMORBOARD_RUNTIME", "float32")
    return restore_storage(tmp_path / "runs")


def update_json(path, update):
    content = json.loads(path.read_text())
    update(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("name", FUSION_METHODS)
def test_fusion_module_equals_its_rule(name):
    _, fusion = read_model(StoragePath.from_location(STORED_RUN_DIRECTORY / "rows" / name))
    shape = (500, len(fusion.members))
    probabilities = np.random.default_rng(0).dirichlet([0.3] * len(CLASSES), shape).astype(np.float32)
    actual = build_rule_module(fusion.rule)(torch.from_numpy(probabilities))
    np.testing.assert_allclose(actual, fusion.fuse_members(probabilities, fusion.members), atol=1e-5)


def test_script_prints_the_predictions_of_predict_without_torch(storage, tmp_path, command):
    model_directory = storage / "@aliases/production/models/released-80e30e59"  # LightGBM on all members
    study_rule = asdict(StudyRule(0.4, (0.5,) * 4, (0.1, 0.2, 0.0, -0.1)))
    decision_settings = {"class_weights": [1, 1, 1, 50], "study_rule": study_rule}
    update_json(model_directory / "model.json", lambda content: content["fusion"].update(decision_settings))
    update_json(
        model_directory / "members/finetune.json", lambda content: content.update(flip_averaging=True)
    )
    slices, _ = scans.generate_study("glioma", 0)
    files = {f"{label}.png": scans.make_phantom_png(100, label) for label in CLASSES}
    scans.write_files(tmp_path, files | {"head.nii.gz": scans.encode_nifti(slices), "broken.png": b"text"})
    scans.write_files(tmp_path / "series", scans.make_dicom_series("P1", slices))
    paths = [str(tmp_path / name) for name in [*files, "head.nii.gz", "series"]]

    command("export", "production", "--format", "onnx", "--out", tmp_path / "onnx", "--storage", storage)
    result = subprocess.run(
        [sys.executable, "-c", RUN_WITHOUT_TRAINING_LIBRARIES, tmp_path / "broken.png", *paths],
        cwd=tmp_path / "onnx",
        capture_output=True,
        text=True,
    )

    assert (result.returncode, result.stderr.count("Error:"), "broken.png" in result.stderr) == (1, 1, True)
    results = tumorboard.load("production", storage).predict(paths)
    expected = [prediction for result in results for prediction, _ in result.list_predictions()]
    assert any(item.label != max(item.probabilities, key=item.probabilities.get) for item in expected)
    for line, prediction in zip(map(json.loads, result.stdout.splitlines()), expected, strict=True):
        assert (line["path"], line.get("slice")) == (prediction.path, prediction.slice)
        assert line["label"] == prediction.label
        assert line["probabilities"] == pytest.approx(prediction.probabilities, abs=0.01)
    assert "torch" not in (tmp_path / "onnx/requirements.txt").read_text()
    assert b"site-packages" not in (tmp_path / "onnx/model.onnx").read_bytes()


def test_member_that_cannot_be_converted_is_named_and_nothing_is_written(storage, tmp_path, monkeypatch):
    def reject_tracing(head, cam_features):
        if torch.compiler.is_exporting():
            raise NotImplementedError("an unsupported operator")
        return compute_logits(head, cam_features)

    compute_logits = FinetunedHead.compute_logits
    monkeypatch.setattr(FinetunedHead, "compute_logits", reject_tracing)
    with pytest.raises(TumorboardError, match="The member finetune cannot be exported"):
        tumorboard.export_model("released/finetune", tmp_path / "onnx", storage=storage)
    assert list(tmp_path.iterdir()) == [storage]


def test_unknown_fusion_rule_is_named():
    with pytest.raises(TumorboardError, match="The fusion rule median cannot be exported"):
        build_rule_module(SimpleNamespace(kind="median"))


def test_used_directory_and_missing_extra_are_rejected(storage, tmp_path, monkeypatch):
    with pytest.raises(TumorboardError, match="is not an empty directory"):
        tumorboard.export_model("released", storage, storage=storage)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(TumorboardError, match=r"needs onnxscript.*pip install 'tumorboard\[onnx\]'"):
        tumorboard.export_model("released", tmp_path / "onnx", storage=storage)
