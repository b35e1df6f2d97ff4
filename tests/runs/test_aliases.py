import pytest

from tumorboard.runs.aliases import Alias, AliasEvent, get_utc_time, list_alias_names
from tumorboard.storage.path import StoragePath


@pytest.fixture
def alias(tmp_path):
    return Alias(StoragePath.from_location(tmp_path), "production")


def append_promotion(alias, model):
    alias.append_event(AliasEvent(action="promote", time=get_utc_time(), model=model, row="", folder=model))


def test_alias_is_listed_after_its_first_event(alias):
    alias.models_directory.write_bytes("unfinished-copy/model.json", b"")
    assert list_alias_names(alias.storage) == []
    append_promotion(alias, "a")
    assert list_alias_names(alias.storage) == ["production"]


def test_rollback_skips_a_model_that_was_already_rolled_back(alias):
    append_promotion(alias, "a")
    append_promotion(alias, "b")
    alias.roll_back()
    append_promotion(alias, "c")
    assert alias.roll_back().model == "a"
    assert [event.model for event in alias.read_history()] == ["a", "b", "a", "c", "a"]
