"""Damage to a new model directory gives one error. The models are promoted from the format 2 run."""

import json
import re
import shutil

import pytest

import tumorboard
from tests.runs.test_format2 import restore_storage
from tumorboard.inference.model_directory import write_run_checksums
from tumorboard.storage.path import StoragePath

CARD_FILES = {"card.json", "card.md", "explanations.json"}


def zero_second_half(path):
    """Keeps the size of the file and the header of a safetensors file."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.fixture(scope="module", autouse=True)
def use_float32():
    """Compiling would take longer than these tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUMORBOARD_RUNTIME", "float32")
        yield


@pytest.fixture(scope="module")
def promoted_directory(use_float32, tmp_path_factory):
    storage = restore_storage(tmp_path_factory.mktemp("checksums") / "runs")
    tumorboard.promote("released", row="lightgbm", alias="candidate", storage=storage)
    (directory,) = storage.glob("@aliases/candidate/models/*")
    return directory


@pytest.fixture
def directory(promoted_directory, tmp_path):
    return shutil.copytree(promoted_directory, tmp_path / "model")


@pytest.mark.parametrize("damage", [zero_second_half, lambda path: path.unlink()], ids=["zeroed", "missing"])
@pytest.mark.parametrize(
    "key",
    [
        "backbones/finetune-fold0.safetensors",
        "backbones/finetune-fold0.familiarity.safetensors",
        "members/linear.safetensors",
        "members/linear.json",
        "fingerprints.safetensors",
        "reference.safetensors",
        "lightgbm.txt",
        "checksums.json",
    ],
)
def test_damaged_file_is_named(directory, key, damage):
    damage(directory / key)
    expected_message = f"The model in {directory} is damaged or incomplete: {key} "
    with pytest.raises(tumorboard.TumorboardError, match=re.escape(expected_message)):
        tumorboard.load(directory)


def test_changed_value_in_the_model_file_is_damage(directory):
    path = directory / "model.json"
    path.write_text(path.read_text().replace('"heads": true', '"heads": false'))
    with pytest.raises(tumorboard.TumorboardError, match=r"model\.json does not match its checksum"):
        tumorboard.load(directory)


def test_only_the_files_that_are_rewritten_later_have_no_checksum(directory):
    for key in CARD_FILES:
        (directory / key).write_text("{}")
    keys = {path.relative_to(directory).as_posix() for path in directory.rglob("*.*")}
    assert keys - json.loads((directory / "checksums.json").read_text()).keys() == {
        *CARD_FILES,
        "checksums.json",
    }
    assert len(tumorboard.load(directory).classes) == 4


@pytest.mark.parametrize("damage", [zero_second_half, lambda path: path.unlink()], ids=["zeroed", "missing"])
def test_damaged_run_is_not_promoted_with_new_checksums(tmp_path, damage):
    storage = restore_storage(tmp_path / "runs")
    write_run_checksums(StoragePath.from_location(storage / "released"))
    damage(storage / "released/backbones/finetune-fold0.familiarity.safetensors")
    with pytest.raises(
        tumorboard.TumorboardError, match="released is damaged or incomplete: backbones/finetune"
    ):
        tumorboard.promote("released", row="finetune", alias="candidate", storage=storage)
