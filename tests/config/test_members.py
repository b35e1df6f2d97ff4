"""Member configs, and the resolution of their backbone names."""

import pickle

import pytest

from tumorboard.config.loading import load_space, load_stored_space
from tumorboard.config.members import KnnConfig, SoftmaxConfig

MEMBER_WITH_SEARCH = {"head": "linear", "backbone": "a", "search": {"over": {"backbone": ["b", ["b", "c"]]}}}


def append_tag(name):
    return f"{name.removesuffix('.tag')}.tag"


def load_member_space(resolve_backbone):
    return load_space(None, {"members.member": MEMBER_WITH_SEARCH}, resolve_backbone=resolve_backbone)


def test_backbone_names_are_kept_as_written_without_a_resolver():
    assert load_member_space(None).backbones == ["a", "b", "c"]


def test_searched_backbone_names_are_resolved_but_stored_as_written():
    space = load_member_space(append_tag)
    assert space.backbones == ["a.tag", "b.tag", "c.tag"]
    stored_member = space.model_dump(mode="json")["members"]["member"]
    assert stored_member["backbone"] == "a.tag"
    assert stored_member["search"]["over"] == MEMBER_WITH_SEARCH["search"]["over"]


def test_stored_space_resolves_searched_backbone_names_and_equality_ignores_the_resolver():
    space = load_member_space(append_tag)
    settings = space.model_dump(mode="json")
    assert load_stored_space(settings, append_tag).backbones == space.backbones
    assert load_stored_space(settings) == space


def test_resolver_survives_pickling_and_copying():
    config = load_space(None, {"members.member": MEMBER_WITH_SEARCH}, resolve_backbone=str.upper).members[
        "member"
    ]
    copies = [
        pickle.loads(pickle.dumps(config)),
        config.model_copy(update={"views": 2}),
        config.with_values({}),
    ]
    assert [copy.get_trial_config({"backbone": "b"}).backbone for copy in copies] == ["B", "B", "B"]


def test_knn_trial_trains_only_the_auxiliary_head_if_nothing_else_is_searched():
    config = KnnConfig(head="knn", backbone="a", views=2, auxiliary={"epochs": 3})
    expected = SoftmaxConfig(head="softmax", backbone="a", views=2, epochs=3, rate=0.5)
    assert config.get_trial_config({"auxiliary.rate": 0.5}) == expected
    assert config.get_trial_config({"auxiliary.rate": 0.5, "neighbours": 1}).head == "knn"


def test_joint_branch_weights_follow_the_published_schedule():
    branches = load_space("dynamic-ensemble", {}).members["ensemble"].list_branches()
    for epoch in range(5):
        expected = [max(0.7 - 0.05 * epoch, 0.6), min(0.2 + 0.05 * epoch, 0.2), min(0.1 + 0.05 * epoch, 0.2)]
        assert [branch.get_weight(epoch) for branch in branches] == pytest.approx(expected)
