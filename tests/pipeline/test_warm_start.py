"""What `--from` takes over from a stored run."""

from tests.runs.stored_runs import copy_format1_run
from tumorboard.config.loading import load_space
from tumorboard.pipeline.warm_start import SourceRun


def test_longer_budget_adds_a_larger_version_of_a_member_that_was_kept_small(tmp_path, cache):
    run = copy_format1_run(tmp_path, cache)
    record = run.directory.read_json("run.json")
    record["settings"]["members"]["mobilenet-knn"]["sizes"] = [224, 160, 96]
    run.directory.write_json("run.json", record)
    parent = SourceRun(run)
    settings = parent.get_inherited_settings(has_new_space=False)

    same = parent.add_larger_members(load_space(None, {}, settings))
    longer = parent.add_larger_members(load_space(None, {"time_budget": 999}, settings))
    assert same == parent.space
    assert parent.list_reusable_members(longer) == sorted(same.members)
    assert list(longer.members) == [*same.members, "mobilenet-knn-larger"]
    assert longer.members["mobilenet-knn-larger"].sizes == (224, 160)

    added = {"time_budget": 999, "members.new": {"backbone": "plain_cnn", "head": "linear"}}
    assert parent.list_added_members(parent.add_larger_members(load_space(None, added, settings))) == ["new"]
