"""The record from which a resumed search continues a member."""

from tumorboard.config.members import AttentionConfig
from tumorboard.pipeline.started_members import read_started_members, record_member_start
from tumorboard.runs.run import Run
from tumorboard.storage.path import StoragePath


def test_member_resumes_with_its_size_searched_settings_and_finished_folds(tmp_path):
    run = Run(StoragePath.from_location(tmp_path), "run")
    search = {"over": {"rate": [0.1, 0.2]}}
    config = AttentionConfig(head="attention", backbone="plain_cnn", sizes=[128, 96], views=2, search=search)
    configs = {"started": config, "pending": config}
    assert read_started_members(run, configs) == {}

    chosen = config.with_values({"rate": 0.2, "views": 1, "sizes": [128, 96, 64]})
    record_member_start(run, "started", chosen, 64).directory.write_bytes("1.safetensors", b"")
    (member,) = read_started_members(run, configs).values()
    assert (member.name, member.size, member.config) == ("started", 64, chosen)
    assert member.list_missing_folds(3) == [0, 2]
