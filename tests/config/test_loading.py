"""Loading search spaces from YAML files and `--set` overrides."""

import json
import sys

import pytest

from tests.processes import run_command
from tumorboard import TumorboardError
from tumorboard.config.loading import SHIPPED_SPACES_DIRECTORY, load_space, load_stored_space
from tumorboard.config.yaml_parsing import parse_overrides
from tumorboard.models.pretrained import resolve_backbone_name

SHIPPED_SPACES = sorted(file.stem for file in SHIPPED_SPACES_DIRECTORY.glob("*.yaml"))

LOAD_SPACES_SCRIPT = """
import sys
from tumorboard.config.loading import load_space, load_stored_space

for name in sys.argv[1:]:
    print(len(load_stored_space(load_space(name, {}).model_dump(mode="json")).backbones))
print("imported:", *sorted({"torch", "timm", "ray"} & set(sys.modules)))
"""


def load_resolved_space(name, *assignments):
    return load_space(str(name), parse_overrides(assignments), resolve_backbone=resolve_backbone_name)


def test_loading_the_shipped_spaces_does_not_import_torch():
    output = run_command(sys.executable, "-c", LOAD_SPACES_SCRIPT, *SHIPPED_SPACES).stdout
    *backbone_counts, imported_modules = output.splitlines()
    assert len(backbone_counts) == len(SHIPPED_SPACES) > 0
    assert imported_modules == "imported:"


@pytest.mark.parametrize("name", SHIPPED_SPACES)
def test_shipped_space_round_trips_through_json(name):
    space = load_resolved_space(name)
    assert load_stored_space(json.loads(space.model_dump_json())) == space
    assert load_space(None, {}, space.model_dump(mode="json", exclude_defaults=True)) == space


@pytest.mark.parametrize("name", SHIPPED_SPACES)
def test_shipped_space_splits_by_group(name):
    assert load_space(name, {}).data.split_by == "group"


def test_search_without_a_budget_leaves_out_the_members_that_need_one():
    limited, unlimited = load_space("default", {}), load_space("default", {"time_budget": None})
    assert set(limited.members) - set(unlimited.members) == {
        name for name, member in limited.members.items() if member.needs_budget
    }
    assert "dino-large-finetune" not in unlimited.members
    assert (limited.max_image_size, unlimited.max_image_size) == (280, 224)


def test_members_that_pool_slices_are_kept_only_for_labels_of_studies():
    space = load_space("default", {})
    assert space.select_members_for_labels(by_study=True) == space
    by_image = space.select_members_for_labels(by_study=False)
    assert space.members.keys() - by_image.members.keys() == {"dino-mil", "dino-mil-lora"}
    assert by_image.max_image_size == space.max_image_size
    assert load_stored_space(json.loads(by_image.model_dump_json())) == by_image
    with pytest.raises(TumorboardError, match="dino-mil can only learn from labels of whole studies"):
        space.model_copy(
            update={"members": {"dino-mil": space.members["dino-mil"]}}
        ).select_members_for_labels(False)


def test_file_overrides_its_parent_and_set_overrides_both(tmp_path):
    (tmp_path / "custom.yaml").write_text(
        "extends: quick\nmembers:\n  mobilenet-knn: null\n  mobilenet-attention: {epochs: 2}\n"
        "  added: {backbone: resnet18, head: finetune}\n"
    )
    space = load_resolved_space(tmp_path / "custom.yaml", "members.added.rate=1e-4", "folds=4")
    assert list(space.members) == ["mobilenet-linear", "mobilenet-attention", "added"]
    assert space.members["mobilenet-attention"].epochs == 2
    assert (space.members["added"].backbone, space.members["added"].rate) == ("resnet18.a1_in1k", 1e-4)
    assert space.folds == (4,)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("objectiv=accuracy", "--set: objectiv is not a setting. Did you mean objective"),
        ("members.dino-attention.epoch=2", "dino-attention.epoch is not a setting. Did you mean epochs"),
        ("members.effnet-finetune.augmentation.flips=false", "Did you mean flip"),
        ("members.dino-atention.epochs=2", "is not a member.*Did you mean dino-attention"),
        ("members.dino-atention=null", "no member dino-atention to remove"),
        ("members.dino-knn.head=kn", "kn is not a head. Did you mean knn"),
        ("members.dino-knn.neighbours=0", "neighbours: Input should be greater than or equal to 1"),
        ("fusions=[gready]", "gready is not a fusion. Did you mean greedy"),
        ("members={../x: {backbone: resnet18, head: knn}}", "only lower-case letters"),
        ("time_budget=.nan", "finite"),
        ("folds=2", "folds.0: use 1 for a single hold-out"),
        ("members.dino-attention.optimiser=adm", "optimiser: adm is not one of.*Did you mean adam"),
        (
            "members.dino-attention.search.over.rat=[1, 2]",
            "search.over.rat is not a setting. Did you mean rate",
        ),
        (
            "members.dino-attention.search.over.augmentation.zom=[0]",
            "zom is not a setting. Did you mean zoom",
        ),
        (
            "members.dino-attention.search.over.dropout={low: 0, high: 2}",
            "over.dropout: Input should be less",
        ),
        (
            "members.dino-attention.search.over.rate={low: 1, hihg: 2}",
            "hihg is not a setting. Did you mean high",
        ),
        ("members.dino-attention.search.over.backbone=[resnet81]", "Did you mean resnet18"),
        ("members.dino-attention.search={method: grid, over: {rate: {low: 1, high: 2}}}", "needs a list"),
        ("members.j={head: joint, branches: {a: {backbone: resnet18, frosen: true}}}", "Did you mean frozen"),
        ("tuning.lightgbm.over.num_leafs={low: 2, high: 9}", "Did you mean num_leaves"),
        ("limits.latency=3", "Did you mean latency_ms"),
        ("data.heads=maybe", "data.heads: Input should be"),
        ("folds", "KEY=VALUE"),
        ("time_budget=", "--set time_budget has no value"),
        ("time_budget=1:30", "time_budget: Input should be a valid number"),
        ("members.dino-knn.backbone=resnet81", "dino-knn.backbone: resnet81 is not a timm backbone"),
        ("members.dino-knn.search.over.sizes=[64]", "search.over.sizes can't be searched"),
        ("members.dino-knn.search={workers: 2, over: {neighbours: [1]}}", "only finetune and joint members"),
    ],
)
def test_invalid_override_is_named_in_the_error(assignment, message):
    with pytest.raises(TumorboardError, match=message):
        load_resolved_space("default", assignment)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: quick\nfold: 3\n", "custom.yaml: fold is not a setting. Did you mean folds"),
        ("extends: quick\nfolds: 3\nfolds: 4\n", "custom.yaml, line 3: folds is given twice"),
        ("extends: quick\ntime_budget:\n", "custom.yaml, line 2: time_budget has no value"),
        ("extends: custom.yaml\n", "extends itself"),
        ("members: [\n", "custom.yaml, line 2"),
        ("", "must be a mapping"),
    ],
)
def test_invalid_file_is_named_in_the_error(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(TumorboardError, match=message):
        load_resolved_space(tmp_path / "custom.yaml")


def test_error_in_a_parent_file_names_that_file(tmp_path):
    (tmp_path / "team.yaml").write_text("extends: quick\nmembers: {mobilenet-knn: {neighbors: 3}}\n")
    (tmp_path / "custom.yaml").write_text("extends: team.yaml\nfolds: 4\n")
    with pytest.raises(TumorboardError, match=r"team.yaml: members.mobilenet-knn.neighbors.*mean neighbours"):
        load_resolved_space(tmp_path / "custom.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_leading_zeros_are_not_octal_in_any_encoding(tmp_path, encoding):
    text = "extends: quick\ntime_budget: 0300\nfolds: 010\ndata: {classes: {010: é}}\n"
    (tmp_path / "custom.yaml").write_text(text, encoding=encoding)
    space = load_space(str(tmp_path / "custom.yaml"), {})
    assert (space.time_budget, space.folds, space.data.classes) == (300, (10,), {"010": "é"})


def test_yes_and_no_are_valid_as_class_names_and_as_booleans():
    space = load_resolved_space("quick", "data.classes={yes: no, 1: a.b}", "data.skip_unreadable=yes")
    assert space.data.classes == {"yes": "no", "1": "a.b"}
    assert space.data.skip_unreadable is True


def test_vote_weight_of_a_removed_member_is_accepted_but_a_misspelled_name_is_rejected():
    space = load_space("default", {"members.dino-knn": None, "vote_weights.dino-linear": 0.5})
    assert space.vote_weights["dino-linear"] == 0.5
    assert load_space(None, {}, inherited=space.model_dump(mode="json")) == space
    with pytest.raises(TumorboardError, match=r"--set: vote_weights\.dino-liner names no .*dino-linear"):
        load_space("default", {"vote_weights.dino-liner": 1})
