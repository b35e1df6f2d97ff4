"""A whole search with imported weights, and what later searches make of a changed or removed file."""

import hashlib
import shutil

import pytest
import torch

import tumorboard
from tests.models.test_weights_import import create_lab_network
from tumorboard.pipeline.request import SearchRequest
from tumorboard.reports.model_card import CARD_MARKDOWN_FILE

pytestmark = pytest.mark.shared_ray


def test_run_records_its_weights_and_does_not_depend_on_their_file(phantoms, tmp_path):
    path, storage = tmp_path / "lab.pt", tmp_path / "runs"
    torch.save(create_lab_network().state_dict(), path)
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    member = {"head": "linear", "backbone": "test_resnet", "checkpoint": path, "sizes": 64}
    settings = {"members": {"lab": member}, "folds": 1, "fusions": ["best-single"], "time_budget": None}
    result = tumorboard.search(phantoms, name="first", settings=settings, storage=storage)
    card = result.run.model_directory.read_bytes(CARD_MARKDOWN_FILE).decode()
    assert f"lab.pt, whose SHA-256 hash is {sha256}." in card

    def list_reused_members():
        config = SearchRequest([], None, {}, None, "second", 0, storage, "first").resolve_config()
        return config.parent.list_reusable_members(config.space)

    assert list_reused_members() == ["lab"]
    torch.save(create_lab_network(seed=1).state_dict(), path)
    assert list_reused_members() == []
    with pytest.raises(tumorboard.TumorboardError, match=r"other settings \(members\)"):
        tumorboard.search(phantoms, name="first", settings=settings, storage=storage)
    path.unlink()
    assert list_reused_members() == ["lab"]

    image = next(phantoms.parent.rglob("*.png"))
    expected = tumorboard.load(result).predict([image])[0].probabilities
    shutil.rmtree(storage / "cache")
    assert tumorboard.load(result.model).predict([image])[0].probabilities == pytest.approx(expected)
