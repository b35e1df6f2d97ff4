"""The explanation of a whole study, and the multiple-instance member of the shared search on studies."""

import base64
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient

import tumorboard
from tests import scans
from tests.serving.clients import create_stub_api
from tumorboard.data.sequences.layout import SequenceLayout
from tumorboard.data.sources.workspace import Workspace
from tumorboard.explain.explainer import Explainer, ExplanationOptions
from tumorboard.explain.study_explainer import explain_study
from tumorboard.explain.study_ranking import remove_sequence
from tumorboard.inference.model_directory import read_model, save_model
from tumorboard.reports.case_report import create_case_report
from tumorboard.runs.loaded_model import Model
from tumorboard.runs.run import ModelLocation
from tumorboard.serving import explainer as serving_explainer
from tumorboard.serving.server_config import ServerSettings
from tumorboard.storage.path import StoragePath

MEMBER = "mobilenet-mil"
PATIENT = 2  # of the test set; the tumor is in the slices 2 and 3
PNG_SIGNATURE = b"\x89PNG"


@pytest.fixture(scope="module")
def mil_model(study_search, tmp_path_factory):
    run, directory = study_search.run, StoragePath.from_location(tmp_path_factory.mktemp("mil"))
    save_model(directory, *read_model(run.get_row_directory(MEMBER)), run.directory)
    return Model.load(ModelLocation(directory, run.storage))


@pytest.fixture(scope="module")
def volume_path(study_table):
    return study_table.parent / f"{PATIENT}.nii.gz"


@pytest.fixture(scope="module")
def explanation(mil_model, volume_path):
    return mil_model.explain_study(volume_path, top=2)


def test_saved_member_reproduces_its_test_loss(study_search, study_table, mil_model):
    row = next(row for row in study_search.leaderboard if row.name == MEMBER)
    table = pd.read_excel(study_table, dtype=str).query("split == 'test'")
    results, labels = mil_model.predict([study_table.parent / path for path in table["path"]]), table["label"]
    probabilities = [result.study.probabilities[label] for result, label in zip(results, labels, strict=True)]
    assert -np.log(probabilities).mean() == pytest.approx(row.test.log_loss, abs=1e-4)
    assert row.test.accuracy > 0.8


def test_explanation_ranks_the_tumor_first_and_maps_the_top_slices(explanation, mil_model, volume_path):
    actual, predicted = explanation.prediction.model_dump(), mil_model.predict(volume_path).study.model_dump()
    # The threads' summation order can change the last bits of float32 results.
    assert actual == {
        name: pytest.approx(value, abs=1e-6) if isinstance(value, float) or name == "probabilities" else value
        for name, value in predicted.items()
    }
    assert explanation.target == "meningioma"
    ranked_numbers = [item.slice for item in explanation.ranked_slices]
    assert len(ranked_numbers) == 8  # data.max_slices
    assert ranked_numbers[0] in (PATIENT, PATIENT + 1)
    assert sum(abs(item.evidence) for item in explanation.ranked_slices) == pytest.approx(1)
    assert [item.prediction.slice for item in explanation.maps] == ranked_numbers[:2]
    expected = mil_model.explain(volume_path, target="meningioma", slice=ranked_numbers[0])
    np.testing.assert_allclose(explanation.maps[0].map, expected.map, atol=1e-3)
    assert explanation.ranked_sequences == []


@pytest.mark.parametrize("method", ["member-shap", "feature-shap"])
def test_waterfall_is_given_once_and_ends_at_the_probability_of_the_study(method, study_search, volume_path):
    explanation = tumorboard.load(study_search).explain_study(volume_path, method, "no_tumor", top=2)
    (waterfall,) = explanation.maps
    expected = pytest.approx(explanation.prediction.probabilities["no_tumor"], abs=1e-6)
    assert waterfall.shap.output == expected
    assert waterfall.shap.base + sum(waterfall.shap.values.values()) == expected


def test_report_shows_the_top_slice_of_the_explanation(explanation, mil_model, volume_path):
    with Workspace() as workspace:
        report = create_case_report(mil_model, mil_model.read_single_case(volume_path, workspace), ["canny"])
    assert report.case_slice.slice_number == explanation.ranked_slices[0].slice


class FirstChannelRunner:
    """Runs the members of a one-channel model on the first of three channels."""

    def __init__(self, runner):
        self._runner = runner
        self.members = runner.members

    def __call__(self, images, rows):
        return self._runner(images[..., :1], rows)


@pytest.mark.parametrize(("names", "expected_name"), [((), "red"), (("T1", "FLAIR", "T1c"), "T1")])
def test_only_the_sequence_that_the_model_reads_has_evidence(names, expected_name, mil_model, tmp_path):
    tumor, healthy = (scans.generate_study(label, PATIENT)[0] for label in ("meningioma", "no_tumor"))
    slices = np.stack([tumor, healthy, healthy], -1)[1:5]
    scans.write_files(tmp_path, {f"{index}.png": scans.encode_png(item) for index, item in enumerate(slices)})
    ensemble = replace(
        mil_model.ensemble,
        info=mil_model.ensemble.info.model_copy(
            update={"channels": 3, "sequences": SequenceLayout(names=names)}
        ),
        member_runner=FirstChannelRunner(mil_model.ensemble.member_runner),
    )
    with Workspace() as workspace:
        case = mil_model.read_single_case(tmp_path, workspace)
        result = explain_study(Explainer(ensemble), case, [None], ExplanationOptions("meningioma"), 0)
    first, *others = result.ranked_sequences
    assert (first.name, first.evidence > 1) == (expected_name, True)
    assert [item.evidence for item in others] == pytest.approx([0, 0], abs=1e-3)


def test_removing_one_of_two_sequences_also_removes_it_from_their_mean():
    images = np.array([[[[10, 30, 20]]]], np.uint8)
    assert remove_sequence(images, 0, ["T1", "T2"]).ravel().tolist() == [30, 30, 30]
    assert remove_sequence(images, 0, ["T1", "FLAIR", "T2"]).ravel().tolist() == [25, 30, 20]


def test_command_writes_the_overview_the_rankings_and_the_top_maps(
    study_search, volume_path, command, tmp_path
):
    storage = study_search.run.storage.url
    command(
        "explain",
        "studies",
        volume_path,
        "--top=1",
        "--method=gradcam",
        "--out",
        tmp_path,
        "--storage",
        storage,
    )
    content = json.loads((tmp_path / f"{volume_path.name}.study.json").read_text())
    top_number = content["ranked_slices"][0]["slice"]
    assert top_number in (PATIENT, PATIENT + 1)
    suffixes = ["study.png", "study.json", f"{top_number}.gradcam.png", f"{top_number}.gradcam.npy"]
    assert {path.name for path in tmp_path.iterdir()} == {
        f"{volume_path.name}.{suffix}" for suffix in suffixes
    }


def test_http_route_returns_the_same_explanation(explanation, study_search, mil_model, volume_path):
    location = ModelLocation(mil_model.ensemble.directory, study_search.run.storage)
    replica = serving_explainer.Explainer(location, ServerSettings(), torch.get_num_threads(), None)
    with TestClient(create_stub_api(explain_study=replica.explain_study), "http://127.0.0.1") as client:
        content = client.post("/explain/study?top=1", files={"file": volume_path.read_bytes()}).json()
        image = scans.encode_png(scans.generate_study("no_tumor", 1)[0][0])
        rejection = client.post("/explain/study", files={"file": image})
    assert content["probabilities"] == pytest.approx(explanation.prediction.probabilities, abs=0.01)
    assert [item["slice"] for item in content["maps"]] == [explanation.ranked_slices[0].slice]
    assert base64.b64decode(content["overview_png"]).startswith(PNG_SIGNATURE)
    assert (rejection.status_code, "not a study" in rejection.text) == (422, True)


def test_model_trained_on_slices_rejects_a_study_explanation(model, volume_path):
    with pytest.raises(tumorboard.TumorboardError, match="labels of single slices"):
        model.explain_study(volume_path)


def test_export_rejects_the_member_by_name(study_search, tmp_path):
    with pytest.raises(tumorboard.TumorboardError, match=f"attention of {MEMBER}"):
        tumorboard.export_model(
            f"studies/{MEMBER}", tmp_path / "export", storage=study_search.run.storage.url
        )
